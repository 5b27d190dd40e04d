"""The type of a column of delimited text: the first that holds every one of its cells without loss."""

import pyarrow as pa
import pyarrow.compute as pc

_INTEGER = r"^(0|-?[1-9][0-9]*)$"
_SPELLINGS = {
    "int64": _INTEGER,
    "uint64": _INTEGER,
    "float64": r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?$",
    "bool": r"^(true|false|True|False|TRUE|FALSE)$",
}


class Evidence:
    """What a column's cells have allowed so far. The order in which they are seen does not matter."""

    def __init__(self) -> None:
        self._possible = list(_SPELLINGS)
        self._filled = self._fractions = False

    def see(self, cells: pa.ChunkedArray) -> None:
        if not self._possible or not len(cells := cells.filter(_is_filled(cells))):
            return
        self._filled = True
        self._possible = [name for name in self._possible if _holds(name, cells)]
        if "float64" in self._possible and not self._fractions:
            self._fractions = pc.any(pc.match_substring_regex(cells, "[.eE]")).as_py()

    def type_name(self) -> str:
        if not self._filled:
            return "null"
        # Integers too large for 64 bits are ids, not measurements.
        return next((name for name in self._possible if name != "float64" or self._fractions), "string")


def typed(cells: pa.ChunkedArray, type_name: str) -> pa.ChunkedArray | pa.Array:
    """An empty cell is null, except among strings. `declared` is text that the input's `schema` will cast."""
    if type_name == "string":
        return cells
    if type_name == "null":
        return pa.nulls(len(cells))
    cells = pc.if_else(_is_filled(cells), cells, pa.nulls(len(cells), pa.string()))
    return cells if type_name == "declared" else cells.cast(pa.type_for_alias(type_name))


def _is_filled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_length(cells).cast(pa.bool_())


def _holds(type_name: str, cells: pa.ChunkedArray) -> bool:
    if not pc.all(pc.match_substring_regex(cells, _SPELLINGS[type_name])).as_py():
        return False
    try:
        values = cells.cast(pa.type_for_alias(type_name))
    except pa.ArrowInvalid:
        return False
    if type_name != "float64":
        return True
    zeros = cells.filter(pc.invert(values.cast(pa.bool_())))
    if pc.any(pc.is_inf(values)).as_py() or pc.any(pc.match_substring_regex(zeros, "^[^eE]*[1-9]")).as_py():
        return False
    long_integers = cells.filter(pc.match_substring_regex(cells, "^-?[0-9]{16,}$")).to_pylist()
    return all(float(text) == int(text) for text in long_integers)
