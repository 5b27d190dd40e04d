"""Dates and times as Spark, Hive and Impala write them to Parquet, which pyarrow would change in silence.

Their INT96 timestamps reach any year. pyarrow reads them as nanoseconds in 64 bits, which wrap around
outside the years 1677 to 2262. And Spark used to count early dates by the Julian calendar.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays

_GREGORIAN_START = np.datetime64("1582-10-15")
_MOST_MICROSECONDS = (2**63 - 1) // 1000
"""The furthest from 1970 that nanoseconds reach."""


def examine(fine: Any, coarse: Any, fields: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The columns that nanoseconds cannot hold, and warnings.

    `fine` and `coarse` are a `ParquetFile` each, which read INT96 as nanoseconds and as microseconds.
    """
    far, int96, warnings = [], [], []
    metadata = fine.metadata.metadata or {}
    for field, other in zip(fine.schema_arrow, coarse.schema_arrow, strict=True):
        if fields and field.name not in fields:
            continue
        is_int96 = field.type != other.type
        if is_int96:
            int96.append(field.name)
            if any(np.abs(each.view(np.int64)).max() > _MOST_MICROSECONDS for each in _times(coarse, other, "M8[us]")):
                far.append(field.name)
        if _is_julian(metadata, is_int96) and any(
            each.min() < _GREGORIAN_START for each in _times(coarse, other, "M8[D]")
        ):
            warnings.append(
                f"column {field.name!r} has dates before {_GREGORIAN_START} in Spark's old calendar, which are read "
                "some days off: write the file again with Spark 3.1 or later, in the rebase mode CORRECTED"
            )
    if far:
        warnings += [
            f"column {name!r} loses its nanoseconds: {far[0]!r} has years that only microseconds reach"
            for name in int96
            if _has_nanoseconds(fine, coarse, name)
        ]
    return far, warnings


def _is_julian(metadata: dict[bytes, bytes], is_int96: bool) -> bool:
    """The test that Spark itself makes, in `DataSourceUtils.getRebaseSpec`."""
    since, flag = (b"3.1.0", b"legacyINT96") if is_int96 else (b"3.0.0", b"legacyDateTime")
    version = metadata.get(b"org.apache.spark.version")
    return version is not None and (version < since or b"org.apache.spark." + flag in metadata)


def _has_nanoseconds(fine: Any, coarse: Any, name: str) -> bool:
    # Where the nanoseconds wrap around, so does this product, and by as much.
    pairs = zip(*(_times(each, each.schema_arrow.field(name)) for each in (fine, coarse)), strict=True)
    return any(
        one.dtype != other.dtype and (one.view(np.int64) != other.view(np.int64) * 1000).any() for one, other in pairs
    )


def _times(reader: Any, field: pa.Field, dtype: str | None = None) -> Iterator[npt.NDArray[Any]]:
    """Every date and timestamp in a column, however deep, in runs that are not empty."""
    if not arrays.has_part(field.type, _is_time):
        return
    for batch in reader.iter_batches(4096, columns=[field.name], use_threads=False):
        for leaf in _leaves(batch[field.name]):
            if len(times := leaf.drop_null().to_numpy(zero_copy_only=False)):
                yield times.astype(dtype or times.dtype)


def _is_time(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type))


def _leaves(values: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(values.type):
        for child in values.flatten():
            yield from _leaves(child)
    elif pa.types.is_map(values.type):
        yield from _leaves(values.values)
    elif arrays.is_list(values.type):
        yield from _leaves(values.flatten())
    elif _is_time(values.type):
        yield values
