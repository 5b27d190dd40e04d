"""A task, and what it can tell its executor while it runs."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

progress_sink: ContextVar[Callable[[int], None] | None] = ContextVar("progress_sink", default=None)
on_retire: ContextVar[Callable[[], None] | None] = ContextVar("on_retire", default=None)


def report_progress(amount: int) -> None:
    """From inside a task: say that `amount` more of its `Task.size` is done. Cheap; call it freely."""
    if (sink := progress_sink.get()) is not None:
        sink(amount)


def retire_worker() -> None:
    """From inside a task: its worker may be damaged, so replace it once this task has ended.

    A worker of the caller's executor or of a Dask cluster at an address stays, and only drops its `shared`.
    """
    if (retire := on_retire.get()) is not None:
        retire()


@dataclass(frozen=True)
class Task:
    name: str
    """What messages call it: `piece 3 (raw/a.jsonl)`."""
    argument: Any
    size: int = 1
    """Its share of the stage's progress."""
    fresh: bool = False
    """Run it in a process that runs no other task, before or after. On a cluster, that is a child of a worker."""
