"""Accounting for every record, from the pieces' ledgers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.core.manifest import Count
from shardwright.core.progress import counted
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.chain import KEY_USERS, READ, Chain
from shardwright.engine.plan.ledgers import Ledgers


def step_counts(ledgers: Ledgers, chains: Sequence[Chain]) -> list[Count]:
    """Reading, each input's own steps, the shared steps, and what `splits` and `dedup` reject."""
    by_input: list[list[list[dict[str, Any]]]] = [[] for _ in chains]
    for piece, counts in zip(ledgers.snapshot.pieces, ledgers.counts, strict=True):
        by_input[piece.input].append(counts)

    read = _total(READ, READ, None, [counts[0] for counts in ledgers.counts])
    totals = [read.model_copy(update={"rows_in": read.rows_out + read.rejected})]
    for chain, own in zip(chains, by_input, strict=True):
        steps = [step for step in chain.steps if not step.shared]
        totals += [_total(step.kind, step.name, chain, [each[n] for each in own]) for n, step in enumerate(steps, 1)]
    # What all inputs have in common is at the same distance from the end of each one's counts.
    common = [
        *((step.kind, step.name) for step in chains[0].steps if step.shared),
        *zip(KEY_USERS, KEY_USERS, strict=True),
    ]
    counts_of_all = [
        _total(*names, None, [counts[n] for counts in ledgers.counts]) for n, names in enumerate(common, -len(common))
    ]
    shared, key_users = counts_of_all[: -len(KEY_USERS)], counts_of_all[-len(KEY_USERS) :]
    return [*totals, *shared, *(count for count in key_users if count.step in chains[0].key_fields)]


def step_warnings(ledgers: Ledgers, chains: Sequence[Chain]) -> list[str]:
    """What the steps have said about records that they kept."""
    by_step: dict[str, StepCounts] = defaultdict(StepCounts)
    for piece, counts in zip(ledgers.snapshot.pieces, ledgers.counts, strict=True):
        for step, own in zip(chains[piece.input].steps, counts[1:], strict=False):
            by_step[step.name].add_warnings(own.get("warnings", {}))
    return [
        f"step {name}, {counted(records, 'record')} (the first is {place}): {message}"
        for name, total in by_step.items()
        for message, (records, place) in total.warnings.items()
    ]


def _total(kind: str, name: str, chain: Chain | None, counts: list[dict[str, Any]]) -> Count:
    sums = {key: sum(each[key] for each in counts) for key in ("rows_in", "rows_out", "rejected")}
    figures = add_figures(*(each["figures"] for each in counts))
    return Count(
        step=kind,
        name=None if name == kind else name,
        input=chain.input if chain else None,
        input_name=chain.name if chain else None,
        **sums,
        figures=dict(sorted(figures.items())) or None,
    )


def add_counts(earlier: list[Count], later: list[Count]) -> list[Count]:
    """The counts of two appends together."""
    return [
        other.model_copy(
            update={name: getattr(one, name) + getattr(other, name) for name in ("rows_in", "rows_out", "rejected")}
            | {"figures": add_figures(one.figures or {}, other.figures or {}) or None}
        )
        for one, other in zip(earlier, later, strict=True)
    ]


def add_figures(*figures: dict[str, int]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in figures:
        total.update(each)
    return dict(total)


def histogram(ledgers: Ledgers) -> dict[str, Any]:
    """The records' lengths, in bins that double, since they span orders of magnitude."""
    unit = "tokens" if ledgers.has_tokens else "bytes"
    lengths = ledgers.column("tokens" if ledgers.has_tokens else "size")
    counts = np.bincount(np.frexp(lengths.astype(np.float32))[1])
    first = int(np.argmax(counts > 0)) if len(counts) else 0
    edges = [(1 << power) >> 1 for power in range(first, len(counts) + 1)]
    return {"unit": unit, "edges": edges, "counts": counts[first:].tolist()}
