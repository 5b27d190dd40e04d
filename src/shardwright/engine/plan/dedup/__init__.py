"""Corpus-wide decisions about which records are duplicates.

A rule takes the stretches of records that are left, and gives one partition for each: the `address` of every
record that it removes, in ascending order, and the address of the record that is `kept` in its place.
"""

from collections.abc import Sequence
from dataclasses import replace

from shardwright.core.manifest import Manifest
from shardwright.engine.inputs import append
from shardwright.engine.partitions import Workspace
from shardwright.engine.plan.dedup import exact
from shardwright.engine.plan.ledgers import Ledgers, Stretch


def without_duplicates(
    space: Workspace, ledgers: Ledgers, stretches: Sequence[Stretch], base: Manifest | None
) -> list[Stretch]:
    prepared = space.build.prepared
    assert prepared.recipe.dedup is not None
    published = append.dedup_key_files(prepared, base)
    removed = exact.duplicates(space, prepared.recipe.dedup.field, stretches, ledgers.end, published)
    return [replace(each, removed=(*each.removed, own)) for each, own in zip(stretches, removed, strict=True)]
