"""Zip archives."""

import lzma
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

from shardwright.core.errors import DataError
from shardwright.formats.shared.tars import Member
from shardwright.sources.base import InputFile
from shardwright.sources.shared.archive import Archive
from shardwright.sources.shared.compression import FREE_BYTES, MAX_EXPANSION

_STEP_BYTES = 1 << 20
_ENCRYPTED = 0x1
_ENTRY_MAGIC = b"PK\3\4"


class Zip(Archive):
    name = "zip"
    suffixes = (".zip",)

    @contextmanager
    def open(self, file: InputFile, *, any_order: bool) -> Iterator["_Reader"]:
        with file.location.open() as stream:
            head = stream.read(len(_ENTRY_MAGIC))
            try:
                with zipfile.ZipFile(stream) as archive:
                    _check(archive.infolist(), head, file)
                    yield _Reader(archive)
            except (zipfile.BadZipFile, lzma.LZMAError) as error:
                cut = head == _ENTRY_MAGIC and "not a zip file" in str(error)
                raise ValueError("it is cut off: its directory is missing" if cut else str(error)) from None
            except NotImplementedError as error:
                raise DataError(f"it cannot be unpacked ({error}): pack it again with plain deflate") from None


class _Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def members(self) -> Iterator[Member]:
        for entry in self._archive.infolist():
            if not entry.filename.endswith("/"):
                fault = "is a link" if stat.S_ISLNK(entry.external_attr >> 16) else None
                yield Member(entry.filename, entry.file_size, entry, fault=fault)

    def pieces(self, member: Member) -> Iterator[bytes]:
        """`zipfile` gives no more than the stated size, and checks the CRC at the end."""
        with self._archive.open(member.address) as stream:
            yield from iter(lambda: stream.read(_STEP_BYTES), b"")


def _check(entries: list[zipfile.ZipInfo], head: bytes, file: InputFile) -> None:
    positions = [entry.header_offset for entry in entries]
    # A zip is read from its end, so one that is cut off inside a stored zip (an .npz) passes for that one.
    if min(positions, default=0) < 0 or (head == _ENTRY_MAGIC and 0 not in positions):
        raise ValueError("it is cut off: its directory does not list its first member")
    if any(entry.flag_bits & _ENCRYPTED for entry in entries):
        raise DataError("it is encrypted: unpack it first")
    if sum(entry.file_size for entry in entries) > max(FREE_BYTES, MAX_EXPANSION * file.stat.size):
        raise DataError(
            f"it expands to more than {MAX_EXPANSION:,} times its size, which is the limit: "
            "if it is real data, unpack it first"
        )
