"""Tar, written a column at a time and read strictly.

Python's `tarfile` takes a cut between two members, or a damaged header, for the end of the archive.
"""

import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from shardwright.core.errors import DataError
from shardwright.formats.shared import cells
from shardwright.formats.shared.cells import Cells, Integers

BLOCK = 512
NAME_BYTES = 100
MAX_MEMBER_BYTES = 8**11 - 1
MAX_EXTENSION_BYTES = 1 << 20
"""The most that a long name or a pax header may take."""

END = bytes(2 * BLOCK)

_SIZE, _CHECKSUM, _KIND, _MAGIC, _PREFIX = (
    slice(124, 136),
    slice(148, 156),
    slice(156, 157),
    slice(257, 263),
    slice(345, 500),
)
_FILE, _PAX, _LONG_NAME = b"0", b"x", b"L"
_FILES = (_FILE, b"\0", b"7")
_DIRECTORIES = (b"5", b"D")
_IGNORED = (b"g", b"K", b"V")  # a global header, a link's long target, a volume's label
_NO_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]*)=")
_STEP_BYTES = 1 << 20


def headers(names: Any, sizes: Integers, kind: bytes = _FILE) -> Cells:
    """ustar headers with mode 0444, no owner and the time 0. Names are bytes, and fit in `NAME_BYTES`."""
    fixed = b"0000444\0" + b"0000000\0" * 2 + (b"0" * 11 + b"\0") * 2 + b" " * 8 + kind + bytes(100) + b"ustar\x0000"
    blocks = np.zeros((len(sizes), BLOCK), np.uint8)
    blocks[:, :NAME_BYTES] = np.asarray(names, f"S{NAME_BYTES}").view(np.uint8).reshape(-1, NAME_BYTES)
    blocks[:, NAME_BYTES : NAME_BYTES + len(fixed)] = np.frombuffer(fixed, np.uint8)
    _put_octal(blocks[:, _SIZE], sizes)
    _put_octal(blocks[:, _CHECKSUM][:, :-1], blocks.sum(axis=1, dtype=np.int64))
    return cells.of_numbers(blocks, np.uint8)


def padding(sizes: Integers) -> Cells:
    spare = -sizes % BLOCK
    return cells.of_runs(np.zeros(spare.sum(), np.uint8), spare)


def comment(text: str) -> bytes:
    """A pax header that attaches a comment to the next member. Other readers pass over it."""
    record = b" comment=" + text.encode() + b"\n"
    length = len(record) + len(str(len(record) + len(str(len(record)))))  # it counts its own digits
    header = headers([b"././@PaxHeader"], np.array([length]), _PAX)[0].as_py()
    return header + str(length).encode() + record + bytes(-length % BLOCK)


def _put_octal(field: Any, numbers: Integers) -> None:
    field[:, :-1] = ord("0") + (numbers[:, None] >> 3 * np.arange(field.shape[1] - 1)[::-1] & 7)
    field[:, -1] = 0


class Member(NamedTuple):
    name: str
    size: int
    address: Any
    """Where its reader finds the data."""
    start: int = 0
    """In a tar, where its first header is."""
    comment: str | None = None
    fault: str | None = None
    """Why it has no data to read."""


