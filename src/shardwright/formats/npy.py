"""Flat `.npy` token shards, as nanoGPT-style trainers read them."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib import format as npy

from shardwright.formats.shared.tokens import TokenSpan, TokenStream
from shardwright.storage import Location

_LONGEST_HEADER = 4096


class Npy(TokenStream):
    name = "npy"
    suffix = ".npy"
    dtypes = ("uint8", "uint16", "uint32", "int32", "int64")

    def _header(self, count: int, dtype: np.dtype[Any]) -> bytes:
        # Spelt out, so that no release of numpy can change the bytes. They are those of `np.save`.
        text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': ({count},), }}"
        return b"\x93NUMPY\x01\x00\x76\x00" + text.encode().ljust(0x75) + b"\n"

    @classmethod
    def recognises(cls, file: Location) -> bool:
        with suppress(ValueError, FileNotFoundError, IsADirectoryError):
            cls._declared_span(file)
            return True
        return False

    @classmethod
    def _declared_span(cls, file: Location) -> TokenSpan:
        stream = io.BytesIO(file.read(0, _LONGEST_HEADER))
        first_version = npy.read_magic(stream) == (1, 0)
        try:
            shape, _, dtype = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(stream)
        except Exception as error:  # numpy parses the header as Python, which fails in many ways
            raise ValueError(f"its header cannot be read: {error}") from None
        if len(shape) != 1 or dtype.kind not in "iu":
            raise ValueError(f"tokens are a flat array of integers, and this is {dtype} of shape {shape}")
        return TokenSpan(stream.tell(), shape[0], dtype)
