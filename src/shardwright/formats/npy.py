"""Flat `.npy` token shards, as nanoGPT-style trainers read them."""

import io
from contextlib import suppress
from typing import Any

import numpy as np

from shardwright.core.storage import Location
from shardwright.formats.shared import npy_header
from shardwright.formats.shared.tokens import TokenSpan, TokenStream

_LONGEST_HEADER = 4096


class Npy(TokenStream):
    name = "npy"
    suffix = ".npy"
    dtypes = ("uint8", "uint16", "uint32", "int32", "int64")

    def _header(self, count: int, dtype: np.dtype[Any]) -> bytes:
        return npy_header.encode(dtype.name, (int(count),))

    @classmethod
    def recognises(cls, file: Location) -> bool:
        with suppress(ValueError, FileNotFoundError, IsADirectoryError):
            cls._declared_span(file)
            return True
        return False

    @classmethod
    def _declared_span(cls, file: Location) -> TokenSpan:
        stream = io.BytesIO(file.read(0, _LONGEST_HEADER))
        shape, _, dtype = npy_header.read(stream)
        if len(shape) != 1 or dtype.kind not in "iu":
            raise ValueError(f"tokens are a flat array of integers, and this is {dtype} of shape {shape}")
        return TokenSpan(stream.tell(), shape[0], dtype)
