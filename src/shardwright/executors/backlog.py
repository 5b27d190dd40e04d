"""The bookkeeping of one `Executor.run`: what is left to do, what was tried, and how far it got."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardwright.core.errors import BuildError
from shardwright.executors.base import Task


@dataclass(eq=False)
class Ticket:
    task: Task
    failures: int = 0
    counted: int = 0
    """The progress that was passed on, over all attempts."""


class Backlog:
    def __init__(self, tasks: Iterable[Task], retries: int, on_progress: Callable[[int], None] | None):
        self._fresh = iter(tasks)
        self._returned: deque[Ticket] = deque()
        self._retries = retries
        self._on_progress = on_progress

    def take(self) -> Ticket | None:
        if self._returned:
            return self._returned.popleft()
        task = next(self._fresh, None)
        return None if task is None else Ticket(task)

    def is_empty(self) -> bool:
        if ticket := self.take():
            self.put_back(ticket)
        return ticket is None

    def put_back(self, ticket: Ticket) -> None:
        """Return a task that is not to blame for having no result."""
        self._returned.appendleft(ticket)

    def retry(self, ticket: Ticket, cause: str) -> None:
        ticket.failures += 1
        if ticket.failures > self._retries:
            times = "once" if ticket.failures == 1 else f"{ticket.failures} times"
            raise BuildError(f"{ticket.task.name} was tried {times} and did not finish: {cause}")
        self.put_back(ticket)

    def is_last_chance(self, ticket: Ticket) -> bool:
        return 0 < ticket.failures == self._retries

    def advance(self, ticket: Ticket, reached: int) -> None:
        """An attempt has done `reached` of its task's size. Ground that is covered again counts once."""
        gain = min(reached, ticket.task.size) - ticket.counted
        if gain > 0:
            ticket.counted += gain
            if self._on_progress:
                self._on_progress(gain)

    def finish(self, ticket: Ticket) -> None:
        self.advance(ticket, ticket.task.size)


def overdue(timeout: float | None) -> str:
    return f"it passed the time-out of {timeout:g} s (run.timeout)"
