"""Checkpoints: one step's results for one group of parts, exactly as the next step would get them.

A checkpoint is one file, since two workers may write it at once and pickles differ: its entries, then a
JSON footer with each entry's size and checksum, then the footer's size and checksum.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

import orjson

from shardwright.core import digests
from shardwright.core.storage import Location
from shardwright.engine.cache import DamagedCache

_TRAILER = struct.Struct("<Q32s")


class DamagedCheckpoint(DamagedCache):
    """Found only after some of its records were used. It has been removed, so a new try does without it."""


class CheckpointWriter(ExitStack):
    """Leaves nothing behind unless `commit` is called, and opens no file until it has something to write."""

    def __init__(self, place: Location) -> None:
        super().__init__()
        self._place = place
        self._entries: list[tuple[int, str]] = []
        self._stream: BinaryIO | None = None

    def add(self, entry: bytes) -> None:
        self._entries.append((len(entry), digests.of_bytes(entry)))
        self._opened().write(entry)

    def commit(self, summary: Any, *, durable: bool = False) -> None:
        footer = orjson.dumps([self._place.name, self._entries, summary])
        with self._opened() as stream:
            stream.write(footer + _TRAILER.pack(len(footer), digests.of_bytes(footer).encode()))
        self._place.put(stream.name, durable=durable)

    def _opened(self) -> BinaryIO:
        if self._stream is None:
            scratch = self.enter_context(self._place.scratch())
            self._stream = self.enter_context(open(scratch, "wb"))  # noqa: SIM115
        return self._stream


class Checkpoint:
    def __init__(self, place: Location, entries: list[tuple[int, str]], summary: Any) -> None:
        self._place, self._entries, self.summary = place, entries, summary

    @classmethod
    def find(cls, place: Location) -> "Checkpoint | None":
        """None if there is none, or its footer is damaged."""
        try:
            with place.open() as stream:
                end = max(stream.seek(0, os.SEEK_END) - _TRAILER.size, 0)
                stream.seek(end)
                size, checksum = _TRAILER.unpack(stream.read().ljust(_TRAILER.size))
                stream.seek(max(end - size, 0) if size < 1 << 32 else end)
                footer = stream.read()[: -_TRAILER.size]
        except FileNotFoundError:
            return None
        if digests.of_bytes(footer).encode() != checksum:
            return None
        key, entries, summary = orjson.loads(footer)
        return cls(place, entries, summary) if key == place.name else None

    def entries(self) -> Iterator[bytes]:
        offset = 0
        for size, checksum in self._entries:
            try:
                entry = self._place.read(offset, offset := offset + size)
            except FileNotFoundError:
                raise self.damaged() from None
            if digests.of_bytes(entry) != checksum:
                raise self.damaged()
            yield entry

    def damaged(self) -> DamagedCheckpoint:
        self._place.remove()
        return DamagedCheckpoint(f"{self._place} is damaged")
