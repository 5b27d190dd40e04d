"""Packing documents into rows of one length, as arithmetic on their lengths."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwright.core.errors import DataError
from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import Numbers, offsets_of, run_edges
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import (
    Loadable,
    Partition,
    Rows,
    TaskStore,
    columns_of,
    rows_of,
    stacked,
)
from shardwright.engine.plan.model import per_row
from shardwright.recipe.sections import Pack

WINDOW = 16384
"""`best_fit` packs this many consecutive segments at a time. It decides published bytes."""


@frozen
class Packed:
    segments: list[Partition]
    """A segment is `length` tokens of a document, from `start`. A row runs from one that `opens` it to the next.

    The first segment's `size` and `tokens` include the row's padding.
    """
    figures: dict[str, int]
    rows: int
    short_rows: int
    """Those before the last that have fewer tokens than a row holds."""


@frozen
class Packer:
    """Documents are measured in units: tokens under `concat`, and segments under `best_fit`.

    Rows never reach over a multiple of `period` units, so the stretches between those are packed apart.
    """

    rule: Pack
    token_bytes: int
    segment_bytes: int
    """What a token and a segment take in the output."""

    @property
    def policy(self) -> str:
        return self.rule.overlong or ("split" if self.rule.strategy == "concat" else "fail")

    @property
    def unit(self) -> int:
        return 1 if self.rule.strategy == "concat" else self.rule.length

    @property
    def period(self) -> int:
        return self.rule.length if self.rule.strategy == "concat" else WINDOW

    def kept(self, documents: Rows) -> Numbers:
        """How many tokens of each document are packed."""
        lengths, most = documents["tokens"].astype(np.int64), self.rule.length
        return np.where(lengths > most, {"drop": 0, "truncate": most}.get(self.policy, lengths), lengths)

    def units(self, tokens: Numbers) -> Numbers:
        return -(-tokens // self.unit)


class _Measured(NamedTuple):
    units: int
    figures: dict[str, int]
    first_overlong: tuple[int, int] | None
    """Its address and its length."""


class _Stretch(NamedTuple):
    documents: Sequence[Loadable]
    start: int
    stop: int
    """The units to pack, counted from the first of these documents."""


def pack(space: Workspace, documents: Sequence[Loadable], packer: Packer, place: Callable[[int], str]) -> Packed:
    """Pack the documents in this order. `place` names one by its address, for a message."""
    length, measured = packer.rule.length, space.each("pack", partial(_measure, packer), documents)
    if packer.policy == "fail" and (found := next(filter(None, (each.first_overlong for each in measured)), None)):
        raise DataError(
            f"{place(found[0])}: {found[1]:,} tokens do not fit a packed row of {length:,}: "
            "raise pack.length, or set pack.overlong to drop, truncate or split"
        )
    holding = [source for source, each in zip(documents, measured, strict=True) if each.units]
    starts = offsets_of([each.units for each in measured if each.units])
    # Long documents make many segments, so a partition of them may be several stretches.
    longest = max(space.partition_rows * length // packer.unit // packer.period, 1) * packer.period
    edges = np.unique([*(starts[:-1] - starts[:-1] % packer.period), *range(0, starts[-1], longest), starts[-1]])
    stretches, sizes = [], []
    for start, stop in pairwise(edges.tolist()):
        first, last = int(np.searchsorted(starts, start, side="right")) - 1, int(np.searchsorted(starts, stop))
        stretches.append(_Stretch(holding[first:last], start - int(starts[first]), stop - int(starts[first])))
        sizes.append(max(holding[last - 1].rows, (stop - start) * packer.unit // length))
    done = space.map("pack", partial(_pack, packer), stretches, sizes)

    rows, figures = sum(each[1] for each in done), Counter[str]()
    figures.update(dict.fromkeys(("tokens", "padding", "overlong_documents", "dropped_tokens", "empty_documents"), 0))
    for each in measured:
        figures.update(each.figures)
    figures["padding"] = rows * length - figures["tokens"]
    short = sum(each[2] for each in done) - (done[-1][3] if done else 0)
    return Packed([each[0] for each in done], dict(figures), rows, short)


def _measure(packer: Packer, store: TaskStore, source: Loadable) -> _Measured:
    documents = source.load(store.cache)
    lengths, kept = documents["tokens"].astype(np.int64), packer.kept(documents)
    overlong = np.flatnonzero(lengths > packer.rule.length)
    figures = {
        "tokens": int(kept.sum()),
        "overlong_documents": len(overlong),
        "dropped_tokens": int(lengths.sum() - kept.sum()),
        "empty_documents": int((lengths == 0).sum()),
    }
    first = (int(documents["address"][overlong[0]]), int(lengths[overlong[0]])) if len(overlong) else None
    return _Measured(int(packer.units(kept).sum()), figures, first)


def _pack(packer: Packer, store: TaskStore, stretch: _Stretch) -> tuple[Partition, int, int, bool]:
    """The segments, how many rows they make, how many of those are short, and whether the last one is."""
    rule, (documents, first) = packer.rule, _reaching_into(packer, store, stretch)
    kept = packer.kept(documents)
    starts = first + offsets_of(packer.units(kept))[:-1]
    skipped, ends = (np.clip((edge - starts) * packer.unit, 0, kept) for edge in (stretch.start, stretch.stop))
    strategy = _concat if rule.strategy == "concat" else _best_fit
    document, start, length, row_edges = strategy(ends - skipped, rule.length)

    opens, tokens = np.zeros(len(document), np.bool_), length.copy()
    opens[row_edges[:-1]] = True
    if rule.pad_id is not None:
        tokens[opens] += rule.length - per_row(length, row_edges)
    count_type = documents.dtype["tokens"]
    segments = rows_of(
        **columns_of(documents.take(document), "id", "size", "tokens"),
        size=(tokens * packer.token_bytes + packer.segment_bytes).astype(count_type),
        tokens=tokens.astype(count_type),
        start=(start + skipped[document]).astype(count_type),
        length=length.astype(count_type),
        opens=opens,
    )
    short = per_row(tokens, row_edges) < rule.length
    return store.save(segments), len(short), int(short.sum()), bool(short[-1])


def _reaching_into(packer: Packer, store: TaskStore, stretch: _Stretch) -> tuple[Rows, int]:
    """The documents that have a unit in the stretch, and the unit at which the first of them starts."""
    found, before, first = [], 0, stretch.start
    for source in stretch.documents:
        documents = source.load(store.cache)
        offsets = before + offsets_of(packer.units(packer.kept(documents)))
        own = (offsets[1:] > np.maximum(offsets[:-1], stretch.start)) & (offsets[:-1] < stretch.stop)
        found.append(documents.compress(own))
        before, first = int(offsets[-1]), int(offsets[:-1].min(where=own, initial=first))
    return stacked(found), first


def _concat(lengths: Numbers, size: int) -> tuple[Numbers, Numbers, Numbers, Numbers]:
    offsets = offsets_of(lengths)
    row_starts = np.append(np.arange(0, offsets[-1], size), offsets[-1])
    cuts = np.sort(np.concatenate([offsets, row_starts]), kind="stable")  # which merges two sorted runs
    cuts = cuts[run_edges(cuts)[:-1]]
    document = np.searchsorted(offsets, cuts[:-1], side="right") - 1
    return document, cuts[:-1] - offsets[document], np.diff(cuts), np.searchsorted(cuts, row_starts)


def _best_fit(lengths: Numbers, size: int) -> tuple[Numbers, Numbers, Numbers, Numbers]:
    counts = -(-lengths // size)
    document = np.repeat(np.arange(len(lengths)), counts)
    start = (np.arange(len(document)) - offsets_of(counts)[document]) * size
    length = np.minimum(lengths[document] - start, size)
    row = np.empty(len(document), np.int64)
    for first in range(0, len(document), WINDOW):
        row[first : first + WINDOW] = first + _best_fit_decreasing(length[first : first + WINDOW], size)
    order = np.argsort(row, kind="stable")
    return document[order], start[order], length[order], offsets_of(np.unique(row, return_counts=True)[1])


def _best_fit_decreasing(lengths: Numbers, size: int) -> Numbers:
    """Each segment's row, named by the segment that opened it, so that rows keep the shuffle's order."""
    rows = [0] * len(lengths)
    open_rows: list[tuple[int, int]] = []  # room left, row
    order = np.argsort(-lengths, kind="stable")
    for segment, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        tightest = bisect_left(open_rows, (length, 0))
        room, rows[segment] = open_rows.pop(tightest) if tightest < len(open_rows) else (size, segment)
        if room > length:
            insort(open_rows, (room - length, rows[segment]))
    return np.array(rows, np.int64)
