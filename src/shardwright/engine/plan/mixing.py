"""Taking from each input by its weight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.core import ids
from shardwright.engine.chain import Chain
from shardwright.engine.plan.ledgers import Ledgers, Numbers
from shardwright.recipe.sections import Mix

_MANY_PASSES = 4


@dataclass(frozen=True)
class Mixed:
    records: Numbers
    ids: ids.Ids
    """Each repeat of a record has an id of its own."""
    report: list[dict[str, Any]]
    """For each input: the rows or tokens taken, its share of all, and the passes over it."""
    short: bool
    """An input ran out before the total was reached."""


def mix(ledgers: Ledgers, records: Numbers, weights: Sequence[float], rule: Mix, total: int | None, seed: int) -> Mixed:
    """The inputs come out evenly interleaved, each in its own order. A partial pass is a seeded sample."""
    inputs = ledgers.input_of(records)
    members = [records[inputs == number] for number in range(len(weights))]
    amounts = [ledgers.column("tokens")[each] if rule.by == "tokens" else np.ones_like(each) for each in members]
    available = np.array([each.sum() for each in amounts])
    present = (available > 0) & (np.array(weights) > 0)
    if not present.any():
        return Mixed(records[:0], np.empty(0, np.uint64), [], short=False)
    shares = np.array(weights) * present / np.dot(weights, present)
    one_pass = available[present] / shares[present]
    most = int(np.floor(one_pass.min() + 1e-6))
    if rule.exhausted == "stop":
        quotas = np.minimum(_apportion(min(total or most, most), shares), available)
    elif total:
        quotas = _apportion(total, shares)
    else:
        quotas = np.maximum(_apportion(round(one_pass.max()), shares), available)

    taken, record_ids, progress, report = [], [], [], []
    for number in np.flatnonzero(present).tolist():
        own_ids = ledgers.column("id")[members[number]]
        places, repeats = _take(amounts[number], int(quotas[number]), ids.draw(own_ids, "mix", seed))
        sizes = amounts[number][places]
        taken.append(members[number][places])
        record_ids.append(np.where(repeats, ids.child(ids.draw(own_ids[places], "repeat"), repeats), own_ids[places]))
        progress.append((np.cumsum(sizes) - sizes / 2) / max(sizes.sum(), 1))
        passes = round(float(sizes.sum() / available[number]), 4)
        repeated = int(np.count_nonzero(repeats))
        report.append({"input": number, rule.by: int(sizes.sum()), "passes": passes, "repeated_rows": repeated})
    whole = max(sum(each[rule.by] for each in report), 1)
    report = [each | {"share": round(each[rule.by] / whole, 4)} for each in report]
    order = np.argsort(np.concatenate(progress), kind="stable")
    short = rule.exhausted == "stop" and (total or 0) > most
    return Mixed(np.concatenate(taken)[order], np.concatenate(record_ids)[order], report, short)


def warnings(split: str, mixed: Mixed, chains: Sequence[Chain], held_out: bool) -> Iterator[str]:
    if mixed.short:
        yield f"an input ran out before {split} reached its part of mix.total"
    if held_out and (repeats := sum(each["repeated_rows"] for each in mixed.report)):
        yield (
            f"the mix repeats {repeats:,} of the {len(mixed.records):,} rows of split {split}, and its weights decide "
            "which: list only the splits to train on in `mix.splits`"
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


def _take(amounts: Numbers, quota: int, draws: ids.Ids) -> tuple[Numbers, Numbers]:
    """The places of the records that fill a quota, and each one's repeat number."""
    passes, remainder = divmod(quota, int(amounts.sum()))
    order = np.argsort(draws, kind="stable")
    before = np.cumsum(amounts[order]) - amounts[order]
    partial = np.sort(order[before < remainder])
    places = np.concatenate([np.tile(np.arange(len(amounts)), passes), partial])
    return places, np.arange(len(places)) // len(amounts)
