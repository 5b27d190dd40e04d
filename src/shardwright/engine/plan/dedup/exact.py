"""Exact duplicates: records whose field has the same 128-bit hash."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shardwright.core import ids
from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import Numbers
from shardwright.engine.cache import Cache
from shardwright.engine.partitions import sorting
from shardwright.engine.partitions.rows import Joined, Loadable, Partition, Rows, TaskStore, rows_of
from shardwright.engine.plan.dedup.base import Rule
from shardwright.engine.plan.dedup.earlier import EarlierRows
from shardwright.engine.plan.ledgers import Stretch, first_addresses


class Exact(Rule):
    suffix = ".keys"
    stored = np.dtype([("high", "<u8"), ("low", "<u8")])
    remembers_removed = False

    def duplicates(self, stretches: Sequence[Stretch], published: Sequence[EarlierRows]) -> list[Partition]:
        space, column = self.space, f"key:{self.options.field}"
        sources: list[Loadable] = [part for each in published for part in each.divided(space.partition_rows)]
        sources += [_Candidates(each, column) for each in stretches]
        with space.keeping_last():
            beaten = space.each("dedup", _beaten, sorting.spread(space, "dedup", sources, "high", sorting.ANY_HASH))
        routed = sorting.route(space, "dedup", beaten, "address", first_addresses(stretches), self.ledgers.end)
        tasks = list(zip(stretches, routed, strict=True))
        return space.map("dedup", partial(_removed, column), tasks, [each.rows for each in stretches])

    def to_store(self, stretches: Sequence[Stretch], into: str) -> list[Partition]:
        keys = partial(_keys, f"key:{self.options.field}")
        return self.space.map("dedup", keys, stretches, [each.rows for each in stretches], into)


@frozen
class _Candidates:
    """The first record of each key in one stretch. However common a key is, no range gets many rows of it."""

    stretch: Stretch
    column: str

    @property
    def rows(self) -> int:
        return self.stretch.rows

    def load(self, cache: Cache) -> Rows:
        address, keys = self.stretch.columns(cache, self.column).values()
        rows = rows_of(address=address, high=keys[:, 0], low=keys[:, 1])
        return rows.compress(first_equals(keys[:, 0], keys[:, 1]) == np.arange(len(rows)))


def first_equals(high: ids.Ids, low: ids.Ids) -> Numbers:
    """For each key, given as its halves, the place of the first that is equal to it."""
    order = sorting.stable_order(high)
    starts = np.ones(len(high), np.bool_)
    starts[1:] = np.diff(high[order]) != 0
    repeats = np.flatnonzero(~starts)
    # Sorting by both halves is many times slower, and only needed when two keys have just one half in common.
    if (low[order[repeats]] != low[order[repeats - 1]]).any():
        order = np.lexsort((low, high))
        starts[1:] |= np.diff(low[order]) != 0
    edges = np.flatnonzero(starts)
    first = np.empty(len(high), np.int64)
    first[order] = np.repeat(order[edges], np.diff(edges, append=len(high)))
    return first


def _beaten(store: TaskStore, candidates: Loadable) -> Partition:
    """The candidates of one range of keys that have an equal in an earlier stretch or append."""
    rows = candidates.load(store.cache)
    address, first = rows["address"], first_equals(rows["high"], rows["low"])
    later = np.flatnonzero((first != np.arange(len(rows))) & (address >= 0))
    return store.save(rows_of(address=address[later], kept=address[first[later]]))


def _removed(column: str, store: TaskStore, task: tuple[Stretch, list[Partition]]) -> Partition:
    stretch, routed = task
    address, keys = stretch.columns(store.cache, column).values()
    stays_for = address.copy()
    if routed:
        beaten = Joined(routed).load(store.cache)
        stays_for[np.searchsorted(address, beaten["address"])] = beaten["kept"]
    kept = stays_for[first_equals(keys[:, 0], keys[:, 1])]
    gone = kept != address
    return store.save(rows_of(address=address[gone], kept=kept[gone]))


def _keys(column: str, store: TaskStore, stretch: Stretch) -> Partition:
    return store.save(rows_of(key=stretch.columns(store.cache, column)[column].astype("<u8")))
