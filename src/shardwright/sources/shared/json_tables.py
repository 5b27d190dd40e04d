"""The rows of a table that JSON holds by column, by label, or as pandas' `split`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

from shardwright.core.errors import DataError
from shardwright.sources.base import BadRecord
from shardwright.sources.shared import json_records, lines
from shardwright.sources.shared.json_arrays import Document

Row: TypeAlias = tuple[bytes, int, bytes]
"""A row's JSON text, the line that it starts on, and the JSON text of its label."""

_ROW_BYTES = 200
"""About what Python needs to hold a row, beside its text."""


class JsonTable(NamedTuple):
    rows: Callable[[], Iterator[Row]]
    """Each call starts again at the first row."""
    columns: tuple[str, ...] | None = None
    """The names for rows that are arrays."""


def table(orient: str, document: Callable[[], Document], keys: Sequence[str]) -> JsonTable:
    """`document` opens the file anew, and `keys` lead to the table in it."""
    if orient == "columns":
        return _by_column(document(), keys)
    if orient == "split":
        return _split(document, keys)

    def rows() -> Iterator[Row]:
        cursor = document()
        return ((*cursor.value(), label) for _ in cursor.find(keys) for label in cursor.labels("`orient: index`"))

    return JsonTable(rows)


def _by_column(cursor: Document, keys: Sequence[str]) -> JsonTable:
    """The first row is whole only at the end of the file, so all rows are held."""
    rows: list[Row] = []
    size = 0
    for _ in cursor.find(keys):
        held: dict[bytes, tuple[bytearray, int]] = {}
        lengths: dict[int, bytes] = {}
        for column in cursor.labels("`orient: columns`", of="{"):
            is_array, length = cursor.peek() == "[", 0
            for label in cursor.labels(f"`orient: columns`, under {_shown(column)},"):
                text, line = cursor.value()
                if label not in held:
                    held[label] = bytearray(), line
                    size += _ROW_BYTES
                held[label][0].extend(b",%b:%b" % (column, text))
                size, length = size + len(column) + len(text), length + 1
                lines.check_size(size, cursor.name, "columns", ": save it with a record on each line")
            if is_array:
                lengths.setdefault(length, column)
        if len(lengths) > 1:
            counts = " and ".join(f"{_shown(name)} has {length:,}" for length, name in list(lengths.items())[:2])
            raise DataError(f"{cursor.name} has columns with different numbers of values: {counts}")
        rows += _drained(held)
    return JsonTable(lambda: iter(rows))


def _drained(held: dict[bytes, tuple[bytearray, int]]) -> Iterator[Row]:
    """Each row is let go as it is copied, so that the table is not held twice."""
    for label in list(held):
        cells, line = held.pop(label)
        yield b"{%b}" % bytes(cells[1:]), line, label


def _split(document: Callable[[], Document], keys: Sequence[str]) -> JsonTable:
    def under(key: str, *, needed: bool = True) -> Iterator[tuple[bytes, int]]:
        cursor = document()
        for _ in cursor.find(keys):
            for label in cursor.labels("`orient: split`", of="{"):
                if label == b'"%b"' % key.encode():
                    yield from (cursor.value() for _ in cursor.labels(f"`orient: split`, under {key!r},", of="["))
                    needed = False
                else:
                    cursor.skip()
        if needed:
            raise DataError(f"{name} has no key {key!r}, which `orient: split` needs")

    def rows() -> Iterator[Row]:
        if next(under("index", needed=False), None) is None:
            yield from ((text, line, b"%d" % number) for number, (text, line) in enumerate(under("data")))
            return
        for row, label in zip_longest(under("data"), under("index")):
            if row is None or label is None:
                raise DataError(f"{name} has different numbers of values under 'index' and 'data'")
            yield row[0], row[1], label[0]

    name = document().name
    columns: dict[str, None] = {}
    for text, line in under("columns"):
        column = json_records.parse_value(text, line)
        if isinstance(column, BadRecord):
            raise DataError(f"{name}: {column.reason}")
        if str(column) in columns:
            raise DataError(f"{name} has more than one column named {column!r}")
        columns[str(column)] = None
    return JsonTable(rows, tuple(columns))


def _shown(key: bytes) -> str:
    return key[:60].decode(errors="replace")
