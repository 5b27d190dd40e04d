"""The contract of whatever runs tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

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


class Executor(ABC):
    """Runs idempotent tasks. Workers may start as late as the first task, and end with `close`."""

    workers: int
    """About how many tasks run at once."""

    @abstractmethod
    def run(
        self,
        function: Callable[[Any, Any], Result],
        shared: Any,
        tasks: Iterable[Task],
        on_progress: Callable[[int], None] | None = None,
    ) -> Iterator[Result]:
        """Yield `function(shared, task.argument)` for each task, in any order, each once.

        `shared` may hold closures. A worker unpickles it once and keeps that object for as long as
        equal pickles arrive, so it is the place for whatever is costly to set up. `tasks` is
        consumed lazily, a bounded number ahead. The amounts given to `on_progress` add up to the
        tasks' sizes exactly.

        A task whose worker dies or that passes the time-out is tried again, and at last named in a
        `BuildError`. An exception out of a task is raised here as it is, and is never retried; the
        executor stays usable.
        """

    @abstractmethod
    def close(self) -> None:
        """End every process that this executor started."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
