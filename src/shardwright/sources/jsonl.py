"""JSON Lines: an object on each line."""

import re
from collections.abc import Iterator

from shardwright.sources.base import Block, InputFile, Part, Scan, Unsettled
from shardwright.sources.shared import json_records, lines

# An array of objects that is not the first of several lines, or an object spread over lines.
_DOCUMENT = re.compile(rb'\s*+(\[[ \t]*+[\r\n]\s*+\{|\[\{[^\r\n]*+\s*+\Z|\{[ \t]*+[\r\n]\s*+")')


class JsonLines(lines.TextSource):
    name = "jsonl"
    suffixes = (".jsonl", ".ndjson", ".jsonlines", ".jl")

    def scan(self, file: InputFile) -> Scan:
        if _DOCUMENT.match(self.head(file, 4096)):
            message = f"{file.name} holds a JSON document, not an object on each line: set `format: json`"
            raise Unsettled(message, {"format": "json"})
        return self.scan_lines(file)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        for texts, numbers in lines.filled_lines(self.chunks(file, part.where), part.where):
            yield from json_records.parse(texts, numbers)
