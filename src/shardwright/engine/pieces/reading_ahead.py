"""Reading a large file once, for a step whose records each need all of it.

Every worker that builds one of the file's pieces would read the whole file, and take it through the earlier steps.
So before the pieces, each part is one task, which stores what `Operation.read_ahead` makes of it. This only saves
work: where a result is missing, the step reads the file itself.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shardwright.engine.cache import stored_values
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.checkpoints import DamagedCheckpoint
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.inputs.snapshot import Piece, Snapshot
from shardwright.engine.pieces.readers import FileReaders, PartReader
from shardwright.engine.pieces.running import ChainRun
from shardwright.engine.pieces.scope import FileLabel
from shardwright.engine.pieces.step_run import Runner
from shardwright.engine.stage import Build
from shardwright.executors import Task


class _PartTask(NamedTuple):
    file: int
    label: FileLabel
    reader: PartReader
    whole_file: Sequence[PartReader]
    """For a still earlier step that needs it."""
    stored_as: str


@contextmanager
def read_ahead(
    build: Build, snapshot: Snapshot, runners: Sequence[Runner], missing: Mapping[int, Piece]
) -> Iterator[dict[int, list[StoredBlock]]]:
    """The results for each part, by the number of their file. They last until the block ends."""
    cache, readers = build.prepared.cache, FileReaders(build.prepared, snapshot)
    whole = {file: readers.of_whole_file(file) for file in _worth_reading(build, missing)}
    if not whole:
        yield {}
        return
    # No other build can find this folder, so nothing in it can be stale. Publishing removes what a kill leaves.
    folder = f"{cache.scattered_for(snapshot.id)}/ahead-{os.urandom(16).hex()}"

    def task(file: int, reader: PartReader) -> Task:
        part, label = reader.part, FileLabel(snapshot.files[file].name, snapshot.files[file].shown)
        chain = build.prepared.chains[part.input]
        for_earlier = whole[file] if chain.reads_whole_file(chain.depth_read_ahead()) else ()
        argument = _PartTask(file, label, reader, for_earlier, f"{folder}/{file}-{part.number}")
        return Task(f"reading {label.shown} from row {part.first_row + 1}", argument, part.expected_rows)

    tasks = [task(file, reader) for file, own in whole.items() for reader in own]
    try:
        done = dict(build.run("reading ahead", _read_part, runners, tasks, sum(each.size for each in tasks), "records"))
        found = {file: [done[file, reader.part.number] for reader in own] for file, own in whole.items()}
        yield {file: list(filter(None, own)) for file, own in found.items() if all(own)}
    finally:
        with suppress(OSError):  # a second try at a task may be writing there
            (cache.root / folder).remove()


def _worth_reading(build: Build, missing: Mapping[int, Piece]) -> list[int]:
    """The files that several workers would each read."""
    inputs = {chain.input for chain in build.prepared.chains if chain.depth_read_ahead() is not None}
    if not inputs or build.executor.workers == 1 or not build.prepared.recipe.run.keep_pieces:
        return []
    parts = Counter(part.file for piece in missing.values() if piece.input in inputs for part in piece.parts)
    return [file for file, count in parts.items() if file is not None and count > 1]


def _read_part(runners: Sequence[Runner], task: _PartTask) -> tuple[tuple[int, int], StoredBlock | None]:
    part, stored = task.reader.part, None
    runner = runners[part.input]
    depth = runner.chain.depth_read_ahead()
    assert depth is not None
    read = runner.chain.steps[depth].operation.read_ahead
    assert read
    run = ChainRun(runner, {task.file: task.label}, {task.file: task.whole_file})
    with suppress(DamagedCheckpoint):
        value = read(run.results([task.reader], [StepCounts() for _ in range(depth + 1)]))
        stored = stored_values.save(runner.cache.root, task.stored_as, value)
    return (task.file, part.number), stored
