"""A task's trip to a worker and its outcome's trip back, as bytes that any transport can carry."""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import field
from functools import cached_property, partial
from typing import Any

import cloudpickle

from shardwright.core.errors import BuildError, RecipeError, ShardwrightError, escaped_lines
from shardwright.core.frozen import frozen
from shardwright.core.storage.retries import trusting_addresses
from shardwright.core.timing import OnClock, timed
from shardwright.executors.base import Pending


class WorkerTraceback(Exception):
    """Shown as the cause of an exception that was raised in a worker."""


def pack(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise RecipeError(
            f"a function, or a value that it uses, cannot be sent to the workers: {error}. "
            "Create connections, locks and open files in the step's `setup`"
        ) from error


class Shared:
    """A worker's copy of `shared`. It is unpickled on first use, so that a failure to load is a task's outcome."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    @cached_property
    def value(self) -> Any:
        value = pickle.loads(self._pickled)
        del self._pickled
        return value


@frozen
class Call:
    shared_key: str
    shared: bytes | None = field(repr=False)
    """Left out when the worker should have it already."""
    function: bytes = field(repr=False)
    argument: bytes = field(repr=False)

    def perform(self, shared: Shared, on_clock: OnClock) -> bytes:
        """The outcome, for `unpack`; nothing is raised. The clock starts after the imports."""
        outcome = self.begin(shared, on_clock)
        return outcome.finish() if isinstance(outcome, Pending) else outcome

    def begin(self, shared: Shared, on_clock: OnClock) -> bytes | Pending[bytes]:
        """`perform`, without the wait of a task that returns a `Pending`."""

        def run() -> Any:
            value, argument, function = shared.value, pickle.loads(self.argument), pickle.loads(self.function)
            with timed(on_clock):
                return function(value, argument)

        return _outcome(run)


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        with trusting_addresses():
            result = work()
        if isinstance(result, Pending):
            return Pending(partial(_outcome, result.finish))
        return cloudpickle.dumps((result, None))
    except BaseException as error:
        return pickle.dumps((None, _describe(error)))


def _describe(error: BaseException) -> tuple[bytes, str, str]:
    pickled = b""
    if isinstance(error, Exception):  # SystemExit, raised again as it is, would end the build in silence
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    return pickled, summary, "".join(traceback.format_exception(error)).rstrip()


def unpack(outcome: bytes, task_name: str) -> Any:
    """Return what the call returned, or raise what it raised."""
    result, failure = pickle.loads(outcome)
    if failure is None:
        return result
    pickled, summary, trace = failure
    try:
        error = pickle.loads(pickled)
    except Exception:
        raise BuildError(f"{task_name} raised {summary}", *trace.split("\n")) from None
    if isinstance(error, ShardwrightError):
        raise error
    raise error from WorkerTraceback(escaped_lines([f"in {task_name}", *trace.split("\n")]))
