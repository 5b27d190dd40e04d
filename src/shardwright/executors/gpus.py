"""This machine's GPUs, and a pool in which each worker sees its own share of them."""

import os
import subprocess
from collections import Counter
from itertools import takewhile
from typing import TYPE_CHECKING

from shardwright.core.errors import RecipeError
from shardwright.core.progress import counted
from shardwright.executors.pool import LocalPool

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_QUERY_SECONDS = 60


def workers_on(available: float, gpus: float) -> int:
    """How many workers that need `gpus` each fit on one machine. A fraction never spans two GPUs."""
    return int(available // gpus if gpus >= 1 else available * int(1 / gpus))


def too_few(gpus: float, reason: str) -> RecipeError:
    return RecipeError(f"`gpus: {gpus:g}` cannot be met: {reason}")


def _devices() -> tuple[list[str], str]:
    """The GPUs that we may use, and how we know. Asking CUDA would start it here, and break forked workers."""
    if (chosen := os.environ.get(_VISIBLE)) is not None:
        entries = map(str.strip, chosen.split(","))
        # CUDA too stops at the first entry that names no device, such as -1.
        names = takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), entries)
        return list(dict.fromkeys(names)), f"{_VISIBLE} is {chosen!r}"
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return [], f"nvidia-smi does not run, and {_VISIBLE} is not set"
    count = sum(line.startswith("GPU ") for line in listed.stdout.splitlines())
    return list(map(str, range(count))), "according to `nvidia-smi -L`"


class LocalGpuPool(LocalPool):
    """Its workers start fresh, since CUDA reads the variable only once in a process."""

    def __init__(self, run: "Run", gpus: float) -> None:
        super().__init__(run)
        devices, source = _devices()
        self.workers, each = workers_on(len(devices), gpus), max(int(gpus), 1)
        if not self.workers:
            raise too_few(gpus, f"this machine has {counted(len(devices), 'GPU')} ({source})")
        self._shares = [",".join(devices[start : start + each]) for start in range(0, len(devices) - each + 1, each)]

    def worker_settings(self) -> dict[str, str]:
        in_use = Counter(worker.settings[_VISIBLE] for worker in self._workers)
        return super().worker_settings() | {_VISIBLE: min(self._shares, key=in_use.__getitem__)}
