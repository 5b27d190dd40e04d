"""The local pool. It has no threads and never blocks on a worker, so no worker can hang it."""

import math
import pickle
import select
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from shardwright.core import digests
from shardwright.executors.backlog import Backlog, Ticket, overdue
from shardwright.executors.base import Executor, Result, Task
from shardwright.executors.calls import pack, unpack
from shardwright.executors.channel import Kind
from shardwright.executors.cores import thread_settings, usable_cores
from shardwright.executors.forking import blas_limited
from shardwright.executors.processes import WorkerProcess, import_path

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

_TICK_MILLISECONDS = 100
# Imports are not a task's own time, but they too can hang.
_START_UP_SECONDS = 60
# After a task this short, a worker gets its next ones in advance. Behind a long one they would wait
# while other workers idle.
_SHORT_SECONDS = 0.02
_QUEUE_LENGTH = 2


class _Worker(WorkerProcess):
    def __init__(self, settings: dict[str, str], *, fork: bool = False) -> None:
        super().__init__(settings, fork=fork)
        self.tickets: deque[Ticket] = deque()
        """The first is running."""
        self.holds: dict[Kind, str] = {}
        self.started = math.inf
        self.room = 1


class LocalPool(Executor):
    def __init__(self, run: "Run", *, fork: bool = False) -> None:
        self.workers = run.workers or usable_cores()
        self._run = run
        self._settings = thread_settings()
        self._all: set[_Worker] = set()
        self._idle: list[_Worker] = []
        if fork:
            with blas_limited():
                self._idle = [_Worker(self._settings, fork=True) for _ in range(self.workers)]
            self._all.update(self._idle)

    def run(
        self,
        function: Callable[[Any, Any], Result],
        shared: Any,
        tasks: Iterable[Task],
        on_progress: Callable[[int], None] | None = None,
    ) -> Iterator[Result]:
        backlog = Backlog(tasks, self._run.retries, on_progress)
        if backlog.is_empty():
            return
        context = {
            Kind.IMPORT_PATH: pickle.dumps(import_path()),
            Kind.SHARED: pack(shared),
            Kind.FUNCTION: pack(function),
        }
        shift = _Shift(self, backlog, context, self._run.timeout)
        try:
            shift.hand_out()
            while any(worker.tickets for worker in shift.crew):
                results: list[Any] = []
                try:
                    shift.collect(results)
                    shift.hand_out()  # first, so that the workers are busy while the caller is
                except Exception:
                    yield from results  # what finished before the failure still counts
                    raise
                yield from results
        finally:
            self.dismiss([worker for worker in shift.crew if worker.tickets])
            self._idle += [worker for worker in reversed(shift.crew) if worker in self._all]

    def hire(self) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).is_alive():
                worker.room = 1
                return worker
            self.dismiss([worker])
        self._all.add(worker := _Worker(self._settings))
        return worker

    def dismiss(self, workers: list[_Worker]) -> list[str]:
        """End these workers, and say how each ended."""
        for worker in workers:
            worker.kill()
        self._all.difference_update(workers)
        return [worker.end() for worker in workers]

    def close(self) -> None:
        self._idle.clear()
        self.dismiss(list(self._all))


class _Shift:
    """The workers of one `run`."""

    def __init__(self, pool: LocalPool, backlog: Backlog, context: dict[Kind, bytes], timeout: float | None):
        self.crew: list[_Worker] = []
        self._pool = pool
        self._backlog = backlog
        self._context = [(kind, body, digests.of_bytes(body)) for kind, body in context.items()]
        self._timeout = timeout

    def hand_out(self) -> None:
        while True:
            free = (worker for worker in self.crew if len(worker.tickets) < worker.room)
            worker = min(free, key=lambda worker: len(worker.tickets), default=None)
            may_hire = len(self.crew) < self._pool.workers
            if not (worker or may_hire) or (ticket := self._backlog.take()) is None:
                return
            if worker is None or (worker.tickets and may_hire):
                self.crew.append(worker := self._pool.hire())
            self._assign(worker, ticket)

    def _assign(self, worker: _Worker, ticket: Ticket) -> None:
        argument = pack(ticket.task.argument)
        if not worker.tickets:
            worker.started = time.monotonic() + _START_UP_SECONDS
        worker.tickets.append(ticket)
        for kind, body, digest in self._context:
            if worker.holds.get(kind) != digest:
                worker.channel.send(kind, body)
                worker.holds[kind] = digest
        worker.channel.send(Kind.TASK, argument)

    def collect(self, results: list[Any]) -> None:
        """Wait a moment, and add the results that came. Dead and overdue workers leave the crew."""
        poller = select.poll()
        for worker in self.crew:
            writing = select.POLLOUT if worker.channel.unsent else 0
            poller.register(worker.channel.connection, select.POLLIN | writing)
        ready = dict(poller.poll(_TICK_MILLISECONDS))
        for worker in list(self.crew):
            alive = worker.is_alive()  # asked first, so that its last words are read
            heard = worker.channel.connection.fileno() in ready
            if heard or not alive:
                worker.channel.flush()
                results += self._listen(worker)
            delivering = heard and worker.channel.arriving is Kind.OUTCOME
            if not alive or worker.channel.ended:
                self._lose(worker)
            elif self._is_overdue(worker) and not delivering:
                self._lose(worker, overdue(self._timeout))

    def _listen(self, worker: _Worker) -> Iterator[Any]:
        for kind, body in worker.channel.receive():
            if kind is Kind.STARTED:
                worker.started = time.monotonic()
            elif kind is Kind.PROGRESS:
                self._backlog.advance(worker.tickets[0], int(body))
            else:
                ticket = worker.tickets.popleft()
                worker.room = _QUEUE_LENGTH if time.monotonic() - worker.started < _SHORT_SECONDS else 1
                worker.started = time.monotonic() + _START_UP_SECONDS
                result = unpack(body, ticket.task.name)
                self._backlog.finish(ticket)
                yield result

    def _is_overdue(self, worker: _Worker) -> bool:
        return bool(worker.tickets) and time.monotonic() - worker.started > (self._timeout or math.inf)

    def _lose(self, worker: _Worker, cause: str | None = None) -> None:
        self.crew.remove(worker)
        [ending] = self._pool.dismiss([worker])
        if worker.tickets:
            self._backlog.retry(worker.tickets.popleft(), cause or f"its worker {ending}")
        for ticket in worker.tickets:
            self._backlog.put_back(ticket)
