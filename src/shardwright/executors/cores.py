"""How many cores and how much memory this process may use, and how many threads a worker's libraries get."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Arrow and torch both obey OMP_NUM_THREADS.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that we may run on, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or less under a container's limit."""
    limits = _limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for limit, *_ in limits)])


def _limits(root: Path, controller: str, v1_files: list[str], v2_files: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for our control group and for each group above it that has a limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((folder / name).read_text() for name in (v1_files if controllers else v2_files))
                if (numbers := list(map(int, text.split()))) and numbers[0] > 0:
                    yield numbers


def thread_settings() -> dict[str, str]:
    """One thread for each worker's libraries, unless the user says otherwise.

    A share of the cores would let `workers` change bytes: a large sum rounds differently on more threads.
    """
    return {name: os.environ.get(name) or str(worker_threads()) for name in _THREAD_VARIABLES}


def worker_threads() -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(chosen), 1) if chosen.isdecimal() else 1
