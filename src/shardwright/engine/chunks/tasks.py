"""The tasks that write a plan's chunks."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

from shardwright.core.storage.memory import Memory
from shardwright.engine.cache.receipts import Receipt
from shardwright.engine.chunks.writing import ChunksTask, ChunkWriter
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.plan import scattered, shapes_of
from shardwright.engine.plan.model import Plan, PlannedChunk
from shardwright.engine.scattering import direct_bytes
from shardwright.engine.stage import Build
from shardwright.executors import Pending, Task

Written = tuple[list[int], Memory]
"""The numbers of some chunks, and their receipts."""


def name_chunk(chunk: PlannedChunk) -> str:
    return f"chunk {chunk.index} of {chunk.split}"


def writer_of(build: Build, snapshot: Snapshot, plan: Plan) -> ChunkWriter:
    prepared, recipe = build.prepared, build.prepared.recipe
    gathers_widely = not (prepared.keeps_input_order or plan.scatters)
    keep_bytes = max(direct_bytes(build) if gathers_widely else 0, 2 * build.window_bytes)
    return ChunkWriter(prepared.cache, prepared.format, shapes_of(build, snapshot, plan), recipe.pack, keep_bytes)


def tasks_for(build: Build, snapshot: Snapshot, plan: Plan, numbers: list[int]) -> Iterator[Task]:
    """For `write_chunks`. Records are scattered at once, but each task is made only when its turn comes."""
    regrouped = scattered(build, snapshot, plan) if plan.scatters else None

    def task(group: list[int]) -> Task:
        own = [plan.chunks[number] for number in group]
        rows = min(chunk.start for chunk in own), max(chunk.stop for chunk in own)
        used = dict.fromkeys(number for chunk in own for number in chunk.windows)
        windows = {number: plan.windows[number].narrowed(*rows) for number in used}
        staged = (window.blocks.tolist() for window in windows.values() if window.blocks is not None)
        blocks = {number: plan.blocks[number] for number in set(chain.from_iterable(staged))}
        argument = ChunksTask(
            own, windows, blocks, {number: regrouped[number] for number in windows} if regrouped else {}
        )
        name = name_chunk(own[0]) + (f" and {len(group) - 1} more" if len(group) > 1 else "")
        return Task(name, (group, argument), sum(chunk.spec.rows for chunk in own))

    return map(task, build.in_groups(numbers, [plan.chunks[number].size for number in numbers]))


def write_chunks(writer: ChunkWriter, task: tuple[list[int], ChunksTask]) -> Pending[Written]:
    """The worker need not wait for the last chunk to be stored. A large chunk is always alone in its task."""
    (numbers, own), receipts = task, Memory()
    cache = writer.cache.remembering(receipts)

    def save(chunk: PlannedChunk, receipt: Receipt) -> Written:
        receipt.save(cache, chunk.key)
        return numbers, receipts

    written = writer.write(own)
    for chunk in own.chunks[:-1]:
        save(chunk, next(written).finish())
    return next(written).then(partial(save, own.chunks[-1]))
