"""Workers behind futures: what Dask, Ray and the caller's executor have in common."""

import os
import queue
import socket
import time
from abc import abstractmethod
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from shardwright.core.errors import BuildError, RecipeError
from shardwright.executors.remote import Request, run_request
from shardwright.executors.scheduler import Attempt, Executor, Lost, Reply, TaskQueue

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

CONNECT_SECONDS = 5
_TICK_SECONDS = 0.2
_RECOUNT_SECONDS = 2
# Up to this size, sending `shared` with every task costs less than finding out who lacks it.
_SMALL_SHARED_BYTES = 32 << 10
_DOUBLING_SECONDS, _MOST_DOUBLINGS = 5, 5
_MOST_QUEUED_BYTES = 256 << 20


class _Sent(NamedTuple):
    attempt: Attempt
    time: float
    size: int


class FuturesExecutor(Executor):
    owns_processes = False
    may_grow = False
    """It is a cluster that may add workers if it sees tasks waiting."""
    gpus = 0.0
    """What each task asks for."""

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._resources = ExitStack()
        self._name = os.urandom(8).hex()
        self._pending: dict[Future[Reply], _Sent] = {}
        self._pending_bytes = 0
        self._done: queue.SimpleQueue[Future[Reply]] = queue.SimpleQueue()
        self._copies_sent: dict[str, int] = {}
        self._counted = 0.0

    @abstractmethod
    def submit(self, request: Request) -> Future[Reply]: ...

    def cancel(self, futures: list[Future[Reply]]) -> None:
        for future in futures:
            future.cancel()

    def explain_loss(self, error: BaseException) -> Lost | None:
        """What happened to the worker, if another attempt may go better."""
        return None

    def maintain(self) -> None:
        """Called often while tasks run: the place to start workers, and to raise if the cluster is gone."""

    def count_workers(self) -> int:
        return self.workers

    def recount(self) -> None:
        if time.monotonic() - self._counted > _RECOUNT_SECONDS:  # clusters grow and shrink
            self.workers, self._counted = self.options.workers or max(self.count_workers(), 1), time.monotonic()

    def ahead(self, tasks: TaskQueue) -> int:
        # Dask adds a worker for every five seconds of work that it can see, which takes a long queue of short tasks.
        # The queue grows with the run's age, so that a short run calls for no new machines.
        doublings = min(int(time.monotonic() - tasks.began) // _DOUBLING_SECONDS, _MOST_DOUBLINGS)
        return super().ahead(tasks) << (doublings if self._queues else 0)

    @property
    def _queues(self) -> bool:
        """Whether to submit tasks for which no worker is free."""
        return self.may_grow and not self.options.workers and self._pending_bytes < _MOST_QUEUED_BYTES

    def try_start(self, attempt: Attempt) -> bool:
        self.maintain()
        if len(self._pending) >= self.workers and not self._queues:
            return False
        # A dying worker takes all its tasks along. So a last try runs alone, where no other task can spoil it.
        if self._pending and (attempt.is_last or next(iter(self._pending.values())).attempt.is_last):
            return False
        key = attempt.queue.shared_key
        copies = self._copies_sent[key] = self._copies_sent.get(key, 0) + 1
        call = attempt.call(with_shared=copies <= self.workers or len(attempt.queue.shared) <= _SMALL_SHARED_BYTES)
        request = Request(self._name, call, self.options.timeout, self.owns_processes, uses_gpus=bool(self.gpus))
        try:
            future = self.submit(request)
        except RuntimeError as error:  # broken, or shut down
            raise BuildError(f"the executor did not take {attempt.task.name}: {error}") from None
        self._pending[future] = sent = _Sent(attempt, time.monotonic(), len(call.argument) + len(call.shared or b""))
        self._pending_bytes += sent.size
        future.add_done_callback(self._done.put)
        return True

    def wait(self) -> None:
        with suppress(queue.Empty):
            if (future := self._done.get(timeout=_TICK_SECONDS)) in self._pending:  # else it was cancelled
                self._receive(future)
        self.maintain()
        self.recount()

    def _forget(self, future: Future[Reply]) -> _Sent:
        self._pending_bytes -= self._pending[future].size
        return self._pending.pop(future)

    def _receive(self, future: Future[Reply]) -> None:
        attempt, sent, _ = self._forget(future)
        try:
            reply = future.result()
        except Exception as error:  # a task's own errors come back as outcomes, so this is the executor's
            if (reply := self.explain_loss(error)) is None:
                names = ", ".join([attempt.task.name, *(other.task.name for other, *_ in self._pending.values())][:4])
                raise BuildError(
                    f"the executor failed while running {names}: {type(error).__name__}: {error}"
                ) from None
        timeout = self.options.timeout
        if reply is None:
            # A worker lacks `shared`. We cannot choose who gets a task, so each of the next few carries a copy.
            self._copies_sent[attempt.queue.shared_key] = 0
        elif isinstance(reply, Lost) and self.owns_processes and timeout and time.monotonic() - sent >= timeout:
            # The task may also have spent that time in a queue, or in `setup`.
            reply = Lost(f"{reply.cause}, probably because it passed the time-out of {timeout:g} s (run.timeout)")
        attempt.end(reply)

    def abandon(self, tasks: TaskQueue) -> None:
        self._copies_sent.pop(tasks.shared_key, None)
        # The newest go first, or they would start on the workers that the others set free.
        if futures := [future for future, sent in reversed(self._pending.items()) if sent.attempt.queue is tasks]:
            for future in futures:
                self._forget(future)
            self.cancel(futures)

    def close(self) -> None:
        self._resources.close()


class BorrowedExecutor(FuturesExecutor):
    """The caller's `concurrent.futures.Executor`, which stays the caller's to shut down."""

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        # The interface has no way to ask, but the standard executors and their subclasses keep it here.
        self.workers = run.workers or getattr(run.executor, "_max_workers", None) or self.workers

    def submit(self, request: Request) -> Future[Reply]:
        return self.options.executor.submit(run_request, request)


def check_reachable(what: str, address: str, default_port: int) -> None:
    """Left alone, the clusters' own clients would try a wrong address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port or default_port
    except ValueError:
        host = None
    if not host:
        raise RecipeError(f"run.address: the address of {what} is written like host:{default_port}")
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise BuildError(f"cannot reach {what} at {host}:{port}: {error.strerror or error}") from None
