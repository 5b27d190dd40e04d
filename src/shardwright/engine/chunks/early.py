"""Writing chunks while pieces are still being built."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TypeVar

from shardwright.engine.chunks.freeing import StagedPieces
from shardwright.engine.chunks.tasks import Written, tasks_for, write_chunks, writer_of
from shardwright.engine.chunks.writing import ChunksTask, ChunkWriter
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.pieces.errands import Errand, Errands
from shardwright.engine.plan.model import Plan
from shardwright.engine.stage import Build
from shardwright.executors import Pending, Task

T = TypeVar("T")

Tried = tuple[list[str], Written | None]
"""The keys of a task's chunks, with its result unless it failed."""


class EarlyChunks(Errands):
    """Writes the `wanted` chunks of a plan, each as soon as its pieces are there, and then frees those.

    The pieces of the `unfinished` ones stay: those will get more records, or someone else is writing them.
    """

    def __init__(
        self, build: Build, snapshot: Snapshot, plan: Plan, wanted: Collection[int], unfinished: Collection[int] = ()
    ) -> None:
        self.planned_at = time.monotonic()
        self._build, self._snapshot, self._plan = build, snapshot, plan
        self._writer, self._pieces = writer_of(build, snapshot, plan), StagedPieces(build, snapshot)
        self._needs = self._pieces.needs(plan, [*wanted, *unfinished])
        self._users = Counter(piece for own in self._needs.values() for piece in own)
        self._waiting: dict[int, list[int]] = defaultdict(list)
        """By a piece that they lack."""
        self._due: list[int] = []
        self._running: list[list[str]] = []
        self._look_at(wanted)
        self._free(self._pieces.present)

    @property
    def under_way(self) -> set[str]:
        """The keys of the chunks that are being written, or are about to be."""
        return set(self._keys(self._due)).union(*self._running)

    def on_built(self, piece: int, size: int) -> None:
        self._pieces.present.add(piece)
        self._look_at(self._waiting.pop(piece, []))

    def ready(self) -> Iterator[Task]:
        due, self._due = self._due, []
        # All at once, so that `under_way` is true while the caller takes them one by one.
        return iter([self._errand(task) for task in tasks_for(self._build, self._snapshot, self._plan, due)])

    def _errand(self, task: Task) -> Task:
        self._running.append(keys := self._keys(task.argument[0]))
        return Task(task.name, Errand(partial(_try_to_write, self._writer, keys, task.argument)), 0, may_be_long=True)

    def on_done(self, tried: Tried) -> None:
        """The tasks of other plans are passed over."""
        keys, result = tried
        if keys not in self._running:
            return
        self._running.remove(keys)
        if result:
            self._build.early_chunks.update(keys)
            self._build.written.learn(result[1])
            for chunk in result[0]:
                self._users.subtract(self._needs[chunk])
                self._free(self._needs[chunk])

    def _keys(self, chunks: Collection[int]) -> list[str]:
        return [self._plan.chunks[number].key for number in chunks]

    def _look_at(self, chunks: Collection[int]) -> None:
        for chunk in chunks:
            lacking = self._needs[chunk] - self._pieces.present
            (self._waiting[max(lacking)] if lacking else self._due).append(chunk)

    def _free(self, pieces: Collection[int]) -> None:
        self._pieces.free([piece for piece in pieces if not self._users[piece]])


def _try_to_write(writer: ChunkWriter, keys: list[str], task: tuple[list[int], ChunksTask]) -> Tried | Pending[Tried]:
    written = _attempted(partial(write_chunks, writer, task))
    tried = Pending(lambda: (keys, _attempted(written.finish) if written else None))
    # No upload may run beside the next piece, whose steps might change the AWS settings and so redirect it.
    return tried if writer.cache.root.is_local else tried.finish()


def _attempted(work: Callable[[], T]) -> T | None:
    try:
        return work()
    except Exception:  # if the final plan has this chunk too, its own stage says what is wrong
        return None
