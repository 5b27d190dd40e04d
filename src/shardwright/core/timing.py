"""The clock that `run.timeout` reads. It runs in the worker, and a task can stop it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

OnClock = Callable[[float | None], None]
"""Gets the seconds used so far whenever the clock starts, and None whenever it stops."""


class _Clock:
    def __init__(self, tell: OnClock) -> None:
        self._tell, self._used = tell, 0.0

    def start(self) -> None:
        self._tell(self._used)
        self._started = time.monotonic()

    def stop(self) -> None:
        self._used += time.monotonic() - self._started
        self._tell(None)


_running: ContextVar[_Clock | None] = ContextVar("running_clock", default=None)


@contextmanager
def timed(tell: OnClock) -> Iterator[None]:
    (clock := _Clock(tell)).start()
    token = _running.set(clock)
    try:
        yield
    finally:
        _running.reset(token)


@contextmanager
def untimed() -> Iterator[None]:
    """For what a worker does once, such as loading a model. A new try would only have to do it again."""
    if (clock := _running.get()) is None:
        yield
        return
    clock.stop()
    token = _running.set(None)
    try:
        yield
    finally:
        _running.reset(token)
        clock.start()
