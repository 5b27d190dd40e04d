"""Plain text: a record for each file, line or paragraph."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Literal

from pydantic import Field

from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan
from shardwright.sources.shared import lines

_ADVICE = ": divide it with `by: line` or `by: paragraph`"


class Text(lines.TextSource):
    name = "text"
    suffixes = (".txt", ".text", ".md", ".markdown", ".rst")

    by: Literal["file", "line", "paragraph"] = Field("file", description="What one record is.")

    def scan(self, file: InputFile) -> Scan:
        return replace(self._divide(file), shapes=[("text",)])

    def _divide(self, file: InputFile) -> Scan:
        if self.by == "line":
            return self.scan_lines(file)
        if self.by == "file":
            return self.scan_whole(file, rows=1)
        if (start := self.plain_start(file)) is None:
            return self.scan_whole(file)
        chunks = _whole_paragraphs(self.chunks(file), file.name)
        counted = ((data, lines.count_lines(data)[0], len(_paragraphs(data, 1))) for data in chunks)
        return lines.divide(file, start, counted)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        if self.by == "file":
            text = self.whole_text(file, _ADVICE)
            yield text if isinstance(text, BadRecord) else [{"text": text}]
        elif self.by == "line":
            for texts, numbers in lines.filled_lines(self.chunks(file, part.where), part.where):
                yield from lines.in_blocks(map(_record, lines.without_ends(texts), numbers))
        else:
            line = part.where[2] if part.where else 1
            for data in _whole_paragraphs(self.chunks(file, part.where), file.name):
                yield from lines.in_blocks(_record(*paragraph) for paragraph in _paragraphs(data, line))
                line += lines.count_lines(data)[0]


def _record(data: bytes, line: int) -> dict[str, str] | BadRecord:
    text = lines.decoded(data, line)
    return text if isinstance(text, BadRecord) else {"text": text}


def _paragraphs(data: bytes, line: int) -> list[tuple[bytes, int]]:
    """Each run of lines that are not blank, with the number of its first."""
    found = []
    for filled, group in groupby(data.splitlines(), lambda each: bool(each.strip())):
        run = list(group)
        if filled:
            found.append((b"\n".join(run), line))
        line += len(run)
    return found


def _whole_paragraphs(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """The same bytes, cut only after blank lines."""
    return lines.recut(chunks, _end_of_paragraphs, name, "a paragraph", ": try `by: line`")


def _end_of_paragraphs(data: bytes) -> int:
    unfinished = takewhile(lambda line: not line.isspace(), reversed(data.splitlines(keepends=True)))
    return len(data) - sum(map(len, unfinished))
