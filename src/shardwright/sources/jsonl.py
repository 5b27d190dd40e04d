"""JSON Lines: an object on each line."""

from collections.abc import Iterator

from shardwright.sources import json_records, lines
from shardwright.sources.base import Block, InputFile, Part, Scan


class JsonLines(lines.TextSource):
    name = "jsonl"
    suffixes = (".jsonl", ".ndjson", ".jsonlines", ".jl")

    def scan(self, file: InputFile) -> Scan:
        return self.scan_lines(file)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        for texts, numbers in lines.filled_lines(self.chunks(file, part.where), part.where):
            yield from json_records.parse(texts, numbers)
