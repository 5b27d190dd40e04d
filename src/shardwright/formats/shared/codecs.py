"""Whole-file compression whose bytes depend on the content and the library's version alone."""

import bz2
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import zstandard

from shardwright.core.errors import RecipeError, suggest
from shardwright.core.frozen import frozen
from shardwright.core.storage import LocalPath, Location
from shardwright.core.storage.temporary import temporary_path

_BLOCK_BYTES = 1 << 20
_LEVELS = {"zstd": (3, 22), "gzip": (6, 9), "bz2": (9, 9)}  # the default and the highest
_ALIASES = {"gz": "gzip", "zst": "zstd", "bzip2": "bz2", "br": "brotli"}


@frozen
class Codec:
    name: str
    level: int

    @classmethod
    def parse(cls, option: str | None, choices: Sequence[str]) -> "Codec | None":
        """`output.compression`: a name, perhaps with a level, as in `zstd:7`."""
        if option is None or option == "none":
            return None
        name, colon, level = option.partition(":")
        name = _ALIASES.get(name, name)
        if name not in choices:
            raise RecipeError(f"output.compression: {option!r} is not one of this format's: {suggest(name, choices)}")
        default, highest = _LEVELS[name]
        if colon and level not in map(str, range(1, highest + 1)):
            raise RecipeError(f"output.compression: the level of {name} is from 1 to {highest}")
        return cls(name, int(level or default))

    def encoders(self) -> dict[str, str]:
        zstd = ".".join(map(str, zstandard.ZSTD_VERSION))
        return {"zstd": {"zstd": zstd}, "gzip": {"zlib": zlib.ZLIB_RUNTIME_VERSION}}.get(self.name, {})

    def compress(self, pieces: Iterable[Any], size: int = -1) -> Iterator[bytes]:
        """One stream. A zstd frame states its `size`, where that is given, as some readers require."""
        compressor: Any
        if self.name == "zstd":
            compressor = zstandard.ZstdCompressor(self.level, write_checksum=True).compressobj(size)
        elif self.name == "gzip":
            compressor = zlib.compressobj(self.level, wbits=31)  # a gzip header with no name and no time
        else:
            compressor = bz2.BZ2Compressor(self.level)
        # Blocks of one size, because how the input is fed can change a compressor's choices.
        for block in BufferStream(pieces).blocks(_BLOCK_BYTES):
            yield compressor.compress(block)
        yield compressor.flush()


class BufferStream:
    """Buffers of any sizes, read as one stream."""

    def __init__(self, pieces: Iterable[Any]) -> None:
        self._pieces = iter(pieces)
        self._rest = memoryview(b"")

    def read(self, size: int) -> bytes:
        parts = []
        while size > len(self._rest) and (piece := next(self._pieces, None)) is not None:
            parts.append(self._rest)
            size -= len(self._rest)
            self._rest = memoryview(piece).cast("B") if len(piece) else memoryview(b"")
        parts.append(self._rest[:size])
        self._rest = self._rest[size:]
        return b"".join(parts)

    def blocks(self, size: int) -> Iterator[bytes]:
        return iter(lambda: self.read(size), b"")


def decompressing(stream: IO[bytes], compression: str) -> Any:
    """A stream that only goes forwards, and fails if the data is cut off."""
    name = compression.partition(":")[0]
    return pa.CompressedInputStream(pa.PythonFile(stream, "r"), _ALIASES.get(name, name))


@contextmanager
def decompressed(file: Location, compression: str | None, size: int) -> Iterator[Location]:
    """The file, or a temporary copy of the `size` bytes that it decompresses to."""
    if not compression:
        yield file
        return
    with file.open() as stream, temporary_path() as path, open(path, "wb") as copy:
        if compression == "snappy":  # one block, which cannot be streamed
            copy.write(pa.decompress(stream.read(), size, "snappy"))
        else:
            reader = decompressing(stream, compression)
            while copy.tell() <= size and (block := reader.read(_BLOCK_BYTES)):
                copy.write(block)
        if copy.tell() != size:
            raise ValueError(f"it does not decompress to the {size:,} bytes that its index lists")
        copy.flush()
        yield LocalPath(path)
