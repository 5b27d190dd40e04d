"""llm.c token shards: 256 int32 words (magic, version, count), then the tokens."""

import struct
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.errors import RecipeError
from shardwright.core.storage import Location
from shardwright.formats.base import ChunkSpec
from shardwright.formats.shared.tokens import TokenSpan, TokenStream

_HEADER = struct.Struct("<3i1012x")
# GPT-2's magic and version, then Llama 3's.
_MARKS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}


class Llmc(TokenStream):
    name = "llmc"
    suffix = ".bin"
    dtypes = tuple(_MARKS)

    def check(self, chunk: ChunkSpec, schema: pa.Schema) -> None:
        if (chunk.tokens or 0) >= 2**31:
            raise RecipeError(
                f"chunk {chunk.index} would hold {chunk.tokens} tokens, and an llmc file holds fewer than "
                "2**31: use smaller chunks, such as `chunk: {tokens: 100M}`"
            )

    def _header(self, count: int, dtype: np.dtype[Any]) -> bytes:
        return _HEADER.pack(*_MARKS[dtype.name], count)

    @classmethod
    def recognises(cls, file: Location) -> bool:
        with suppress(FileNotFoundError, IsADirectoryError):
            return file.read(0, 4) in [struct.pack("<i", magic) for magic, _ in _MARKS.values()]
        return False

    @classmethod
    def _declared_span(cls, file: Location) -> TokenSpan:
        header = file.read(0, _HEADER.size)
        if len(header) < _HEADER.size:
            raise ValueError("it ends within the header")
        magic, version, count = _HEADER.unpack(header)
        for dtype, mark in _MARKS.items():
            if (magic, version) == mark:
                return TokenSpan(_HEADER.size, count, np.dtype(dtype))
        raise ValueError(f"it has the magic number {magic} and version {version}")
