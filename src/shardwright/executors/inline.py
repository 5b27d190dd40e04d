"""An executor without workers, for work on a thread of the driver while the real ones are busy."""

from typing import TYPE_CHECKING

from shardwright.core.errors import BuildError
from shardwright.executors.calls import Shared
from shardwright.executors.scheduler import Attempt, Executor, TaskQueue

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run


class InlineExecutor(Executor):
    """Another thread may close it, which fails the run at its next task."""

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._is_closed = False

    def try_start(self, attempt: Attempt) -> bool:
        if self._is_closed:
            raise BuildError(f"{attempt.task.name} was called off")
        attempt.end(attempt.call(with_shared=False).perform(Shared(attempt.queue.shared), lambda _: None))
        return True

    def wait(self) -> None:
        pass

    def abandon(self, tasks: TaskQueue) -> None:
        pass

    def close(self) -> None:
        self._is_closed = True
