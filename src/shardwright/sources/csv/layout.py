"""Guessing a delimited file's delimiter and header from its first rows. What cannot be told is asked for.

Released recipes depend on these guesses for their records and ids, so a library's sniffer cannot make them.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile, islice, zip_longest
from typing import NamedTuple

from shardwright.core.errors import DataError
from shardwright.sources.base import Unsettled
from shardwright.sources.csv.cells import CsvRow, Dialect, one_column
from shardwright.sources.shared import lines

DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_EXCEL_HINT = re.compile(rb'"?sep=([\t -!#-~])"?[\r\n]', re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9][0-9.,]*")
_DIGITS = re.compile(r"[0-9]+")


class CsvLayout(NamedTuple):
    delimiter: str
    names: list[str]
    """Empty where the header is."""
    line: int
    """The first line after the header."""


class _Reading(NamedTuple):
    delimiter: str
    title: list[CsvRow]
    rows: list[CsvRow]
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
) -> tuple[CsvLayout, list[str]]:
    """The layout, and warnings about what was guessed. `delimiters` are the candidates, the default first."""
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
        return CsvLayout(reading.delimiter, list(columns), line), []
    if not reading.rows:
        if head.strip(b" \t\r\n" + reading.delimiter.encode()):
            raise DataError(f'{name}: the header\'s quotes do not pair up: if they are text, set `quote: ""`')
        return CsvLayout(reading.delimiter, [""], line), []
    first = reading.rows[0]
    names = list(columns or _names(first, name))
    warnings = _check_header(reading, name, one_column(head.decode(errors="replace"))) if guessing else []
    return CsvLayout(reading.delimiter, names, first.last_line + 1), warnings


def _read(head: bytes, line: int, dialect: Dialect, guessing: bool) -> _Reading:
    # Bytes that are not text spoil no row here: reading the rows reports them.
    text = head.decode(errors="replace").encode()
    rows: list[CsvRow] = []
    with suppress(DataError):
        for row in islice(dialect.rows(text, line), _SAMPLE_ROWS):
            if isinstance(row, CsvRow):
                rows.append(row)
            elif not rows:
                break
    start = _title_rows(rows) if guessing else 0
    return _Reading(dialect.delimiter, rows[:start], rows[start:])


def _title_rows(rows: list[CsvRow]) -> int:
    """A title is lines with only their first cell filled, or narrower lines that a blank one sets apart."""
    lone = next((number for number, row in enumerate(rows) if row.width > 1), 0)
    for start in range(lone + 1, min(len(rows) - 1, 20)):
        apart = rows[start].line > rows[start - 1].last_line + 1
        narrower = max(row.width for row in rows[:start]) < rows[start].width
        if apart and narrower and _is_table(rows[start:]):
            return start
    return lone if _is_table(rows[lone:]) else 0


def _is_table(rows: list[CsvRow]) -> bool:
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


def _check_header(reading: _Reading, name: str, undivided: str) -> list[str]:
    """Refuses a header that is more likely none, and warns of one that may be none."""
    header, *rows = reading.rows
    cells = header.cells[: header.width]
    confirm = f"if line {header.line} is the header, set `header: {header.line}`"
    no_header = f"if there is no header, name the {len(header.cells)} columns in `columns`"
    numbered = {"columns": [f"column_{number + 1}" for number in range(len(header.cells))]}
    warnings = []
    if reading.title:
        top, title = reading.title[0], reading.title[-1]
        # `text` above `hello, world` is a table of one column whose writer did not quote.
        settle = f"{confirm}; if line {top.line} heads a single column, set {undivided}" if top.width == 1 else confirm
        like_a_name = title.cells[0].isidentifier() and len(reading.title) == 1
        like_data = reading.delimiter.endswith(" ") or any(map(_NUMBER.fullmatch, cells))
        if title.last_line + 1 == header.line and like_a_name and (like_data or title.cells[0].islower()):
            raise Unsettled(f"{name}: line {title.line} may be a title or the header: {settle}")
        place = f"line {top.line}" if top.line == title.last_line else f"lines {top.line} to {title.last_line}"
        warnings.append(f"left out {place} ({top.cells[0][:40]!r}) as a title: {settle}")
    if cells and all(_NUMBER.fullmatch(cell.strip()) for cell in cells):
        message = f"{name}: line {header.line} holds only numbers, so it may be no header: {confirm}; {no_header}"
        raise Unsettled(message, numbered)
    below = rows[0].cells if rows else []
    unnamed = [cell for above, cell in zip(header.cells, below, strict=False) if cell and not above]
    if len(unnamed) > 1 and all(cell and not _NUMBER.fullmatch(cell) for cell in below):
        raise Unsettled(
            f"{name}: line {header.line} leaves columns unnamed, so it may only head groups of them: "
            f"if so, set `header: {rows[0].line}`; {confirm}; {no_header}",
            {"header": rows[0].line},
        )
    # The first columns have no names where pandas or R has written its index.
    after_index = dropwhile(lambda pair: not pair[0], zip(header.cells, below, strict=False))
    if any(cell and not above for above, cell in after_index):
        warnings.append(
            f"line {header.line} is taken for the header, though it leaves a column unnamed: if it is a title, "
            f"set `header: {rows[0].line}`; {confirm}"
        )
    if len(rows) > 1 and not any(row.fits(header) for row in rows):
        single = f"if each line is one text, set {undivided}; " if len(header.cells) == 1 else ""
        raise Unsettled(
            f"{name}: line {header.line} has {len(header.cells)} cells and line {rows[0].line} has "
            f"{len(below)}, divided at {reading.delimiter!r}: {single}"
            f"if line {rows[0].line} is the header, set `header: {rows[0].line}`; else set `delimiter`"
        )
    like_its_column = _cell_like_its_column(header, rows)
    if twice := repeated([cell.strip() for cell in cells if cell.strip()]):
        raise Unsettled(
            f"{name}: line {header.line} would make {twice}: {no_header}; {confirm} and give other names in `columns`",
            numbered if like_its_column else None,
        )
    if like_its_column:
        doubt = (
            f"line {header.line} is taken for the header, though {like_its_column[:40]!r} looks like the cells below it"
        )
        warnings.append(f"{doubt}: {no_header}; {confirm}")
    return warnings


def _cell_like_its_column(header: CsvRow, rows: list[CsvRow]) -> str | None:
    """A header's cell that comes again in its column, but for its digits: a number, an id, a date or a label."""
    rows = [row for row in rows[:20] if row.cells != header.cells]  # files that were joined repeat their header
    for cell, *below in zip_longest(header.cells, *(row.cells for row in rows), fillvalue=""):
        if cell.strip() and _DIGITS.sub("0", cell) in (_DIGITS.sub("0", each) for each in below):
            return cell
    return None


def repeated(names: list[str]) -> str | None:
    """The first name that several columns have, in words."""
    return next((f"{count} columns named {name!r}" for name, count in Counter(names).items() if count > 1), None)


def _names(header: CsvRow, name: str) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    if any("\ufffd" in each for each in names):
        raise Unsettled(f"{name}: line {header.line} {lines.NOT_TEXT}", {"encoding": "cp1252"})
    return names
