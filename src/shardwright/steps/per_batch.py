"""Calls the user's function on a fixed number of records at a time."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, features, huggingface, losses, objects, schemas, values, varying, widening
from shardwright.core.records.batch import Batch, halved, in_batches_of, in_python, warn_all
from shardwright.core.records.earlier_types import with_earlier_types
from shardwright.core.records.offsets import offsets_of
from shardwright.steps.batch_progress import BatchProgress
from shardwright.steps.calls import USER_ERRORS, UserFunction, Verb, WrongResult
from shardwright.steps.second_opinion import SecondOpinion

_FORMS = "a DataFrame, an Arrow table, a Dataset, a dict of columns or a list of records"


class PerBatch:
    def __init__(self, call: UserFunction, verb: Verb, form: str, size: int, aligned: bool) -> None:
        self.call, self.verb, self.form, self.size, self.aligned = call, verb, form, size, aligned
        self._second_opinion = SecondOpinion(call, partial(_arguments, call, form), yields=verb != "filter")

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in in_batches_of(self.size, map(self._checked, batches)):
            progress = BatchProgress(batch)
            attempt = partial(self._attempt, progress)
            outcome = attempt(batch)
            if isinstance(outcome, BaseException):
                outcome = _salvage(self.call, batch, outcome, attempt)
            progress(len(batch))
            yield from filter(len, outcome)

    def _checked(self, batch: Batch) -> Batch:
        if self.form == "dict":  # the other forms give a column one type in any case
            widening.warn(batch, self.call.mentions, widening.INTEGERS)
        return batch

    def _attempt(self, progress: BatchProgress, batch: Batch) -> list[Batch] | BaseException:
        function = self.call.function()
        given, schema = _in_form(batch, self.form)
        extras = self.call.batch_arguments(batch, progress)
        if self.form == "pandas":
            from shardwright.steps import pandas_habits

            pandas_habits.check_given(given, batch)

        def finish(returned: Any) -> list[Batch]:
            if self.form == "pandas":
                returned = pandas_habits.in_order(returned, batch, self.verb == "filter", self.aligned)
            return [_filtered(batch, returned)] if self.verb == "filter" else self._results(batch, schema, returned)

        try:
            results = finish(function(given, **extras))
        except USER_ERRORS as error:
            return self._second_opinion.ask(batch, error, finish)
        if batch.scope.skips:
            self._second_opinion.passed(batch)
        return results

    def _results(self, batch: Batch, schema: pa.Schema, returned: Any) -> list[Batch]:
        made = [
            _stored(each, batch, schema, self.form)
            for each in (returned if isinstance(returned, Iterator) else [returned])
        ]
        if len(made) == 1 and isinstance(made[0], pa.Table) and len(made[0]) == len(batch):
            made = [_with_exact_objects(made[0], batch, schema)]
        edges = offsets_of([len(data) for data in made]).tolist()
        if self.aligned and edges[-1] != len(batch):
            raise WrongResult(f"is `aligned`, but returned {edges[-1]:,} rows for {len(batch):,}")
        origins = batch.origins
        if not self.aligned:  # results cannot be traced to single records, so they descend from the batch's first
            origins = origins.as_one().children(np.zeros(edges[-1]), np.arange(edges[-1]))
        spans = (slice(*each) for each in pairwise(edges))
        return [Batch(data, origins.take(span), batch.scope, schema) for data, span in zip(made, spans, strict=True)]


def _salvage(
    call: UserFunction, batch: Batch, error: BaseException, attempt: Callable[[Batch], list[Batch] | BaseException]
) -> list[Batch]:
    """Reject the records that fail in the same way alone, and run the others again as one batch."""
    guilty = []
    if len(batch) > 1 and not isinstance(error, MemoryError | WrongResult):
        position = 0
        for stretch, alone in halved(batch, lambda each: error if each is batch else attempt(each)):
            if isinstance(alone, BaseException) and _is_like(alone, error):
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


def _is_like(one: BaseException, other: BaseException) -> bool:
    """`isinstance`, by name: an error from another process may have its own copy of the user's class."""
    return type(other).__name__ in [cls.__name__ for cls in type(one).__mro__]


def _arguments(call: UserFunction, form: str, batch: Batch) -> tuple[Any, dict[str, Any]]:
    return _in_form(batch, form)[0], call.batch_arguments(batch)


