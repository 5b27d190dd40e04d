"""JSON files: an array of objects, one object, or JSON Lines under another suffix."""

import re
from collections.abc import Iterator

from pydantic import Field

from shardwright.sources import base
from shardwright.sources.base import Block, InputFile, Part, Scan
from shardwright.sources.shared import json_records, lines
from shardwright.sources.shared.json_arrays import Document

_TWO_LINES = re.compile(rb"\s*+(\{[^\r\n]*+)\s++\S")


class Json(lines.TextSource):
    name = "json"
    suffixes = (".json",)

    records: str | None = Field(
        None, min_length=1, description="The key whose array holds the records, with dots between nested keys."
    )

    def scan(self, file: InputFile) -> Scan:
        return self.scan_lines(file) if self._is_lines(file) else self.scan_whole(file)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        if part.where or self._is_lines(file):
            groups = lines.filled_lines(self.chunks(file, part.where), part.where)
        else:
            document = Document(self.content(file), file.name)
            groups = _grouped(document.elements(self.records.split(".") if self.records else ()))
        for texts, numbers in groups:
            yield from json_records.parse(texts, numbers)

    def _is_lines(self, file: InputFile) -> bool:
        """Whether the first line is a whole object, and more follows."""
        match = None if self.records else _TWO_LINES.match(self.head(file))
        return match is not None and isinstance(json_records.parse_value(match[1]), dict)


def _grouped(elements: Iterator[tuple[bytes, int]]) -> Iterator[json_records.Texts]:
    texts, numbers, size = [], [], 0
    for text, line in elements:
        texts.append(text)
        numbers.append(line)
        size += len(text)
        if size >= lines.RUN_BYTES or len(texts) == base.BLOCK_ROWS:
            yield texts, numbers
            texts, numbers, size = [], [], 0
    if texts:
        yield texts, numbers
