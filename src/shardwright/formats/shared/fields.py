"""Looking inside a schema's nested fields, for formats that refuse or re-encode some types."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, schemas


def walk(schema: pa.Schema, is_leaf: arrays.TypeTest | None = None) -> Iterator[tuple[str, pa.DataType]]:
    """Every type in the schema, outer ones first, each with its path: `boxes[].label`."""

    def visit(path: str, arrow_type: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
        yield path, arrow_type
        if arrays.is_list(arrow_type):
            yield from visit(f"{path}[]", arrow_type.value_type)
        elif not (is_leaf and is_leaf(arrow_type)):
            for child in map(arrow_type.field, range(arrow_type.num_fields)):
                yield from visit(f"{path}.{child.name}", child.type)

    for field in schema:
        yield from visit(field.name, field.type)


def item_type(arrow_type: pa.DataType) -> pa.DataType | None:
    """The type of a list's items or of an array's numbers; None for anything else."""
    lists = arrow_type[0].type if arrays.array_kind(arrow_type) else arrow_type
    return lists.value_type if arrays.is_list(lists) else None


def refuse_no_fields(schema: pa.Schema, format: str) -> None:
    if not schema.names:
        raise DataError(f"the records have no fields, so {format} has nothing to store")


def refuse_unless(stores: Callable[[pa.DataType], bool], schema: pa.Schema, format: str, advice: str) -> None:
    """Raise `DataError` for the first field, at any depth, whose type the format cannot give back."""
    refuse_no_fields(schema, format)
    for path, arrow_type in walk(schema):
        if not stores(arrow_type):
            what = schemas.describe(arrow_type)
            raise DataError(f"field {path!r} holds {what} values, which {format} cannot give back: {advice}")
