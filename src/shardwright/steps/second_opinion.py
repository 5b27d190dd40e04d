"""Telling a bad record from a fault of the machine, by trying it again in another process.

No exception says which it is: a lost GPU, a locked database and a killed child raise the same classes as bad
data does. So under `skip`, a record is rejected only if it fails in a second process straight after that
process has handled a good record.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from shardwright.core import usercode
from shardwright.core.errors import DataError, ShardwrightError
from shardwright.core.records import objects
from shardwright.core.records.batch import Batch, Scope
from shardwright.core.timing import untimed
from shardwright.steps.calls import USER_ERRORS, UserFunction, WrongResult

T = TypeVar("T")
Arguments = Callable[[Batch], tuple[Any, dict[str, Any]]]
"""Makes what the function is called with anew, since a call may use it up or change it."""

_FRESH_AT_FIRST = 8
"""While no record has passed, nothing can show that a process is sound, so this many each get a new one."""
_MOST_DOUBTED = 100


class _Raised(NamedTuple):
    text: str
    pickled: bytes | None


class SecondOpinion:
    def __init__(self, call: UserFunction, arguments: Arguments, yields: bool) -> None:
        """`yields` says that the function may return an iterator of results."""
        self._call, self._arguments, self._yields = call, arguments, yields
        self._good: Batch | None = None
        """The last records that the function has handled."""
        self._doubted: list[Batch] = []
        """The first that failed while there were no good ones."""
        self._worker: Any = None
        self._close: Callable[[], Any] = lambda: None
        self._in_a_row = 0
        """Single records that have failed since one passed."""
        self._has_cured = False
        """A record has failed here and passed there, so this function's processes are known to break."""
        self._in_place = False
        self._is_set_up = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SecondOpinion, (self._call, self._arguments, self._yields)

    def passed(self, batch: Batch) -> None:
        """Call this before each `ask`, with the last records that the function handled, as they were before it."""
        self._in_a_row = 0
        self._good, doubted, self._doubted = batch, self._doubted, []
        for each in doubted:
            self._make_sound(batch)
            if not isinstance(self._try(each), _Raised):
                raise DataError(
                    f"{each.place(0)}: {self._call.label} failed here, and later did not. The machine was at fault, "
                    "so other records may have been rejected wrongly too: build again with --repair"
                )

    def ask(self, batch: Batch, error: BaseException, finish: Callable[[Any], T]) -> T | BaseException:
        """For records on which the function has raised `error`: `finish` of what it returns, or their own error."""
        if not batch.scope.skips or isinstance(error, WrongResult):
            return error
        if is_new := self._worker is None:
            self._restart(batch.scope)
        outcome = self._try(batch)
        if isinstance(outcome, _Raised):
            # A good record may pass in a broken process, by not reaching what is broken. Where anything points
            # to that, the process is replaced. That is too slow to do for every bad record.
            self._in_a_row += len(batch) == 1
            doubtful = self._has_cured or (len(batch) == 1 and self._is_time_for_a_new_process())
            if doubtful and not is_new:
                self._restart(batch.scope)
            if self._good is not None:
                self._make_sound(self._good)
            if self._good is not None or doubtful:
                outcome = self._try(batch)
        if not isinstance(outcome, _Raised):
            self._has_cured = True
            self.passed(batch)
            try:
                return finish(outcome)
            except USER_ERRORS as wrong:
                return wrong
        if self._good is None and len(self._doubted) < (_MOST_DOUBTED if len(batch) == 1 else 1):
            self._doubted.append(batch)
        # The reason is published, so it must be the record's own, and not that of a fault in this process.
        if self._good is not None and outcome.text != _text(error) and outcome.pickled:
            with suppress(Exception):
                error = usercode.loads(outcome.pickled)
        return error

    def _is_time_for_a_new_process(self) -> bool:
        if self._good is None and self._in_a_row <= _FRESH_AT_FIRST:
            return True
        return self._in_a_row > 1 and self._in_a_row.bit_count() == 1

    def _make_sound(self, good: Batch) -> None:
        if isinstance(self._try(good), _Raised):  # the bad record may have broken the process
            self._restart(good.scope)
            failure = self._try(good)
            if isinstance(failure, _Raised) and self._worker is not None:
                # A new process may lack something that the function needs, such as what a pool's initializer made.
                self._in_place = True
                self._restart(good.scope)
                failure = self._try(good)
            if isinstance(failure, _Raised):
                raise DataError(
                    f"{good.place(0)}: {self._call.label} handled this record before, and now raises {failure.text}. "
                    "That is a fault of the machine, which `skip` does not cover: build again once it is mended"
                )

    def _restart(self, scope: Scope) -> None:
        self._close()
        self._worker, self._is_set_up = None if self._in_place else scope.new_worker(), False
        if self._worker is not None:
            self._close = weakref.finalize(self, self._worker.close)

    def _try(self, batch: Batch) -> Any:
        if self._worker is not None:
            try:
                payload = usercode.dumps(self._arguments(batch), "a record")
                if not self._is_set_up:
                    with untimed():
                        self._is_set_up = self._worker.call(_set_up, self._call, None)
                return usercode.loads(self._worker.call(_in_worker, self._call, (payload, self._yields)))
            except ShardwrightError:
                # A record that does not pickle, or a GPU without room for a second model: this process must do.
                self._in_place = True
                self._restart(batch.scope)
        return _outcome(self._call, self._arguments(batch), self._yields)


def _set_up(call: UserFunction, _: None) -> bool:
    call.function()
    return True


def _in_worker(call: UserFunction, task: tuple[bytes, bool]) -> bytes:
    payload, yields = task
    return usercode.dumps(_outcome(call, usercode.loads(payload), yields), "a result")


def _outcome(call: UserFunction, arguments: tuple[Any, dict[str, Any]], yields: bool) -> Any:
    function, (given, extras) = call.function(), arguments
    try:
        returned = function(given, **extras)
        return iter(list(map(objects.copied, returned))) if yields and isinstance(returned, Iterator) else returned
    except USER_ERRORS as error:
        pickled = None
        with suppress(Exception):
            pickled = usercode.dumps(error, "an error")
        return _Raised(_text(error), pickled)


def _text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
