"""numpy's arrays and torch's tensors, to and from the structs that `arrays` describes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.errors import require
from shardwright.core.records.arrays import (
    ArrayKind,
    array_kind,
    from_numpy,
    list_array,
    list_parts,
    struct_array,
    to_numpy,
)
from shardwright.core.records.offsets import offsets_of


def pack_arrays(values: Sequence[Any], kind: ArrayKind) -> pa.Array:
    """Arrays of one kind, or None, as a column."""
    flat = [np.empty(0, kind.stored_dtype) if value is None else flat_values(value, kind) for value in values]
    shapes = [() if value is None else value.shape for value in values]
    extents = np.array([extent for shape in shapes for extent in shape], np.int64)
    children = [
        list_array(from_numpy(np.concatenate(flat)), [len(each) for each in flat]),
        list_array(from_numpy(extents), [len(shape) for shape in shapes]),
    ]
    return struct_array(children, [str(kind), "shape"], [value is None for value in values])


def unpack_arrays(column: pa.Array) -> list[Any]:
    """The reverse of `pack_arrays`. Each array is a writable copy."""
    kind = array_kind(column.type)
    assert kind is not None
    data, shapes = column.flatten()
    values, lengths = list_parts(data)
    flat, offsets = to_numpy(values), offsets_of(lengths).tolist()
    return [
        None if shape is None else _shaped(flat[start:stop].copy(), shape, kind)
        for shape, start, stop in zip(shapes.to_pylist(), offsets, offsets[1:], strict=False)
    ]


def flat_values(value: Any, kind: ArrayKind) -> npt.NDArray[Any]:
    """An array's or a tensor's values in one row, in their stored type."""
    if kind.library == "torch":
        value = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        value = (value.view(sys.modules["torch"].uint16) if kind.dtype == "bfloat16" else value).numpy()
    return np.ascontiguousarray(value, value.dtype.newbyteorder("=")).reshape(-1).view(kind.stored_dtype)


def _shaped(flat: npt.NDArray[Any], shape: list[int], kind: ArrayKind) -> Any:
    if kind.library == "numpy":
        return flat.view(kind.dtype).reshape(shape)
    torch = require("torch", "reading a field of tensors", "torch")
    if not len(flat):  # torch cannot view an empty tensor as another dtype
        return torch.empty(shape, dtype=getattr(torch, kind.dtype))
    return torch.from_numpy(flat).view(getattr(torch, kind.dtype)).reshape(shape)
