"""pandas DataFrames to Arrow and back, without the changes that pandas makes to values by default."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, schemas, values, varying
from shardwright.core.records.earlier_types import with_earlier_types


def to_frame(table: pa.Table) -> pd.DataFrame:
    """Integers and booleans take pandas' nullable types in every batch, whether it holds a null or not."""
    columns = {name: _series(column, name) for name, column in zip(table.column_names, table.columns, strict=True)}
    return pd.DataFrame(columns, index=pd.RangeIndex(table.num_rows))


def from_frame(frame: pd.DataFrame, earlier: pa.Schema | None = None) -> pa.Table:
    """A named index becomes fields. In a column of floats, NaN stays NaN; elsewhere it marks a null."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    names = list(frame.columns)
    for name, count in Counter(names).items():
        if not isinstance(name, str) or count > 1:
            raise DataError(f"a DataFrame's columns need distinct names that are strings, and {name!r} is not one")
    if not names:
        return values.to_table([{}] * len(frame))
    like = {field.name: field.type for field in earlier or ()}
    table = pa.Table.from_arrays([_column(frame[name], name, like.get(name)) for name in names], names)
    if earlier is None:
        return table
    # A column's own dtype is the function's choice; Python objects and strings have none to speak of.
    restorable = [
        field
        for field in earlier
        if field.name in frame.columns and (frame[field.name].dtype.kind == "O" or table[field.name].type == field.type)
    ]
    return with_earlier_types(table, pa.schema(restorable))


def is_reordering(index: pd.Index, of: pd.Index) -> bool:
    """Whether it has the same rows in another order, as after a sort. A named index is a field, and no row number."""
    is_comparable = index.names == [None] and index.is_unique and len(index) == len(of)
    return is_comparable and not index.equals(of) and bool(of.isin(index).all())


def with_nan_and_null(frame: pd.DataFrame) -> list[str]:
    """The columns from `to_frame` in which pandas does not count NaN as missing."""
    floats = [name for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.ArrowDtype)]
    return [
        name for name in floats if np.isnan(arrays.to_numpy(arrays.single(pa.array(frame[name])).drop_null())).any()
    ]


def _series(column: pa.ChunkedArray, field: str) -> Any:
    arrow_type = column.type
    if pa.types.is_nested(arrow_type) or pa.types.is_null(arrow_type):
        return _objects(column, field)
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type):
        name = "boolean" if arrow_type == pa.bool_() else str(arrow_type).replace("u", "U").replace("int", "Int")
        return column.to_pandas(types_mapper=lambda _: pd.api.types.pandas_dtype(name))
    if pa.types.is_floating(arrow_type) and column.null_count:  # numpy could not tell a null from NaN
        return pd.Series(pd.arrays.ArrowExtensionArray(column))
    try:
        return column.to_pandas()
    except ValueError:  # a date or a time that Python cannot hold is treated as in a record
        return _objects(column, field)


def _objects(column: pa.ChunkedArray, field: str) -> pd.Series:
    return pd.Series(np.fromiter(values.field_values(column, field), object, len(column)), dtype=object)


def _column(series: pd.Series, name: str, like: pa.DataType | None) -> pa.Array | pa.ChunkedArray:
    if series.dtype == object:
        cells, missing = series.tolist(), series.isna().tolist()
        floats = any(isinstance(cell, float) and not gone for cell, gone in zip(cells, missing, strict=True))
        return varying.to_array(
            [
                None if gone and not (floats and isinstance(cell, float)) else cell
                for cell, gone in zip(cells, missing, strict=True)
            ],
            name,
            like,
        )
    try:
        numpy_floats = isinstance(series.dtype, np.dtype) and series.dtype.kind == "f"
        column = pa.array(series.to_numpy()) if numpy_floats else pa.array(series)
        column = arrays.cast(column, schemas.plain(pa.schema([(name, column.type)]))[0].type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise DataError(f"field {name!r} is {series.dtype}, which cannot be stored: {error}") from None
    # pandas 3 keeps text as large strings and pandas 2 does not, which must not change the output.
    small = pa.types.is_large_string(column.type) and column.nbytes < 2**31 - 1
    return column.cast(pa.string()) if small else column
