"""A `datasets.Dataset` as Arrow and back, its features kept."""

import sys
from typing import Any

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, features, values


def is_dataset(value: Any, kind: str = "Dataset") -> bool:
    """Whoever holds one has imported datasets, so we never need to."""
    return isinstance(value, getattr(sys.modules.get("datasets"), kind, ()))


def stored_rows(dataset: Any) -> tuple[pa.Table, Any]:
    """All that the dataset stores, and the numbers of the rows that it shows if it was shuffled or filtered."""
    if dataset.format["type"] == "custom":
        raise ValueError("it has a transform, which runs only when rows are read: pass that function to `map`")
    table = features.with_features(dataset.data.table, dataset.features.to_dict())
    if dataset._indices is None:
        return table, None
    return table, arrays.to_numpy(arrays.single(dataset._indices.table.column(0))).astype("int64")


def from_arrow(data: pa.Table | pa.RecordBatch) -> pa.Table:
    """A user's table in plain types, with the features that it has if it came out of a dataset."""
    names = data.column_names
    if len(set(names)) < len(names):
        raise DataError(f"the table has two columns named {max(names, key=names.count)!r}")
    return features.with_features(pa.Table.from_batches([data]) if isinstance(data, pa.RecordBatch) else data)


def from_dataset(dataset: Any, earlier: pa.Schema | None = None) -> pa.Table:
    """A field that was `any` or media in `earlier` is so again if it has the feature that `to_dataset` gave it."""
    table, shown = stored_rows(dataset)
    declared = pa.schema(filter(features.has_own_type, earlier or ()))
    if declared.names:
        given, now = features.describe(declared), features.describe(table.schema)
        again = {field.name: field for field in declared if now.get(field.name) == given[field.name]}
        table = features.recast(table, pa.schema(again.get(field.name, field) for field in table.schema))
    return table if shown is None else table.take(arrays.from_numpy(shown))


def to_dataset(table: pa.Table) -> Any:
    """datasets has no type for an array of any shape, so those become nested lists."""
    import datasets

    for number, field in enumerate(table.schema):
        if kind := arrays.array_kind(field.type):
            lists = [None if each is None else each.tolist() for each in values.to_values(table[field.name])]
            column = values.to_array(lists, field.name)
            if kind.is_native:
                column = column.cast(_with_leaves(column.type, pa.from_numpy_dtype(kind.stored_dtype)))
            table = table.set_column(number, field.name, column)
    # Without a fingerprint, datasets would hash the whole batch to make one.
    schema = features.to_huggingface(table.schema)
    return datasets.Dataset(arrays.cast_table(features.in_types_of(schema, table), schema), fingerprint="batch")


def _with_leaves(arrow_type: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    return pa.list_(_with_leaves(arrow_type.value_type, leaf)) if arrays.is_list(arrow_type) else leaf
