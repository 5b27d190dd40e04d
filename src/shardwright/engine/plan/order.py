"""The output's rows in their final order, with running totals that are loaded a partition at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.engine.partitions import ROW_BYTES, Workspace
from shardwright.engine.partitions.rows import Loadable, Rows, TaskStore
from shardwright.engine.plan.model import per_row, row_edges

Measure = Callable[[Rows], Numbers]
"""Gives an amount for each segment."""


def _size(segments: Rows) -> Numbers:
    return segments["size"].astype(np.int64)


def _tokens(segments: Rows) -> Numbers:
    return segments["tokens"].astype(np.int64)


def _weight(segments: Rows) -> Numbers:
    """What gathering holds for each segment. The plan's own numbers are added, since they can outweigh a record."""
    return _size(segments) + ROW_BYTES


class Offsets:
    """Stands for `offsets_of` a measure of all the rows. It is quick while questions keep moving forward."""

    def __init__(self, order: "FinalOrder", measure: Measure, totals: Sequence[int]) -> None:
        load, bases = order.load, offsets_of(totals).tolist()

        # It names neither this object nor the order. Such a cycle would hold a user's data after the build.
        @lru_cache(2)
        def within(number: int) -> Numbers:
            segments = load(number)
            return bases[number] + offsets_of(per_row(measure(segments), row_edges(segments)))

        self._starts, self._bases, self._within = order.starts, bases, within

    def __getitem__(self, row: int) -> int:
        number = bisect_right(self._starts, row) - 1
        place = row - self._starts[number]
        return int(self._within(number)[place]) if place else self._bases[number]

    def searchsorted(self, value: int, side: Literal["left", "right"]) -> int:
        find = bisect_left if side == "left" else bisect_right
        number = min(max(find(self._bases, value), 1), len(self._bases) - 1) - 1
        return self._starts[number] + int(self._within(number).searchsorted(value, side))


class FinalOrder:
    def __init__(self, space: Workspace, partitions: Sequence[Loadable], has_tokens: bool) -> None:
        """No row may reach over the edge of a partition."""
        self.partitions = joined = space.joined(partitions)
        self.load = lru_cache(2)(lambda number: joined[number].load(space.build.cache))
        totals = np.array(space.each("plan", _totals, self.partitions), np.int64).reshape(-1, 4).T.tolist()
        self.starts: list[int] = offsets_of(totals[0]).tolist()
        """The first row of each partition, and the number of rows."""
        self.sizes, self.weights = Offsets(self, _size, totals[1]), Offsets(self, _weight, totals[2])
        self.tokens = Offsets(self, _tokens, totals[3]) if has_tokens else None

    def __len__(self) -> int:
        return self.starts[-1]

    def holding(self, rows: range) -> range:
        """The numbers of the partitions that hold these rows."""
        return range(bisect_right(self.starts, rows.start) - 1, bisect_left(self.starts, rows.stop))


def _totals(store: TaskStore, source: Loadable) -> list[int]:
    segments = source.load(store.cache)
    edges = row_edges(segments)
    tokens = _tokens(segments).sum() if "tokens" in (segments.dtype.names or ()) else 0
    return [len(segments) if edges is None else len(edges) - 1, _size(segments).sum(), _weight(segments).sum(), tokens]
