"""The local pool. It has no threads and never blocks on a worker, so no worker can hang it."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from shardwright.executors.channel import wait_for
from shardwright.executors.cores import thread_settings
from shardwright.executors.forking import blas_limited
from shardwright.executors.processes import WorkerProcess, import_path
from shardwright.executors.scheduler import Attempt, Executor, Lost, TaskQueue, overdue
from shardwright.executors.worker import Finished, SetAside, run_calls

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

# Imports are not a task's own time, but they too can hang.
_START_UP_SECONDS = 60
# After a task this short, a worker gets its next one in advance. Behind a long task, that one would wait
# while other workers idle.
_SHORT_SECONDS = 0.02
# A build with little to do would not use more, and a long one does not mind waiting for the others.
_MOST_WARMED = 4


class _Worker(WorkerProcess):
    def __init__(self, settings: dict[str, str], *, fork: bool = False, preload: str | None = None) -> None:
        super().__init__(partial(run_calls, preload=preload), settings, fork=fork)
        self.settings = settings
        self.attempts: deque[Attempt] = deque()
        """The first is running."""
        self.set_aside: deque[Attempt] = deque()
        """Those with a pending outcome. The first is being finished on a thread."""
        self.room = 1
        self.started = math.inf
        """When the clock of the first of `unfinished` started."""
        self._shared_key = ""

    @property
    def is_held_up(self) -> bool:
        """Whether a second pending outcome waits for the first, so that nothing else runs."""
        return len(self.set_aside) > 1

    @property
    def unfinished(self) -> list[Attempt]:
        """Only the first is timed. A running task may starve the thread, so one that is set aside comes after it."""
        return [*self.set_aside, *self.attempts] if self.is_held_up else [*self.attempts, *self.set_aside]

    @property
    def has_room(self) -> bool:
        is_busy_for_long = self.is_held_up or any(each.task.may_be_long for each in self.attempts)
        return len(self.attempts) < self.room and not is_busy_for_long

    def give(self, attempt: Attempt) -> None:
        call = attempt.call(with_shared=attempt.queue.shared_key != self._shared_key)
        with self._timing_the_first():
            self.attempts.append(attempt)
        self._shared_key = call.shared_key
        self.channel.send((import_path(), call))

    def listen(self) -> None:
        self.channel.flush()
        for message in self.channel.receive():
            if message is None:  # the task has stopped its clock
                self.started = math.inf
            elif isinstance(message, float):
                self.started = time.monotonic() - message
            elif isinstance(message, int):
                self.attempts[0].advance(message)
            else:
                with self._timing_the_first():
                    self._take(message)

    def _take(self, message: bytes | SetAside | Finished) -> None:
        if isinstance(message, Finished):
            self.set_aside.popleft().end(message.outcome)
            return
        self.room = 2 if time.monotonic() - self.started < _SHORT_SECONDS else 1
        if isinstance(message, SetAside):
            self.set_aside.append(self.attempts.popleft())
        else:
            self.attempts.popleft().end(message)

    @contextmanager
    def _timing_the_first(self) -> Iterator[None]:
        """Restart the clock if another attempt comes first afterwards."""
        before = self.unfinished[:1]
        yield
        if (first := self.unfinished[:1]) and first != before:
            self.started = time.monotonic() + (0 if first[0] in self.set_aside else _START_UP_SECONDS)


class LocalPool(Executor):
    def __init__(self, run: "Run", *, fork: bool = False) -> None:
        super().__init__(run)
        self._workers: list[_Worker] = []
        self._limits = ExitStack()
        if fork:
            # Where the driver uses Arrow, its tasks need the kernels too. Workers import them while they wait.
            preload = "pyarrow.compute" if "pyarrow" in sys.modules else None
            with ExitStack() as limits:
                limits.enter_context(blas_limited())
                for _ in range(self.workers):
                    self._workers.append(_Worker(self.worker_settings(), fork=True, preload=preload))
                self._limits = limits.pop_all()

    def warm_up(self, module: str) -> None:
        while len(self._workers) < min(self.workers, _MOST_WARMED):
            self._workers.append(_Worker(self.worker_settings(), preload=module))

    def worker_settings(self) -> dict[str, str]:
        """The environment variables of the next worker."""
        return thread_settings()

    def try_start(self, attempt: Attempt) -> bool:
        while (worker := self._free_worker()) and not worker.is_alive():
            worker.listen()
            self._remove(worker)
        if worker is None and len(self._workers) < self.workers:
            self._workers.append(worker := _Worker(self.worker_settings()))
        if worker := worker or next((each for each in self._workers if each.has_room), None):
            worker.give(attempt)
        return worker is not None

    def _free_worker(self) -> _Worker | None:
        free = [each for each in self._workers if not (each.attempts or each.is_held_up)]
        return min(free, key=lambda each: len(each.set_aside), default=None)

    def wait(self) -> None:
        busy = [worker for worker in self._workers if worker.unfinished]
        ready = set(wait_for([worker.channel for worker in busy]))
        timeout = self.options.timeout or math.inf
        for worker in busy:
            alive = worker.is_alive()  # asked before listening, so that all it sent before it died is read
            heard = worker.channel in ready
            if heard or not alive:
                worker.listen()
            delivering = heard and worker.channel.in_message
            if not alive or worker.channel.ended:
                self._remove(worker)
            elif worker.unfinished and time.monotonic() - worker.started > timeout and not delivering:
                self._remove(worker, overdue(timeout))

    def _remove(self, worker: _Worker, lost: Lost | None = None) -> None:
        """End a worker. Only the attempt that it was running, or waiting for, loses a try."""
        self._workers.remove(worker)
        ending = worker.end()
        if worker.attempts and len(worker.set_aside) == 1:  # either may be the cause
            ending += f"; it was also finishing {worker.set_aside[0].task.name}"
        for place, attempt in enumerate(worker.unfinished):
            attempt.end(None if place else lost or Lost(f"its worker {ending}"))

    def abandon(self, tasks: TaskQueue) -> None:
        for worker in list(self._workers):
            worker.room = 1
            if any(attempt.queue is tasks for attempt in worker.unfinished):
                for attempts in (worker.attempts, worker.set_aside):
                    while attempts:
                        attempts.pop().end(None)
                self._remove(worker)

    def close(self) -> None:
        with self._limits:
            for worker in self._workers:  # all at once, since a large process takes a while to go
                worker.kill()
            while self._workers:
                self._remove(self._workers[0])
