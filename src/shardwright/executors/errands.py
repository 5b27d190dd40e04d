"""One attempt at a task, as it runs on a worker of Dask, Ray or the caller's executor."""

import enum
import faulthandler
import os
import pickle
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from shardwright.executors.calls import perform

# A cluster's worker may serve a few builds in turn.
_KEPT_PER_WORKER = 3
# Each thread is a worker of its own: what `shared` holds need not be thread-safe.
_worker = threading.local()


@dataclass
class _Pickled:
    data: bytes


# For as long as one thread keeps what is shared, the others of its process can load their own from it.
_in_process: WeakValueDictionary[str, _Pickled] = WeakValueDictionary()


class Setback(enum.Enum):
    NEEDS_SHARED = enum.auto()
    OVERDUE = enum.auto()


@dataclass(frozen=True)
class Errand:
    shared_key: str
    shared: bytes | None = field(repr=False)
    """Left out when the worker probably has it."""
    function: bytes = field(repr=False)
    argument: bytes = field(repr=False)
    timeout: float | None
    owns_process: bool
    """The process runs nothing else and will be replaced, so a time-out may end it."""
    environment: dict[str, str]


def run_errand(errand: Errand) -> bytes | Setback:
    key = errand.shared_key
    kept: dict[str, tuple[Any, _Pickled]] = vars(_worker).setdefault("kept", {})
    if key in kept:
        pickled = kept[key][1]
    elif errand.shared is not None:
        pickled = _in_process.setdefault(key, _Pickled(errand.shared))
    elif (found := _in_process.get(key)) is not None:
        pickled = found
    else:
        return Setback.NEEDS_SHARED
    os.environ.update(errand.environment)
    loaded = threading.Event()

    def call() -> Any:
        try:
            kept[key] = kept.pop(key) if key in kept else (pickle.loads(pickled.data), pickled)
            if len(kept) > _KEPT_PER_WORKER:
                del kept[next(iter(kept))]
            function, argument = pickle.loads(errand.function), pickle.loads(errand.argument)
        finally:
            loaded.set()  # imports are not the task's own time
        if errand.owns_process and errand.timeout:
            # This watchdog needs no GIL, and prints where the task hung.
            faulthandler.dump_traceback_later(errand.timeout, exit=True, file=2)
        return function(kept[key][0], argument)

    if errand.owns_process:
        try:
            with redirect_stdout(sys.stderr):
                return perform(call)
        finally:
            faulthandler.cancel_dump_traceback_later()
    if errand.timeout is None:
        return perform(call)

    # A worker that is not ours must live on, so a hung task is left behind in a thread.
    outcomes: list[bytes] = []
    thread = threading.Thread(target=lambda: outcomes.append(perform(call)), daemon=True)
    thread.start()
    loaded.wait()
    thread.join(errand.timeout)
    if outcomes:
        return outcomes[0]
    del _worker.kept
    return Setback.OVERDUE
