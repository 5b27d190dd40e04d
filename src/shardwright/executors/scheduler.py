"""The one scheduler: which task runs next, how often it is tried, and how far the work has got."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, TypeVar

from shardwright.core import digests
from shardwright.core.errors import BuildError
from shardwright.core.frozen import frozen
from shardwright.core.progress import Advance
from shardwright.executors.base import Pending, Task
from shardwright.executors.calls import Call, pack, unpack
from shardwright.executors.cores import usable_cores

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

Result = TypeVar("Result")


@frozen
class Lost:
    """Why an attempt has no outcome: its worker died, or it took too long."""

    cause: str


Reply = bytes | Lost | None
"""How an attempt ended. Bytes are the task's outcome. None says that it never began, which costs no try."""


def overdue(timeout: float) -> Lost:
    return Lost(f"it passed the time-out of {timeout:g} s (run.timeout)")


@dataclass(eq=False)
class Attempt:
    """The current try at a task."""

    task: Task
    queue: "TaskQueue"
    failures: int = 0
    reached: int = 0

    @property
    def is_last(self) -> bool:
        return 0 < self.failures == self.queue.retries

    def call(self, *, with_shared: bool) -> Call:
        queue = self.queue
        return Call(queue.shared_key, queue.shared if with_shared else None, queue.function, pack(self.task.argument))

    def advance(self, reached: int) -> None:
        """This much of the task's size is done. What an earlier try had done is not counted again."""
        if (gain := min(reached, self.task.size) - self.reached) > 0:
            self.reached += gain
            if self.queue.on_progress:
                self.queue.on_progress(gain)

    def end(self, reply: Reply) -> None:
        self.queue.ended.append((self, reply))


class TaskQueue:
    """The tasks of one `Executor.run`."""

    def __init__(
        self,
        executor: "Executor",
        function: Any,
        shared: Any,
        tasks: Iterator[Task | None],
        on_progress: Advance | None,
    ) -> None:
        self.function, self.shared = pack(function), pack(shared)
        self.shared_key = digests.of_bytes(self.shared)
        self.retries, self.on_progress = executor.options.retries, on_progress
        self.ended: deque[tuple[Attempt, Reply]] = deque()
        self.unfinished = 0
        self.began = time.monotonic()
        self._executor, self._tasks = executor, tasks
        self._waiting: deque[Attempt] = deque()

    def start(self) -> None:
        """Start tasks until there is no room for the next."""
        while self._waiting or self._draw():
            if not self._executor.try_start(self._waiting[0]):
                return
            self._waiting.popleft()

    def _draw(self) -> bool:
        # Drawing may wait for another run, so what has ended meanwhile is handed on first.
        if not self.ended and self.unfinished < self._executor.ahead(self) and (task := next(self._tasks, None)):
            self._waiting.append(Attempt(task, self))
            self.unfinished += 1
        return bool(self._waiting)

    def results(self) -> Iterator[Any]:
        """The results of the attempts that have ended. Those that have none wait for another try."""
        while self.ended:
            attempt, reply = self.ended.popleft()
            if isinstance(reply, bytes):
                result = unpack(reply, attempt.task.name)
                attempt.advance(attempt.task.size)
                self.unfinished -= 1
                yield result
                continue
            if reply is not None:
                attempt.failures += 1
                if attempt.failures > self.retries:
                    times = "once" if attempt.failures == 1 else f"{attempt.failures} times"
                    raise BuildError(f"{attempt.task.name} was tried {times} and did not finish: {reply.cause}")
            self._waiting.appendleft(attempt)


class Executor(ABC):
    """Runs idempotent tasks, for one thread at a time. Workers may start as late as the first task."""

    def __init__(self, run: "Run") -> None:
        self.options = run
        self.workers = run.workers or usable_cores()
        """About how many tasks run at once."""

    def warm_up(self, module: str) -> None:  # noqa: B027
        """A hint that tasks from this module will come soon, so that workers may start and import it side by side."""

    def run(
        self,
        function: Callable[[Any, Any], Result | Pending[Result]],
        shared: Any,
        tasks: Iterable[Task | None],
        on_progress: Advance | None = None,
    ) -> Generator[Result, None, None]:
        """Yield `function(shared, task.argument)` for each task, in any order, each once.

        If the function returns a `Pending`, its result is yielded once that is finished.

        `shared` may hold closures. A worker unpickles it once and keeps that object for as long as
        equal pickles arrive, so it is the place for whatever is costly to set up. `tasks` is
        consumed lazily, a bounded number ahead. The amounts given to `on_progress` add up to the
        tasks' sizes exactly. A run may start inside another, and then shares its workers.

        A None among the tasks says that the next depends on results that the caller has yet to see. The run
        asks again after each result, and ends if it gets None while no task is under way.

        A task whose worker dies or that passes the time-out is tried again, and at last named in a
        `BuildError`. An exception out of a task is raised here as it is, and is never retried; the
        executor stays usable.
        """
        tasks = iter(tasks)
        if (first := next(tasks, None)) is None:
            return
        queue = TaskQueue(self, function, shared, chain([first], tasks), on_progress)
        try:
            queue.start()
            while queue.unfinished:
                results: list[Result] = []
                try:
                    if not queue.ended:
                        self.wait()
                    results += queue.results()
                    queue.start()  # first, so that the workers are busy while the caller is
                except Exception:
                    yield from results  # what finished before the failure still counts
                    raise
                yield from results
                queue.start()  # the caller may have new tasks, now that it has seen these results
        finally:
            self.abandon(queue)

    def gpu_pool(self, gpus: float) -> "Executor":
        """Another executor, whose workers have this many GPUs each and start with its first task.

        Raises `RecipeError` if there are too few. Only a cluster has other GPUs than this machine's.
        """
        from shardwright.executors.gpus import LocalGpuPool

        return LocalGpuPool(self.options, gpus)

    def ahead(self, tasks: TaskQueue) -> int:
        """How many of a run's tasks may be drawn and not yet finished."""
        return 2 * self.workers

    @abstractmethod
    def try_start(self, attempt: Attempt) -> bool:
        """Give the attempt to a worker, if one has room."""

    @abstractmethod
    def wait(self) -> None:
        """Wait a moment for the workers, and call `advance` and `end` on their attempts."""

    @abstractmethod
    def abandon(self, tasks: TaskQueue) -> None:
        """A run is over: stop whatever it still has running."""

    @abstractmethod
    def close(self) -> None:
        """End every process that this executor started."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
