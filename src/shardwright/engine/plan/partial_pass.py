"""Which of an input's records fill what is left of its quota in a mix: those with the lowest draws."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from shardwright.core import ids
from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import Numbers
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import Loadable, Rows, TaskStore, rows_of, stacked, total_rows

_BITS = 8
"""How many more bits of the last draw each pass finds."""


def amounts_of(rows: Rows, by: str) -> Numbers:
    """What each record counts for in a mix `by` rows or tokens."""
    return rows["tokens"].astype(np.int64) if by == "tokens" else np.ones(len(rows), np.int64)


@frozen
class PartialPass:
    """All the records up to one, in the order of their draws and then of their addresses."""

    seed: int
    draw: int
    address: int

    def takes(self, rows: Rows) -> npt.NDArray[np.bool_]:
        draws, last = ids.draw(rows["id"], "mix", self.seed), np.uint64(self.draw)
        return (draws < last) | ((draws == last) & (rows["address"] <= self.address))


@frozen
class _Draws:
    """Those whose leading `bits` are `prefix`."""

    by: str
    seed: int
    prefix: int = 0
    bits: int = 0

    def among(self, store: TaskStore, source: Loadable) -> Rows:
        rows = source.load(store.cache)
        draws = ids.draw(rows["id"], "mix", self.seed)
        found = rows_of(draw=draws, address=rows["address"], amount=amounts_of(rows, self.by))
        return found.compress(draws >> np.uint64(64 - self.bits) == self.prefix) if self.bits else found


def partial_pass(space: Workspace, records: Sequence[Loadable], amount: int, by: str, seed: int) -> PartialPass:
    """The shortest that holds `amount`. Histograms narrow its last draw down to few enough records to sort."""
    draws, rows = _Draws(by, seed), total_rows(records)
    while rows > space.partition_rows and draws.bits < 64:
        counts, amounts = np.sum(space.each("mix", partial(_histograms, draws), records), axis=0)
        place = int(np.searchsorted(np.cumsum(amounts), amount))
        rows, amount = int(counts[place]), amount - int(amounts[:place].sum())
        draws = _Draws(by, seed, draws.prefix << _BITS | place, draws.bits + _BITS)
    near = stacked(space.each("mix", draws.among, records))
    near = near.take(np.argsort(near["draw"], kind="stable"))
    last = near[np.searchsorted(np.cumsum(near["amount"]), amount)]
    return PartialPass(seed, int(last["draw"]), int(last["address"]))


def _histograms(draws: _Draws, store: TaskStore, source: Loadable) -> Any:
    """The records and their amounts, by the next bits of their draws."""
    found = draws.among(store, source)
    bins = (found["draw"] << np.uint64(draws.bits) >> np.uint64(64 - _BITS)).astype(np.int64)
    return [np.bincount(bins, weights, 1 << _BITS).astype(np.int64) for weights in (None, found["amount"])]
