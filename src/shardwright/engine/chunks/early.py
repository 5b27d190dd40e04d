"""Writing chunks while pieces are still being built."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial

from shardwright.engine.chunks.freeing import StagedPieces
from shardwright.engine.chunks.tasks import Written, tasks_for, write_chunks, writer_of
from shardwright.engine.chunks.writing import ChunksTask, ChunkWriter
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.pieces.errands import Errand, Errands
from shardwright.engine.plan.model import Plan
from shardwright.engine.stage import Build
from shardwright.executors import Task


class EarlyChunks(Errands):
    """Writes the `wanted` chunks of a plan, each as soon as its pieces are there, and then frees those.

    The `unfinished` ones will get more records, so their pieces stay.
    """

    def __init__(
        self, build: Build, snapshot: Snapshot, plan: Plan, wanted: Collection[int], unfinished: Collection[int] = ()
    ) -> None:
        self._build, self._snapshot, self._plan = build, snapshot, plan
        self._writer, self._pieces = writer_of(build, snapshot, plan), StagedPieces(build, snapshot)
        self._needs = self._pieces.needs(plan, [*wanted, *unfinished])
        self._users = Counter(piece for own in self._needs.values() for piece in own)
        self._waiting: dict[int, list[int]] = defaultdict(list)
        """By a piece that they lack."""
        self._due: list[int] = []
        self._running = 0
        self._look_at(wanted)
        self._free(self._pieces.present)

    @property
    def is_idle(self) -> bool:
        return not (self._due or self._running)

    def on_built(self, piece: int, size: int) -> None:
        self._pieces.present.add(piece)
        self._look_at(self._waiting.pop(piece, []))

    def ready(self) -> Iterator[Task]:
        due, self._due = self._due, []
        tasks = list(tasks_for(self._build, self._snapshot, self._plan, due))
        self._running += len(tasks)
        return (Task(task.name, Errand(partial(_try_to_write, self._writer, task.argument)), 0) for task in tasks)

    def on_done(self, result: Written | None) -> None:
        self._running -= 1
        if result:
            self._build.written.learn(result[1])
            for chunk in result[0]:
                self._build.early_chunks.add(self._plan.chunks[chunk].key)
                self._users.subtract(self._needs[chunk])
                self._free(self._needs[chunk])

    def _look_at(self, chunks: Collection[int]) -> None:
        for chunk in chunks:
            lacking = self._needs[chunk] - self._pieces.present
            (self._waiting[max(lacking)] if lacking else self._due).append(chunk)

    def _free(self, pieces: Collection[int]) -> None:
        self._pieces.free([piece for piece in pieces if not self._users[piece]])


def _try_to_write(writer: ChunkWriter, task: tuple[list[int], ChunksTask]) -> Written | None:
    try:
        return write_chunks(writer, task)
    except Exception:  # if the final plan has this chunk too, its own stage says what is wrong
        return None
