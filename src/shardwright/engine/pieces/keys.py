"""The hashes and signatures of the fields that `dedup` and splits name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from shardwright.core.errors import suggest
from shardwright.core.records import arrays, measures, nanoseconds
from shardwright.core.records.batch import Batch, lifted, warn_all
from shardwright.core.text import minhash
from shardwright.engine.pieces.scope import StepScope


def hashed(batch: Batch, name: str, values: Sequence[Any], sign: bool) -> Batch:
    """With the hashes of a field's values in its origins. A null's is zeros, as is any non-text's signature."""
    data: Any = None if isinstance(batch.data, list) else lifted(batch, [name]).data
    if data is not None and name in data.column_names:
        for position in nanoseconds.rows_with(data[name]):
            batch.warn(position, f"{nanoseconds.describe(name)}, so `dedup` and splits do not see them")
    if values and isinstance(first := values[0], dict) and first.keys() == {"bytes", "path"} and all(first.values()):
        advice = f"to compare only the content, give the input `schema: {{{name}: image}}`, or audio or video"
        warn_all(batch, f"`dedup` and splits compare the files in field {name!r} by their names too: {advice}")
    origins = replace(batch.origins, keys={**batch.origins.keys, name: measures.key_hashes(values)})
    if sign:
        texts = [position for position, value in enumerate(values) if isinstance(value, str)]
        signatures = np.zeros((len(values), minhash.HASHES), np.uint16)
        signatures[texts] = minhash.sign([values[position] for position in texts])
        origins = replace(origins, signatures={**origins.signatures, name: signatures})
    return replace(batch, origins=origins)


def with_keys(user: str, names: Sequence[str], signed: Sequence[str], scope: StepScope, batch: Batch) -> Batch:
    """The records that have a value in these fields, with its hash. A removed field keeps its earlier hash."""
    for name in names:
        present = lifted(batch, [name]).field_names()
        if name in present or name not in batch.origins.keys:
            batch = hashed(batch, name, values := batch.column(name), name in signed)
            for kind, first in measures.key_kinds(values).items():
                scope.note_key_kind(name, kind, int(batch.origins.file[first]), int(batch.origins.row[first]))
        if not (hashes := batch.origins.keys[name]).any(axis=1).all():
            reason = f"`{user}` needs the field {name!r}, which is missing{_hint(name, present)}"
            batch = _unless_zero(batch, hashes, reason)
        if name in signed:
            reason = f"`dedup` with `near` needs text in the field {name!r}"
            batch = _unless_zero(batch, batch.origins.signatures[name], reason)
    return batch


def _unless_zero(batch: Batch, hashes: npt.NDArray[Any], reason: str) -> Batch:
    lacking = np.flatnonzero(~hashes.any(axis=1)).tolist()
    for position in lacking:
        batch.reject(position, reason)
    return batch.without(lacking)


def _hint(name: str, present: list[str]) -> str:
    if name in present:
        return " or null"
    if arrays.TOKENS in present:
        return (
            f": after the steps, the record has {', '.join(map(repr, present))}. Check the spelling. "
            "If you mean the field that was tokenized, give the step that tokenizes it `keep: true`"
        )
    return f": {suggest(name, present)}"
