"""Whatever runs a stage's tasks: local processes, Dask, Ray, or the caller's own executor."""

from typing import TYPE_CHECKING

from shardwright.executors.base import Executor, Task, report_progress

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

__all__ = ["Executor", "Task", "open_executor", "report_progress"]


def open_executor(run: "Run", *, fork: bool = False) -> Executor:
    """The executor that `run` asks for.

    `fork` starts local workers at once, as copies of this process, which saves their imports. It is
    safe only while this process has no threads.
    """
    from shardwright.executors.pool import LocalPool

    return LocalPool(run, fork=fork)
