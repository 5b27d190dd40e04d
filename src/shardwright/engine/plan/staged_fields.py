"""The fields that the staged records turn out to have, checked against what the recipe needs."""

from typing import Self

import pyarrow as pa

from shardwright.core.errors import DataError, suggest
from shardwright.core.frozen import frozen
from shardwright.core.manifest import Manifest
from shardwright.core.records import arrays, measures, schemas
from shardwright.core.records.arrays import ATTENTION, LABELS, TOKENS
from shardwright.engine.plan import objects
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.plan.shapes import POSITIONS, SEQ_LENGTHS, ChunkSchemas, published_schema
from shardwright.engine.prepared import PreparedRecipe

_PACKED_ALREADY = (
    f"`pack` replaces the records' own `{POSITIONS}`. If they are packed already, each row now counts as one "
    "document, padding included: pack the documents that they were made from instead"
)
_PADDED = (
    f"some records' `{ATTENTION}` has zeros, and {{}} takes such padding for text, so a model would be trained on it: "
    "tokenize without padding, or cut it off in a step"
)


@frozen
class StagedFields:
    schema: pa.Schema
    per_token: list[str]
    """The fields that are packed."""
    shapes: ChunkSchemas
    warnings: list[str]

    @classmethod
    def of(cls, prepared: PreparedRecipe, ledgers: Ledgers, base: Manifest | None) -> Self | None:
        """None if nothing is staged."""
        found = ledgers.placed_schemas()
        if not found:
            return None
        writer, pack, published = prepared.format, prepared.recipe.pack, published_schema(base)
        names = list(dict.fromkeys(name for schema, _ in found for name in schema.names))
        _check_tokens(prepared, ledgers, names)
        per_token = _packable(names, found, ledgers.token_fields.uneven) if pack else []
        # Fields that are not written need not agree.
        written = set([TOKENS] if writer.tokens_only else per_token if pack else names)
        found = [(pa.schema(field for field in schema if field.name in written), place) for schema, place in found]
        _refuse_unions(found)
        found, warnings = objects.settled(found, prepared, ledgers, published)
        if pack and POSITIONS in names:
            warnings = [*warnings, _PACKED_ALREADY]
        if ledgers.token_fields.padded and (pack or writer.tokens_only):
            warnings = [*warnings, _PADDED.format("`pack`" if pack else f"the format {writer.name}")]
        unified = {field.name: field for field in schemas.unify(found)}
        schema = pa.schema(unified[name] if name in written else pa.field(name, pa.null()) for name in names)
        shapes = ChunkSchemas.of(schema, writer, pack, per_token, published)
        return cls(schema, per_token, shapes, [*warnings, *writer.warnings(shapes.stored)])


def _refuse_unions(found: objects.PlacedSchemas) -> None:
    for schema, place in found:
        for field in schema:
            if arrays.has_part(field.type, pa.types.is_union):
                raise DataError(
                    f"{place}: field {field.name!r} holds an Arrow union, which no format stores: "
                    "give it one type in a step, or leave it out with `select`"
                )


def _check_tokens(prepared: PreparedRecipe, ledgers: Ledgers, names: list[str]) -> None:
    recipe = prepared.recipe
    users = {
        f"the format {prepared.format.name}": prepared.format.tokens_only,
        "`pack`": recipe.pack,
        "`chunk: {tokens: n}`": recipe.chunk.tokens,
        "a mix by tokens": recipe.mix and recipe.mix.by == "tokens",
    }
    if not ledgers.has_tokens and (user := next((name for name, used in users.items() if used), None)):
        hint = "" if TOKENS in names else f": add a `tokenize` step, or rename a field ({suggest(TOKENS, names)})"
        place = ledgers.place_without_tokens()
        raise DataError(f"{place}: {user} needs one flat list of tokens in {TOKENS!r}, and there is none{hint}")


def _packable(names: list[str], found: objects.PlacedSchemas, uneven: frozenset[str]) -> list[str]:
    """The fields that hold one value for each token in every record."""
    everywhere = set.intersection(*(set(each.names) for each, _ in found)) - uneven - {POSITIONS, SEQ_LENGTHS}
    labels = (field.type for schema, _ in found for field in schema if field.name == LABELS)
    if LABELS not in everywhere and any(map(measures.token_type, labels)):
        lacking = [f"those of {place} have none" for schema, place in found if LABELS not in schema.names]
        raise DataError(
            f"`pack` needs {LABELS!r} to be as long as {TOKENS!r} in every record, and "
            f"{next(iter(lacking), 'in some it is not')}: set them in a step, or leave them out with `select`"
        )
    return [name for name in names if name in everywhere]
