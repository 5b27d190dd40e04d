"""A seekable stream over range requests."""

import io
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from shardwright.core.errors import StorageError
from shardwright.core.storage.base import Stat

FIRST_WINDOW = 256 << 10
_LARGEST_WINDOW = 16 << 20


class Span(NamedTuple):
    """A range of a file."""

    data: bytes
    size: int | None = None
    """Of the whole file, if the server told it."""
    version: str | None = None
    stat: Stat | None = None
    """If the very reply that brought the data gave it."""


def range_header(start: int, stop: int | None) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}


class RangedFile(io.RawIOBase):
    """Reads further ahead the longer it is read in order, and never mixes two versions of a file."""

    def __init__(self, name: str, fetch: Callable[[int, int], Span]) -> None:
        self._name = name
        self._fetch = fetch
        self._window, size, self._version, _ = fetch(0, FIRST_WINDOW)
        self._size = len(self._window) if size is None else size
        self._window_start = self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"cannot seek before the start of {self._name}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._size), b""))

    def _take(self, count: int) -> memoryview:
        if self._position >= self._size:
            return memoryview(b"")
        if not 0 <= self._position - self._window_start < len(self._window):
            self._move_window(count)
        data = memoryview(self._window)[self._position - self._window_start :][:count]
        self._position += len(data)
        return data

    def _move_window(self, count: int) -> None:
        in_order = self._position == self._window_start + len(self._window)
        ahead = min(4 * len(self._window), _LARGEST_WINDOW) if in_order else 0
        span = self._fetch(self._position, self._position + max(count, ahead, FIRST_WINDOW))
        if not span.data or (span.size, span.version) != (self._size, self._version):
            raise StorageError(f"{self._name} changed while it was being read")
        self._window, self._window_start = span.data, self._position
