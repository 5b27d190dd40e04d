"""Accounting for every record, from the pieces' ledgers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwright.core.manifest import Count
from shardwright.core.progress import counted
from shardwright.core.records.offsets import Numbers
from shardwright.engine.cache.drops import add_examples
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.chain import KEY_USERS, READ, Chain

_SUMMED = ("rows_in", "rows_out", "rejected")


@dataclass
class StepTotals:
    """The `Ledger.counts` of some pieces of one input, added up."""

    counts: list[dict[str, Any]] = field(default_factory=list)
    """Empty if there is no piece."""
    wholly_rejected: list[tuple[int, int]] = field(default_factory=list)
    """Each piece of which a step rejected every record, with the step's place in the chain."""

    def add_piece(self, number: int, counts: list[dict[str, Any]]) -> None:
        steps = enumerate(counts[1 : -len(KEY_USERS)])
        self.add(StepTotals(counts, [(number, place) for place, own in steps if own["rejected"] == own["rows_in"] > 1]))

    def add(self, later: "StepTotals") -> None:
        self.wholly_rejected += later.wholly_rejected
        if not self.counts:
            self.counts = [StepCounts().totals(str) for _ in later.counts]
        for total, more in zip(self.counts, later.counts, strict=False):
            for key in (*_SUMMED, "tokens_out"):
                total[key] += more[key]
            for key in ("figures", "lacking"):
                if more.get(key):
                    total[key].update(more[key])
            if more["drops"]:
                total["drops"].update(more["drops"])
                add_examples(total["examples"], more["examples"])
            if more["warnings"]:
                StepCounts(warnings=total["warnings"]).add_warnings(more["warnings"])
            if more.get("key_kinds"):
                StepCounts(key_kinds=total["key_kinds"]).add_key_kinds(more["key_kinds"])


@dataclass
class Lengths:
    """How many records have each length, in bins that double, since lengths span orders of magnitude."""

    bins: Numbers = field(default_factory=lambda: np.zeros((2, 65), np.int64))
    """By bytes, and by tokens."""

    def count(self, sizes: Numbers, tokens: Numbers) -> None:
        for bins, lengths in zip(self.bins, (sizes, tokens), strict=True):
            bins += np.bincount(np.frexp(lengths.astype(np.float32))[1], minlength=len(bins))

    def add(self, other: "Lengths") -> None:
        self.bins += other.bins

    @property
    def bound(self) -> int:
        """No length is greater."""
        return 1 << int(np.flatnonzero(self.bins.any(axis=0)).max(initial=0))

    def histogram(self, of_tokens: bool) -> dict[str, Any]:
        counts = np.trim_zeros(self.bins[int(of_tokens)], "b")
        first = int(np.argmax(counts > 0)) if len(counts) else 0
        edges = [(1 << power) >> 1 for power in range(first, len(counts) + 1)]
        return {"unit": "tokens" if of_tokens else "bytes", "edges": edges, "counts": counts[first:].tolist()}


def step_counts(by_input: Sequence[StepTotals], chains: Sequence[Chain]) -> list[Count]:
    """Reading, each input's own steps, the shared steps, and what `splits` and `dedup` reject."""
    present = [each.counts for each in by_input if each.counts]
    totals = [_total(READ, READ, None, [counts[0] for counts in present])]
    for chain, own in zip(chains, by_input, strict=True):
        steps = [step for step in chain.steps if not step.shared]
        totals += [_total(step.kind, step.name, chain, own.counts[n : n + 1]) for n, step in enumerate(steps, 1)]
    # What all inputs have in common is at the same distance from the end of each one's counts.
    common = [
        *((step.kind, step.name) for step in chains[0].steps if step.shared),
        *zip(KEY_USERS, KEY_USERS, strict=True),
    ]
    counts_of_all = [
        _total(*names, None, [counts[n] for counts in present]) for n, names in enumerate(common, -len(common))
    ]
    shared, key_users = counts_of_all[: -len(KEY_USERS)], counts_of_all[-len(KEY_USERS) :]
    return [*totals, *shared, *(count for count in key_users if count.step in chains[0].key_fields)]


def about_unused_types(by_input: Sequence[StepTotals], chains: Sequence[Chain]) -> list[str]:
    """Some records may lack a field that `schema` declares. If all do, its name is probably misspelled."""
    return [
        f"the `schema` of {chain.label} names {name!r}, which none of the records read has: is it misspelled?"
        for chain, totals in zip(chains, by_input, strict=True)
        for read in totals.counts[:1]
        for name, records in read["lacking"].items()
        if records == read["rows_out"]
    ]


def about_mixed_keys(by_input: Sequence[StepTotals]) -> list[str]:
    """A field that the output does not store, or stores as JSON, need not have one type, so nothing else tells."""
    found = StepCounts()
    for own in (own for totals in by_input for own in totals.counts):
        found.add_key_kinds(own["key_kinds"])
    return [
        f"field {name!r} is {' but '.join(f'{kind} in {kinds[kind]}' for kind in sorted(kinds))}. Values of two "
        "types never count as equal in `dedup` or a split's `by`: give the field one type, with `schema` or `cast`"
        for name, kinds in found.key_kinds.items()
        if len(kinds) > 1
    ]


def step_warnings(by_input: Sequence[StepTotals], chains: Sequence[Chain]) -> list[str]:
    """What was said about records that were kept, and the fields that a step never got."""
    by_step: dict[str, StepCounts] = defaultdict(StepCounts)
    for chain, totals in zip(chains, by_input, strict=True):
        names = [*(f"step {step.name}" for step in chain.steps), *["after the steps"] * len(KEY_USERS)]
        for name, own in zip(names, totals.counts[1:], strict=False):
            by_step[name].add(StepCounts(own["rows_in"], warnings=own["warnings"], lacking=own["lacking"]))
    found = []
    for name, total in by_step.items():
        for message, (records, place) in total.warnings.items():
            found.append(f"{name}, {counted(records, 'record')} (the first is {place}): {message}")
        for path in (path for path, records in total.lacking.items() if records == total.rows_in):
            found.append(f"{name} names the field {path!r}, which none of its records has: is it misspelled?")
    return found


def _total(kind: str, name: str, chain: Chain | None, counts: list[dict[str, Any]]) -> Count:
    sums: dict[str, Any] = {key: sum(each[key] for each in counts) for key in _SUMMED}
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
            update={name: getattr(one, name) + getattr(other, name) for name in _SUMMED}
            | {"figures": add_figures(one.figures or {}, other.figures or {}) or None}
        )
        for one, other in zip(earlier, later, strict=True)
    ]


def add_figures(*figures: dict[str, int]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in figures:
        total.update(each)
    return dict(total)
