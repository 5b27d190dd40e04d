"""A task, and what it can tell its executor while it runs."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from shardwright.core.frozen import frozen

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")

progress_sink: ContextVar[Callable[[int], None] | None] = ContextVar("progress_sink", default=None)


def report_progress(amount: int) -> None:
    """From inside a task: say that `amount` more of its `Task.size` is done. Cheap; call it freely."""
    if (sink := progress_sink.get()) is not None:
        sink(amount)


@frozen
class Task:
    name: str
    """What messages call it: `piece 3 (raw/a.jsonl)`."""
    argument: Any
    size: int = 1
    """Its share of the stage's progress."""
    may_be_long: bool = False
    """If true, its worker is given no other task until this one ends."""


@frozen
class Pending(Generic[T_co]):
    """A result that lacks only a wait, as for a disk or an upload. `finish` must be called once.

    If a task returns one, a local worker finishes it on a thread, and starts its next task meanwhile.
    """

    finish: Callable[[], T_co]

    def then(self, convert: Callable[[T_co], U]) -> "Pending[U]":
        return Pending(lambda: convert(self.finish()))

    def closing(self, opened: ExitStack) -> "Pending[T_co]":
        """Takes over what `opened` holds, and closes that once it is finished or has failed."""
        held = opened.pop_all()

        def finish() -> T_co:
            with held:
                return self.finish()

        return Pending(finish)
