"""What runs inside a worker of Dask, Ray or the caller's executor."""

import faulthandler
import os
import pickle
import sys
import threading
import weakref
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwright.executors.base import Task
from shardwright.executors.calls import Call, Shared
from shardwright.executors.pool import LocalPool
from shardwright.executors.scheduler import Reply, TaskQueue, overdue

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

# A cluster's worker may serve a few builds in turn.
_KEPT_PER_WORKER = 3
# Each thread is a worker of its own: what `shared` holds need not be thread-safe.
_thread = threading.local()


@dataclass
class _Pickled:
    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process receives the value itself."""
        return pickle.loads, (self.data,)


# For as long as one thread keeps what is shared, the others of its process can load their own from it.
_in_process: weakref.WeakValueDictionary[str, _Pickled] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Request:
    sender: str
    """Two executors never share what a worker keeps."""
    call: Call
    options: "Run"
    """The time-out, in options that suit a pool of one child process."""
    owns_process: bool
    """The process runs nothing else and will be replaced, so a time-out may end it."""
    home: str | None = None
    """The task's `HOME`, where the worker was started with another."""


def run_request(request: Request) -> Reply:
    """The reply is None if neither the request nor this process has `shared`."""
    call, key = request.call, request.sender + request.call.shared_key
    pickled = _in_process.get(key) if call.shared is None else _in_process.setdefault(key, _Pickled(call.shared))
    if pickled is None:
        return None
    if request.home:
        os.environ["HOME"] = request.home
    if not hasattr(_thread, "worker"):
        _thread.worker = _RemoteWorker(request.options)
    return _thread.worker.run(request, key, pickled)


class _RemoteWorker:
    def __init__(self, options: "Run") -> None:
        self._kept: dict[str, tuple[Shared, _Pickled]] = {}
        self._retired = False
        """This process runs no more tasks itself, and hands them to a child."""
        self._children = LocalPool(options)
        weakref.finalize(self, self._children.close)

    def run(self, request: Request, key: str, pickled: _Pickled) -> Reply:
        call, timeout = request.call, request.options.timeout
        shared, _ = self._kept[key] = self._kept.pop(key, (Shared(pickled.data), pickled))
        if len(self._kept) > _KEPT_PER_WORKER:
            del self._kept[next(iter(self._kept))]
        if call.fresh or self._retired:
            if (reply := self._run_in_child(request, pickled)) is not None:
                return reply
            if call.fresh:
                shared = Shared(pickled.data)
        if request.owns_process:
            reply = _perform_or_exit(call, shared, timeout)
            self._retired |= shared.retired
        elif timeout is None:
            reply = call.perform(shared, lambda: None)
        else:
            reply = _perform_in_thread(call, shared, timeout) or overdue(timeout)
        if shared.retired or not isinstance(reply, bytes):  # a hung task may still be using it
            self._kept[key] = Shared(pickled.data), pickled
        return reply

    def _run_in_child(self, request: Request, shared: _Pickled) -> Reply:
        """None if a child cannot load the call, as when it needs a module that exists only in this process."""
        call, pool = request.call, self._children
        pool.options = request.options
        task = Task("", _Pickled(call.argument), fresh=call.fresh)
        queue = TaskQueue(pool, _Pickled(call.function), shared, iter([task]), None)
        try:
            queue.start()
            while not queue.ended:
                pool.wait()
        finally:
            pool.abandon(queue)
        [(attempt, reply)] = queue.ended
        return None if isinstance(reply, bytes) and not attempt.loaded else reply


def _perform_or_exit(call: Call, shared: Shared, timeout: float | None) -> bytes:
    def watch() -> None:
        if timeout:  # this watchdog needs no GIL, and prints where the task hung
            faulthandler.dump_traceback_later(timeout, exit=True, file=2)

    with redirect_stdout(sys.stderr):
        outcome = call.perform(shared, watch)
    faulthandler.cancel_dump_traceback_later()
    return outcome


def _perform_in_thread(call: Call, shared: Shared, timeout: float) -> bytes | None:
    """A worker that is not ours must live on, so a hung task is left behind in its thread."""
    outcomes: list[bytes] = []
    loaded = threading.Event()

    def perform() -> None:
        outcomes.append(call.perform(shared, loaded.set))
        loaded.set()

    (thread := threading.Thread(target=perform, daemon=True)).start()
    loaded.wait()
    thread.join(timeout)
    return outcomes[0] if outcomes else None