def _in_form(batch: Batch, form: str) -> tuple[Any, pa.Schema]:
    """What the function gets, and the types that its results get back where they fit."""
    if form == "dict" and isinstance(batch.data, list) and all(isinstance(each, Mapping) for each in batch.data):
        # Not through Arrow, which would give the values of a field one type.
        columns = {name: objects.copied(batch.column(name)) for name in batch.field_names()}
        return columns, batch.earlier or pa.schema([])
    if form == "dict":
        table = batch.exact_table()
        return in_python(batch, _as_lists, table), table.schema
    table = batch.table()
    if form == "pandas":
        from shardwright.core.records.frames import to_frame

        return in_python(batch, to_frame, table), table.schema
    return huggingface.to_dataset(table) if form == "datasets" else table.combine_chunks(), table.schema


def _as_lists(table: pa.Table) -> dict[str, list[Any]]:
    return {name: values.field_values(table[name], name) for name in table.column_names}


def _with_exact_objects(result: pa.Table, batch: Batch, given: pa.Schema) -> pa.Table:
    """Undo what structs did to the batch's objects, in the fields that a function returned as it was `given` them."""
    names = {field.name for field in given if arrays.holds(field.type, arrays.is_object)} & set(result.column_names)
    if not names:
        return result
    exact = batch.exact_table(without=[name for name in given.names if name not in names])
    for each, column in zip(exact.schema, map(arrays.single, exact.columns), strict=True):
        own = result[each.name]
        noted = column.type != own.type == varying.struct_type(column.type)
        if noted and arrays.single(own).equals(schemas.widen(column, own.type, each.name)):
            result = result.set_column(result.schema.get_field_index(each.name), each, column)
    return result


def _filtered(batch: Batch, returned: Any) -> Batch:
    """A null keeps nothing, as in SQL."""
    try:
        mask = returned if isinstance(returned, pa.Array | pa.ChunkedArray) else pa.array(returned)
    except (TypeError, ValueError, LookupError, pa.ArrowException):  # a DataFrame gives a KeyError
        mask = None
    if mask is None or len(mask) != len(batch) or mask.type not in (pa.bool_(), pa.null()):
        what = f"a {type(returned).__name__}" if mask is None else f"{len(mask):,} {mask.type} values"
        raise WrongResult(f"returned {what} instead of one boolean for each record")
    return batch.take(np.flatnonzero(arrays.to_numpy(arrays.single(mask).cast(pa.bool_()).fill_null(False))))


def _stored(returned: Any, batch: Batch, earlier: pa.Schema, form: str) -> pa.Table | list[Any]:
    for _, loss in losses.of(returned):
        warn_all(batch, loss)
    try:
        return _data(returned, earlier, form)
    except ValueError as error:
        raise WrongResult(f"returned a batch that cannot be stored: {error}") from None


def _data(returned: Any, earlier: pa.Schema, form: str) -> pa.Table | list[Any]:
    if isinstance(returned, pa.Table | pa.RecordBatch):
        return huggingface.from_arrow(returned)
    if huggingface.is_dataset(returned):
        return huggingface.from_dataset(returned, earlier)
    if isinstance(returned, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        from shardwright.core.records.frames import from_frame

        return from_frame(returned, earlier)
    if isinstance(returned, Mapping):
        return _from_columns(returned, earlier, form)
    if isinstance(returned, list) and all(isinstance(record, Mapping) for record in returned):
        return objects.copied(returned, plain=True)
    what = "None" if returned is None else f"a {type(returned).__name__}"
    raise WrongResult(f"returned {what} instead of {_FORMS}")


def _from_columns(given: Mapping[str, Any], earlier: pa.Schema, form: str) -> pa.Table | list[Any]:
    for name, column in given.items():
        if not isinstance(name, str) or isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__"):
            raise WrongResult(f"returned a dict in which {name!r} is not a column; it should return {_FORMS}")
    if len({len(column) for column in given.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column):,}" for name, column in given.items())
        raise WrongResult(f"returned columns of different lengths: {lengths}")
    if not given:
        return []
    if form == "dict" and all(isinstance(column, list) for column in given.values()) and arrays.BARE not in given:
        return [
            objects.copied(dict(zip(given, row, strict=True)), plain=True) for row in zip(*given.values(), strict=True)
        ]
    earlier = varying.struct_schema(earlier)
    like = {field.name: field.type for field in earlier}
    columns = [_column(column, name, like.get(name)) for name, column in given.items()]
    table = features.with_features(pa.Table.from_arrays(columns, list(given)))
    typed = [name for name, column in given.items() if hasattr(column, "dtype") or hasattr(column, "null_count")]
    return with_earlier_types(table, pa.schema([field for field in earlier if field.name not in typed]))


def _column(column: Any, name: str, like: pa.DataType | None) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(column, "to_frame"):
        from shardwright.core.records.frames import from_frame

        return from_frame(column.reset_index(drop=True).to_frame(name))[name]
    return varying.to_array(list(column), name, like)
