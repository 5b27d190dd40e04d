"""Calls the user's function on one record at a time."""

import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress, islice
from typing import Any, TypeVar

import numpy as np

from shardwright.core.records import arrays, objects, widening
from shardwright.core.records.batch import Batch, Origins
from shardwright.steps.calls import USER_ERRORS, UserFunction, Verb, WrongResult
from shardwright.steps.second_opinion import SecondOpinion

T = TypeVar("T")

RESULT_BYTES = 4 << 20
"""Results are handed on when about this many bytes have gathered, however small their inputs were."""

_RESULT_ROWS = 1 << 16
_UNWEIGHED = 16


class PerRecord:
    def __init__(self, call: UserFunction, verb: Verb) -> None:
        self._call, self._verb = call, verb
        self._second_opinion = SecondOpinion(call, partial(_arguments, call), yields=verb == "flat_map")

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        each_batch = {"map": self._map, "flat_map": self._flat_map, "filter": self._filter}[self._verb]
        for batch in batches:
            widening.warn(batch, self._call.mentions, widening.LACKING, widening.INTEGERS)
            yield from each_batch(batch)

    def _map(self, batch: Batch) -> Iterator[Batch]:
        results = _Results(batch)
        outcomes = self._outcomes(batch, batch.records(), _as_record, results.parents)
        while results.fill_from(outcomes):
            yield from results.flush()
        yield from results.flush()

    def _flat_map(self, batch: Batch) -> Iterator[Batch]:
        """A record that fails gives no results at all, so they are held back if the build may go on."""
        results = _Results(batch)
        finish = (lambda returned: list(_as_records(returned))) if batch.scope.skips else _as_records
        positions: list[int] = []
        for made in self._outcomes(batch, batch.records(), finish, positions):
            position = positions.pop()
            for ordinal, result in enumerate(self._guarded(batch, position, made)):
                if results.add(result, position, ordinal):
                    yield from results.flush()
        yield from results.flush()

    def _filter(self, batch: Batch) -> Iterator[Batch]:
        # A filter decides and changes nothing, which is what lets its results be kept as a mask.
        records = map(objects.copied, batch.data) if isinstance(batch.data, list) else batch.records()
        positions: list[int] = []
        verdicts = list(self._outcomes(batch, records, _as_verdict, positions))
        if kept := list(compress(positions, verdicts)):
            yield batch if len(kept) == len(batch) else batch.take(kept)

    def _outcomes(
        self, batch: Batch, records: Iterable[Any], finish: Callable[[Any], T], positions: list[int]
    ) -> Iterator[T]:
        """`finish` of what the function returns for each record that is not rejected.

        Each one's position is added to `positions`, so that callers can collect the outcomes without a Python loop.
        """
        function, opinion, spare = self._call.function(), self._second_opinion, batch
        if batch.scope.skips and isinstance(batch.data, list) and self._verb != "filter":
            spare = replace(batch, data=objects.copied(batch.data))  # a function may change a record and then fail
        passed = None
        for position, (record, extras) in enumerate(zip(records, self._call.arguments(batch), strict=False)):
            try:
                outcome = finish(function(record, **extras) if extras else function(record))
                passed = position
            except USER_ERRORS as error:
                self._note_passed(spare, passed)
                passed = None
                again = opinion.ask(spare.take(slice(position, position + 1)), error, finish)
                if isinstance(again, BaseException):
                    self._call.reject(batch, position, again)
                    continue
                outcome = again
            positions.append(position)
            yield outcome
        self._note_passed(spare, passed)

    def _note_passed(self, batch: Batch, position: int | None) -> None:
        if position is not None and batch.scope.skips:
            self._second_opinion.passed(batch.take(slice(position, position + 1)))

    def _guarded(self, batch: Batch, position: int, made: Iterable[Any]) -> Iterator[Any]:
        try:
            yield from made
        except USER_ERRORS as error:
            self._call.reject(batch, position, error)


