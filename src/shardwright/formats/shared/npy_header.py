"""The header of a `.npy` file, be it a token shard or a member of a sample."""

import struct
from functools import lru_cache
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

_MAGIC = b"\x93NUMPY\x01\x00"


@lru_cache(1024)
def encode(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Spelt out, so that no release of numpy can change the bytes."""
    text = f"{{'descr': {np.dtype(dtype).str!r}, 'fortran_order': False, 'shape': {shape}, }}".encode()
    text += b" " * (-(len(_MAGIC) + 3 + len(text)) % 64) + b"\n"
    return _MAGIC + struct.pack("<H", len(text)) + text


def read(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype. Raises `ValueError`."""
    first_version = npy.read_magic(stream) == (1, 0)
    try:
        return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(stream)
    except Exception as error:  # the header is Python source, and its parsers raise what they like
        raise ValueError(f"its .npy header cannot be parsed ({type(error).__name__})") from None
