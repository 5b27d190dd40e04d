"""Whatever runs a stage's tasks: local processes, Dask, Ray, or the caller's own executor."""

from typing import TYPE_CHECKING

from shardwright.executors.base import Pending, Task, report_progress
from shardwright.executors.scheduler import Executor

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

__all__ = ["Executor", "Pending", "Task", "open_executor", "report_progress"]


def open_executor(run: "Run", *, fork: bool | None = None) -> Executor:
    """The executor that `run` asks for.

    With `fork`, local workers start at once as copies of this process. By default they do if that is safe.
    """
    if run.executor == "local":
        from shardwright.executors.forking import can_fork
        from shardwright.executors.pool import LocalPool

        return LocalPool(run, fork=can_fork() if fork is None else fork)
    if run.executor == "dask":
        from shardwright.executors.dask import DaskExecutor, PrivateDaskExecutor

        return DaskExecutor(run) if run.address else PrivateDaskExecutor(run)
    if run.executor == "ray":
        from shardwright.executors.ray import open_ray

        return open_ray(run)
    from shardwright.executors.futures import BorrowedExecutor

    return BorrowedExecutor(run)
