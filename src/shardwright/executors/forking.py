"""Workers that are copies of this process need no imports, which with torch takes seconds off a build."""

import os
import sys
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from shardwright.executors.cores import thread_settings, worker_threads

_TASKS = Path("/proc/self/task")
_BLAS_VARIABLES = {"OPENBLAS_NUM_THREADS": "openblas", "MKL_NUM_THREADS": "mkl"}
"""With threadpoolctl's name for the library that reads each."""


def can_fork() -> bool:
    """Whether no other thread could be holding a lock, or be waited for, in a copy of this process."""
    if threading.active_count() > 1 or not _TASKS.exists():
        return False
    if _native_threads() > 1:
        # numpy's BLAS stops its threads whenever the process forks. So fork once, and count the threads that remain.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if (pid := os.fork()) == 0:
                os._exit(0)
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
    return _native_threads() == 1


def limit_blas_for_good() -> None:
    """For a process that is ours alone, before it imports numpy, whose BLAS then starts no threads."""
    os.environ.update({name: value for name, value in thread_settings().items() if name in _BLAS_VARIABLES})


def blas_limited() -> AbstractContextManager[object]:
    """Limit BLAS's threads here, for forked workers to inherit. It has read its environment variables already.

    Hold the limit until the workers end: lifting it restarts those threads, which spin and take cores from them.
    """
    limited = {library for name, library in _BLAS_VARIABLES.items() if os.environ.get(name)}
    if len(limited) == len(_BLAS_VARIABLES):
        return nullcontext()
    from threadpoolctl import ThreadpoolController

    loaded = ThreadpoolController()
    others = [each["internal_api"] for each in loaded.info() if each["internal_api"] not in limited]
    limit: AbstractContextManager[object] = loaded.select(internal_api=others).limit(limits=worker_threads())
    return limit


def reset_libraries() -> None:
    """In the copy: as in a fresh worker, few threads, and random numbers that no other worker also draws."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.set_cpu_count(worker_threads())
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(worker_threads())
        torch.default_generator.seed()


def _native_threads() -> int:
    """Not counting the thread of Arrow's allocator, which is safe to fork."""
    try:
        return sum((task / "comm").read_text() != "jemalloc_bg_thd\n" for task in _TASKS.iterdir())
    except OSError:  # one ended as we looked
        return _native_threads()
