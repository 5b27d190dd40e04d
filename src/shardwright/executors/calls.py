"""A task's trip to a worker and its outcome's trip back, as bytes that any transport can carry."""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from shardwright.core.errors import BuildError, RecipeError, ShardwrightError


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


def perform(call: Callable[[], Any]) -> bytes:
    """The outcome of a call, for `unpack`. Nothing that the call raises gets out."""
    try:
        return cloudpickle.dumps((call(), None))
    except BaseException as error:
        return pickle.dumps((None, _describe(error)))


def _describe(error: BaseException) -> tuple[bytes, str, str]:
    pickled = b""
    if isinstance(error, Exception):  # SystemExit, raised again as it is, would end the build in silence
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    return pickled, summary, "".join(traceback.format_exception(error)).rstrip()


def unpack(outcome: bytes | bytearray, task_name: str) -> Any:
    """Return what the call returned, or raise what it raised."""
    result, failure = pickle.loads(outcome)
    if failure is None:
        return result
    pickled, summary, trace = failure
    try:
        error = pickle.loads(pickled)
    except Exception:
        raise BuildError(f"{task_name} raised {summary}\n{trace}") from None
    if isinstance(error, ShardwrightError):
        raise error
    raise error from WorkerTraceback(f"in {task_name}\n{trace}")
