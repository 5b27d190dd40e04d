"""numpy's `.npy` and `.npz` files, with bytes that depend on the arrays alone."""

import io
import math
import struct
import zipfile
from collections.abc import Iterable
from typing import Any

import deflate
import numpy as np
import numpy.typing as npt

from shardwright.core.errors import DataError
from shardwright.formats.shared import cells, npy_header
from shardwright.formats.shared.cells import Cells
from shardwright.formats.shared.ndarrays import Flat

MAX_BYTES = 2_000_000_000
"""The most that the arrays of one `.npz` may hold. Below it, a zip file needs no 64-bit records."""

# libdeflate's output depends on its version alone. On floats its fastest level compresses as well as zlib's default.
_LEVEL = 1
_ZIP_VERSION, _UTF8_NAMES, _DEFLATE, _JANUARY_1980 = 20, 0x800, 8, 0x21


def npy_cells(flat: Flat) -> list[Cells]:
    """Each array's header, and its data."""
    return [cells.of_values([npy_header.encode(flat.kind.dtype, shape) for shape in flat.shapes()]), flat.data_cells()]


def npz(files: Iterable[tuple[str, bytes]]) -> bytes:
    """A compressed archive of `.npy` files, each given with its array's name."""
    body: list[Any] = []
    directory, position, room = [], 0, MAX_BYTES
    for name, data in files:
        if (room := room - len(data)) < 0:
            raise DataError(f"field {name!r} makes an .npz of over {MAX_BYTES:,} bytes, the limit: use .npy")
        path, packed = f"{name}.npy".encode(), deflate.deflate_compress(data, _LEVEL)
        facts = struct.pack("<5H", _ZIP_VERSION, _UTF8_NAMES, _DEFLATE, 0, _JANUARY_1980)
        facts += struct.pack("<3I2H", deflate.crc32(data), len(packed), len(data), len(path), 0)
        directory.append(struct.pack("<4sH26s10xI", b"PK\1\2", _ZIP_VERSION, facts, position) + path)
        body += [b"PK\3\4" + facts + path, packed]
        position += len(body[-2]) + len(packed)
    end = struct.pack("<4s4x2H2I2x", b"PK\5\6", len(directory), len(directory), sum(map(len, directory)), position)
    return b"".join([*body, *directory, end])


def load_npy(data: bytes, allow_pickle: bool = False) -> npt.NDArray[Any]:
    """Unlike `numpy.load`, this allocates nothing on a header's word alone. Raises `ValueError`."""
    stream = io.BytesIO(data)
    shape, fortran_order, dtype = npy_header.read(stream)
    if dtype.hasobject and not allow_pickle:
        raise ValueError("it holds a pickled array: if you trust it, give the input `allow_pickle: true`")
    if dtype.hasobject:
        return np.load(io.BytesIO(data), allow_pickle=True).tolist()
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError("its size does not match the array's shape")
    array = np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran_order else "C")
    return array.tolist() if dtype.kind in "US" else array.copy()


def load_npz(data: bytes, allow_pickle: bool = False) -> dict[str, npt.NDArray[Any]]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > MAX_BYTES:
                raise ValueError(f"it expands to over {MAX_BYTES:,} bytes, the limit")
            return {each.filename.removesuffix(".npy"): load_npy(archive.read(each), allow_pickle) for each in entries}
    except (zipfile.BadZipFile, RuntimeError, EOFError, OSError) as error:
        raise ValueError(str(error)) from None
