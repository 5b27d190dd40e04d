"""How requests to a remote service are tried again."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Reply = TypeVar("Reply")

CONNECT_SECONDS = 3
SILENCE_SECONDS = 30
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_FIRST_CONTACT_SECONDS = 1.5
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5
_OUTAGE_SECONDS = 10
_jitter = random.SystemRandom()
_trusting = ContextVar("trusting", default=False)


class Failure(Exception):
    """Why a request failed. `RemotePath` adds what was being done, and where."""


class Denied(Failure):
    """The credentials are good, but do not cover this place."""


class Transient(Failure):
    """A failure that may pass."""


class Unreachable(Transient):
    """No reply came."""


class Retries:
    """One process's record of a service. An address that has never answered is probably wrong, so it fails sooner."""

    def __init__(self, attempts: int = 8) -> None:
        self._attempts, self._has_answered, self._gave_up_at = attempts, False, -math.inf

    @property
    def is_in_doubt(self) -> bool:
        return not (self._has_answered or _trusting.get())

    def run(self, request: Callable[[], Reply]) -> Reply:
        began, attempt = time.monotonic(), 0
        # After a lasting fault come a few requests to clean up. They must not each wait it out again.
        attempts = self._attempts if began - self._gave_up_at > _OUTAGE_SECONDS else min(self._attempts, 2)
        while True:
            attempt += 1
            try:
                reply = request()
            except Transient as fault:
                self._has_answered |= not isinstance(fault, Unreachable)
                hopeless = self.is_in_doubt and attempt > 1 and time.monotonic() - began > _FIRST_CONTACT_SECONDS
                if hopeless or attempt >= attempts:
                    self._gave_up_at = time.monotonic()
                    raise Failure(f"{fault} (tried {'once' if attempt == 1 else f'{attempt} times'})") from None
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1), _LONGEST_PAUSE_SECONDS)
                time.sleep(pause * _jitter.uniform(0.5, 1))
            except (Failure, FileNotFoundError):
                self._has_answered = True
                raise
            else:
                self._has_answered, self._gave_up_at = True, -math.inf
                return reply


@contextmanager
def trusting_addresses() -> Iterator[None]:
    """For a task, which goes only where its driver has been. So a worker's first request gets every try."""
    token = _trusting.set(True)
    try:
        yield
    finally:
        _trusting.reset(token)
