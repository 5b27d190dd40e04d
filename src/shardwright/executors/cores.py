"""How many cores this process may use, and how workers share them."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Arrow and torch follow the first.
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
    return min([cores, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of our control group and of each group above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period


def _thread_share(workers: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(chosen) if chosen.isdecimal() else usable_cores() // workers, 1)


def thread_settings(workers: int) -> dict[str, str]:
    """The variables that give each worker's libraries its share of the cores. The user's own win."""
    share = str(_thread_share(workers))
    return {name: os.environ.get(name) or share for name in _THREAD_VARIABLES}


def limit_loaded_libraries(workers: int) -> None:
    """For forked workers: their libraries have read the variables already, and inherit this instead."""
    from threadpoolctl import threadpool_limits

    share = _thread_share(workers)
    if not {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        threadpool_limits(share)
    if arrow := sys.modules.get("pyarrow"):
        arrow.set_cpu_count(share)
