"""Accounting for every record, from the pieces' tallies."""

from collections import Counter
from typing import Any

import numpy as np

from shardwright.core.manifest import Count
from shardwright.engine.chain import Pipeline
from shardwright.engine.pieces.ledgers import Ledgers
from shardwright.engine.pieces.running import READ


def step_counts(ledgers: Ledgers, pipeline: Pipeline) -> tuple[list[Count], list[dict[str, Any]]]:
    """The counts through reading and each step, and the lines of `rejected.jsonl`."""
    # A shared step is known by its distance from the end, which is the same for every input.
    slots: list[list[tuple[str, int | None, int]]] = [
        [(READ, None, 0)]
        + [(s.name, None, n - len(stages)) if s.shared else (s.name, number, n) for n, s in enumerate(stages)]
        for number, stages in enumerate(pipeline.steps)
    ]
    in_order = sorted(dict.fromkeys(slot for each in slots for slot in each), key=lambda slot: slot[2] < 0)
    sums: dict[Any, Counter[str]] = {slot: Counter() for slot in in_order}
    figures: dict[Any, Counter[str]] = {slot: Counter() for slot in in_order}
    rejected = []
    for unit, tallies in zip(ledgers.units, ledgers.tallies, strict=True):
        lines = []
        for slot, tally in zip(slots[unit.input], tallies, strict=True):
            total = sums[slot]
            total["rows_in"] += tally.rows_out + len(tally.rejected) if slot[0] == READ else tally.rows_in
            total["rows_out"] += tally.rows_out
            total["rejected"] += len(tally.rejected)
            if tally.figures:
                figures[slot].update(tally.figures)
            lines += [
                {"input": unit.input, "file": file, "row": row + 1, "step": slot[0], "reason": reason}
                for file, row, reason in tally.rejected
            ]
        rejected += sorted(lines, key=lambda line: (line["file"], line["row"]))
    counts = [
        Count(
            step=slot[0],
            input=slot[1],
            rows_in=total["rows_in"],
            rows_out=total["rows_out"],
            rejected=total["rejected"],
            figures=dict(sorted(figures[slot].items())) or None,
        )
        for slot, total in sums.items()
    ]
    return counts, rejected


def add_counts(earlier: list[Count], later: list[Count]) -> list[Count]:
    """The counts of two appends together."""
    return [
        Count(
            step=one.step,
            input=one.input,
            rows_in=one.rows_in + other.rows_in,
            rows_out=one.rows_out + other.rows_out,
            rejected=one.rejected + other.rejected,
            figures=add_figures(one.figures or {}, other.figures or {}) or None,
        )
        for one, other in zip(earlier, later, strict=True)
    ]


def add_figures(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return {name: one.get(name, 0) + other.get(name, 0) for name in one | other}


def histogram(ledgers: Ledgers) -> dict[str, Any]:
    """The records' lengths, in bins that double, since they span orders of magnitude."""
    unit = "tokens" if ledgers.has_tokens else "bytes"
    lengths = ledgers.columns.get("tokens" if ledgers.has_tokens else "size", np.empty(0, np.int64))
    counts = np.bincount(np.frexp(lengths.astype(np.float32))[1])
    first = int(np.argmax(counts > 0)) if len(counts) else 0
    edges = [(1 << power) >> 1 for power in range(first, len(counts) + 1)]
    return {"unit": unit, "edges": edges, "counts": counts[first:].tolist()}