def _arguments(call: UserFunction, one: Batch) -> tuple[Any, dict[str, Any]]:
    return objects.copied(one.records()[0]), next(call.arguments(one))


def rejoined(verb: Verb, made: Iterator[Batch]) -> Iterator[Batch]:
    """The results of one batch's stretches, in the very batches in which the whole would have given them."""
    if verb == "filter":
        if kept := list(made):
            yield _joined(kept)
        return
    waiting: list[Batch] = []
    count, scale = 0, _Scale()
    for batch in made:
        while (place := scale.next_at - count) <= len(batch):
            if scale.is_full(batch.data[place - 1]):
                yield _joined([*waiting, batch.take(slice(place))])
                waiting, count, scale, batch = [], 0, _Scale(), batch.take(slice(place, None))
        waiting.append(batch)
        count += len(batch)
    if count:
        yield _joined(waiting)


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1 or isinstance(batches[0].data, list):
        return Batch.concat(batches)
    # These are rows of one table. `Batch.concat` would look for a schema that fits them all, and may change theirs.
    data = arrays.stacked([batch.data for batch in batches]).combine_chunks()
    return replace(batches[0], data=data, origins=Origins.concat([batch.origins for batch in batches]))


class _Scale:
    """Weighing a small record takes longer than making it, so one stands for its neighbours."""

    def __init__(self) -> None:
        self.next_at = 1
        """How many records have gathered when the next is to be weighed."""
        self._bytes = self._weighed = 0

    def is_full(self, record: Any) -> bool:
        size, count = objects.weigh(record), self.next_at
        self._bytes += size * (count - self._weighed)
        self._weighed, self.next_at = count, count + (_UNWEIGHED if size < RESULT_BYTES >> 10 else 1)
        return self._bytes >= RESULT_BYTES or count >= _RESULT_ROWS


class _Results:
    """Gathers results until they are worth a batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.records: list[Any] = []
        self.parents: list[int] = []
        self.ordinals: list[int] = []
        """Each result's number among its parent's. A `map` has none."""
        self._scale = _Scale()

    def add(self, record: Any, parent: int, ordinal: int) -> bool:
        """Returns whether it is time to `flush`."""
        self.records.append(record)
        self.parents.append(parent)
        self.ordinals.append(ordinal)
        return len(self.records) >= self._scale.next_at and self._scale.is_full(record)

    def fill_from(self, records: Iterator[Any]) -> bool:
        """`add` until it is time to `flush`, or False if the records end first. Their source adds the `parents`."""
        own, scale = self.records, self._scale
        while True:
            own += islice(records, scale.next_at - len(own))
            if len(own) < scale.next_at:
                return False
            if scale.is_full(own[-1]):
                return True

    def flush(self) -> Iterator[Batch]:
        records, parents, ordinals = self.records, np.array(self.parents, np.int64), self.ordinals
        self.records, self.ordinals = [], []
        self.parents.clear()  # in place, since the source of `fill_from` goes on adding to it
        self._scale = _Scale()
        if records:
            origins = self.batch.origins
            origins = origins.children(parents, ordinals) if ordinals else origins.take(parents)
            yield self.batch.with_data(records, origins)


def _as_record(returned: Any) -> Any:
    if type(returned) is not dict:
        _check_record(returned, "returned")
    return objects.copied(returned)  # it may hold a buffer that the next call fills, or a list that all calls share


def _as_records(returned: Any) -> Iterator[Any]:
    if not isinstance(returned, list | tuple | range | np.ndarray | Iterator):
        _check_iterable(returned)
    for result in returned:
        if type(result) is not dict:
            _check_record(result, "gave")
        yield objects.copied(result, plain=True)  # generators often yield one dict or buffer again and again


def _as_verdict(returned: Any) -> bool:
    if type(returned) is not bool and isinstance(returned, Iterator | Awaitable):
        raise WrongResult(f"returned a {type(returned).__name__} instead of True or False")
    return bool(returned)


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
