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
    if run.executor == "local":
        from shardwright.executors.pool import LocalPool

        return LocalPool(run, fork=fork)
    if run.executor == "dask":
        from shardwright.executors.dask import DaskExecutor, PrivateDaskExecutor

        return DaskExecutor(run) if run.address else PrivateDaskExecutor(run)
    if run.executor == "ray":
        from shardwright.executors.ray import RayExecutor

        return RayExecutor(run)
    from shardwright.executors.futures import BorrowedExecutor

    return BorrowedExecutor(run)
