"""Calls the user's function on a fixed number of records at a time."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, features, huggingface, objects, values
from shardwright.core.records.batch import Batch, halved, with_earlier_types
from shardwright.steps.calls import USER_ERRORS, Call, Verb, WrongResult

_FORMS = "a DataFrame, an Arrow table, a Dataset, a dict of columns or a list of records"


def apply(call: Call, verb: Verb, form: str, size: int, batches: Iterator[Batch]) -> Iterator[Batch]:
    def attempt(batch: Batch) -> list[Batch] | BaseException:
        function, table = call.function(), batch.table()
        given = _converter(form)(table)
        extras = next(call.arguments(batch.take(slice(1))))
        if "index" in extras:
            extras["index"] = batch.origins.row.copy()
        try:
            returned = function(given, **extras)
            return [_filtered(batch, returned)] if verb == "filter" else _results(batch, table.schema, returned)
        except USER_ERRORS as error:
            return error

    for batch in _in_batches_of(size, (replace(each, drawn_from=None) for each in batches)):
        outcome = attempt(batch)
        if isinstance(outcome, BaseException):
            outcome = _salvage(call, batch, outcome, attempt)
        yield from filter(len, outcome)


def _salvage(
    call: Call, batch: Batch, error: BaseException, attempt: Callable[[Batch], list[Batch] | BaseException]
) -> list[Batch]:
    """Reject the records that fail in the same way alone, and run the others again as one batch."""
    guilty = []
    if len(batch) > 1 and not isinstance(error, MemoryError | WrongResult):
        position = 0
        for stretch, alone in halved(batch, lambda each: error if each is batch else attempt(each)):
            if isinstance(alone, type(error)):
                call.reject(batch, position, alone)
                guilty.append(position)
            position += len(stretch)
    batch = batch.without(guilty)
    if guilty and len(batch):
        outcome = attempt(batch)
        if not isinstance(outcome, BaseException):
            return outcome
        error = outcome
    for position in range(len(batch)):
        call.reject(batch, position, error, f" (on a batch of {len(batch):,} records)" if len(batch) > 1 else "")
    return []


def _in_batches_of(size: int, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Whatever sizes arrive, only the last batch is short."""
    waiting: list[Batch] = []
    room = size
    for batch in batches:
        start = 0
        while len(batch) - start >= room:
            yield Batch.concat([*waiting, batch.take(slice(start, start + room))])
            waiting, start, room = [], start + room, size
        if start < len(batch):
            waiting.append(batch.take(slice(start, None)))
            room -= len(batch) - start
    if waiting:
        yield Batch.concat(waiting)


def _converter(form: str) -> Callable[[pa.Table], Any]:
    if form == "pandas":
        from shardwright.core.records.frames import to_frame

        return to_frame
    return huggingface.to_dataset if form == "datasets" else pa.Table.combine_chunks


def _filtered(batch: Batch, returned: Any) -> Batch:
    """A null keeps nothing, as in SQL."""
    try:
        mask = returned if isinstance(returned, pa.Array | pa.ChunkedArray) else pa.array(returned)
    except (TypeError, ValueError, pa.ArrowException):
        mask = None
    if mask is None or len(mask) != len(batch) or mask.type not in (pa.bool_(), pa.null()):
        what = f"a {type(returned).__name__}" if mask is None else f"{len(mask):,} {mask.type} values"
        raise WrongResult(f"returned {what} instead of one boolean for each record")
    return batch.take(np.flatnonzero(arrays.to_numpy(arrays.single(mask).cast(pa.bool_()).fill_null(False))))


def _results(batch: Batch, schema: pa.Schema, returned: Any) -> list[Batch]:
    """Results cannot be traced to single records, so they descend from the batch's first."""
    first, made, count = replace(batch.origins.take(slice(1)), keys={}), [], 0
    for each in returned if isinstance(returned, Iterator) else [returned]:
        try:
            data = _data(each, schema)
        except ValueError as error:
            raise WrongResult(f"returned a batch that cannot be stored: {error}") from None
        origins = first.children(np.zeros(len(data)), np.arange(count, count + len(data)))
        made.append(Batch(data, origins, batch.scope, schema))
        count += len(data)
    return made


def _data(returned: Any, earlier: pa.Schema) -> pa.Table | list[Any]:
    if isinstance(returned, pa.Table | pa.RecordBatch):
        return huggingface.from_arrow(returned)
    if huggingface.is_dataset(returned):
        return huggingface.from_dataset(returned)
    if isinstance(returned, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        from shardwright.core.records.frames import from_frame

        return from_frame(returned, earlier)
    if isinstance(returned, Mapping):
        return _from_columns(returned, earlier)
    if isinstance(returned, list) and all(isinstance(record, Mapping) for record in returned):
        return objects.detach(returned)
    what = "None" if returned is None else f"a {type(returned).__name__}"
    raise WrongResult(f"returned {what} instead of {_FORMS}")


def _from_columns(given: Mapping[str, Any], earlier: pa.Schema) -> pa.Table | list[Any]:
    for name, column in given.items():
        if not isinstance(name, str) or isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__"):
            raise WrongResult(f"returned a dict in which {name!r} is no column; it should return {_FORMS}")
    if len({len(column) for column in given.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column):,}" for name, column in given.items())
        raise WrongResult(f"returned columns of different lengths: {lengths}")
    if not given:
        return []
    columns = [_column(column, name) for name, column in given.items()]
    table = features.with_features(pa.Table.from_arrays(columns, list(given)))
    typed = [name for name, column in given.items() if hasattr(column, "dtype") or hasattr(column, "null_count")]
    return with_earlier_types(table, pa.schema([field for field in earlier if field.name not in typed]))


def _column(column: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(column, "to_frame"):
        from shardwright.core.records.frames import from_frame

        return from_frame(column.reset_index(drop=True).to_frame(name))[name]
    return values.to_array(list(column), name)
