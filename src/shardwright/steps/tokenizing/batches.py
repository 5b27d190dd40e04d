"""How the tokenizing steps read a batch, find its bad records, and write their results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import widening
from shardwright.core.records.batch import Batch, halved, lifted

T = TypeVar("T")


class Unusable(DataError):
    """Some record of a batch cannot be converted. The message is the reason, without a place."""


def as_utf8(texts: Iterable[str]) -> list[bytes]:
    try:
        return list(map(str.encode, texts))
    except UnicodeEncodeError:
        raise Unusable("the text holds a lone surrogate") from None


def attempted(convert: Callable[..., T], *arguments: Any) -> T | Unusable:
    try:
        return convert(*arguments)
    except Unusable as error:
        return error


def _reject(batch: Batch, reason: str) -> None:
    batch.reject(0, reason)


def converted(
    convert: Callable[[Batch], T], batches: Iterable[Batch], refuse: Callable[[Batch, str], None] = _reject
) -> Iterator[T]:
    """Convert whole batches, so that good data pays nothing for the bookkeeping of rows."""
    for batch in filter(len, batches):
        for stretch, outcome in halved(batch, partial(attempted, convert)):
            if isinstance(outcome, BaseException):
                refuse(stretch, str(outcome))
            else:
                yield outcome


def required(batch: Batch, field: str, kind: Any, wanted: str) -> list[Any]:
    """A field's values, all of which must be of one kind. `wanted` names that kind in the message."""
    column = batch.column(field)
    for found in set(map(type, column)):
        if issubclass(found, kind) and found is not bool:
            continue
        if found is not type(None):
            raise Unusable(f"field {field!r} must be {wanted}, not {found.__name__}")
        names = batch.field_names()
        state = "null" if field in names else "missing"
        raise Unusable(f"field {field!r} is {state}; the record has {', '.join(map(repr, names)) or 'no fields'}")
    return column


def with_columns(batch: Batch, columns: Mapping[str, pa.Array], without: Sequence[str] = ()) -> Batch:
    """The batch with new fields at its end, in place of any of the same names."""
    batch = lifted(batch, without)
    names = batch.field_names()
    dropped = [name for name in names if name in without or name in columns]
    if dropped == names:
        return batch.with_data(pa.Table.from_arrays(list(columns.values()), list(columns)))
    table = widening.marked(batch.exact_table(without=dropped), batch.data)
    for name, column in columns.items():
        table = table.append_column(pa.field(name, column.type), column)
    return batch.with_data(table)
