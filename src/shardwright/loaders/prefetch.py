"""Work done ahead, on background threads that exist only while there is some."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

_THREADS = 4


class Prefetcher:
    """Runs tasks whose results are kept elsewhere. A task that fails is dropped: whoever needs its
    result does the work itself, and meets the error then."""

    def __init__(self) -> None:
        self._start_over()

    def __reduce__(self) -> tuple[type["Prefetcher"], tuple[()]]:
        return Prefetcher, ()

    def _start_over(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], object]] = deque()
        self._running = 0

    def want(self, tasks: Iterable[Callable[[], object]]) -> None:
        """Run these, in this order, in place of any that have not started."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._start_over()
        with self._lock:
            self._waiting.clear()
            self._waiting.extend(tasks)
            for _ in range(min(len(self._waiting), _THREADS - self._running)):
                self._running += 1
                threading.Thread(target=self._work, name="shardwright-prefetch", daemon=True).start()

    def _work(self) -> None:
        while task := self._take():
            with suppress(Exception):
                task()

    def _take(self) -> Callable[[], object] | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._running -= 1
            return None
