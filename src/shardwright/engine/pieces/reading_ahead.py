"""Reading a large file once, for a step whose records each need all of it.

Every worker that builds one of the file's pieces would read the whole file, and take it through the earlier steps.
So before the pieces, each part is one task, which stores the step's summary of it. This only saves work: a piece
summarizes the parts that have none, and so meets any bad record just as it would on one worker.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import NamedTuple

from shardwright.core.errors import ShardwrightError
from shardwright.core.usercode import HoldsUserCode
from shardwright.engine.cache import stored_values
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.inputs import reruns
from shardwright.engine.inputs.snapshot import Piece, Snapshot
from shardwright.engine.pieces.readers import FileReaders, PartReader
from shardwright.engine.pieces.running import ChainRun, PartSummaries
from shardwright.engine.pieces.scope import FileLabel
from shardwright.engine.pieces.step_run import Runner
from shardwright.engine.stage import Build
from shardwright.executors import Task


class _PartTask(NamedTuple):
    file: int
    label: FileLabel
    reader: PartReader
    folder: str


@contextmanager
def read_ahead(
    build: Build, snapshot: Snapshot, runners: Sequence[Runner], missing: Mapping[int, Piece]
) -> Iterator[PartSummaries]:
    """The summaries that these pieces need. They are stored until the block ends."""
    if not (files := _needed_by_several(build, missing)):
        yield {}
        return
    cache, readers = build.prepared.cache, FileReaders(build.prepared, snapshot)
    # Each run has a folder of its own, which it may remove. Publishing removes those that a kill has left.
    folder = f"{cache.scattered_for(snapshot.id)}/ahead-{os.urandom(16).hex()}"

    def task(file: int, reader: PartReader) -> Task:
        label = FileLabel.of(snapshot.files[file])
        name = f"the part of {label.shown} from row {reader.part.first_row + 1}"
        return Task(name, _PartTask(file, label, reader, folder), reader.part.expected_rows)

    tasks = [task(file, reader) for file in files for reader in readers.of_whole_file(file)]
    total, has_failed = sum(each.size for each in tasks), False
    summaries: dict[int, dict[int, StoredBlock]] = {file: {} for file in files}
    try:
        # After a failure the pieces start at once, so that a bad record is reported soon.
        until_failure = takewhile(lambda _: not has_failed, tasks)
        for file, part, stored in build.run("reading ahead", _summarize, runners, until_failure, total, "records"):
            if stored:
                summaries[file][part] = stored
            else:
                has_failed = True
        yield summaries
    finally:
        with suppress(OSError):  # a second try at a task may be writing there
            (cache.root / folder).remove()


def _needed_by_several(build: Build, missing: Mapping[int, Piece]) -> list[int]:
    """The files of which the step must run on more than one part."""
    chains = build.prepared.chains
    depths = {chain.input: found[0] for chain in chains if (found := chain.pool_by_parts())}
    if not depths or build.executor.workers == 1 or not build.prepared.recipe.run.keep_pieces:
        return []
    checkpoints, parts = set(build.prepared.cache.checkpoints.children()), Counter[int | None]()
    for piece in (each for each in missing.values() if each.input in depths):
        chain = chains[piece.input]
        for depth, _, own in reruns.to_run(chain, piece.parts, len(chain.steps), checkpoints):
            parts.update(part.file for part in own if depth == depths[piece.input])
    return [file for file, count in parts.items() if file is not None and count > 1]


def _summarize(runners: Sequence[Runner], task: _PartTask) -> tuple[int, int, StoredBlock | None]:
    part, stored = task.reader.part, None
    runner = runners[part.input]
    found = runner.chain.pool_by_parts()
    assert found
    depth, pool = found
    with suppress(ShardwrightError, HoldsUserCode):
        batches = ChainRun(runner, {task.file: task.label}, {}).after_steps([task.reader], depth - 1)
        name = f"{task.folder}/{task.file}-{part.number}"
        stored = stored_values.save(runner.cache.root, name, pool.summarize(batches, True))
    return task.file, part.number, stored
