"""How each field of nested objects is stored, which takes all the staged records and the format to decide."""

from collections.abc import Sequence

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import values, varying
from shardwright.core.records.varying import Variety
from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.cache.gathering import address_of
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.prepared import PreparedRecipe

PlacedSchemas = list[tuple[pa.Schema, str]]


def settled(
    found: PlacedSchemas, prepared: PreparedRecipe, ledgers: Ledgers, published: pa.Schema | None
) -> tuple[PlacedSchemas, list[str]]:
    """The schemas with each field's objects as structs or as `any`, and the warnings about them."""
    writer, staged = prepared.format, [schema for schema, _ in found]
    if values.spare_keys([schema.names for schema in staged]) > values.MAX_SPARE_KEYS:
        raise DataError(f"{_span(found)}: {values.too_many_keys('')}")
    all_schemas = [*staged, published] if published else staged
    varieties = varying.varieties_in(all_schemas)
    # Where some records have a field as `any`, all of them do.
    as_text = {field.name for schema in all_schemas for field in schema if varying.is_any(field.type)}
    warnings = []
    for name, variety in varieties.items():
        if name in as_text or variety == Variety.UNIFORM:
            continue
        if writer.keeps_objects:
            as_text.add(name)
        elif variety == Variety.SPARSE:
            having = [each for each in found if each[0].get_field_index(name) >= 0]
            raise DataError(f"{_span(having)}: {values.too_many_keys(name)}")
        elif variety == Variety.MIXED:
            _refuse_mixed(name, staged, prepared, ledgers)
        else:
            warnings.append(
                f"the objects in field {name!r} differ in their keys, and in {writer.name} each gets the keys that "
                f"it lacks, as nulls: {values.as_any(name)}"
            )

    def retyped(field: pa.Field) -> pa.Field:
        if field.name not in as_text:
            return field.with_type(varying.struct_type(field.type))
        return pa.field(field.name, varying.text_type(field.type))

    return [(pa.schema(map(retyped, schema)), place) for schema, place in found], warnings


def _span(found: PlacedSchemas) -> str:
    return found[0][1] if len(found) == 1 else f"{found[0][1]} to {found[-1][1]}"


def _refuse_mixed(name: str, staged: Sequence[pa.Schema], prepared: PreparedRecipe, ledgers: Ledgers) -> None:
    """Name two rows of one batch whose values clash. `schemas.unify` names those of different batches."""
    if not any(_is_mixed(schema, name) for schema in staged):
        return
    for block, table in enumerate(map(BlockReader(prepared.cache.root, 0).table, ledgers.blocks)):
        if _is_mixed(table.schema, name):
            try:
                varying.as_structs(table.select([name]))
            except values.Unstorable as error:
                raise error.placed(lambda row: ledgers.place(address_of(block, row))) from None  # noqa: B023
    raise DataError(f"no one type holds the values in field {name!r}: {values.as_any(name)}")


def _is_mixed(schema: pa.Schema, name: str) -> bool:
    return name in schema.names and Variety.MIXED in varying.varieties(schema.field(name).type)
