"""Picking rows out of many arrays with one copy. Arrow's `take` would first join the arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core import gc_pause
from shardwright.core.records import arrays
from shardwright.core.records.leaves import Leaf


class FlatColumn(NamedTuple):
    """Numbers, texts, bytes or lists of numbers, without nulls."""

    type: pa.DataType
    data: Any
    offsets: npt.NDArray[Any] | None
    """Of each value's bytes in `data`. None for numbers, whose `data` is their numpy array."""

    @classmethod
    def of(cls, column: pa.Array) -> "FlatColumn | None":
        """Without a copy. None for any other column."""
        is_list = pa.types.is_list(column.type)
        if column.null_count or (leaf := Leaf.of(column.values if is_list else column)) is None:
            return None
        if leaf.offsets is not None:
            return None if is_list else cls(column.type, memoryview(leaf.data), leaf.offsets)
        if not is_list:
            return cls(column.type, arrays.to_numpy(column), None)
        return cls(column.type, memoryview(leaf.data), arrays.to_numpy(column.offsets) * np.int64(leaf.type.byte_width))


class Picked:
    """Some rows of several columns of one type, end to end. Their bytes stay where they are until `take`."""

    @gc_pause.paused()
    def __init__(self, parts: Sequence[tuple[FlatColumn, npt.NDArray[Any]]]) -> None:
        self._type = parts[0][0].type
        self._slices: list[memoryview] = []
        for (_, data, offsets), rows in parts:
            if offsets is not None:
                self._slices += map(data.__getitem__, map(slice, offsets[rows].tolist(), offsets[rows + 1].tolist()))
        self._numbers = None if self._slices else np.concatenate([column.data[rows] for column, rows in parts])

    def take(self, places: npt.NDArray[np.int64]) -> pa.Array:
        if self._numbers is not None:
            return arrays.from_numpy(self._numbers[places])
        chosen = list(map(self._slices.__getitem__, places.tolist()))
        if not pa.types.is_list(self._type):
            return arrays.from_bytes(chosen, text=self._type in (pa.string(), pa.large_string())).cast(self._type)
        numbers, sizes = self._type.value_type, np.fromiter(map(len, chosen), np.int64, len(chosen))
        values = Leaf(numbers, pa.py_buffer(b"".join(chosen)), None)
        return arrays.list_array(values.array(), sizes // numbers.byte_width)
