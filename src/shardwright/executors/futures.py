"""Tasks on anything that hands out futures: the one mechanism behind Dask, Ray and the caller's executor."""

import os
import queue
import socket
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from shardwright.core import digests
from shardwright.core.errors import BuildError, RecipeError
from shardwright.executors.backlog import Backlog, Ticket, overdue
from shardwright.executors.base import Executor, Result, Task
from shardwright.executors.calls import pack, unpack
from shardwright.executors.cores import usable_cores
from shardwright.executors.errands import Errand, Setback, run_errand

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

Pending = Future[bytes | Setback]

CONNECT_SECONDS = 5
_TICK_SECONDS = 0.2
# Up to this size, sending `shared` with every task costs less than finding out who lacks it.
_SMALL_SHARED_BYTES = 32 << 10


class FuturesExecutor(Executor):
    owns_processes = False

    def __init__(self, run: "Run") -> None:
        self.workers = run.workers or usable_cores()
        self.options = run
        self.environment: dict[str, str] = {}
        """Set in a worker before it loads anything."""
        self._name = os.urandom(8).hex()

    @abstractmethod
    def submit(self, errand: Errand) -> Pending: ...

    @abstractmethod
    def explain_loss(self, error: BaseException) -> str | None:
        """What happened to the worker, if another attempt may go better."""

    def tend(self) -> None:
        """Called often while tasks run. It may change `workers`."""

    def cancel(self, future: Pending) -> None:
        future.cancel()

    def run(
        self,
        function: Callable[[Any, Any], Result],
        shared: Any,
        tasks: Iterable[Task],
        on_progress: Callable[[int], None] | None = None,
    ) -> Iterator[Result]:
        backlog = Backlog(tasks, self.options.retries, on_progress)
        if backlog.is_empty():
            return
        flight = _Flight(self, backlog, pack(function), pack(shared), self._name)
        try:
            flight.fill()
            while flight.pending:
                results = flight.collect()
                flight.fill()
                yield from results
        finally:
            for future in flight.pending:
                self.cancel(future)


class _Flight:
    """The tasks of one `run` that are out."""

    def __init__(self, executor: FuturesExecutor, backlog: Backlog, function: bytes, shared: bytes, name: str):
        self.pending: dict[Pending, tuple[Ticket, float]] = {}
        self._executor = executor
        self._backlog = backlog
        self._function = function
        self._shared = shared
        self._shared_key = name + digests.of_bytes(shared)
        self._copies_owed = executor.workers
        self._done: queue.SimpleQueue[Pending] = queue.SimpleQueue()

    def fill(self) -> None:
        self._executor.tend()
        while len(self.pending) < self._executor.workers and (ticket := self._backlog.take()):
            # A dying worker takes its other tasks along. Alone on its last try, a task is surely to blame.
            company = [other for other, _ in self.pending.values()]
            if company and any(map(self._backlog.is_last_chance, (ticket, company[0]))):
                self._backlog.put_back(ticket)
                return
            self._send(ticket, with_shared=self._copies_owed > 0 or len(self._shared) <= _SMALL_SHARED_BYTES)

    def _send(self, ticket: Ticket, *, with_shared: bool) -> None:
        executor = self._executor
        errand = Errand(
            self._shared_key,
            self._shared if with_shared else None,
            self._function,
            pack(ticket.task.argument),
            executor.options.timeout,
            executor.owns_processes,
            executor.environment,
        )
        self._copies_owed -= with_shared
        try:
            future = executor.submit(errand)
        except RuntimeError as error:  # broken, or shut down
            raise BuildError(f"the executor did not take {ticket.task.name}: {error}") from None
        self.pending[future] = ticket, time.monotonic()
        future.add_done_callback(self._done.put)

    def collect(self) -> list[Any]:
        """Wait a moment, and return the result if one came."""
        try:
            future = self._done.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return []
        ticket, sent = self.pending.pop(future)
        try:
            outcome = future.result()
        except Exception as error:
            self._lose(ticket, error, time.monotonic() - sent)
            return []
        if outcome is Setback.NEEDS_SHARED:
            # No copy can be addressed to that worker. Alone, one may go to the others time after time.
            self._copies_owed = self._executor.workers
            self._send(ticket, with_shared=True)
        elif outcome is Setback.OVERDUE:
            self._backlog.retry(ticket, overdue(self._executor.options.timeout))
        else:
            result = unpack(outcome, ticket.task.name)
            self._backlog.finish(ticket)
            return [result]
        return []

    def _lose(self, ticket: Ticket, error: BaseException, seconds: float) -> None:
        if (cause := self._executor.explain_loss(error)) is None:
            # A task's own errors come back as outcomes, so this is the executor's.
            names = ", ".join([ticket.task.name, *(other.task.name for other, _ in self.pending.values())][:4])
            raise BuildError(f"the executor failed while running {names}: {type(error).__name__}: {error}")
        timeout = self._executor.options.timeout
        if self._executor.owns_processes and timeout and seconds >= timeout:
            cause = overdue(timeout)
        self._backlog.retry(ticket, cause)


class BorrowedExecutor(FuturesExecutor):
    """The caller's `concurrent.futures.Executor`, which stays the caller's to shut down."""

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        # The interface has no way to ask, but the standard executors and their heirs keep it here.
        self.workers = run.workers or getattr(run.executor, "_max_workers", None) or self.workers

    def submit(self, errand: Errand) -> Pending:
        return self.options.executor.submit(run_errand, errand)

    def explain_loss(self, error: BaseException) -> str | None:
        return None  # a standard executor that lost a worker is broken for good

    def close(self) -> None:
        pass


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
