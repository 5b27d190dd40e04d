"""Stage 2: read each piece, run the steps, and stage the results."""

from collections.abc import Collection, Iterator

import numpy as np

from shardwright.core.usercode import ImportedFile
from shardwright.engine.cache import Cache, DamagedCache
from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.cache.ledger import Ledger
from shardwright.engine.chain import KEY_USERS
from shardwright.engine.inputs import reruns, results
from shardwright.engine.inputs.snapshot import Piece, Snapshot
from shardwright.engine.pieces import staging
from shardwright.engine.pieces.errands import Errands
from shardwright.engine.pieces.gpu_steps import GpuRounds
from shardwright.engine.pieces.helping import Helping
from shardwright.engine.pieces.readers import FileReaders
from shardwright.engine.pieces.reading_ahead import read_ahead
from shardwright.engine.pieces.running import PartSummaries
from shardwright.engine.pieces.sampling import sample_readers
from shardwright.engine.pieces.scope import FileLabel
from shardwright.engine.pieces.step_run import Runner
from shardwright.engine.stage import AssetPartitions, Build, StageProgress
from shardwright.executors import Task


def pieces(
    build: Build,
    snapshot: Snapshot,
    partitions: AssetPartitions = None,
    progress: StageProgress | None = None,
    errands: Errands | None = None,
) -> StageProgress:
    """Build the pieces that the cache lacks."""
    progress = progress or StageProgress()
    try:
        build_pieces(build, snapshot, _missing(build, snapshot, partitions, progress, build.repair), progress, errands)
    except DamagedCache as damage:
        mend(build, snapshot, partitions, progress, damage)
    return progress


def mend(
    build: Build, snapshot: Snapshot, partitions: AssetPartitions, progress: StageProgress | None, damage: DamagedCache
) -> None:
    """Drop all that was sorted or scattered for this snapshot, and build again the pieces that are damaged."""
    build.progress.warn(f"{damage}: checking the cache, and building again what is damaged")
    build.written.forget()
    for name in (folder := build.prepared.cache.scattered).children():
        if name.startswith(snapshot.id):
            (folder / name).remove()
    progress = progress or StageProgress()
    build_pieces(build, snapshot, _missing(build, snapshot, partitions, progress, audit=True), progress)


def _missing(
    build: Build, snapshot: Snapshot, partitions: AssetPartitions, progress: StageProgress, audit: bool
) -> list[int]:
    """With `audit`, the pieces that the cache has are checked by content."""
    wanted = {number: snapshot.pieces[number] for number in progress.start(len(snapshot.pieces), partitions)}
    if audit:
        missing = _damaged_pieces(build, wanted)
    else:
        missing = {} if results.finished(build, snapshot) else results.missing_pieces(build.prepared, wanted)
    count_present(build, snapshot, wanted.keys() - missing.keys(), progress)
    return list(missing)


def count_present(build: Build, snapshot: Snapshot, numbers: Collection[int], progress: StageProgress) -> None:
    """Pieces that need no work count as reused, unless this build made them while it hashed the inputs."""
    progress.build([number for number in numbers if snapshot.pieces[number].key in build.early_pieces])
    progress.reuse(numbers)


def _retries_rejected(build: Build) -> bool:
    # An append is never rewritten, so it cannot take back what it rejected.
    return build.repair and build.prepared.recipe.output.mode != "append"


def build_pieces(
    build: Build, snapshot: Snapshot, numbers: list[int], progress: StageProgress, errands: Errands | None = None
) -> None:
    """Steps on GPUs have rounds of their own, in which no errands are run."""
    missing = {number: snapshot.pieces[number] for number in numbers}
    runners = _with_whole_data(runners_of(build), build, snapshot, {piece.input for piece in missing.values()})

    def on_built(built: staging.Built) -> None:
        progress.build([built.number])
        take_in(build, built)

    if not any(build.prepared.chains[piece.input].gpu_steps() for piece in missing.values()):
        with read_ahead(build, snapshot, runners, missing) as summaries:
            tasks, helping = tasks_for(build, snapshot, missing, summaries), Helping(build, runners, missing)
            if errands:
                errands.expect(numbers)
            for built in helping.run(staging.build_piece, tasks, *_amount(missing), errands):
                on_built(built)
                if errands:
                    errands.on_built(built.number, built.size)
        return

    to_run = {each.name for each in reruns.reruns(build.prepared, snapshot, [], set())}
    build.check_gpus(lambda step: step.name in to_run)
    rounds = GpuRounds(build, runners, on_built)
    while missing:
        missing = rounds.run(missing, tasks_for(build, snapshot, missing), *_amount(missing))


