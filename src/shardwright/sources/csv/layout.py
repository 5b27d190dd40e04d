"""A delimited file's delimiter and header, told from its first rows. What cannot be told is asked for."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from shardwright.core.errors import DataError
from shardwright.sources.base import Unsettled
from shardwright.sources.csv.cells import Dialect, Row
from shardwright.sources.shared import lines

DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_EXCEL_HINT = re.compile(rb'"?sep=([\t -!#-~])"?[\r\n]', re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9][0-9.,]*")


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    """Empty where the header is."""
    line: int
    """The first line after the header."""


class _Reading(NamedTuple):
    delimiter: str
    title: list[Row]
    rows: list[Row]
    """From the header on."""

    @property
    def is_spaced(self) -> bool:
        """Whether the header is written like `id, text`."""
        later = self.rows[0].cells[1:] if self.rows else []
        return bool(later) and self.delimiter != "\t" and all(cell.startswith(" ") for cell in later)

    @property
    def score(self) -> int:
        """How many rows it makes a table of."""
        if not self.rows or len(self.rows[0].cells) < 2:
            return 0
        return sum(row.fits(self.rows[0]) for row in self.rows)


def find_layout(
    head: bytes, name: str, delimiters: str, quote: str, header: int | None, columns: Sequence[str] | None
) -> Layout:
    """`delimiters` are the candidates, the default first."""
    line = 1
    if hint := _EXCEL_HINT.match(head):
        line = 2
        if len(delimiters) > 1 and hint[1].decode() != quote:
            delimiters = hint[1].decode()
    line = header or line
    head = b"".join(head.splitlines(keepends=True)[line - 1 :])
    guessing = header is None and columns is None
    readings = [_read(head, line, Dialect(each, quote, name), guessing) for each in delimiters if each != quote]
    reading = _best(readings, name)
    if len(delimiters) > 1 and reading.is_spaced:
        reading = _read(head, line, Dialect(f"{reading.delimiter} ", quote, name), guessing)
    if columns is not None and header is None:
        return Layout(reading.delimiter, list(columns), line)
    if not reading.rows:
        if head.strip(b" \t\r\n" + reading.delimiter.encode()):
            raise DataError(f'{name}: the header\'s quotes do not pair up: if they are text, set `quote: ""`')
        return Layout(reading.delimiter, [""], line)
    if guessing:
        _check_header(reading, name)
    first = reading.rows[0]
    return Layout(reading.delimiter, list(columns or _names(first, name)), first.last_line + 1)


def _read(head: bytes, line: int, dialect: Dialect, guessing: bool) -> _Reading:
    # Bytes that are not text spoil no row here: reading the rows reports them.
    text = head.decode(errors="replace").encode()
    rows: list[Row] = []
    with suppress(DataError):
        for row in islice(dialect.rows(text[: dialect.end_of_records(text)[0]], line), _SAMPLE_ROWS):
            if isinstance(row, Row):
                rows.append(row)
            elif not rows:
                break
    start = _title_rows(rows) if guessing else 0
    return _Reading(dialect.delimiter, rows[:start], rows[start:])


def _title_rows(rows: list[Row]) -> int:
    """A title is lines with only their first cell filled, or narrower lines that a blank one sets apart."""
    lone = next((number for number, row in enumerate(rows) if row.width > 1), 0)
    for start in range(lone + 1, min(len(rows) - 1, 20)):
        apart = rows[start].line > rows[start - 1].last_line + 1
        narrower = max(row.width for row in rows[:start]) < rows[start].width
        if apart and narrower and _is_table(rows[start:]):
            return start
    return lone if _is_table(rows[lone:]) else 0


def _is_table(rows: list[Row]) -> bool:
    return 2 * sum(row.fits(rows[0]) for row in rows) > len(rows)


def _best(readings: list[_Reading], name: str) -> _Reading:
    best = max(readings, key=lambda reading: (reading.score, -len(reading.title)))
    default = readings[0]
    # Rows that the default reads as one column are no table just because some of them hold a `|`.
    if best.title and (best.score < 2 or 2 * best.score < len(default.title + default.rows)):
        return default._replace(title=[], rows=default.title + default.rows)
    rivals = [each for each in readings if (each.score, len(each.title)) == (best.score, len(best.title))]
    if best.score and len(rivals) > 1 and best.delimiter != "\t":
        choices = " and ".join(repr(each.delimiter) for each in rivals)
        message = f"{name}: both {choices} divide its rows evenly: name the right one in `delimiter`"
        raise Unsettled(message, {"delimiter": rivals[-1].delimiter})
    return best


def _check_header(reading: _Reading, name: str) -> None:
    header, *rows = reading.rows
    settle = "give the header's line number in `header`, or, if there is no header, the names in `columns`"
    cells = header.cells[: header.width]
    if reading.title:
        title = reading.title[-1]
        # `text` above `hello, world` is a table of one column whose writer did not quote.
        like_a_name = title.cells[0].isidentifier() and len(reading.title) == 1
        like_data = reading.delimiter.endswith(" ") or any(map(_NUMBER.fullmatch, cells))
        if title.last_line + 1 == header.line and like_a_name and (like_data or title.cells[0].islower()):
            raise Unsettled(f"{name}: line {title.line} may be a title or the header: {settle}")
    if cells and all(_NUMBER.fullmatch(cell.strip()) for cell in cells):
        guess = {"columns": [f"column_{number + 1}" for number in range(len(header.cells))]}
        raise Unsettled(f"{name}: line {header.line} holds only numbers, so it may be no header: {settle}", guess)
    below = rows[0].cells if rows else []
    unnamed = [cell for above, cell in zip(header.cells, below, strict=False) if cell and not above]
    if len(unnamed) > 1 and all(cell and not _NUMBER.fullmatch(cell) for cell in below):
        message = f"{name}: line {header.line} leaves columns unnamed, so it may only head groups of them: {settle}"
        raise Unsettled(message, {"header": rows[0].line})
    if len(rows) > 1 and not any(row.fits(header) for row in rows):
        raise Unsettled(
            f"{name}: line {header.line} has {len(header.cells)} cells and line {rows[0].line} has "
            f"{len(rows[0].cells)}, divided at {reading.delimiter!r}: set `delimiter`, or {settle}"
        )


def _names(header: Row, name: str) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    if any("\ufffd" in each for each in names):
        raise Unsettled(f"{name}: line {header.line} {lines.NOT_TEXT}", {"encoding": "cp1252"})
    return names
