"""What the five stages work with."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from shardwright.errors import storage_errors
from shardwright.executors import Executor, Task, open_executor
from shardwright.job import Job
from shardwright.progress import Progress, for_standard_error
from shardwright.recipe import Recipe
from shardwright.snapshots.model import Snapshot
from shardwright.storage import LocalPath, lease

T = TypeVar("T")

PARTITIONS = 16
"""Piece or chunk `i` belongs to partition `i % PARTITIONS`."""


@dataclass(frozen=True)
class Builder:
    job: Job
    executor: Executor
    progress: Progress
    repair: bool = False
    """Check by content what would be checked by size."""

    def run(
        self, stage: str, function: Callable[[Any, Any], T], shared: Any, tasks: Iterable[Task], total: int, unit: str
    ) -> Iterator[T]:
        """`Executor.run`, with progress shown."""
        with self.progress.stage(stage, total, unit) as advance:
            yield from self.executor.run(function, shared, tasks, advance)

    def turn(self, snapshot: Snapshot | None) -> AbstractContextManager[None]:
        """Of many processes with the same work, one does it. The others wait here, and then find it done."""
        appending = self.job.recipe.output.mode == "append"
        place = self.job.destination.lease("append" if snapshot is None or appending else snapshot.id)
        return lease.hold(place, lambda: self.progress.note("another process is building this output: waiting for it"))

    @property
    def window_bytes(self) -> int:
        """How much a worker gathers at once. It holds up to three copies, beside what it needs anyway."""
        memory = self.job.recipe.run.memory
        return min(max(memory // self.executor.workers // 10, 1 << 14), 256 << 20) if memory else 32 << 20

    def fetch_all(self, fetch: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Many small reads of the cache, overlapped where each is a round trip."""
        if isinstance(self.job.cache.root, LocalPath):
            return [fetch(item) for item in items]
        with ThreadPoolExecutor(16) as threads:
            return list(threads.map(fetch, items))


@contextmanager
def open_builder(
    recipe: Recipe | str | os.PathLike[str],
    *,
    executor: Executor | None = None,
    progress: Progress | None = None,
    repair: bool = False,
    read_only: bool = False,
) -> Iterator[Builder]:
    """Prepare a recipe for running stages. Unless `read_only`, `gc` keeps away until the block ends."""
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.from_file(recipe)
    with storage_errors(), ExitStack() as stack:
        # First, since a recipe's modules and an object store's client may start threads, which rule out a fork.
        executor = executor or stack.enter_context(open_executor(recipe.run))
        job = Job.prepare(recipe)
        job.destination.check_ours()
        progress = progress or for_standard_error()
        if not read_only:
            stack.enter_context(job.destination.building())
        yield Builder(job, executor, progress, repair)
