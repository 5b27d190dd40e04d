"""JSON Lines: an object on each line."""

import re
from collections.abc import Iterator
from dataclasses import replace

from shardwright.sources.base import Block, InputFile, Part, Scan, Unsettled
from shardwright.sources.shared import json_layouts, json_records

# An array of objects that is not the first of several lines, or an object spread over lines.
_DOCUMENT = re.compile(rb'\s*+(\[[ \t]*+[\r\n]\s*+\{|\[\{[^\r\n]*+\s*+\Z|\{[ \t]*+[\r\n]\s*+")')


class JsonLines(json_records.JsonSource):
    name = "jsonl"
    suffixes = (".jsonl", ".ndjson", ".jsonlines", ".jl")

    def scan(self, file: InputFile) -> Scan:
        if _DOCUMENT.match(self.head(file, 4096)):
            message = f"{file.name} holds a JSON document, not an object on each line: set `format: json`"
            raise Unsettled(message, {"format": "json"})
        scan, seen = self.scan_lines(file), self.some_lines(file)
        warnings = json_layouts.line_warnings(seen[0]) if len(seen) == 1 else []
        return replace(scan, shapes=self.shapes(json_records.parsed(seen)), warnings=[*scan.warnings, *warnings])

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        return self.read_lines(file, part)
