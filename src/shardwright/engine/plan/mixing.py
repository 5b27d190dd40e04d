"""Taking from each input by its weight."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardwright.core import ids
from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import Numbers
from shardwright.engine.cache import Cache
from shardwright.engine.chain import Chain
from shardwright.engine.partitions import Workspace, sorting
from shardwright.engine.partitions.rows import (
    Loadable,
    Partition,
    Rows,
    TaskStore,
    columns_of,
    rows_of,
    total_rows,
)
from shardwright.engine.plan.choosing import ByInput
from shardwright.engine.plan.partial_pass import PartialPass, amounts_of, partial_pass
from shardwright.recipe.sections import Mix

_MANY_PASSES = 4


@frozen
class Mixed:
    records: list[Partition]
    """Each repeat of a record has an id of its own."""
    report: list[dict[str, Any]]
    """For each input: the rows or tokens taken, its share of all, and the passes over it."""
    short: bool
    """An input ran out before the total was reached."""


@frozen
class _Taken:
    """Some of an input's records in one pass over it, or all of a small input's in several passes."""

    source: Loadable
    passes: range
    only: PartialPass | None
    rows: int
    amount: int
    by: str
    before: int = 0
    total: int = 0
    """How much the mix takes of the input before these, and in all."""

    def load(self, cache: Cache) -> Rows:
        """Each row gets its `progress` through its input, by which the inputs are interleaved."""
        once = _chosen(self.source.load(cache), self.only)
        rows = once.take(np.tile(np.arange(len(once)), len(self.passes)))
        repeats = np.repeat(np.arange(self.passes.start, self.passes.stop), len(once))
        amounts = amounts_of(rows, self.by)
        # The fields keep their order, because these rows are stacked with those of splits that are not mixed.
        rows["id"] = np.where(repeats, ids.child(ids.draw(rows["id"], "repeat"), repeats), rows["id"])
        progress = (self.before + np.cumsum(amounts) - amounts / 2) / max(self.total, 1)
        return rows_of(**columns_of(rows), progress=progress)


def mix(space: Workspace, records: ByInput, weights: Sequence[float], rule: Mix, total: int | None, seed: int) -> Mixed:
    """The inputs come out evenly interleaved, each in its own order. A partial pass is a seeded sample."""
    members = list(map(space.joined, records))
    measured = iter(space.each("mix", partial(_measure, rule.by, None), [each for own in members for each in own]))
    amounts = [[next(measured)[1] for _ in own] for own in members]
    available = np.array(list(map(sum, amounts)), np.int64)
    present = (available > 0) & (np.array(weights) > 0)
    if not present.any():
        return Mixed([], [], short=False)
    shares = np.array(weights) * present / np.dot(weights, present)
    one_pass = available[present] / shares[present]
    most = int(np.floor(one_pass.min() + 1e-6))
    if rule.exhausted == "stop":
        quotas = np.minimum(_apportion(min(total or most, most), shares), available)
    elif total:
        quotas = _apportion(total, shares)
    else:
        quotas = np.maximum(_apportion(round(one_pass.max()), shares), available)

    taken: list[_Taken] = []
    report: list[dict[str, Any]] = []
    for number in np.flatnonzero(present).tolist():
        own = list(_take(space, members[number], amounts[number], int(quotas[number]), rule.by, seed))
        amount, before = sum(each.amount for each in own), 0
        for each in own:
            taken.append(replace(each, before=before, total=amount))
            before += each.amount
        passes = round(float(amount / available[number]), 4)
        repeated = max(total_rows(own) - total_rows(members[number]), 0)
        report.append({"input": number, rule.by: amount, "passes": passes, "repeated_rows": repeated})
    whole = max(sum(each[rule.by] for each in report), 1)
    report = [each | {"share": round(each[rule.by] / whole, 4)} for each in report]
    short = rule.exhausted == "stop" and (total or 0) > most
    return Mixed(sorting.sort(space, "mix", taken, "progress", (0.0, 1.0)), report, short)


def warnings(split: str, mixed: Mixed, chains: Sequence[Chain], held_out: bool) -> Iterator[str]:
    if mixed.short:
        yield f"an input ran out before {split} reached its part of mix.total"
    if held_out and (repeats := sum(each["repeated_rows"] for each in mixed.report)):
        yield (
            f"the mix repeats {repeats:,} of the {total_rows(mixed.records):,} rows of split {split}, and its "
            "weights decide which: list only the splits to train on in `mix.splits`"
        )
    for each in () if held_out else mixed.report:
        if each["passes"] > _MANY_PASSES:
            yield (
                f"split {split} goes over {chains[each['input']].label} {each['passes']:.1f} times: if that is not "
                "meant, lower its `weight` or `mix.total`"
            )


def _apportion(total: int, shares: Any) -> Numbers:
    """Whole numbers that add up to `total`, by largest remainder."""
    exact = shares * total
    quotas = np.floor(exact).astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: total - quotas.sum()]] += 1
    return quotas


def _take(
    space: Workspace, records: list[Loadable], amounts: list[int], quota: int, by: str, seed: int
) -> Iterator[_Taken]:
    """What fills an input's quota: whole passes over it, and then a partial one."""
    whole, remainder = divmod(quota, sum(amounts))
    at_once = max(space.partition_rows // total_rows(records), 1)
    for first in range(0, whole, at_once):
        passes = range(first, min(first + at_once, whole))
        for source, amount in zip(records, amounts, strict=True):
            yield _Taken(source, passes, None, source.rows * len(passes), amount * len(passes), by)
    if remainder:
        only = partial_pass(space, records, remainder, by, seed)
        measured = space.each("mix", partial(_measure, by, only), records)
        for source, (rows, amount) in zip(records, measured, strict=True):
            yield _Taken(source, range(whole, whole + 1), only, rows, amount, by)


def _measure(by: str, only: PartialPass | None, store: TaskStore, source: Loadable) -> tuple[int, int]:
    rows = _chosen(source.load(store.cache), only)
    return len(rows), int(amounts_of(rows, by).sum())


def _chosen(rows: Rows, only: PartialPass | None) -> Rows:
    return rows if only is None else rows.compress(only.takes(rows))
