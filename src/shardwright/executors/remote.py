"""What runs inside a worker of Dask, Ray or the caller's executor."""

import faulthandler
import gc
import os
import queue
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import dataclass
from weakref import WeakValueDictionary

from shardwright.core.frozen import frozen
from shardwright.executors.calls import Call, Shared
from shardwright.executors.scheduler import Reply, overdue

# A cluster's worker may serve a few builds in turn.
_KEPT_PER_WORKER = 3
# Each thread is a worker of its own: what `shared` holds need not be thread-safe.
_worker = threading.local()


@dataclass
class _Pickled:
    data: bytes


# For as long as one thread keeps what is shared, the others of its process can load their own from it.
_in_process: WeakValueDictionary[str, _Pickled] = WeakValueDictionary()
_Kept = dict[str, tuple[Shared, _Pickled]]
# What GPU tasks keep passes from thread to thread. If each thread kept its own, a worker that has many threads
# and room for one task would fill its GPU with copies of the model.
_free_for_gpus: queue.LifoQueue[_Kept] = queue.LifoQueue()


@frozen
class Request:
    sender: str
    """Two executors never share what a worker keeps."""
    call: Call
    timeout: float | None
    owns_process: bool
    """The process runs nothing else and will be replaced, so a time-out may end it."""
    home: str | None = None
    """The task's `HOME`, where the worker was started with another."""
    uses_gpus: bool = False


def run_request(request: Request) -> Reply:
    """The reply is None if neither the request nor this process has `shared`."""
    if not request.uses_gpus:
        return _run(request, vars(_worker).setdefault("kept", {}), _KEPT_PER_WORKER)
    try:
        kept = _free_for_gpus.get_nowait()
    except queue.Empty:
        kept = {}
    try:
        return _run(request, kept, 1)
    finally:
        _free_for_gpus.put(kept)


def _run(request: Request, kept: _Kept, most_kept: int) -> Reply:
    call, key = request.call, request.sender + request.call.shared_key
    pickled = _in_process.get(key) if call.shared is None else _in_process.setdefault(key, _Pickled(call.shared))
    if pickled is None:
        return None
    shared, _ = kept[key] = kept.pop(key, (Shared(pickled.data), pickled))
    if len(kept) > most_kept:
        del kept[next(iter(kept))]
        if request.uses_gpus:  # the last step's model must go before the next one loads
            gc.collect()
    if request.home:
        os.environ["HOME"] = request.home
    if request.owns_process:
        return _perform_or_exit(call, shared, request.timeout)
    if request.timeout is None:
        return call.perform(shared, lambda _: None)
    if (outcome := _perform_in_thread(call, shared, request.timeout)) is None:
        del kept[key]  # the hung task may still be using it
    return outcome or overdue(request.timeout)


def _perform_or_exit(call: Call, shared: Shared, timeout: float | None) -> bytes:
    def watch(used: float | None) -> None:
        if used is None:
            faulthandler.cancel_dump_traceback_later()
        elif timeout:  # this watchdog needs no GIL, and prints where the task hung
            faulthandler.dump_traceback_later(max(timeout - used, 1e-3), exit=True, file=2)

    with redirect_stdout(sys.stderr):
        outcome = call.perform(shared, watch)
    faulthandler.cancel_dump_traceback_later()
    return outcome


def _perform_in_thread(call: Call, shared: Shared, timeout: float) -> bytes | None:
    """A worker that is not ours must live on, so a hung task is left behind in its thread."""
    messages: queue.SimpleQueue[bytes | float | None] = queue.SimpleQueue()
    threading.Thread(target=lambda: messages.put(call.perform(shared, messages.put)), daemon=True).start()
    message = messages.get()
    while not isinstance(message, bytes):
        try:
            message = messages.get(timeout=None if message is None else max(timeout - message, 0))
        except queue.Empty:
            return None
    return message
