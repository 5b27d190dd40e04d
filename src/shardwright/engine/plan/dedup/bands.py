"""Finding similar signatures: those that are equal in a whole band of values share a bucket."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Self

import numpy as np

from shardwright.core import ids
from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import Numbers, run_edges, runs_of
from shardwright.core.text.minhash import HASHES
from shardwright.engine.cache import Cache
from shardwright.engine.partitions.rows import (
    Joined,
    Loadable,
    Partition,
    Rows,
    TaskStore,
    rows_of,
    stacked,
)
from shardwright.engine.partitions.sorting import stable_order
from shardwright.engine.plan.dedup.clusters import unite

_FINEWEB_WIDTH = 8
_FOUND_AT_THRESHOLD = Fraction(95, 100)
_NEIGHBOURS = 16
"""With a threshold, a record is compared with the first of its bucket and with this many before itself. Comparing
all pairs would never end in a bucket of a million."""
_WEIGHTS = ids.child(ids.of_text("bands"), np.arange(HASHES)) | np.uint64(1)


@frozen
class Banding:
    width: int
    """Values in a band."""
    most_differences: int | None
    """Between two sketches that are similar enough. With None, a bucket in common is enough."""

    @classmethod
    def of(cls, near: bool | float) -> Self:
        """For a threshold, the widest bands that still bring nearly all pairs at it together."""
        if near is True:
            return cls(_FINEWEB_WIDTH, None)
        threshold, widths = Fraction(str(near)), range(1, HASHES + 1)
        width = max(n for n in widths if 1 - (1 - threshold**n) ** (HASHES // n) >= _FOUND_AT_THRESHOLD)
        # A sketch has four bits of each value, so one in 16 of the values that differ looks equal there.
        return cls(width, math.floor(HASHES * (1 - threshold) * Fraction(15, 16)))

    @property
    def bands(self) -> int:
        return HASHES // self.width

    @property
    def row_bytes(self) -> int:
        return 16 if self.most_differences is None else 16 + HASHES // 2

    def rows(self, signed: Rows) -> Rows:
        """For each record and band: its `bucket`, the record's `address`, and for a threshold its `sketch`."""
        signatures, shape = signed["signature"], (self.bands, self.width)
        weights = _WEIGHTS[: math.prod(shape)].reshape(shape)
        buckets = np.einsum("rbv,bv->rb", signatures[:, : weights.size].reshape(-1, *shape), weights) + weights[:, 0]
        columns = {"address": signed["address"]}
        if self.most_differences is not None:
            columns["sketch"] = (signatures[:, ::2] >> 12 << 4 | signatures[:, 1::2] >> 12).astype(np.uint8).view("<u8")
        return rows_of(bucket=buckets.ravel(), **{name: each.repeat(self.bands, 0) for name, each in columns.items()})

    def links(self, store: TaskStore, source: Loadable) -> Partition:
        """From each row to the first of its bucket that it is connected with. A bucket's rows are in input order."""
        rows = _in_shared_buckets(source.load(store.cache))
        edges = run_edges(rows["bucket"])
        heads, places = np.repeat(edges[:-1], np.diff(edges)), np.arange(len(rows))
        firsts = heads if self.most_differences is None else self._checked(rows["sketch"], heads, places)
        address = rows["address"]
        return store.save(rows_of(address=address, kept=address[firsts]).compress(address != address[firsts]))

    def _checked(self, sketches: ids.Ids, heads: Numbers, places: Numbers) -> Numbers:
        firsts = places.copy()
        for distance in range(_NEIGHBOURS + 1):
            if not len(places := places[places - distance > heads[places]]):
                break
            others = places - distance if distance else heads[places]
            apart = firsts[places] != firsts[others]
            ones, others = places[apart], others[apart]
            bits = sketches[ones] ^ sketches[others]
            bits |= bits >> np.uint64(1)
            differences = np.bitwise_count((bits | bits >> np.uint64(2)) & np.uint64(0x1111111111111111)).sum(axis=1)
            similar = differences <= self.most_differences
            unite(firsts, ones[similar], others[similar])
            if distance == 0:  # most buckets are one cluster by now
                places = places[np.isin(heads[places], heads[firsts != heads])]
        return firsts


@frozen
class Banded:
    signed: Loadable
    banding: Banding

    @property
    def rows(self) -> int:
        return self.signed.rows * self.banding.bands

    def load(self, cache: Cache) -> Rows:
        return self.banding.rows(self.signed.load(cache))


def _in_shared_buckets(rows: Rows) -> Rows:
    """In the order of their buckets. Most rows are alone in theirs, and need not be copied."""
    order = stable_order(rows["bucket"])
    is_repeat = np.diff(rows["bucket"][order]) == 0
    return rows.take(order[(np.append(is_repeat, False) | np.append(False, is_repeat))[: len(rows)]])


def divided(buckets: Joined, most: int) -> Iterator[Loadable]:
    """A range that is too large for a task is one bucket. Each part gets the rows that its own are compared with."""
    members = buckets.members
    if buckets.rows <= 2 * most:
        yield buckets
        return
    for run in runs_of([each.rows for each in members], most):
        start = run.start
        while start and sum(each.rows for each in members[start : run.start]) < _NEIGHBOURS:
            start -= 1
        own = Joined(members[run])
        yield _Continued(members[0], Joined(members[start : run.start]), own) if run.start else own


@frozen
class _Continued:
    first: Loadable
    before: Loadable
    own: Loadable

    @property
    def rows(self) -> int:
        return 1 + _NEIGHBOURS + self.own.rows

    def load(self, cache: Cache) -> Rows:
        return stacked([self.first.load(cache)[:1], self.before.load(cache)[-_NEIGHBOURS:], self.own.load(cache)])
