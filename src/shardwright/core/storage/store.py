"""The contract of a remote service, and how its requests are tried again."""

import importlib
import math
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import BinaryIO, NamedTuple, TypeVar

from shardwright.core.errors import RecipeError, suggest
from shardwright.core.storage.base import Stat
from shardwright.core.storage.urls import Url

Reply = TypeVar("Reply")

CONNECT_SECONDS = 3
SILENCE_SECONDS = 30
# A service that never answered is more likely a wrong address than a passing fault.
_FIRST_CONTACT_SECONDS = 1.5
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5
_OUTAGE_SECONDS = 10
_jitter = random.SystemRandom()

_STORES = {"s3": "s3:S3", "s3a": "s3:S3", "http": "web:Web", "https": "web:Web"}
_SETTING_PREFIXES = ("AWS_", "SSL_CERT_")


class Failure(Exception):
    """Why a request failed. `RemotePath` adds what was being done, and where."""


class Transient(Failure):
    """A failure that may pass."""


class Unreachable(Transient):
    """No connection was made."""


class Span(NamedTuple):
    """A part of a file."""

    data: bytes
    size: int | None
    """Of the whole file, if the server told it."""
    version: str | None


class Store(ABC):
    """A process's connection to a service. A missing file raises `FileNotFoundError`."""

    attempts = 8
    _has_answered = False
    _gave_up_at = -math.inf

    def retrying(self, request: Callable[[], Reply]) -> Reply:
        began, attempt = time.monotonic(), 0
        # After a lasting fault come a few requests to clean up. They must not each wait it out again.
        attempts = self.attempts if began - self._gave_up_at > _OUTAGE_SECONDS else min(self.attempts, 2)
        while True:
            attempt += 1
            try:
                reply = request()
            except Transient as fault:
                self._has_answered |= not isinstance(fault, Unreachable)
                hopeless = not self._has_answered and time.monotonic() - began > _FIRST_CONTACT_SECONDS
                if hopeless or attempt >= attempts:
                    self._gave_up_at = time.monotonic()
                    raise Failure(f"{fault} (tried {'once' if attempt == 1 else f'{attempt} times'})") from None
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1), _LONGEST_PAUSE_SECONDS)
                time.sleep(pause * _jitter.uniform(0.5, 1))
            else:
                self._has_answered, self._gave_up_at = True, -math.inf
                return reply

    @abstractmethod
    def stat(self, url: Url) -> Stat | None: ...

    @abstractmethod
    def children(self, url: Url) -> list[str]: ...

    @abstractmethod
    def walk(self, url: Url) -> dict[str, Stat]: ...

    @abstractmethod
    def fetch(self, url: Url, start: int, stop: int | None) -> Span:
        """A range that is not empty, in one request."""

    def download(self, url: Url) -> BinaryIO | None:
        """A local copy of the file, if it cannot be read well by ranges."""
        return None


_lock = threading.Lock()
# Those of a parent process stay here: finalising them in a fork would wait for a thread that is gone.
_open_stores: dict[tuple[object, ...], Store] = {}


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def store_for(scheme: str) -> Store:
    """The store of this process, under the environment's present settings."""
    if scheme not in _STORES:
        raise RecipeError(f"cannot use {scheme}:// URLs: {suggest(scheme, _STORES)}")
    settings = sorted((name, os.environ[name]) for name in os.environ if name.startswith(_SETTING_PREFIXES))
    key = (os.getpid(), _STORES[scheme], *settings)
    with _lock:
        if key not in _open_stores:
            module, _, name = _STORES[scheme].partition(":")
            _open_stores[key] = getattr(importlib.import_module(f"shardwright.core.storage.{module}"), name)()
        return _open_stores[key]
