"""A seekable stream over range requests."""

import os
from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile

from shardwright.core.errors import StorageError
from shardwright.core.storage.memory import FIRST_WINDOW, Span

_LARGEST_WINDOW = 16 << 20


def range_header(start: int, stop: int | None) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}


class RangedFile(AbstractBufferedFile):
    """Reads further ahead the longer it is read in order, and never mixes two versions of a file."""

    def __init__(self, name: str, fetch: Callable[[int, int], Span]) -> None:
        self._fetch, self._window_start = fetch, 0
        self._window, size, self._version, _ = fetch(0, FIRST_WINDOW)
        super().__init__(None, name, cache_type="none", size=len(self._window) if size is None else size)

    def seek(self, loc: int, whence: int = os.SEEK_SET) -> int:
        try:
            return super().seek(loc, whence)
        except ValueError:  # `zipfile` expects the error of a real file
            raise OSError(f"cannot seek before the start of {self.path}") from None

    def _fetch_range(self, start: int, end: int) -> bytes:
        """Stops at the end of the window. `io.BufferedReader` then asks for the rest."""
        if not 0 <= start - self._window_start < len(self._window):
            in_order = start == self._window_start + len(self._window)
            ahead = min(4 * len(self._window), _LARGEST_WINDOW) if in_order else 0
            span = self._fetch(start, max(end, start + ahead, start + FIRST_WINDOW))
            if not span.data or (span.size, span.version) != (self.size, self._version):
                raise StorageError(f"{self.path} changed while it was being read")
            self._window, self._window_start = span.data, start
        return self._window[start - self._window_start : end - self._window_start]
