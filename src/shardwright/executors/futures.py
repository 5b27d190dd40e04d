"""Workers behind futures: what Dask, Ray and the caller's executor have in common."""

import os
import queue
import socket
import time
from abc import abstractmethod
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from shardwright.core.errors import BuildError, RecipeError
from shardwright.executors.remote import Request, run_request
from shardwright.executors.scheduler import Attempt, Executor, Lost, Reply, TaskQueue, overdue

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

CONNECT_SECONDS = 5
_TICK_SECONDS = 0.2
_RECOUNT_SECONDS = 2
# Up to this size, sending `shared` with every task costs less than finding out who lacks it.
_SMALL_SHARED_BYTES = 32 << 10


class FuturesExecutor(Executor):
    owns_processes = False

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._resources = ExitStack()
        self._name = os.urandom(8).hex()
        self._pending: dict[Future[Reply], tuple[Attempt, float]] = {}
        self._done: queue.SimpleQueue[Future[Reply]] = queue.SimpleQueue()
        self._copies_sent: dict[str, int] = {}
        self._counted = 0.0

    @abstractmethod
    def submit(self, request: Request) -> Future[Reply]: ...

    def cancel(self, future: Future[Reply]) -> None:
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

    def try_start(self, attempt: Attempt) -> bool:
        self.maintain()
        # A dying worker takes all its tasks along. So a last try runs alone, where no other task can spoil it.
        running = [other for other, _ in self._pending.values()]
        if len(running) >= self.workers or (running and (attempt.is_last or running[0].is_last)):
            return False
        key = attempt.queue.shared_key
        copies = self._copies_sent[key] = self._copies_sent.get(key, 0) + 1
        call = attempt.call(with_shared=copies <= self.workers or len(attempt.queue.shared) <= _SMALL_SHARED_BYTES)
        try:
            future = self.submit(Request(self._name, call, self.options.timeout, self.owns_processes))
        except RuntimeError as error:  # broken, or shut down
            raise BuildError(f"the executor did not take {attempt.task.name}: {error}") from None
        self._pending[future] = attempt, time.monotonic()
        future.add_done_callback(self._done.put)
        return True

    def wait(self) -> None:
        with suppress(queue.Empty):
            if (future := self._done.get(timeout=_TICK_SECONDS)) in self._pending:  # else it was cancelled
                self._receive(future)
        self.maintain()
        self.recount()

    def _receive(self, future: Future[Reply]) -> None:
        attempt, sent = self._pending.pop(future)
        try:
            reply = future.result()
        except Exception as error:  # a task's own errors come back as outcomes, so this is the executor's
            if (reply := self.explain_loss(error)) is None:
                names = ", ".join([attempt.task.name, *(other.task.name for other, _ in self._pending.values())][:4])
                raise BuildError(
                    f"the executor failed while running {names}: {type(error).__name__}: {error}"
                ) from None
        timeout = self.options.timeout
        if reply is None:
            # A worker lacks `shared`. We cannot choose who gets a task, so each of the next few carries a copy.
            self._copies_sent[attempt.queue.shared_key] = 0
        elif isinstance(reply, Lost) and self.owns_processes and timeout and time.monotonic() - sent >= timeout:
            reply = overdue(timeout)  # that is why the worker exited
        attempt.end(reply)

    def abandon(self, tasks: TaskQueue) -> None:
        self._copies_sent.pop(tasks.shared_key, None)
        for future, (attempt, _) in list(self._pending.items()):
            if attempt.queue is tasks:
                del self._pending[future]
                self.cancel(future)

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
