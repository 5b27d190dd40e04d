"""Delimited text as cells, each spelled exactly as in the file.

Python's `csv` decides where records end and whether their quotes are sound. pyarrow can tell neither, but it
turns a run of sound and regular rows into a table several times faster.
"""

import codecs
import csv
from collections.abc import Iterable, Iterator
from itertools import chain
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


class Run(NamedTuple):
    """Whole records that follow each other in a file."""

    data: bytes
    line: int
    lines: int
    spanning: list[tuple[int, list[bytes]]]
    """The records of several lines, each with the number of its first."""
    is_sound: bool = True
    """Whether no record has text after a closing quote."""


class Dialect:
    """RFC 4180 with any delimiter and line ends. A delimiter such as `", "` takes any spaces after it along."""

    def __init__(self, delimiter: str, quote: str, name: str) -> None:
        self.delimiter, self.quote, self.name = delimiter, quote, name
        self._spaced = len(delimiter) > 1

    def runs(self, chunks: Iterable[bytes], line: int) -> Iterator[Run]:
        """Whole lines regrouped into whole records.

        Parts are cut between runs, and the ids that a batch step gives depend on that. So these cuts never change.
        """
        held: list[bytes] = []
        size = unclosed = 0
        for chunk in lines.then_none(chunks):
            held.append(chunk or b"")
            size += len(held[-1])
            if chunk and size < 2 * unclosed:  # so that a long quoted cell takes linear time
                continue
            data = b"".join(held)
            if self.quote and data.find(self.quote.encode(), unclosed) >= 0:
                run = self._whole_records(data, line)
            else:  # an open cell stays open, and otherwise each line is a record
                whole = b"" if unclosed else data
                run = Run(whole, line, len(lines.line_starts(whole)), [])
            if run.data:
                yield run
            held, line = [data[len(run.data) :]], line + run.lines
            size = unclosed = len(held[0])
            lines.check_size(size, self.name, f"a quoted cell, from line {line},", f": {QUOTE_ADVICE}")
        if size:
            raise DataError(
                f"{self.name} is cut off, or the quote that opens in the row at line {line} is never closed: "
                f"{QUOTE_ADVICE}"
            )

    def _whole_records(self, data: bytes, line: int) -> Run:
        found, spanning, is_sound, stop = data.splitlines(keepends=True), [], True, 0
        # A line without a quote neither opens nor closes a cell, so the reader is spared its text.
        quote = ord(self.quote)
        for cells, start, stop in self._records([each if quote in each else b"" for each in found]):
            if stop - start > 1:
                spanning.append((line + start, found[start:stop]))
            if cells is None:
                is_sound = False
        return Run(b"".join(found[:stop]), line, stop, spanning, is_sound)

    def _records(self, found: list[bytes]) -> Iterator[tuple[list[str] | None, int, int]]:
        """The cells of each whole record, and its slice of these lines. None if text follows a closing quote."""
        # Python's limit for a cell is 128 kB, and can only be raised for the whole process.
        csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, found))))
        # The reader takes the added line only if a quote is still open at the end.
        texts = chain((each.decode(errors="replace") for each in found), [""])
        reader = csv.reader(
            texts, delimiter=self.delimiter[0], quotechar=self.quote or None, skipinitialspace=self._spaced, strict=True
        )
        while (start := reader.line_num) < len(found):
            try:
                yield next(reader), start, reader.line_num
            except csv.Error:
                if reader.line_num <= len(found):
                    yield None, start, reader.line_num

    def rows(self, data: bytes, line: int) -> Iterator[CsvRow | BadRecord]:
        """Each of the whole records in `data` that holds anything."""
        found = data.splitlines(keepends=True)
        for cells, start, stop in self._records(found):
            first, last = line + start, line + stop - 1
            if cells is None:
                fault = f"line {last} has text after a closing quote"
                if last > first:  # a stray quote may have swallowed any number of rows
                    raise DataError(f"{self.name}: {fault}, in a row that starts at line {first}: {QUOTE_ADVICE}")
                yield BadRecord(f"{fault}: {QUOTE_ADVICE}")
            elif isinstance(text := lines.decoded(b"".join(found[start:stop]), first), BadRecord):
                yield text
            # `""` is how a table of one column spells an empty value.
            elif "".join(cells).strip(" \t") or (len(cells) == 1 and text.strip(" \t\r\n")):
                if self._spaced:  # only the spaces after a delimiter belong to it
                    cells[0] = " " * (len(text) - len(text.lstrip(" "))) + cells[0]
                yield CsvRow(cells, first, last)

    def tables(self, run: Run, width: int, least: int) -> Iterator[pa.Table | BadRecord]:
        """The records as tables of `width` strings. A row may leave out the cells after `least`."""
        if run.is_sound and (table := self._in_arrow(run.data, width)) is not None:
            yield table
            return
        fitted = (
            row if isinstance(row, BadRecord) else _fitted(row, width, least, self.delimiter)
            for row in self.rows(run.data, run.line)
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
