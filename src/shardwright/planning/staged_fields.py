"""The fields that the staged records turn out to have, checked against what the recipe needs."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from shardwright.errors import DataError, suggest
from shardwright.job import Job
from shardwright.manifest import Manifest
from shardwright.planning.catalog import Catalog
from shardwright.planning.shapes import LABELS, POSITIONS, SEQ_LENGTHS, Shapes, published_schema
from shardwright.records import measures, schemas
from shardwright.records.arrays import TOKENS


@dataclass(frozen=True)
class StagedFields:
    schema: pa.Schema
    per_token: list[str]
    """The fields that are packed."""
    shapes: Shapes

    @classmethod
    def of(cls, job: Job, catalog: Catalog, base: Manifest | None) -> Self | None:
        """None if nothing is staged."""
        found = catalog.placed_schemas()
        if not found:
            return None
        names = list(dict.fromkeys(name for schema, _ in found for name in schema.names))
        _check_tokens(job, catalog, names)
        if job.format.tokens_only:  # fields that are not written need not agree
            tokens = schemas.unify((pa.schema([schema.field(TOKENS)]), place) for schema, place in found)
            schema = pa.schema([*tokens, *((name, pa.null()) for name in names if name != TOKENS)])
        else:
            schema = schemas.unify(found)
        per_token = _packable(schema, [each for each, _ in found], catalog.uneven) if job.recipe.pack else []
        return cls(schema, per_token, Shapes.of(schema, job.format, job.recipe.pack, per_token, published_schema(base)))


def _check_tokens(job: Job, catalog: Catalog, names: list[str]) -> None:
    recipe = job.recipe
    users = {
        f"the format {job.format.name}": job.format.tokens_only,
        "`pack`": recipe.pack,
        "`chunk: {tokens: n}`": recipe.chunk.tokens,
        "a mix by tokens": recipe.mix and recipe.mix.by == "tokens",
    }
    if not catalog.has_tokens and (user := next((name for name, used in users.items() if used), None)):
        hint = "" if TOKENS in names else f": add a `tokenize` step, or rename a field ({suggest(TOKENS, names)})"
        place = catalog.place(int(catalog.column("tokens").argmin()))
        raise DataError(f"{place}: {user} needs one flat list of tokens in {TOKENS!r}, and there is none{hint}")


def _packable(schema: pa.Schema, found: list[pa.Schema], uneven: set[str]) -> list[str]:
    """The fields that hold one value for each token in every record."""
    everywhere = set.intersection(*(set(each.names) for each in found)) - uneven - {POSITIONS, SEQ_LENGTHS}
    if LABELS in schema.names and LABELS not in everywhere and measures.token_type(schema.field(LABELS).type):
        raise DataError(f"`pack` needs {LABELS!r} to be as long as {TOKENS!r} in every record, and in some it is not")
    return [name for name in schema.names if name in everywhere]
