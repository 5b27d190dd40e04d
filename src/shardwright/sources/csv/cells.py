"""Delimited text as cells, each spelled exactly as in the file."""

import codecs
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.sources.base import BadRecord
from shardwright.sources.shared import lines

_QUOTE_ADVICE = 'if quotes are ordinary characters in this file, set `quote: ""`'


def _any_number(pattern: str) -> str:
    """`(?:pattern)*+`, which is unreliable before Python 3.11.5. The batches bound the matcher's memory."""
    return f"(?>(?:(?>(?:{pattern}){{1,1000}}))*)"


class Dialect:
    """RFC 4180 with any delimiter and line ends. A quote is special only at the start of a cell.

    A delimiter such as `", "` takes any spaces after it along.
    """

    def __init__(self, delimiter: str, quote: str, name: str) -> None:
        self.delimiter, self.quote, self._name = delimiter, quote, name
        self._spaced = len(delimiter) > 1
        stop, mark = re.escape(delimiter[0]), re.escape(quote)
        gap = f"{stop} *+" if self._spaced else stop
        quoted = f"{mark}[^{mark}]*+{_any_number(f'{mark}{mark}[^{mark}]*+')}{mark}" if quote else "(?!)"
        bare = (f"(?!{mark})" if quote else "") + rf"[^{stop}\r\n]*+"
        leading = f"(?>(?:(?:{quoted}|{bare}){gap})*)"
        end = r"(?:\r\n?+|\n|\Z)"
        self._sound = re.compile(f"(?>(?:{leading}(?:{quoted}|{bare}){end})*)".encode())
        # Text after a closing quote spoils the rest of its line.
        self._any = re.compile(rf"{leading}(?:{quoted}([^\r\n]*+)|{bare}){end}".encode())
        self._cell = re.compile(f"({quoted}|{bare}){gap}")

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
            end, sound = self._end_of_records(data)
            if end:
                yield data[:end], line, sound
                line += lines.count_lines(data[:end])[0]
            held, size = [data[end:]], len(data) - end
            tried = size
            lines.check_size(size, self._name, f"a quoted cell, from line {line},", f": {_QUOTE_ADVICE}")
        if size:
            raise DataError(
                f"{self._name} is cut off, or the quote that opens in the row at line {line} is never closed: "
                f"{_QUOTE_ADVICE}"
            )

    def rows(self, data: bytes, line: int) -> Iterator[tuple[list[str] | BadRecord, int]]:
        """The cells and first line of each row that holds anything, up to a quote that does not close."""
        start = 0
        while start < len(data) and (match := self._any.match(data, start)):
            record, start = match[0].rstrip(b"\r\n"), match.end()
            breaks = record.count(b"\n") + record.count(b"\r") - record.count(b"\r\n")
            if match[1]:
                fault = f"line {line + breaks} has text after a closing quote"
                if breaks:  # a stray quote may have swallowed any number of rows
                    raise DataError(f"{self._name}: {fault}, in a row that starts at line {line}: {_QUOTE_ADVICE}")
                yield BadRecord(f"{fault}: {_QUOTE_ADVICE}"), line
            elif isinstance(text := lines.decoded(record, line), BadRecord):
                yield text, line
            else:
                cells = self._cells(text)
                # `""` is how a table of one column spells an empty value.
                if any(cell.strip(" \t") for cell in cells) or (len(cells) == 1 and cells[0] != text):
                    yield cells, line
            line += breaks + 1

    def tables(self, data: bytes, line: int, sound: bool, width: int, least: int) -> Iterator[pa.Table | BadRecord]:
        """Whole records as tables of `width` strings. A row may leave out the cells after `least`."""
        if sound and (table := self._in_arrow(data, width)) is not None:
            yield table
            return
        fitted = (_fitted(cells, number, width, least) for cells, number in self.rows(data, line))
        for block in lines.in_blocks(fitted):
            if isinstance(block, BadRecord):
                yield block
            else:
                columns = [pa.array(column, pa.string()) for column in zip(*block, strict=True)]
                yield pa.Table.from_arrays(columns, list(map(str, range(width))))

    def _end_of_records(self, data: bytes) -> tuple[int, bool]:
        if not self.quote or self.quote.encode() not in data:
            return len(data), True
        end = sound = self._sound.match(data).end()  # type: ignore[union-attr]
        while end < len(data) and (match := self._any.match(data, end)):
            end = match.end()
        return end, end == sound

    def _cells(self, text: str) -> list[str]:
        quote = self.quote
        if not self._spaced and (not quote or quote not in text):
            return text.split(self.delimiter)
        cells = self._cell.findall(text + self.delimiter)
        return [cell[1:-1].replace(quote * 2, quote) if quote and cell[:1] == quote else cell for cell in cells]

    def _in_arrow(self, data: bytes, width: int) -> pa.Table | None:
        """The fast path, for rows that are all of the same width, valid and not blank."""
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
            empty = compute.match_substring_regex(column, r"^[ \t]*$")
            blank = empty if blank is None else compute.and_(blank, empty)
            if not compute.any(blank).as_py():
                return table
        return None


def _fitted(cells: list[str] | BadRecord, line: int, width: int, least: int) -> list[str] | BadRecord:
    if isinstance(cells, BadRecord) or len(cells) == width:
        return cells
    if len(cells) < least or any(cell.strip(" \t") for cell in cells[width:]):
        return BadRecord(
            f"line {line} has {len(cells)} cell{'s' * (len(cells) != 1)} where there are {least} columns: "
            "if the row is right, check `delimiter` and `header`"
        )
    return (cells + [""] * width)[:width]
