"""CSV and TSV. The scan reads every cell, so that a column has one type throughout its file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa
from pydantic import Field, field_validator

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.options import Names
from shardwright.core.records import type_names
from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan, row_count, spelt
from shardwright.sources.csv.cells import Dialect, Run
from shardwright.sources.csv.layout import DELIMITERS, CsvLayout, find_layout, repeated
from shardwright.sources.csv.quoting import SpanningRecords
from shardwright.sources.shared import lines

if TYPE_CHECKING:
    from shardwright.sources.csv.column_types import Evidence

_HEAD_BYTES = 1 << 18


class Csv(lines.TextSource):
    name = "csv"
    suffixes: ClassVar[tuple[str, ...]] = (".csv",)
    _usual_delimiter: ClassVar[str] = ","

    delimiter: str | None = Field(None, description="Default: comma, semicolon, tab or bar, by the first rows.")
    quote: str = Field('"', validate_default=True, description="The character around cells; empty if there is none.")
    header: int | None = Field(None, ge=1, description="The header's line, from 1. Default: after any title.")
    columns: Names | None = Field(
        None, min_length=1, description="Names for a file with no header; with `header`, they replace its names."
    )
    multiline: bool | None = Field(
        None, description="Whether quoted cells may span lines. Default: yes, with a warning if those look like rows."
    )

    @field_validator("delimiter", "quote")
    @classmethod
    def _one_character(cls, given: str | None, about: Any) -> str | None:
        given = "\t" if given in ("tab", r"\t") else given
        if given is None or (given == "" and about.field_name == "quote"):
            return given
        if len(given) != 1 or not given.isascii() or given in "\0\r\n" or given == about.data.get("delimiter"):
            raise ValueError("expected one ASCII character other than a line end, different for delimiter and quote")
        return given

    def scan(self, file: InputFile) -> Scan:
        from shardwright.sources.csv.column_types import Evidence, rows_like

        head = _head(self.chunks(file))
        delimiters = self.delimiter or "".join(dict.fromkeys(self._usual_delimiter + DELIMITERS))
        layout, warnings = find_layout(head, file.name, delimiters, self.quote, self.header, self.columns)
        evidence = Evidence(len(layout.names))
        spanning = SpanningRecords(Dialect(layout.delimiter, self.quote, file.name), len(layout.names), self.multiline)
        headers: list[int] = []

        def counted() -> Iterator[tuple[bytes, int, int]]:
            row = 1
            for run, blocks in self._cells(file, layout, None):
                first_row = row
                for block in blocks:
                    if isinstance(block, pa.Table):
                        evidence.see(block, row)
                        if not (headers or self.header or self.columns):
                            headers.extend(row + each for each in rows_like(layout.names, block))
                    row += row_count(block)
                spanning.see(run)
                yield run.data, run.lines, row - first_row

        if (start := self.plain_start(file)) is None:
            scan = self.scan_whole(file, rows=sum(rows for _, _, rows in counted()))
        else:
            above = sum(map(len, head.splitlines(keepends=True)[: layout.line - 1]))
            scan = lines.divide(file, start + above, counted(), layout.line)
        columns = self._columns(layout, list(map(evidence.type_name, range(len(layout.names)))), file)
        table = {"layout": list(layout), "columns": columns}
        parts = [
            replace(part, digest=digests.of_json(part.digest, table), where=table | {"span": part.where})
            for part in scan.parts
        ]
        warnings += [*spanning.warnings(), *self._about_types(columns, evidence)]
        if headers:
            warnings.append(
                f"row {headers[0]:,} repeats the header, as where files were joined, and is read as a record: "
                f"remove such rows, or confirm that they are records with `header: {layout.line - 1}`"
            )
        return replace(scan, parts=parts, warnings=warnings, shapes=[layout.names])

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        from shardwright.sources.csv.column_types import typed

        columns = part.where["columns"]
        for _, blocks in self._cells(file, CsvLayout(*part.where["layout"]), part.where["span"]):
            for block in blocks:
                yield block if isinstance(block, BadRecord) else typed(block, columns)

    def _cells(
        self, file: InputFile, layout: CsvLayout, span: list[int] | None
    ) -> Iterator[tuple[Run, Iterator[pa.Table | BadRecord]]]:
        """Runs of whole records below the header, each with its cells."""
        dialect = Dialect(layout.delimiter, self.quote, file.name)
        width = len(layout.names)
        named = max((number for number, name in enumerate(layout.names, 1) if name), default=1)
        chunks = self.chunks(file, span) if span else _from_line(self.chunks(file), layout.line)
        for run in dialect.runs(chunks, span[2] if span else layout.line):
            yield run, dialect.tables(run, width, named)

    def _columns(self, layout: CsvLayout, found: list[str], file: InputFile) -> list[list[Any]]:
        """The position, name and type of each column, less those with neither a name nor a value."""
        columns: list[list[Any]] = []
        for number, (name, type_name) in enumerate(zip(layout.names, found, strict=True)):
            if name or type_name != "null" or len(found) == 1:
                name = name or f"column_{number + 1}"
                if name in (self.types or {}):  # cast from the text itself, which has lost nothing yet
                    declared = type_names.parse_type((self.types or {})[name])
                    type_name = "string" if declared == pa.string() else "declared"
                columns.append([number, name, type_name])
        if twice := repeated([name for _, name, _ in columns]):
            keep_header = "" if self.columns else f", with `header: {layout.line - 1}`"
            raise DataError(f"{file.name} has {twice}: give each its own name in `columns`{keep_header}")
        return columns

    def _about_types(self, columns: list[list[Any]], evidence: "Evidence") -> Iterator[str]:
        wanted = set(self.fields or ())
        for number, name, _ in columns:
            if name in (self.types or {}) or (wanted and name not in wanted):
                continue
            if found := evidence.exceptions(number):
                others = f" and {found.cells - 1:,} more of its cells" if found.cells > 1 else ""
                keep, cast = (spelt({"schema": {name: each}}) for each in ("string", found.type_name))
                yield (
                    f"column {name!r} is text because of {found.first!r} in row {found.first_row:,}{others}: "
                    f"set {keep} to keep it so; or {cast} to cast it, so that rows that do not fit are bad records"
                )


class Tsv(Csv):
    name = "tsv"
    suffixes = (".tsv", ".tab")
    _usual_delimiter = "\t"


def _head(chunks: Iterator[bytes]) -> bytes:
    head = b""
    while len(head) < _HEAD_BYTES and (data := next(chunks, None)):
        head += data
    return head


def _from_line(chunks: Iterator[bytes], line: int) -> Iterator[bytes]:
    for data in chunks:
        if line > 1:
            found = data.splitlines(keepends=True)
            data, line = b"".join(found[line - 1 :]), line - len(found)
        if data:
            yield data
