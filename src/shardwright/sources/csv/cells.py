"""Delimited text as cells, each spelled exactly as in the file.

pyarrow parses a run of rows at once. It cannot name a row's line, so Python's `csv` parses runs with irregular rows.
"""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.sources.base import BadRecord, spelt
from shardwright.sources.shared import lines

QUOTE_ADVICE = 'if quotes are ordinary characters in this file, set `quote: ""`'


class CsvRow(NamedTuple):
    cells: list[str]
    line: int
    last_line: int

    @property
    def width(self) -> int:
        """Up to the last cell that holds anything."""
        return next((number for number in range(len(self.cells), 0, -1) if self.cells[number - 1].strip()), 0)

    def fits(self, header: "CsvRow") -> bool:
        return self.width <= len(header.cells) and len(self.cells) >= header.width


class Dialect:
    """RFC 4180 with any delimiter and line ends. A delimiter such as `", "` takes any spaces after it along."""

    def __init__(self, delimiter: str, quote: str, name: str) -> None:
        self.delimiter, self.quote, self.name = delimiter, quote, name
        self._spaced = len(delimiter) > 1
        # Neither parser tells where in the bytes a record ends, and parts are cut there.
        stop, mark, spaces = re.escape(delimiter[0]), re.escape(quote or '"'), " *+" if self._spaced else ""
        # Doubled quotes are matched a thousand at a time, which bounds the matcher's memory.
        quoted = f"{spaces}(?>(?:(?>(?:{mark}[^{mark}]*+{mark}){{1,1000}}))+)(?!{mark})"
        bare = rf"{spaces}(?!{mark})[^{stop}\r\n]*+"
        record = rf"(?>(?:(?:{quoted}|{bare}){stop})*)(?:{bare}|{quoted}(?P<stray>[^\r\n]++)?)(?:\r\n?+|\n|\Z)"
        self._record = re.compile(record.encode())
        self._records = re.compile(f"(?>(?:{record})*)".encode())

    def whole_records(self, chunks: Iterable[bytes], line: int) -> Iterator[tuple[bytes, int, bool]]:
        """Whole lines regrouped into whole records, each run with its first line and whether its quotes are sound."""
        held: list[bytes] = []
        size = tried = 0
        for chunk in lines.then_none(chunks):
            held.append(chunk or b"")
            size += len(held[-1])
            if chunk and size < 2 * tried:  # so that a long quoted cell takes linear time
                continue
            data = b"".join(held)
            end, sound = self.end_of_records(data)
            if end:
                yield data[:end], line, sound
                line += lines.count_lines(data[:end])[0]
            held, size = [data[end:]], len(data) - end
            tried = size
            lines.check_size(size, self.name, f"a quoted cell, from line {line},", f": {QUOTE_ADVICE}")
        if size:
            raise DataError(
                f"{self.name} is cut off, or the quote that opens in the row at line {line} is never closed: "
                f"{QUOTE_ADVICE}"
            )

    def end_of_records(self, data: bytes) -> tuple[int, bool]:
        """Where the last whole record ends, and whether none of them has text after a closing quote."""
        match = self._records.match(data) if self.quote and self.quote.encode() in data else None
        return (match.end(), not match["stray"]) if match else (len(data), True)

    def records(self, data: bytes) -> Iterator[bytes]:
        """Whole records one by one, if any of them may span lines."""
        if self.quote and self.quote.encode() in data:
            yield from (match[0] for match in self._record.finditer(data))

    def rows(self, data: bytes, line: int) -> Iterator[CsvRow | BadRecord]:
        """Each of the whole records in `data` that holds anything."""
        # Python's limit for a cell is 128 kB, and can only be raised for the whole process.
        csv.field_size_limit(max(csv.field_size_limit(), len(data)))
        found = data.splitlines(keepends=True)
        texts = (each.decode(errors="replace") for each in found)
        quote = self.quote or None
        reader = csv.reader(
            texts, delimiter=self.delimiter[0], quotechar=quote, skipinitialspace=self._spaced, strict=True
        )
        while (start := reader.line_num) < len(found):
            try:
                if not (cells := next(reader)):
                    continue
            except csv.Error:
                fault = f"line {line + reader.line_num - 1} has text after a closing quote"
                if reader.line_num > start + 1:  # a stray quote may have swallowed any number of rows
                    raise DataError(
                        f"{self.name}: {fault}, in a row that starts at line {line + start}: {QUOTE_ADVICE}"
                    ) from None
                yield BadRecord(f"{fault}: {QUOTE_ADVICE}")
                continue
            row = CsvRow(cells, line + start, line + reader.line_num - 1)
            text = lines.decoded(b"".join(found[start : reader.line_num]), row.line)
            if isinstance(text, BadRecord):
                yield text
            # `""` is how a table of one column spells an empty value.
            elif "".join(row.cells).strip(" \t") or (len(row.cells) == 1 and text.strip(" \t\r\n")):
                if self._spaced:  # only the spaces after a delimiter belong to it
                    row.cells[0] = " " * (len(text) - len(text.lstrip(" "))) + row.cells[0]
                yield row

    def tables(self, data: bytes, line: int, sound: bool, width: int, least: int) -> Iterator[pa.Table | BadRecord]:
        """Whole records as tables of `width` strings. A row may leave out the cells after `least`."""
        if sound and (table := self._in_arrow(data, width)) is not None:
            yield table
            return
        fitted = (
            row if isinstance(row, BadRecord) else _fitted(row, width, least, self.delimiter)
            for row in self.rows(data, line)
        )
        for block in lines.in_blocks(fitted):
            if isinstance(block, BadRecord):
                yield block
            else:
                columns = [pa.array(column, pa.string()) for column in zip(*block, strict=True)]
                yield pa.Table.from_arrays(columns, list(map(str, range(width))))

    def _in_arrow(self, data: bytes, width: int) -> pa.Table | None:
        """The rows, if all are of the same width, valid and not blank."""
        from pyarrow import compute, csv

        if self._spaced or data.startswith(codecs.BOM_UTF8):  # pyarrow would drop the mark from its cell
            return None
        names = list(map(str, range(width)))
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                csv.ParseOptions(delimiter=self.delimiter, quote_char=self.quote or False, newlines_in_values=True),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        blank = None
        for column in table.columns:
            empty = compute.equal(compute.ascii_ltrim(column, " \t"), "")
            blank = empty if blank is None else compute.and_(blank, empty)
            if not compute.any(blank).as_py():
                return table
        return None


def one_column(text: str) -> str:
    """The option that keeps each line in one cell: a delimiter that the text does not use."""
    unused = next((each for each in "\t|^~" if each not in text), "\x1f")
    return spelt({"delimiter": "tab" if unused == "\t" else unused})


def _fitted(row: CsvRow, width: int, least: int, delimiter: str) -> list[str] | BadRecord:
    cells = row.cells
    if len(cells) < least or any(cell.strip(" \t") for cell in cells[width:]):
        count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
        if least == 1:
            advice = f"if each line is one text, set {one_column(delimiter.join(cells))}; else check `header`"
        elif row.last_line > row.line:
            advice = f"quotes join it with the lines up to {row.last_line}, so {QUOTE_ADVICE}"
        else:
            advice = "if the row is right, check `delimiter` and `header`"
        return BadRecord(f"line {row.line} has {count} where the table has {least}: {advice}")
    return (cells + [""] * width)[:width]
