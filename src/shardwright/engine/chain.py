"""A recipe's steps, ready to run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from shardwright.core.errors import suggest
from shardwright.core.records import measures
from shardwright.core.records.arrays import TOKENS
from shardwright.core.records.batch import Batch
from shardwright.steps import Operation


@dataclass(frozen=True)
class BoundStep:
    """One step as it applies to one input."""

    name: str
    operation: Operation
    shared: bool = True


@dataclass(frozen=True)
class Pipeline:
    steps: Sequence[Sequence[BoundStep]]
    """For each input: its own steps, then the shared ones."""
    seed: int
    skip_bad_records: bool
    key_fields: tuple[str, ...] = ()
    named_pools: dict[tuple[int, int, str], Any] = field(default_factory=dict)
    own_pools: dict[tuple[int, int, str], Any] = field(default_factory=dict)
    """What `Scope.pool` has made in this worker, by input, step and file."""


def hashing_keys(fields: tuple[str, ...]) -> BoundStep:
    """The last step of a recipe whose `dedup` or splits name fields."""
    return BoundStep("keys", Operation(apply=partial(_hash_keys, fields)))


def _hash_keys(fields: tuple[str, ...], batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        for name in fields:
            present = batch.field_names()
            hashes = batch.origins.keys.get(name)
            if hashes is None or name in present:
                hashes = measures.key_hashes(batch.column(name))
            batch = replace(batch, origins=replace(batch.origins, keys={**batch.origins.keys, name: hashes}))
            if not (found := hashes.any(axis=1)).all():
                hint = "" if name in present else f": {suggest(name, present)}"
                hint = ": a batch function after `tokenize` needs `keep: true`" if TOKENS in present and hint else hint
                for position in np.flatnonzero(~found).tolist():
                    batch.reject(position, f"`dedup` or a split needs the field {name!r}, which is missing{hint}")
                batch = batch.take(np.flatnonzero(found))
        yield batch
