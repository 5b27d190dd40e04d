"""Compressed files as plain streams. A stream that is cut off or corrupt always fails, by name."""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

from isal import igzip, isal_zlib

from shardwright.core.errors import DataError
from shardwright.core.storage import names
from shardwright.formats.shared.shards import is_system_error
from shardwright.sources.base import InputFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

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
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    # Public dumps are often made with `zstd --long=31`.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
_FAULTS: tuple[Any, ...] = (OSError, isal_zlib.error, zstd.ZstdError, lzma.LZMAError)
_STEP_BYTES = 1 << 16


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
    return io.BufferedReader(_Content(stream, codec, file), _STEP_BYTES) if codec else stream


class _Content(io.RawIOBase):
    def __init__(self, stream: BinaryIO, codec: str, file: InputFile) -> None:
        self._stream, self._codec, self._name = stream, codec, file.name
        self._read = igzip.open(stream).read if codec == "gzip" else _Members(stream, _DECOMPRESSORS[codec]).read
        self._allowed = max(FREE_BYTES, MAX_EXPANSION * file.stat.size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read(len(buffer))
        except EOFError:
            raise DataError(f"{self._name} is cut off: its {self._codec} stream ends too early") from None
        except _FAULTS as error:
            if is_system_error(error) and not isinstance(error, igzip.BadGzipFile):
                raise
            raise DataError(f"{self._name} is corrupt: its {self._codec} stream cannot be decoded ({error})") from None
        self._allowed -= len(data)
        if self._allowed < 0:
            raise DataError(
                f"{self._name} expands to more than {MAX_EXPANSION:,} times its size, which is the limit: "
                "if it is real data, decompress it first"
            )
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()


class _Members:
    """`bz2.open` and `lzma.open` take a damaged second member for the end, and `zstd.open` refuses padding."""

    def __init__(self, stream: BinaryIO, start: Callable[[], Any]) -> None:
        self._stream, self._start, self._member = stream, start, start()

    def read(self, size: int) -> bytes:
        while True:
            data = b""
            if self._member.eof:
                data = self._member.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._stream.read(_STEP_BYTES)):
                        return b""
                self._member = self._start()
            elif self._member.needs_input and not (data := self._stream.read(_STEP_BYTES)):
                raise EOFError
            if piece := self._member.decompress(data, size):
                return piece