class TarReader:
    """The files in a tar, from `position` on. A stream that cannot seek gives each one's data only in its turn."""

    def __init__(self, stream: IO[bytes], position: int = 0) -> None:
        self._stream = stream
        self._seekable = stream.seekable()
        self._position = stream.seek(0) if self._seekable else 0
        self._next = position

    def members(self) -> Iterator[Member]:
        """Raises `ValueError` unless the archive is whole."""
        extras: dict[bytes, bytes] = {}
        start, empty_blocks = self._next, 0
        # The end mark stops nothing: archives that were joined with `cat` go on after it.
        while header := self._header():
            if header.count(0) == BLOCK:
                start, empty_blocks = self._next, empty_blocks + 1
                continue
            empty_blocks, kind, address = 0, header[_KIND], self._next
            size = self._size(header, extras)
            self._next += size + -size % BLOCK
            if kind in (_PAX, _LONG_NAME):
                if size > MAX_EXTENSION_BYTES:
                    raise DataError(f"a member's name or attributes take over {MAX_EXTENSION_BYTES:,} bytes, the limit")
                data = self._read(address, size)
                extras |= _pax(data) if kind == _PAX else {b"path": _text(data)}
            elif kind not in _IGNORED:
                member = _member(header, extras, size, address, start)
                if kind not in _DIRECTORIES and not member.name.endswith("/"):
                    yield member
                extras, start = {}, self._next
        if empty_blocks < 2 or extras:
            raise ValueError(f"it is cut off: it has no end mark after byte {start:,}")

    def pieces(self, member: Member) -> Iterator[bytes]:
        for done in range(0, member.size, _STEP_BYTES):
            yield self._read(member.address + done, min(_STEP_BYTES, member.size - done))

    def data(self, member: Member) -> bytes:
        return b"".join(self.pieces(member))

    def _header(self) -> bytes:
        self._go(self._next)
        header = self._stream.read(BLOCK)
        self._position += len(header)
        self._next += BLOCK
        if 0 < len(header) < BLOCK:
            raise ValueError(f"it is cut off at byte {self._position:,}, in the middle of a block")
        return header

    def _size(self, header: bytes, extras: dict[bytes, bytes]) -> int:
        stated = _text(header[_CHECKSUM]).strip().lstrip(b"0")
        if stated != b"%o" % (sum(header) - sum(header[_CHECKSUM]) + 8 * ord(" ")):
            raise ValueError(f"the header at byte {self._next - BLOCK:,} has the wrong checksum")
        if header[_KIND] in _NO_DATA:
            return 0
        digits = header[_SIZE]
        if b"size" in extras and header[_KIND] in _FILES:
            size = int(extras[b"size"])
        else:
            size = int.from_bytes(digits[1:], "big") if digits[0] == 0x80 else int(_text(digits).strip() or b"0", 8)
        if not 0 <= size < 2**50:
            raise ValueError(f"the header at byte {self._next - BLOCK:,} states an impossible size")
        return size

    def _read(self, position: int, size: int) -> bytes:
        self._go(position)
        data = self._stream.read(size)
        self._position += len(data)
        if len(data) < size:
            raise ValueError(f"it is cut off at byte {self._position:,}, in the middle of a member")
        return data

    def _go(self, position: int) -> None:
        if self._seekable and position != self._position:
            self._position = self._stream.seek(position)
        assert position >= self._position
        while position > self._position:
            self._read(self._position, min(_STEP_BYTES, position - self._position))


def _member(header: bytes, extras: dict[bytes, bytes], size: int, address: int, start: int) -> Member:
    name = _text(header[:NAME_BYTES])
    if header[_MAGIC] == b"ustar\0" and (prefix := _text(header[_PREFIX])):
        name = prefix + b"/" + name
    fault = None
    if header[_KIND] == b"S" or any(key.startswith(b"GNU.sparse") for key in extras):
        fault = "is stored as a sparse file: make the archive without --sparse"
    elif header[_KIND] not in _FILES:
        fault = "is a link or a special file: make the archive with --dereference --hard-dereference"
    note = extras[b"comment"].decode(errors="replace") if b"comment" in extras else None
    return Member(extras.get(b"path", name).decode(errors="surrogateescape"), size, address, start, note, fault)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _pax(data: bytes) -> dict[bytes, bytes]:
    records, position = {}, 0
    while position < len(data) and data[position]:
        match = _PAX_RECORD.match(data, position)
        if not match or not match.end() < position + int(match[1]) <= len(data):
            raise ValueError("a pax header cannot be parsed")
        position += int(match[1])
        records[match[2]] = data[match.end() : position - 1]
    return records
