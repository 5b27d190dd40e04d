"""What the five stages work with."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from shardwright.core.errors import RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.progress import Progress, listed
from shardwright.core.records.offsets import runs_of
from shardwright.core.storage.memory import Memory
from shardwright.engine.cache import Cache
from shardwright.engine.chain import BoundStep
from shardwright.engine.prepared import PreparedRecipe
from shardwright.executors import Executor, Pending, Task

T = TypeVar("T")

ASSET_PARTITIONS = 16
"""Piece or chunk `i` belongs to partition `i % ASSET_PARTITIONS`."""

AssetPartitions = Collection[int] | None
"""None is all of them."""


def is_whole(partitions: AssetPartitions) -> bool:
    return partitions is None or len(partitions) == ASSET_PARTITIONS


@frozen
class Build:
    prepared: PreparedRecipe
    executor: Executor
    progress: Progress
    repair: bool = False
    """Check by content what would be checked by size."""
    written: Memory = field(default_factory=Memory)
    """The plan, ledgers and receipts that this build has put on an object store, so that it need not fetch them."""
    early_pieces: set[str] = field(default_factory=set)
    """The keys of the pieces that this build made while it hashed the inputs."""
    early_chunks: set[str] = field(default_factory=set)
    """The keys of the chunks that this build wrote among its pieces."""
    piece_warnings: set[str] = field(default_factory=set)
    """The warnings from pieces that this build has shown. Many pieces may have the same."""

    @property
    def cache(self) -> Cache:
        return self.prepared.cache.remembering(self.written)

    @property
    def cache_as_seen(self) -> Cache:
        """For what only saves work, so that an answer from the start of the build is good enough."""
        return self.prepared.cache.remembering(self.prepared.destination.memory)

    def run(
        self,
        stage: str,
        function: Callable[[Any, Any], T | Pending[T]],
        shared: Any,
        tasks: Iterable[Task | None],
        total: int,
        unit: str,
    ) -> Iterator[T]:
        """`Executor.run`, with progress shown."""
        with self.progress.stage(stage, total, unit) as advance:
            yield from self.executor.run(function, shared, tasks, advance)

    def gpu_pool(self, step: BoundStep) -> Executor:
        try:
            return self.executor.gpu_pool(step.gpus)
        except RecipeError as error:
            raise RecipeError(*error.at(f"step {step.name}")) from None

    def check_gpus(self, will_run: Callable[[BoundStep], bool]) -> None:
        """A step whose results are all kept needs no GPU."""
        steps = {step.gpus: step for chain in self.prepared.chains for step in chain.gpu_steps() if will_run(step)}
        for step in steps.values():
            self.gpu_pool(step).close()

    def turn(self, work: str) -> AbstractContextManager[None]:
        """Of many processes with the same work, one does it. The others wait here, and then find it done."""

        def on_wait() -> None:
            self.progress.note("another process is building this output: waiting for it")
            self.prepared.destination.memory.forget()

        return self.prepared.destination.turn(work, on_wait)

    @cached_property
    def window_bytes(self) -> int:
        """How much a worker gathers at once. It holds up to three copies, beside what it needs anyway.

        It decides the plan's partitions too, so it must not change when a cluster grows.
        """
        memory = self.prepared.recipe.run.memory
        return min(max(memory // self.executor.workers // 10, 1 << 14), 256 << 20) if memory else 32 << 20

    def in_groups(self, items: Sequence[T], sizes: Sequence[int]) -> Iterator[list[T]]:
        return in_groups(items, sizes, self.window_bytes, self.executor.workers)

    def fetch_all(self, fetch: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return fetch_all(self.prepared.cache, fetch, items)


@dataclass
class StageProgress:
    """Pieces or chunks by number. It fills as work finishes, so it is still true after a failure."""

    wanted: set[int] = field(default_factory=set)
    built: set[int] = field(default_factory=set)
    reused: set[int] = field(default_factory=set)
    started: bool = False

    def start(self, total: int, partitions: AssetPartitions) -> list[int]:
        self.wanted = {
            number for number in range(total) if partitions is None or number % ASSET_PARTITIONS in partitions
        }
        self.built &= self.wanted  # a new plan may have fewer chunks
        self.started = True
        return sorted(self.wanted)

    def reuse(self, numbers: Iterable[int]) -> None:
        self.reused |= set(numbers) - self.built

    def build(self, numbers: Collection[int]) -> None:
        self.built.update(numbers)
        self.reused.difference_update(numbers)

    def is_done(self, partition: int) -> bool:
        unfinished = self.wanted - self.built - self.reused
        return self.started and all(number % ASSET_PARTITIONS != partition for number in unfinished)


def fetch_all(cache: Cache, fetch: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Many small reads of the cache, overlapped where each is a round trip."""
    if cache.root.is_local:
        return [fetch(item) for item in items]
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(fetch, items))


def in_groups(items: Sequence[T], sizes: Sequence[int], most_bytes: int, workers: int) -> Iterator[list[T]]:
    """Neighbours share a task, so that tiny ones are not all overhead, while every worker still gets several."""
    most = min(max(len(items) // (4 * workers), 1), 256)
    for run in runs_of(sizes, most_bytes):
        yield from (list(items[first : min(first + most, run.stop)]) for first in range(run.start, run.stop, most))


def name_missing(numbers: list[int], name: Callable[[int], str], what: str) -> str:
    partitions = ", ".join(f"{each:02d}" for each in sorted({number % ASSET_PARTITIONS for number in numbers}))
    return f"{what} missing: {listed(list(map(name, numbers)), 16)}. Materialize `{what}` partitions {partitions} first"
