"""Packing documents into rows of one length, as arithmetic on their lengths."""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardwright.core.errors import DataError
from shardwright.core.records.arrays import offsets_of
from shardwright.engine.plan.ledgers import Numbers
from shardwright.recipe.sections import Pack

WINDOW = 16384
"""`best_fit` packs this many consecutive segments at a time. It decides published bytes."""


@dataclass(frozen=True)
class Packed:
    """Rows made of segments. A segment is `length` tokens of a document, from `start`."""

    document: Numbers
    start: Numbers
    length: Numbers
    row_edges: Numbers
    """Row `i` is the segments from `row_edges[i]` to `row_edges[i + 1]`."""
    figures: dict[str, int]


def pack(lengths: Numbers, rule: Pack, place: Callable[[int], str]) -> Packed:
    """Pack documents of these lengths, in this order. `place` names one for a message."""
    policy = rule.overlong or ("split" if rule.strategy == "concat" else "fail")
    overlong = lengths > rule.length
    if policy == "fail" and overlong.any():
        first = int(overlong.argmax())
        raise DataError(
            f"{place(first)}: {lengths[first]:,} tokens do not fit a packed row of {rule.length:,}: "
            "set pack.overlong to drop, truncate or split"
        )
    kept = np.where(overlong, {"drop": 0, "truncate": rule.length}.get(policy, lengths), lengths)
    document, start, length, row_edges = (_concat if rule.strategy == "concat" else _best_fit)(kept, rule.length)
    tokens = int(kept.sum())
    figures = {
        "tokens": tokens,
        "padding": (len(row_edges) - 1) * rule.length - tokens,
        "overlong_documents": int(overlong.sum()),
        "dropped_tokens": int(lengths.sum()) - tokens,
        "empty_documents": int((lengths == 0).sum()),
    }
    return Packed(document, start, length, row_edges, figures)


def _concat(lengths: Numbers, size: int) -> tuple[Numbers, Numbers, Numbers, Numbers]:
    offsets = offsets_of(lengths)
    row_starts = np.append(np.arange(0, offsets[-1], size), offsets[-1])
    cuts = np.union1d(offsets, row_starts)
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
