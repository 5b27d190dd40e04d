"""Working on a number for every record, when no process can hold them all.

The work is a series of passes. A pass is one task for each partition of the rows, and what a task saves is
stored under the pass's number and its own, so a build that was killed goes on where it stopped. A pass over
fewer rows than one partition holds runs in this process, and stores nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from shardwright.core.records.offsets import runs_of
from shardwright.engine.cache import Cache, DamagedCache, checksummed
from shardwright.engine.partitions.rows import Joined, Loadable, TaskStore
from shardwright.engine.stage import Build
from shardwright.executors import Task

Item = TypeVar("Item")
Result = TypeVar("Result")

ROW_BYTES = 32
"""About what one row of numbers takes."""


def partition_rows(build: Build) -> int:
    return build.window_bytes // ROW_BYTES


class Workspace:
    """A folder in the cache. Its name must cover all that decides the passes, since their results are reused.

    They are found by number, so the name must cover the release too.
    """

    def __init__(self, build: Build, folder: str) -> None:
        self.build, self.folder = build, folder
        self.partition_rows = partition_rows(build)
        self.has_files = False
        self._passes = 0

    @contextmanager
    def rows_of_size(self, row_bytes: int) -> Iterator[None]:
        """For passes over rows that are wider than `ROW_BYTES`, of which a partition holds fewer."""
        usual = self.partition_rows
        self.partition_rows = max(usual * ROW_BYTES // max(row_bytes, ROW_BYTES), 1)
        try:
            yield
        finally:
            self.partition_rows = usual

    def map(
        self,
        label: str,
        function: Callable[[TaskStore, Item], Result],
        items: Sequence[Item],
        rows: Sequence[int],
        into: str | None = None,
    ) -> list[Result]:
        """One pass. `rows` says how many each item's task handles. Rows saved `into` another folder outlive this."""
        if sum(rows) <= self.partition_rows:
            return [function(TaskStore(self.build.cache), item) for item in items]
        return self.run(label, function, items, rows, into)

    def each(self, label: str, function: Callable[[TaskStore, Any], Result], sources: Sequence[Any]) -> list[Result]:
        """`map`, over items that know their `rows`."""
        return self.map(label, function, sources, [each.rows for each in sources])

    def run(
        self,
        label: str,
        function: Callable[[TaskStore, Item], Result],
        items: Sequence[Item],
        rows: Sequence[int],
        into: str | None = None,
    ) -> list[Result]:
        """`map`, on the executor however few the rows are."""
        self.has_files, self._passes = True, self._passes + 1
        tasks = (
            Task(f"{label}, partition {number}", (number, item), size)
            for number, (item, size) in enumerate(zip(items, rows, strict=True))
        )
        shared = self.build.prepared.cache, function, self.folder, into or self.folder, self._passes
        done = dict(self.build.run(label, _perform, shared, tasks, sum(rows), "records"))
        return [done[number] for number in range(len(items))]

    @contextmanager
    def keeping_last(self) -> Iterator[None]:
        """For passes of which only the last one's rows are needed afterwards. The others' room is freed."""
        first = self._passes + 1
        yield
        for which in range(first, self._passes):
            with suppress(OSError):  # a slower run may be writing there
                (self.build.prepared.cache.root / f"{self.folder}/{which}").remove()

    def joined(self, sources: Sequence[Loadable]) -> list[Loadable]:
        """The same rows, with small neighbours joined into partitions that are worth a task."""
        present = [each for each in sources if each.rows]
        return [Joined(present[run]) for run in runs_of([each.rows for each in present], self.partition_rows)]

    def remove(self) -> None:
        if self.has_files:
            (self.build.prepared.cache.root / self.folder).remove()


def _perform(
    shared: tuple[Cache, Callable[[TaskStore, Item], Result], str, str, int], task: tuple[int, Item]
) -> tuple[int, Result]:
    (cache, function, folder, into, which), (number, item) = shared, task
    place = cache.root / f"{folder}/{which}-{number}"
    if done := checksummed.read_object(place):
        return done
    try:
        with TaskStore(cache, f"{into}/{which}/{number}.blocks") as store:
            done = number, function(store, item)
    except (DamagedCache, FileNotFoundError):
        # Dagster's runs share a workspace. A faster one may have done this task, and then freed the files it needs.
        if done := checksummed.read_object(place):
            return done
        raise
    checksummed.write_object(place, done)
    return done
