"""Corpus-wide decisions about which records are duplicates. `base.py` has the contract of a rule."""

from collections import Counter
from dataclasses import replace

from shardwright.core import origins
from shardwright.core.frozen import frozen
from shardwright.engine.inputs import append
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import Partition, total_rows
from shardwright.engine.plan.dedup import clusters, naming
from shardwright.engine.plan.dedup.base import Rule, in_stretches
from shardwright.engine.plan.dedup.earlier import EarlierAppends
from shardwright.engine.plan.dedup.exact import Exact
from shardwright.engine.plan.dedup.near import Near
from shardwright.engine.plan.ledgers import Ledgers, Stretch, first_addresses
from shardwright.recipe.sections import Dedup


@frozen
class Deduplicated:
    stretches: list[Stretch]
    """All of the ledgers', each with what every rule has `removed`."""
    figures: dict[str, int]
    """How many records each rule removed."""
    files: dict[str, list[Partition]]
    """In mode `append`, the rows of the files that later appends need, by name."""
    named: list[Partition]
    """With `output.origins`, what `naming.named_duplicates` gives."""


def without_duplicates(space: Workspace, ledgers: Ledgers, into: str) -> Deduplicated:
    """Each rule decides among the records that those before it have left."""
    recipe, base, stretches = space.build.prepared.recipe, ledgers.snapshot.base, ledgers.stretches()
    rules = [(Near if each.near else Exact)(space, ledgers, each) for each in recipe.dedup_rules]
    earlier, figures, files, stored = EarlierAppends(space.build.prepared, base), Counter[str](), {}, {}
    for number, rule in enumerate(rules, 1):
        ending = rule.suffix if len(rules) == 1 else f"-{number}{rule.suffix}"
        before, removed = stretches, rule.duplicates(stretches, earlier.add(ending, rule.stored))
        stretches = [replace(each, removed=(*each.removed, own)) for each, own in zip(before, removed, strict=True)]
        stretches = _naming_those_that_stay(rule, stretches, earlier.first_address)
        figures[reason_of(rule.options)] += total_rows(removed)
        to_store = before if rule.remembers_removed else stretches
        if recipe.output.mode == "append" and any(each.rows for each in to_store):
            name = append.dedup_name(len(base.appends()) if base else 0, ending)
            files[name], stored[name] = rule.to_store(to_store, into), to_store
    if not (rules and recipe.output.origins):
        return Deduplicated(stretches, figures, files, [])
    named = naming.named_duplicates(space, ledgers, stretches, earlier.places(naming.KEPT), earlier.first_address)
    for name, records in stored.items():
        files[origins.kept_name(name)] = naming.places_to_store(space, ledgers, records, named, into)
    return Deduplicated(stretches, figures, files, named)


def _naming_those_that_stay(rule: Rule, stretches: list[Stretch], first_address: int) -> list[Stretch]:
    """The last rule may have removed a record that an earlier one kept, whose duplicates then name its successor."""
    space, end, columns = rule.space, rule.ledgers.end, list(zip(*(each.removed for each in stretches), strict=True))
    for number, links in enumerate(columns[:-1]):
        starts = [first_address, *first_addresses(stretches)[1:]]
        moved = [each for each, _ in clusters.jumped(space, links, columns[-1], starts, end)]
        columns[number] = tuple(in_stretches(space, moved, stretches, end))
    return [replace(each, removed=own) for each, own in zip(stretches, zip(*columns, strict=True), strict=True)]


def reason_of(rule: Dedup) -> str:
    return f"{'similar' if rule.near else 'same'} {rule.field}"
