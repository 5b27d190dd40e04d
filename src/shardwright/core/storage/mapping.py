"""Local files as Arrow buffers, without a copy."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import pyarrow as pa

_LEAST_MAPPED_BYTES = 1 << 16
"""Less than this is quicker to copy."""
_MOST_RECORDED = 64
"""A reader may map its file anew for each block. Forgetting a mapping only means that its values are copied."""


class _Mapped(NamedTuple):
    path: str
    first_byte: pa.Buffer
    """It keeps the file mapped, so that nothing else can get these addresses."""
    size: int


class Mappings:
    """The latest memory maps of files."""

    def __init__(self) -> None:
        self._files: deque[_Mapped] = deque(maxlen=_MOST_RECORDED)

    def add(self, path: str, file: pa.MemoryMappedFile) -> None:
        self._files.append(_Mapped(path, file.read_buffer(1), file.size()))
        file.seek(0)

    def place_of(self, data: pa.Buffer) -> tuple[str, int] | None:
        """The path and the offset, if these bytes lie in one of the mapped files."""
        for path, first_byte, size in self._files:
            if 0 <= (offset := data.address - first_byte.address) <= size - data.size:
                return path, offset
        return None


_recording: ContextVar[Mappings | None] = ContextVar("recording", default=None)


@contextmanager
def recorded() -> Iterator[Mappings]:
    """The files that the body maps."""
    token = _recording.set(mappings := Mappings())
    try:
        yield mappings
    finally:
        _recording.reset(token)


def open_mapped(path: str) -> pa.MemoryMappedFile:
    """The file for Arrow's readers, which then copy no values. Within `recorded`, the mapping is noted."""
    file = pa.memory_map(path)
    if mappings := _recording.get():
        mappings.add(path, file)
    return file


def mapped(path: str, offset: int, size: int) -> pa.Buffer:
    """A stretch of the file, which is shorter if the file ends before. A small one is copied instead."""
    with (open_mapped if size >= _LEAST_MAPPED_BYTES else pa.OSFile)(path) as file:
        file.seek(min(offset, file.size()))
        return file.read_buffer(min(size, file.size() - file.tell()))
