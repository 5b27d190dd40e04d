"""Compressed files as plain streams. A stream that is cut off or corrupt always fails, by name."""

import io
import re
import zlib
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

from shardwright.core.errors import DataError
from shardwright.core.storage import names
from shardwright.sources.base import InputFile

MAX_EXPANSION = 1000
FREE_BYTES = 1_000_000_000
"""A stream may expand to this much, or else to `MAX_EXPANSION` times its size. Text reaches about 5."""

MAGIC_BYTES = 10
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17\x72\x45\x38\x50\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_STEP_BYTES = 1 << 20


def codec_of(file: InputFile, head: bytes) -> str | None:
    """How a file that starts with `head` is compressed. Its content decides, not its name."""
    codec = next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)
    if codec is None and (promised := names.compression(file.name)):
        cause = "it is cut off" if len(head) < MAGIC_BYTES else "if it is not compressed, rename it"
        raise DataError(f"{file.name} is not a {promised} file: {cause}")
    return codec


def open_decompressed(file: InputFile) -> BinaryIO:
    """The file's content. It can seek only if the file is not compressed."""
    stream = file.location.open()
    try:
        codec = codec_of(file, stream.read(MAGIC_BYTES))
        stream.seek(0)
    except BaseException:
        stream.close()
        raise
    if codec is None:
        return stream
    return io.BufferedReader(_Reader(_limited(_decompressed(stream, codec, file.name), file), stream), 1 << 16)


class _Reader(io.RawIOBase):
    def __init__(self, pieces: Generator[bytes, None, None], stream: BinaryIO) -> None:
        self._pieces, self._stream, self._left = pieces, stream, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            self._left = memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size

    def close(self) -> None:
        self._pieces.close()
        self._stream.close()
        super().close()


def _limited(pieces: Iterator[bytes], file: InputFile) -> Generator[bytes, None, None]:
    allowed = max(FREE_BYTES, MAX_EXPANSION * file.stat.size)
    for piece in filter(None, pieces):
        allowed -= len(piece)
        if allowed < 0:
            raise DataError(
                f"{file.name} expands to more than {MAX_EXPANSION:,} times its size, which is the limit: "
                "if it is real data, decompress it first"
            )
        yield piece


def _decompressed(stream: BinaryIO, codec: str, name: str) -> Iterator[bytes]:
    """Member after member. The libraries' own readers end quietly at a cut (zstd) or a bad member (bzip2, xz)."""
    # zlib and zstd return at once all that their input holds, so they get little at a time.
    feed = 1 << 12 if codec == "zstd" else 1 << 16
    start, errors = _library(codec)
    member = None
    while data := stream.read(feed):
        while data := data if member else data.lstrip(b"\0"):  # members may be padded
            member = member or start()
            try:
                if codec in ("gzip", "zstd"):
                    yield member.decompress(data)
                else:
                    yield member.decompress(data, _STEP_BYTES)
                    while not (member.eof or member.needs_input):
                        yield member.decompress(b"", _STEP_BYTES)
            except errors as error:
                raise DataError(f"{name} is corrupt: its {codec} stream cannot be decoded ({error})") from None
            data, member = (member.unused_data, None) if member.eof else (b"", member)
    if member:
        raise DataError(f"{name} is cut off: its {codec} stream ends too early")


def _library(codec: str) -> tuple[Any, type[Exception]]:
    """What makes one member's decompressor, and the error that it raises."""
    if codec == "gzip":
        return lambda: zlib.decompressobj(zlib.MAX_WBITS | 16), zlib.error
    if codec == "zstd":
        import zstandard

        # Public dumps are often made with `zstd --long=31`.
        return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj, zstandard.ZstdError
    if codec == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    import lzma

    return lzma.LZMADecompressor, lzma.LZMAError
