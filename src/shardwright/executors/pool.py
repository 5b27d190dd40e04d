"""The local pool. It has no threads and never blocks on a worker, so no worker can hang it."""

import math
import sys
import time
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from shardwright.executors.channel import wait_for
from shardwright.executors.cores import thread_settings
from shardwright.executors.forking import blas_limited
from shardwright.executors.processes import Fork, Start, WorkerProcess, import_path, spawn
from shardwright.executors.scheduler import Attempt, Executor, Lost, TaskQueue, overdue
from shardwright.executors.template import Template
from shardwright.executors.worker import STARTED, LastOutcome, run_calls

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

# Imports are not a task's own time, but they too can hang.
_START_UP_SECONDS = 60
# After a task this short, a worker gets its next one in advance. Behind a long task, that one would wait
# while other workers idle.
_SHORT_SECONDS = 0.02


class _Worker(WorkerProcess):
    def __init__(self, start: Start) -> None:
        super().__init__(run_calls, thread_settings(), start)
        self.attempts: deque[Attempt] = deque()
        """The first is running."""
        self.room = 1
        self.started = math.inf
        self.last: LastOutcome | None = None
        self._shared_key = ""

    @property
    def is_used(self) -> bool:
        return bool(self._shared_key)

    def give(self, attempt: Attempt) -> None:
        call = attempt.call(with_shared=attempt.queue.shared_key != self._shared_key)
        if not self.attempts:
            self.started = time.monotonic() + _START_UP_SECONDS
        self.attempts.append(attempt)
        self._shared_key = call.shared_key
        self.channel.send((import_path(), call))

    def listen(self) -> None:
        self.channel.flush()
        for message in self.channel.receive():
            if message == STARTED:
                self.started, self.attempts[0].loaded = time.monotonic(), True
            elif isinstance(message, int):
                self.attempts[0].advance(message)
            elif isinstance(message, LastOutcome):
                self.last = message
                self.attempts.popleft().end(message.outcome)
            else:
                self.attempts.popleft().end(message)
                self.room = 2 if time.monotonic() - self.started < _SHORT_SECONDS else 1
                self.started = time.monotonic() + _START_UP_SECONDS


class LocalPool(Executor):
    def __init__(self, run: "Run", *, fork: bool = False) -> None:
        super().__init__(run)
        self._workers: list[_Worker] = []
        self._template: Template | None = None
        self._modules: set[str] = set()
        """What retired workers had imported."""
        if fork:
            with blas_limited():
                self._workers = [_Worker(Fork) for _ in range(self.workers)]
                self._template = Template(Fork)  # now, while forking is safe

    def try_start(self, attempt: Attempt) -> bool:
        worker = self._idle_worker(attempt.task.fresh)
        if worker is None and not attempt.task.fresh:
            worker = next((each for each in self._workers if len(each.attempts) < each.room), None)
        if worker:
            worker.give(attempt)
        return worker is not None

    def _idle_worker(self, unused: bool) -> _Worker | None:
        for worker in list(self._workers):
            if not worker.attempts and not (unused and worker.is_used):
                if worker.is_alive():
                    return worker
                self._remove(worker)
        if len(self._workers) >= self.workers:
            if (used := next((each for each in self._workers if not each.attempts), None)) is None:
                return None
            self._remove(used)
        self._workers.append(_Worker(self._start()))
        return self._workers[-1]

    def _start(self) -> Start:
        """Where one worker has retired, many may follow: from then on a template pays for itself."""
        if self._template and not self._template.process.is_alive():
            self._end_template()
        if self._template is None and self._modules and sys.platform == "linux":
            self._template = Template(spawn)
        return partial(self._template.fork, self._modules) if self._template else spawn

    def _end_template(self) -> None:
        if self._template:
            self._template.process.end()
            self._template = None

    def wait(self) -> None:
        busy = [worker for worker in self._workers if worker.attempts]
        ready = set(wait_for([worker.channel for worker in busy]))
        timeout = self.options.timeout or math.inf
        for worker in busy:
            alive = worker.is_alive()  # asked before listening, so that all it sent before it died is read
            heard = worker.channel in ready
            if heard or not alive:
                worker.listen()
            delivering = heard and worker.channel.in_message
            if worker.last:
                self._modules |= worker.last.modules
                self._dismiss(worker)
            elif not alive or worker.channel.ended:
                self._remove(worker)
            elif time.monotonic() - worker.started > timeout and not delivering:
                self._remove(worker, overdue(timeout))

    def _remove(self, worker: _Worker, lost: Lost | None = None) -> None:
        """End a worker. Only the attempt that it was running loses a try."""
        self._workers.remove(worker)
        ending = worker.end()
        for place, attempt in enumerate(worker.attempts):
            attempt.end(None if place else lost or Lost(f"its worker {ending}"))

    def _dismiss(self, worker: _Worker) -> None:
        """End a worker at no cost to its attempts."""
        while worker.attempts:
            worker.attempts.pop().end(None)
        self._remove(worker)

    def abandon(self, tasks: TaskQueue) -> None:
        for worker in list(self._workers):
            worker.room = 1
            if any(attempt.queue is tasks for attempt in worker.attempts):
                self._dismiss(worker)

    def close(self) -> None:
        for worker in self._workers:  # all at once, since a large process takes a while to go
            worker.kill()
        while self._workers:
            self._remove(self._workers[0])
        self._end_template()
