"""A task, and what it can tell its executor while it runs."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

progress_sink: ContextVar[Callable[[int], None] | None] = ContextVar("progress_sink", default=None)


def report_progress(amount: int) -> None:
    """From inside a task: say that `amount` more of its `Task.size` is done. Cheap; call it freely."""
    if (sink := progress_sink.get()) is not None:
        sink(amount)


@dataclass(frozen=True)
class Task:
    name: str
    """What messages call it: `piece 3 (raw/a.jsonl)`."""
    argument: Any
    size: int = 1
    """Its share of the stage's progress."""
    may_be_long: bool = False
    """Even if the tasks before it were short, so that no other should wait behind it."""
