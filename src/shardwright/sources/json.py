"""JSON files: an array of records, one object, a table as pandas writes it, or JSON Lines under another suffix."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from shardwright.core.batching import batched
from shardwright.sources import base
from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan
from shardwright.sources.shared import json_layouts, json_records, json_tables, lines
from shardwright.sources.shared.json_arrays import Document
from shardwright.sources.shared.json_tables import Row

_TWO_LINES = re.compile(rb"\s*+(\{[^\r\n]*+)\s++\S")


class Json(json_records.JsonSource):
    name = "json"
    suffixes = (".json",)

    records: str | None = Field(
        None, min_length=1, description="The key that holds the records, with dots between nested keys."
    )
    orient: Literal["records", "columns", "index", "split"] | None = Field(
        None,
        description="How the records are laid out, in pandas' words. Default: `records`, with a warning if in doubt.",
    )

    def scan(self, file: InputFile) -> Scan:
        if self._is_lines(file):
            return replace(self.scan_lines(file), shapes=self.shapes(json_records.parsed(self.some_lines(file))))
        scan = self.scan_whole(file)
        start = json_layouts.look(self.content(file), self._keys)
        if self.orient and self.orient != "records":
            rows = [json_layouts.first_row(table, self.orient) for table in start.values if isinstance(table, dict)]
            return replace(scan, shapes=self.shapes(rows))
        is_strings = set(map(type, start.values)) == {str} and not self.value_field
        shapes = [("text",)] if is_strings else self.shapes(start.values)
        return replace(scan, shapes=shapes, warnings=[] if self.orient else json_layouts.warnings(start))

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        if part.where or self._is_lines(file):
            return self.read_lines(file, part)
        if self.orient in (None, "records"):
            return self._read_elements(file)
        return self._read_table(file)

    @property
    def _keys(self) -> list[str]:
        return self.records.split(".") if self.records else []

    def _document(self, file: InputFile) -> Document:
        return Document(self.content(file), file.name)

    def _elements(self, file: InputFile) -> Iterator[tuple[bytes, int]]:
        return self._document(file).elements(self._keys)

    def _is_lines(self, file: InputFile) -> bool:
        """Whether the first line is a whole object, and more follows."""
        if self.records or self.orient not in (None, "records"):
            return False
        match = _TWO_LINES.match(self.head(file))
        return match is not None and isinstance(json_records.parse_value(match[1]), dict)

    def _read_elements(self, file: InputFile) -> Iterator[Block]:
        source = self
        for number, (texts, numbers, _) in enumerate(_grouped((*each, b"") for each in self._elements(file))):
            if number == 0 and texts[0].startswith(b'"') and not self.value_field and self._only_strings(file):
                source = self.model_copy(update={"value_field": "text"})
            yield from source.parse(texts, numbers)

    def _only_strings(self, file: InputFile) -> bool:
        """A string among objects is a bad record, and not a text."""
        return all(text.startswith(b'"') or text == b"null" for text, _ in self._elements(file))

    def _read_table(self, file: InputFile) -> Iterator[Block]:
        assert self.orient is not None
        table = json_tables.table(self.orient, lambda: self._document(file), self._keys)
        source = self.model_copy(update={"columns": self.columns or table.columns})
        labelled = any(label.strip(b'"') != b"%d" % row for row, (_, _, label) in enumerate(table.rows()))
        for texts, numbers, labels in _grouped(table.rows()):
            blocks = source.parse(texts, numbers)
            yield from _with_labels(blocks, labels, numbers) if labelled else blocks


def _grouped(rows: Iterator[Row]) -> Iterator[tuple[Any, ...]]:
    """The texts, lines and labels of a block's worth of rows at a time."""
    runs = batched(rows, lambda row: len(row[0]), lines.RUN_BYTES, base.BLOCK_ROWS)
    return (tuple(zip(*run, strict=True)) for run in runs)


def _with_labels(blocks: Iterator[Block], labels: Sequence[bytes], numbers: Sequence[int]) -> Iterator[Block]:
    def labelled(record: dict[str, object] | BadRecord, label: bytes, line: int) -> dict[str, object] | BadRecord:
        key = json_records.parse_value(label, line) if label.startswith(b'"') else lines.decoded(label, line)
        if isinstance(record, BadRecord):
            return record
        return key if isinstance(key, BadRecord) else {"__key__": key, **record}

    records = (record for block in blocks for record in ([block] if isinstance(block, BadRecord) else block))
    return lines.in_blocks(map(labelled, records, labels, numbers))
