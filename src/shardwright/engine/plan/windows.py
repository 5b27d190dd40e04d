"""Storing the final order in windows, so that a chunk's task reads only its own rows."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwright.core.records.arrays import under_ceiling
from shardwright.engine.cache.gathering import block_and_row
from shardwright.engine.partitions import Workspace, runs_of
from shardwright.engine.partitions.rows import Joined, Loadable, Mapped, Rows, TaskStore, columns_of, rows_of
from shardwright.engine.partitions.sorting import run_edges
from shardwright.engine.plan.cutting import Cut
from shardwright.engine.plan.model import Window, row_edges
from shardwright.engine.plan.order import FinalOrder


class _Storing(NamedTuple):
    partitions: Sequence[Loadable]
    first_row: int
    windows: Sequence[range]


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
    tasks = []
    for run in runs_of(list(map(len, windows)), space.partition_rows):
        own = windows[run]
        tasks.append(_Storing(*order.holding(min(each.start for each in own), max(each.stop for each in own)), own))
    sizes = [Joined(task.partitions).rows for task in tasks]
    return [each for own in space.map("plan", partial(_store, with_blocks), tasks, sizes, into) for each in own]


def wanted(windows: Sequence[Window]) -> list[Loadable]:
    """For `scatter`, with a bucket for each window."""
    return [Mapped(window.segments, partial(_wanted, number)) for number, window in enumerate(windows)]


def _wanted(bucket: int, segments: Rows) -> Rows:
    """A document that is packed into many rows of one window is written there once."""
    addresses = np.sort(segments["address"])
    addresses = addresses[run_edges(addresses)[:-1]]
    return rows_of(address=addresses, bucket=np.full(len(addresses), bucket, np.int32))


def _store(with_blocks: bool, store: TaskStore, task: _Storing) -> list[Window]:
    segments = rows_of(**columns_of(Joined(task.partitions).load(store.cache), "id"))
    edges, stored = row_edges(segments), []
    for rows in task.windows:
        start, stop = rows.start - task.first_row, rows.stop - task.first_row
        own = segments[start:stop] if edges is None else segments[edges[start] : edges[stop]]
        blocks = np.flatnonzero(np.bincount(block_and_row(own["address"])[0])) if with_blocks else None
        stored.append(Window(rows.start, rows.stop, store.save(own), blocks))
    return stored
