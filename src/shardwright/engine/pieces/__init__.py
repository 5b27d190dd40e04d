"""Stage 2: read each piece, run the steps, and stage the results."""

from collections.abc import Callable, Sequence

from shardwright.engine.cache import Cache, DamagedCache
from shardwright.engine.cache.ledger import Ledger
from shardwright.engine.chain import Pipeline
from shardwright.engine.inputs import results
from shardwright.engine.inputs.snapshot import Piece, Snapshot, Unit
from shardwright.engine.pieces import staging
from shardwright.engine.pieces.feeding import Feeder
from shardwright.engine.pieces.ledgers import Ledgers
from shardwright.engine.pieces.readers import Feed
from shardwright.engine.pieces.sampling import sample_feeds
from shardwright.engine.stage import Build, Partitions, StageProgress, name_missing
from shardwright.executors import Task


def pieces(
    build: Build,
    snapshot: Snapshot,
    partitions: Partitions = None,
    tally: StageProgress | None = None,
    audit: bool = False,
) -> StageProgress:
    """Build the pieces that the cache lacks. With `audit`, those it has are checked by content first."""
    tally = tally or StageProgress()
    wanted = {number: snapshot.pieces[number] for number in tally.start(len(snapshot.pieces), partitions)}
    missing = {} if not audit and results.finished(build, snapshot) else _missing(build, wanted, audit or build.repair)
    tally.reuse(wanted.keys() - missing.keys())
    feeder = Feeder(build.prepared, snapshot)
    sampled = {unit.input for piece in missing.values() for unit in piece.units if unit.file is None}
    samples = {number: _stage_sample(build, snapshot, number, feeder) for number in sorted(sampled)}

    def feed(unit: Unit) -> Feed:
        return samples[unit.input](unit) if unit.file is None else feeder.feed(unit)

    _build(build, snapshot, build.prepared.pipeline, missing, feed, tally)
    return tally


def missing_pieces(cache: Cache, wanted: dict[int, Piece]) -> dict[int, Piece]:
    present = set(cache.pieces.children())
    return {n: piece for n, piece in wanted.items() if not {f"{piece.key}.ledger", f"{piece.key}.blocks"} <= present}


def read_ledgers(build: Build, snapshot: Snapshot, staged: Sequence[Piece], units: Sequence[Unit]) -> Ledgers:
    loaded = build.fetch_all(lambda piece: Ledger.load(build.prepared.cache, piece.key), staged)
    if lost := [number for number, ledger in enumerate(loaded) if ledger is None]:
        raise DamagedCache(name_missing(lost, lambda number: name_piece(snapshot, number, staged[number]), "pieces"))
    return Ledgers.of_ledgers(units, snapshot.files, [ledger for ledger in loaded if ledger])


def name_piece(snapshot: Snapshot, number: int, piece: Piece) -> str:
    unit = piece.units[0]
    start = f"the sample of inputs[{unit.input}]" if unit.file is None else snapshot.files[unit.file].shown
    more = f" and {len(piece.units) - 1} more" if len(piece.units) > 1 else ""
    return f"piece {number} ({start}{f' from row {unit.first_row + 1}' if unit.first_row else ''}{more})"


def _missing(build: Build, wanted: dict[int, Piece], audit: bool) -> dict[int, Piece]:
    if not audit:
        return missing_pieces(build.prepared.cache, wanted)
    tasks = (Task(f"checking piece {number}", (number, piece.key)) for number, piece in wanted.items())
    whole = dict(build.run("checking", _check_piece, build.prepared.cache, tasks, len(wanted), "pieces"))
    return {number: piece for number, piece in wanted.items() if not whole[number]}


def _build(
    build: Build,
    snapshot: Snapshot,
    pipeline: Pipeline,
    missing: dict[int, Piece],
    feed: Callable[[Unit], Feed],
    tally: StageProgress,
) -> None:
    sizes = {number: sum(unit.expected_rows for unit in piece.units) for number, piece in missing.items()}
    tasks = (
        Task(name_piece(snapshot, n, piece), (n, piece.key, [(unit.key, feed(unit)) for unit in piece.units]), sizes[n])
        for n, piece in missing.items()
    )
    known = all(unit.rows is not None for piece in missing.values() for unit in piece.units)
    unit = "records" if known else "records (estimated)"
    for number in build.run("pieces", _build_piece, (pipeline, build.prepared.cache), tasks, sum(sizes.values()), unit):
        tally.build([number])


def _stage_sample(build: Build, snapshot: Snapshot, number: int, feeder: Feeder) -> Callable[[Unit], Feed]:
    """Stage an input's chosen records raw. Returns the maker of the feeds that gather them in order."""
    prepared, sample = build.prepared, snapshot.samples[number]
    no_steps = Pipeline([[] for _ in prepared.recipe.inputs], prepared.recipe.seed, prepared.pipeline.skip_bad_records)
    raw = _missing(build, dict(enumerate(sample.pieces)), audit=True)
    _build(build, snapshot, no_steps, raw, feeder.feed, StageProgress())
    ledgers = read_ledgers(build, snapshot, sample.pieces, sample.units)
    return sample_feeds(build, snapshot, number, ledgers, feeder)


def _build_piece(shared: tuple[Pipeline, Cache], task: tuple[int, str, list[tuple[str, Feed]]]) -> int:
    number, key, feeds = task
    staging.build_piece(*shared, key, feeds)
    return number


def _check_piece(cache: Cache, task: tuple[int, str]) -> tuple[int, bool]:
    number, key = task
    return number, staging.is_whole(cache, key)
