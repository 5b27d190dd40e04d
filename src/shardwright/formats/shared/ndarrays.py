"""Columns of arrays as formats store them: flat numbers beside shapes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.frozen import frozen
from shardwright.core.records import arrays
from shardwright.core.records.arrays import ArrayKind
from shardwright.core.records.offsets import offsets_of
from shardwright.formats.shared import cells
from shardwright.formats.shared.cells import Cells, Integers, Spans


def dtype_name(number_type: pa.DataType) -> str:
    return f"float{number_type.bit_width}" if pa.types.is_floating(number_type) else str(number_type)


def kind_of(arrow_type: pa.DataType) -> ArrayKind | None:
    """The kind of array that holds this type: an array's own, or that of numbers in lists of any depth."""
    if kind := arrays.array_kind(arrow_type):
        return kind
    while arrays.is_list(arrow_type):
        arrow_type = arrow_type.value_type
    if arrays.is_number(arrow_type) or pa.types.is_boolean(arrow_type):
        return ArrayKind("numpy", dtype_name(arrow_type))
    return None


@frozen
class Flat:
    """A column of arrays that holds no null."""

    kind: ArrayKind
    numbers: npt.NDArray[Any]
    lengths: Integers
    extents: Integers
    ranks: Integers

    @classmethod
    def of_column(cls, column: pa.Array, field: str) -> "Flat":
        """Takes every type that has a `kind_of`. Lists must be rectangular within each row."""
        kind = kind_of(column.type)
        assert kind is not None
        if arrays.array_kind(column.type):
            (numbers, lengths), (extents, ranks) = map(arrays.list_parts, column.flatten())
            return cls(kind, arrays.to_numpy(numbers), lengths, arrays.to_numpy(extents), ranks)
        rows = len(column)
        lengths, axes = np.ones(rows, np.int64), []
        while arrays.is_list(column.type):
            fixed = getattr(column.type, "list_size", 0)
            column, sizes = arrays.list_parts(column)
            axis = np.full(rows, fixed, np.int64)
            axis[lengths > 0] = sizes[offsets_of(lengths)[:-1][lengths > 0]]
            if column.null_count or (np.repeat(axis, lengths) != sizes).any():
                fault = "a null inside a list" if column.null_count else "lists of unequal lengths in a row"
                raise DataError(f"field {field!r} holds {fault}, so it is not an array")
            axes.append(axis)
            lengths = lengths * axis
        extents = np.array(axes, np.int64).T.reshape(-1)
        return cls(kind, arrays.to_numpy(column), lengths, extents, np.full(rows, len(axes)))

    @classmethod
    def of_spans(cls, kind: ArrayKind, data: Spans, extents: Any = None, ranks: Any = None) -> "Flat":
        """Stored arrays, with one axis unless shapes are given. Raises `ValueError` if they do not fit."""
        numbers, lengths = data.runs(kind.stored_dtype)
        items = lengths / (2 if kind.dtype.startswith("complex") else 1)
        if ranks is None:
            extents, ranks = items, np.ones(len(lengths), np.int64)
        products = np.ones(len(ranks))
        np.multiply.at(products, np.repeat(np.arange(len(ranks)), ranks), extents)
        if (products != items).any() or (items % 1).any():
            raise ValueError("an array's size does not match its shape")
        return cls(kind, numbers, lengths, np.asarray(extents, np.int64), ranks)

    def data_cells(self) -> Cells:
        return cells.of_runs(self.numbers, self.lengths)

    def shape_cells(self, dtype: str) -> Cells:
        return cells.of_runs(self.extents.astype(dtype), self.ranks)

    def shapes(self) -> Iterator[tuple[int, ...]]:
        extents, offsets = self.extents.tolist(), offsets_of(self.ranks).tolist()
        return (tuple(extents[start:stop]) for start, stop in pairwise(offsets))

    def column(self, target: pa.DataType | None = None) -> pa.Array:
        """The reverse of `of_column`, which was given the type `target`."""
        column = arrays.from_numpy(self.numbers)
        kind = self.kind if target is None else arrays.array_kind(target)
        if kind:
            shapes = arrays.list_array(arrays.from_numpy(self.extents), self.ranks)
            children = [arrays.list_array(column, self.lengths), shapes]
            return arrays.struct_array(children, [str(kind), "shape"], np.zeros(len(self.ranks), np.bool_))
        shapes = self.extents.reshape(len(self.ranks), self.ranks[0])
        for axis in reversed(range(shapes.shape[1])):
            column = arrays.list_array(column, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
        return column
