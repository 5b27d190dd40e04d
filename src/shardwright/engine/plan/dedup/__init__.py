"""Corpus-wide decisions about which records are duplicates. `base.py` has the contract of a rule."""

from collections import Counter
from dataclasses import dataclass, replace

from shardwright.engine.inputs import append
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import Partition, total_rows
from shardwright.engine.plan.dedup import clusters
from shardwright.engine.plan.dedup.base import Published, Rule, in_stretches
from shardwright.engine.plan.dedup.exact import Exact
from shardwright.engine.plan.dedup.near import Near
from shardwright.engine.plan.ledgers import Ledgers, Stretch, first_addresses
from shardwright.recipe.sections import Dedup


@dataclass(frozen=True)
class Deduplicated:
    stretches: list[Stretch]
    """All of the ledgers', each with what every rule has `removed`."""
    figures: dict[str, int]
    """How many records each rule removed."""
    files: dict[str, list[Partition]]
    """In mode `append`, the rows of the files that later appends need, by the ends of their names."""


def without_duplicates(space: Workspace, ledgers: Ledgers, into: str) -> Deduplicated:
    """Each rule decides among the records that those before it have left."""
    recipe, stretches, figures, files = space.build.prepared.recipe, ledgers.stretches(), Counter[str](), {}
    rules = [(Near if each.near else Exact)(space, ledgers, each) for each in recipe.dedup_rules]
    endings = [rule.suffix if len(rules) == 1 else f"-{n}{rule.suffix}" for n, rule in enumerate(rules, 1)]
    first_address = 0
    for rule, ending in zip(rules, endings, strict=True):
        published: list[Published] = []
        for file, size in reversed(append.dedup_files(space.build.prepared, ledgers.snapshot.base, ending)):
            first_address -= (rows := size // rule.stored.itemsize)
            published.insert(0, Published(file, rule.stored, 0, rows, first_address))
        before, removed = stretches, rule.duplicates(stretches, published)
        stretches = [replace(each, removed=(*each.removed, own)) for each, own in zip(before, removed, strict=True)]
        if recipe.output.origins:
            stretches = _naming_those_that_stay(rule, stretches, first_address)
        figures[reason_of(rule.options)] += total_rows(removed)
        if recipe.output.mode == "append":
            files[ending] = rule.to_store(before if rule.remembers_removed else stretches, into)
    return Deduplicated(stretches, figures, {ending: rows for ending, rows in files.items() if total_rows(rows)})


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
