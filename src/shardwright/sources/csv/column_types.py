"""The type of a column of delimited text: the first that holds every one of its cells without loss."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Mask: TypeAlias = np.ndarray[Any, Any]

_TYPES = ("int64", "uint64", "float64", "bool")
_NUMBER = r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?$"
_BOOLEANS = pa.array(["true", "false", "True", "False", "TRUE", "FALSE"])
_SURELY_TEXT = 1000
"""A column is not looked at again once this many of its cells, and most of them, fit no type."""


class Exceptions(NamedTuple):
    """The cells, fewer than half, that keep a column from having a type."""

    type_name: str
    cells: int
    first_row: int
    first: str


class Evidence:
    """What the cells of each column have allowed so far."""

    def __init__(self, width: int) -> None:
        self._filled = np.zeros(width, np.int64)
        self._fractions = np.zeros(width, bool)
        self._misfits = np.zeros((len(_TYPES), width), np.int64)
        self._first_misfits: dict[tuple[int, int], tuple[int, str]] = {}

    def see(self, table: pa.Table, first_row: int) -> None:
        columns = np.flatnonzero(self._misfits.min(axis=0) <= np.maximum(_SURELY_TEXT, self._filled // 2))
        if not len(columns) or not table.num_rows:
            return
        cells = _joined(table, columns.tolist())
        shape = len(columns), table.num_rows
        filled = _mask(_is_filled(cells)).reshape(shape)
        fits = _fits(cells)
        self._filled[columns] += filled.sum(axis=1)
        self._fractions[columns] |= fits["fraction"].reshape(shape).any(axis=1)
        for kind, name in enumerate(_TYPES):
            misfits = filled & ~fits[name].reshape(shape)
            counts = misfits.sum(axis=1)
            for place in np.flatnonzero((counts > 0) & (self._misfits[kind, columns] == 0)).tolist():
                row = int(misfits[place].argmax())
                text = cells[place * table.num_rows + row].as_py()[:40]
                self._first_misfits[kind, int(columns[place])] = first_row + row, text
            self._misfits[kind, columns] += counts

    def type_name(self, column: int) -> str:
        if not self._filled[column]:
            return "null"
        return next((_TYPES[kind] for kind in self._kinds(column) if not self._misfits[kind, column]), "string")

    def exceptions(self, column: int) -> Exceptions | None:
        kind = min(self._kinds(column), key=lambda kind: self._misfits[kind, column])
        count = int(self._misfits[kind, column])
        if not 0 < 2 * count < self._filled[column]:
            return None
        return Exceptions(_TYPES[kind], count, *self._first_misfits[kind, column])

    def _kinds(self, column: int) -> list[int]:
        # Integers too large for 64 bits are ids, not measurements.
        return [kind for kind, name in enumerate(_TYPES) if name != "float64" or self._fractions[column]]


def typed(table: pa.Table, columns: list[list[Any]]) -> pa.Table:
    """The columns, each given by position, name and type. Those of one type are cast as one array."""
    by_type = defaultdict(list)
    for number, _, type_name in columns:
        by_type[type_name].append(number)
    cast: dict[int, pa.Array] = {}
    rows = table.num_rows
    for type_name, numbers in by_type.items():
        values = _cast(_joined(table, numbers), type_name)
        cast |= {number: values.slice(place * rows, rows) for place, number in enumerate(numbers)}
    return pa.Table.from_arrays([cast[number] for number, _, _ in columns], [name for _, name, _ in columns])


def _joined(table: pa.Table, numbers: list[int]) -> pa.Array:
    """Columns end to end. A wide table has few rows in a run, and each call to Arrow has a fixed cost."""
    return pa.concat_arrays([chunk for number in numbers for chunk in table.column(number).chunks])


def _cast(cells: pa.Array, type_name: str) -> pa.Array:
    """An empty cell is null, except among strings. `declared` is text that the input's `schema` will cast."""
    if type_name == "string":
        return cells
    if type_name == "null":
        return pa.nulls(len(cells))
    cells = pc.if_else(_is_filled(cells), cells, pa.nulls(len(cells), pa.string()))
    return cells if type_name == "declared" else cells.cast(pa.type_for_alias(type_name))


def _is_filled(cells: pa.Array) -> pa.Array:
    return pc.binary_length(cells).cast(pa.bool_())


def _mask(flags: pa.Array) -> Mask:
    return flags.to_numpy(zero_copy_only=False)


def _fits(cells: pa.Array) -> dict[str, Mask]:
    """For each type, which cells it holds without loss; and which are numbers with a fraction or an exponent."""
    is_number = _mask(pc.match_substring_regex(cells, _NUMBER))
    numbers = cells.filter(is_number)
    digits = pc.ascii_ltrim(numbers, "-")
    negative, whole = _mask(pc.starts_with(numbers, "-")), _mask(pc.ascii_is_decimal(digits))
    integer = whole & _mask(pc.not_equal(numbers, "-0"))
    among_numbers = {
        "int64": integer & np.where(negative, _at_most(digits, 2**63), _at_most(digits, 2**63 - 1)),
        "uint64": integer & ~negative & _at_most(digits, 2**64 - 1),
        "float64": _exact_as_float(digits, whole),
        "fraction": ~whole,
    }
    fits = {"bool": _mask(pc.is_in(cells, _BOOLEANS))}
    for name, mask in among_numbers.items():
        fits[name] = np.zeros(len(cells), bool)
        fits[name][is_number] = mask
    return fits


def _at_most(digits: pa.Array, limit: int) -> Mask:
    lengths, text = pc.binary_length(digits).to_numpy(), str(limit)
    return (lengths < len(text)) | ((lengths == len(text)) & _mask(pc.less_equal(digits, text)))


def _exact_as_float(digits: pa.Array, whole: Mask) -> Mask:
    """A decimal may be rounded, but not to zero or infinity. An integer may not be rounded at all."""
    values = digits.cast(pa.float64()).to_numpy()
    exact = np.isfinite(values)
    zero = values == 0
    exact[zero] = ~_mask(pc.match_substring_regex(digits.filter(zero), "^[^eE]*[1-9]"))
    large = whole & exact & (values >= 2**53)
    usual = large & (values < 2**64)
    exact[usual] = digits.filter(usual).cast(pa.uint64()).to_numpy() == values[usual].astype(np.uint64)
    exact[large & ~usual] = [float(text) == int(text) for text in digits.filter(large & ~usual).to_pylist()]
    return exact


def rows_like(names: Sequence[str], table: pa.Table) -> list[int]:
    """The rows whose cells are these names."""
    same = np.ones(table.num_rows, bool)
    for name, column in zip(names, table.columns, strict=True):
        if name and same.any():
            same &= _mask(pc.equal(column, name).fill_null(False))
    return np.flatnonzero(same).tolist() if any(names) else []
