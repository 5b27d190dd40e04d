"""Calls the user's function on one record at a time."""

import sys
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.core.records import arrays, objects
from shardwright.core.records.batch import Batch
from shardwright.steps.calls import USER_ERRORS, Call, Verb, WrongResult

RESULT_BYTES = 4 << 20
"""Results are handed on when about this many bytes have gathered, however small their inputs were."""

_RESULT_ROWS = 1 << 16
_UNWEIGHED = 16


@dataclass(frozen=True)
class PerRecord:
    call: Call
    verb: Verb

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        each_batch = {"map": _map, "flat_map": _flat_map, "filter": _filter}[self.verb]
        for batch in batches:
            yield from each_batch(self.call, batch)


class _Results:
    """Gathers results until they are worth a batch."""

    def __init__(self, batch: Batch, numbered: bool) -> None:
        self.batch = batch
        self.numbered = numbered
        self.records: list[Any] = []
        self.parents: list[int] = []
        self.ordinals: list[int] = []
        self._bytes = 0
        self._weighed = 0
        self._weigh_at = 1

    def add(self, record: Any, parent: int, ordinal: int = 0) -> bool:
        """Returns whether it is time to `flush`."""
        self.records.append(record)
        self.parents.append(parent)
        self.ordinals.append(ordinal)
        count = len(self.records)
        if count < self._weigh_at:
            return False
        # Weighing a small record takes longer than making it, so one stands for its neighbours.
        size = objects.weigh(record)
        self._bytes += size * (count - self._weighed)
        self._weighed, self._weigh_at = count, count + (_UNWEIGHED if size < RESULT_BYTES >> 10 else 1)
        return self._bytes >= RESULT_BYTES or count >= _RESULT_ROWS

    def flush(self) -> Iterator[Batch]:
        records, parents, ordinals = self.records, self.parents, self.ordinals
        self.records, self.parents, self.ordinals = [], [], []
        self._bytes, self._weighed, self._weigh_at = 0, 0, 1
        if records:
            origins = self.batch.origins
            origins = origins.children(parents, ordinals) if self.numbered else origins.take(parents)
            yield self.batch.with_data(records, origins)


def _map(call: Call, batch: Batch) -> Iterator[Batch]:
    function, results = call.function(), _Results(batch, numbered=False)
    for position, (record, extras) in enumerate(zip(batch.records(), call.arguments(batch), strict=False)):
        try:
            result = function(record, **extras)
            if type(result) is not dict:
                _check_record(result, "returned")
        except USER_ERRORS as error:
            call.reject(batch, position, error)
        else:
            if results.add(result, position):
                yield from results.flush()
    yield from results.flush()


def _flat_map(call: Call, batch: Batch) -> Iterator[Batch]:
    """A record that fails gives no results at all, so they are held back if the build may go on."""
    function, results = call.function(), _Results(batch, numbered=True)
    for position, (record, extras) in enumerate(zip(batch.records(), call.arguments(batch), strict=False)):
        made = _made(call, batch, position, function, record, extras)
        if batch.scope.skips:
            held = list(made)
            made = () if held and held[-1] is None else held
        for ordinal, result in enumerate(made):
            if results.add(result, position, ordinal):
                yield from results.flush()
    yield from results.flush()


def _made(call: Call, batch: Batch, position: int, function: Any, record: Any, extras: Any) -> Iterable[Any]:
    """The results of one record, ending in None if it was rejected."""
    try:
        returned = function(record, **extras)
        if not isinstance(returned, list | tuple | range | np.ndarray | Iterator):
            _check_iterable(returned)
        for result in returned:
            if type(result) is not dict:
                _check_record(result, "gave")
            yield objects.detach(result)  # generators often yield one dict or buffer again and again
    except USER_ERRORS as error:
        call.reject(batch, position, error)
        yield None


def _filter(call: Call, batch: Batch) -> Iterator[Batch]:
    function, kept = call.function(), []
    for position, (record, extras) in enumerate(zip(batch.records(), call.arguments(batch), strict=False)):
        try:
            # A filter decides and changes nothing, which is what lets its results be kept as a mask.
            verdict = function(objects.copied(record), **extras)
            if type(verdict) is not bool and isinstance(verdict, Iterator | Awaitable):
                raise WrongResult(f"returned a {type(verdict).__name__} instead of True or False")
            if verdict:
                kept.append(position)
        except USER_ERRORS as error:
            call.reject(batch, position, error)
    if kept:
        yield batch if len(kept) == len(batch) else batch.take(kept)


def _check_record(result: Any, how: str) -> None:
    if result is None:
        raise WrongResult(
            f"{how} None instead of a record; to leave records out, use `filter` or a function that yields"
        )
    if isinstance(result, Iterator):
        raise WrongResult(f"{how} a generator instead of a record; for several records, use `flat_map`")


def _check_iterable(returned: Any) -> None:
    pandas = sys.modules.get("pandas")
    single = (Mapping, str, bytes, *([pandas.DataFrame] if pandas else []))
    if isinstance(returned, single) or not (isinstance(returned, Iterable) or arrays.kind_of_value(returned)):
        what = "None" if returned is None else f"a {type(returned).__name__}"
        raise WrongResult(f"returned {what}; a `flat_map` function returns a list of records, or yields them")
    if isinstance(returned, set | frozenset):
        raise WrongResult("returned a set, whose order differs between processes; return it sorted")