def runners_of(build: Build) -> list[Runner]:
    """One for each input."""
    indirect_imports: dict[str, ImportedFile] = {}
    cache, retry, stores_pixels = build.prepared.cache, _retries_rejected(build), build.prepared.format.stores_pixels
    return [Runner(chain, cache, retry, indirect_imports, stores_pixels) for chain in build.prepared.chains]


def _with_whole_data(runners: list[Runner], build: Build, snapshot: Snapshot, inputs: set[int]) -> list[Runner]:
    """Give them the data in memory that a step reads whole. In the tasks, all of it would travel with every piece."""
    readers, wanted = FileReaders(build.prepared, snapshot), {n for n in inputs if runners[n].chain.reads_whole_file()}
    for number, each in enumerate(snapshot.files if wanted else ()):
        if each.input in wanted and not each.file:
            runners[each.input].whole_data[number] = readers.of_whole_file(number)
    return runners


def take_in(build: Build, built: staging.Built) -> None:
    build.written.learn(built.ledger)
    for warning in sorted(built.warnings - build.piece_warnings):
        build.progress.warn(warning)
    build.piece_warnings.update(built.warnings)


def _amount(missing: dict[int, Piece]) -> tuple[int, str]:
    parts = [part for piece in missing.values() for part in piece.parts]
    unit = "records" if all(part.rows is not None for part in parts) else "records (estimated)"
    return sum(part.expected_rows for part in parts), unit


def name_piece(snapshot: Snapshot, number: int) -> str:
    first, *others = snapshot.pieces[number].parts
    start = f"the sample of inputs[{first.input}]" if first.file is None else snapshot.files[first.file].shown
    row = f" from row {first.first_row + 1}" if first.first_row else ""
    return f"piece {number} ({start}{row}{f' and {len(others)} more' if others else ''})"


def tasks_for(
    build: Build, snapshot: Snapshot, missing: dict[int, Piece], summaries: PartSummaries | None = None
) -> Iterator[Task]:
    """Samples are copied at once. Each task is made only when its turn comes, since it may carry data."""
    readers = FileReaders(build.prepared, snapshot)
    sampled = sorted({piece.input for piece in missing.values()} & snapshot.samples.keys())
    makers = {number: sample_readers(build, snapshot, number) for number in sampled}

    def task(number: int, piece: Piece) -> Task:
        own = list(map(makers.get(piece.input, readers.of_part), piece.parts))
        files = [file for reader in own for file in reader.files]
        sampled_files = np.searchsorted(snapshot.files_of(piece), files).tolist() if piece.input in makers else None
        labels = {n: FileLabel.of(snapshot.files[n]) for n in files}
        needed = files if build.prepared.chains[piece.input].reads_whole_file() else []
        whole = {n: readers.of_whole_file(n) for n in needed if snapshot.files[n].file}
        stored = {n: summaries[n] for n in files if summaries and n in summaries}
        argument = staging.PieceTask(number, piece.key, own, labels, whole, sampled_files, stored)
        return Task(name_piece(snapshot, number), argument, sum(part.expected_rows for part in piece.parts))

    return (task(number, piece) for number, piece in missing.items())


def _damaged_pieces(build: Build, wanted: dict[int, Piece]) -> dict[int, Piece]:
    """In a repair, also those in which a step rejected records."""
    retry = _retries_rejected(build)
    tasks = (Task(f"checking piece {number}", (number, piece.key)) for number, piece in wanted.items())
    good = dict(build.run("checking", _check_piece, (build.prepared.cache, retry), tasks, len(wanted), "pieces"))
    return {number: piece for number, piece in wanted.items() if not good[number]}


def _check_piece(shared: tuple[Cache, bool], task: tuple[int, str]) -> tuple[int, bool]:
    (cache, retry), (number, key) = shared, task
    ledger, reader = Ledger.load(cache, key), BlockReader(cache.root, 0)
    if ledger is None or (retry and any(each["rejected"] for each in ledger.counts[1 : -len(KEY_USERS)])):
        return number, False
    return number, all(
        map(reader.is_whole, [*ledger.blocks, *ledger.rejected, *ledger.dropped, *ledger.drops, *ledger.signatures])
    )
