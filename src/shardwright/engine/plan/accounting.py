"""What became of each input's records: counts, reasons for drops, and some examples of each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

from shardwright.core import origins
from shardwright.core.manifest import Count, InputCounts, step_names
from shardwright.core.origins import Origin
from shardwright.engine.cache.drops import MOST_EXAMPLES
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.chain import KEY_USERS, Chain
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import TaskStore
from shardwright.engine.plan.counting import Lengths, add_figures
from shardwright.engine.plan.dedup import reason_of
from shardwright.engine.plan.ledgers import Ledgers, Stretch

_AMOUNTS = ("rows_in", "rows_out", "rejected", "tokens_in", "tokens_out")


def named_counts(counts: Sequence[Count], chain: Chain) -> list[Count]:
    """Those that the input's records go through, in order, under the names that tell them apart."""
    pairs = zip(counts, step_names(counts), strict=True)
    return [count.model_copy(update={"name": name}) for count, name in pairs if count.input in (None, chain.input)]


def input_counts(
    space: Workspace, ledgers: Ledgers, counts: Sequence[Count], stretches: Sequence[Stretch]
) -> list[InputCounts]:
    """`stretches` are as `dedup` has left them."""
    rules, tokens_left = space.build.prepared.recipe.dedup_rules, Counter[int]()
    if rules and ledgers.has_tokens:
        for stretch, tokens in zip(stretches, space.each("dedup", _tokens, stretches), strict=True):
            tokens_left[stretch.input] += tokens
    found = []
    for chain, lengths in zip(space.build.prepared.chains, ledgers.lengths_by_input, strict=True):
        own = list(_step_counts(ledgers, named_counts(counts, chain), chain))
        if rules:
            lost = Counter[str]()
            for stretch in (each for each in stretches if each.input == chain.input):
                for rule, removed in zip(rules, stretch.removed, strict=True):
                    lost[reason_of(rule)] += removed.rows
            left = {"rows_out": own[-1].rows_out - lost.total(), "tokens_out": tokens_left[chain.input] or None}
            own[-1] = own[-1].model_copy(update=left | {"dropped": dict(sorted((+lost).items())) or None})
        histogram = lengths.histogram(ledgers.has_tokens)
        found.append(InputCounts(input=chain.input, name=chain.name, counts=own, lengths=histogram))
    return found


def _step_counts(ledgers: Ledgers, named: Sequence[Count], chain: Chain) -> Iterator[Count]:
    is_counted = [True] * (1 + len(chain.steps)) + [user in chain.key_fields for user in KEY_USERS]
    totals = ledgers.totals[chain.input].counts or [StepCounts().totals(str)] * len(is_counted)
    tokens = 0
    for count, own in zip(named, compress(totals, is_counted), strict=False):
        yield Count(
            step=count.step,
            name=count.name,
            input=count.input,
            rows_in=own["rows_in"],
            rows_out=own["rows_out"],
            rejected=own["rejected"],
            tokens_in=tokens or None,
            tokens_out=(tokens := own["tokens_out"]) or None,
            dropped=dict(sorted(own["drops"].items())) or None,
        )


def _tokens(store: TaskStore, stretch: Stretch) -> int:
    return int(stretch.columns(store.cache, "tokens")["tokens"].sum())


def examples(space: Workspace, ledgers: Ledgers, counts: Sequence[Count], stretches: Sequence[Stretch]) -> list[Origin]:
    """The first records that each step dropped of each input for each reason."""
    prepared, found = space.build.prepared, []
    for chain, totals in zip(prepared.chains, ledgers.totals, strict=True):
        named = named_counts(counts, chain)
        for count, own in zip(named, totals.counts[: 1 + len(chain.steps)], strict=False):
            for reason, each in ((reason, each) for reason, some in own["examples"].items() for each in some):
                origin = origins.named(chain.input, chain.name, each["file"], each["row"], each["span"])
                detail = {"detail": each["detail"]} if each["detail"] else {}
                found.append(origin | {"step": count.name, "reason": reason} | detail)
        for number, rule in enumerate(prepared.recipe.dedup_rules):
            removed = (each.removed[number] for each in stretches if each.input == chain.input)
            if first := next((each for each in removed if each.rows), None):
                links = first.load(space.build.cache)[:MOST_EXAMPLES]
                cause = {"step": name_of("dedup", named), "reason": reason_of(rule)}
                for address, kept in zip(links["address"].tolist(), links["kept"].tolist(), strict=True):
                    found.append(
                        ledgers.origin(address) | cause | ({"kept": ledgers.origin(kept)} if kept >= 0 else {})
                    )
    return found


def name_of(section: str, named: Sequence[Count]) -> str:
    """Of the count of `dedup`, `mix` or `pack`."""
    return next(count.name or section for count in reversed(named) if count.step == section)


def add_input_counts(earlier: Sequence[InputCounts], later: Sequence[InputCounts]) -> list[InputCounts]:
    """Those of two appends together. Another series may have other inputs."""
    total = {(each.input, each.name): each for each in earlier}
    for each in later:
        if before := total.get((each.input, each.name)):
            counts = list(map(_added, before.counts, each.counts))
            each = each.model_copy(update={"counts": counts, "lengths": _added_lengths(before.lengths, each.lengths)})
        total[each.input, each.name] = each
    return list(total.values())


def _added(one: Count, other: Count) -> Count:
    sums = {key: (getattr(one, key) or 0) + (getattr(other, key) or 0) for key in _AMOUNTS}
    dropped = dict(sorted(add_figures(one.dropped or {}, other.dropped or {}).items()))
    unset = {key: None for key in ("tokens_in", "tokens_out") if not sums[key]}
    return other.model_copy(update=sums | unset | {"dropped": dropped or None})


def _added_lengths(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    if not (one["counts"] and other["counts"]):
        return one if one["counts"] else other
    total = Lengths()
    for each in (one, other):
        first = each["edges"][0].bit_length()
        total.bins[:, first : first + len(each["counts"])] += each["counts"]
    return total.histogram(other["unit"] == "tokens")
