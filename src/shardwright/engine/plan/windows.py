"""Storing the final order in windows, so that a chunk's task reads only its own rows."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from shardwright.core.records.offsets import Numbers, run_edges, under_ceiling
from shardwright.engine.cache.gathering import block_and_row
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import (
    Loadable,
    Mapped,
    Rows,
    TaskStore,
    columns_of,
    rows_of,
    stacked,
    total_rows,
)
from shardwright.engine.plan.cutting import Cut
from shardwright.engine.plan.model import Window, row_edges
from shardwright.engine.plan.order import FinalOrder


class _Storing(NamedTuple):
    windows: Sequence[tuple[range, range]]
    """Each one's rows, and the numbers of the partitions that hold them."""
    partitions: Mapping[int, tuple[int, Loadable]]
    """Each with its first row."""

    @property
    def rows(self) -> int:
        return total_rows(partition for _, partition in self.partitions.values())


def divide(order: FinalOrder, cuts: Iterable[Cut], most_bytes: int) -> tuple[list[range], dict[Cut, range]]:
    """The rows of each window, and the windows of each cut. Small chunks share one, and a large chunk has several.

    A document that is cut across two chunks may be in two windows.
    """
    windows: list[range] = []
    owned = {}
    for cut in sorted(cuts, key=lambda each: (each.start, each.stop)):
        last = windows[-1] if windows else None
        if (
            last
            and cut.start >= last.start
            and (cut.stop <= last.stop or order.weights[cut.stop] - order.weights[last.start] <= most_bytes)
        ):
            windows[-1] = range(last.start, max(cut.stop, last.stop))
            first = len(windows) - 1
        else:
            first = len(windows)
            windows += [
                range(*each) for each in pairwise(under_ceiling(order.weights, most_bytes, cut.start, cut.stop))
            ]
        owned[cut] = range(first, len(windows))
    return windows, owned


def store(space: Workspace, order: FinalOrder, windows: Sequence[range], with_blocks: bool, into: str) -> list[Window]:
    """A task stores the windows that start in one partition."""
    tasks = []
    for _, group in groupby(((rows, order.holding(rows)) for rows in windows), lambda each: each[1].start):
        own = list(group)
        tasks.append(_Storing(own, {n: (order.starts[n], order.partitions[n]) for _, numbers in own for n in numbers}))
    stored = space.map("plan", partial(_store, with_blocks), tasks, [task.rows for task in tasks], into)
    return [window for own in stored for window in own]


def wanted(windows: Sequence[Window]) -> list[Loadable]:
    """For `scatter`, with a bucket for each window."""
    return [Mapped(window.segments, partial(_wanted, number)) for number, window in enumerate(windows)]


def _wanted(bucket: int, segments: Rows) -> Rows:
    """A document that is packed into many rows of one window is written there once."""
    addresses = np.sort(segments["address"])
    addresses = addresses[run_edges(addresses)[:-1]]
    return rows_of(address=addresses, bucket=np.full(len(addresses), bucket, np.int32))


def _store(with_blocks: bool, store: TaskStore, task: _Storing) -> list[Window]:
    @lru_cache(1)
    def loaded(number: int) -> tuple[Rows, Numbers | None]:
        segments = task.partitions[number][1].load(store.cache)
        return segments, row_edges(segments)

    def share(rows: range, number: int) -> Rows:
        (segments, edges), first = loaded(number), task.partitions[number][0]
        start, stop = max(rows.start - first, 0), rows.stop - first
        own = segments[start:stop] if edges is None else segments[edges[start] : edges[min(stop, len(edges) - 1)]]
        return rows_of(**columns_of(own, "id"))

    stored = []
    for rows, numbers in task.windows:
        own = stacked([share(rows, number) for number in numbers])
        blocks = np.flatnonzero(np.bincount(block_and_row(own["address"])[0])) if with_blocks else None
        stored.append(Window(rows.start, rows.stop, store.save(own), blocks))
    return stored
