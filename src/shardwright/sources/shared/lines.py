"""Text files of any encoding, compression and line ends, as runs of whole lines in UTF-8."""

import codecs
import io
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

import numpy as np
from pydantic import Field, field_validator

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.sources import base
from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan, Source
from shardwright.sources.shared import compression

T = TypeVar("T")

RUN_BYTES = 1 << 20
"""Small enough to stay in the processor's cache from reading to parsing.

It decides where parts and batches end, which a step's results may depend on. So another size would change datasets.
"""

MAX_BLANK_BYTES = 10_000_000
"""The most white space in a row. It compresses so well that a small file could hold hours of it."""

NOT_TEXT = "is not valid UTF-8: if the file is in another encoding, name it, such as `encoding: cp1252`"

_TYPICAL_EXPANSION = 4
# Undecodable bytes become a lone surrogate, which no UTF-8 parser accepts: only their record is bad.
codecs.register_error("shardwright.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class TextSource(Source):
    """The base of sources that read text."""

    encoding: str | None = Field(None, description="Default: UTF-8, or what a byte-order mark says.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding: try utf-8, cp1252, latin-1 or shift_jis") from None
        return codecs.lookup(name).name.removesuffix("-sig")

    def content(self, file: InputFile, size: int | None = None) -> Generator[bytes, None, None]:
        """The whole file in UTF-8, in pieces that end anywhere."""
        blank = 0
        with closing(self._as_utf8(file, size)) as pieces:
            for piece in pieces:
                blank = blank + len(piece) if piece.isspace() else 0
                if blank > MAX_BLANK_BYTES:
                    raise DataError(
                        f"{file.name} has more than {MAX_BLANK_BYTES / 1e6:g} MB of blank lines or spaces in a row, "
                        "which is the limit"
                    )
                yield piece

    def _as_utf8(self, file: InputFile, size: int | None) -> Generator[bytes, None, None]:
        with compression.open_decompressed(file) as stream:
            head = stream.read(4)
            encoding, mark = self._encoding_of(head)
            read = partial(stream.read, size or RUN_BYTES)
            pieces = filter(None, chain([head[mark:] + read()], iter(read, b"")))
            if encoding == "utf-8":
                yield from pieces
                return
            try:
                for text in codecs.iterdecode(pieces, encoding, "shardwright.mark"):
                    yield text.encode("utf-8", "surrogatepass")
            except UnicodeError as error:
                raise DataError(f"{file.name} is not in {encoding}: {error}") from None

    def head(self, file: InputFile, size: int | None = None) -> bytes:
        """The first piece of `content`."""
        with closing(self.content(file, size)) as pieces:
            return next(pieces, b"")

    def chunks(self, file: InputFile, span: Sequence[int] | None = None) -> Iterator[bytes]:
        """The whole lines of a file, or of a span that `divide` gave."""
        pieces = self.content(file) if span is None else _range(file, span[0], span[1])
        return recut(pieces, _end_of_lines, file.name, "a line")

    def whole_text(self, file: InputFile, advice: str = "") -> str | BadRecord:
        """A file that is one value, with its line ends as LF."""
        pieces, size = [], 0
        for piece in self.content(file):
            pieces.append(piece)
            size += len(piece)
            check_size(size, file.name, "a text", advice)
        data = b"".join(pieces)
        return decoded(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data, 1)

    def plain_start(self, file: InputFile) -> int | None:
        """Where the text starts, if the file is stored as plain UTF-8 and so can be read from anywhere."""
        head = file.location.read(0, compression.MAGIC_BYTES)
        encoding, mark = self._encoding_of(head)
        return mark if encoding == "utf-8" and not compression.codec_of(file, head) else None

    def scan_whole(self, file: InputFile, rows: int | None = None) -> Scan:
        """The file as one part."""
        blocks = file.location.blocks()
        head = next(blocks, b"")
        size = file.stat.size * (_TYPICAL_EXPANSION if compression.codec_of(file, head) else 1)
        digest = digests.of_stream(chain([head], blocks))
        return Scan(digest, [Part(digest, size, rows)])

    def scan_lines(self, file: InputFile) -> Scan:
        """The file in parts, with a row for each line that is not blank."""
        start = self.plain_start(file)
        if start is None:
            return self.scan_whole(file)
        return divide(file, start, ((data, *count_lines(data)) for data in self.chunks(file)))

    def _encoding_of(self, head: bytes) -> tuple[str, int]:
        """The encoding, and how many bytes to skip. A byte-order mark overrules the option."""
        found = json.detect_encoding(head)  # UTF-8, 16 or 32, of any text
        if found == "utf-8-sig":
            return "utf-8", len(codecs.BOM_UTF8)
        return found if found in ("utf-16", "utf-32") else self.encoding or found, 0


def divide(file: InputFile, start: int, counted: Iterable[tuple[bytes, int, int]], line: int = 1) -> Scan:
    """Gather chunks, each with its numbers of lines and rows, into parts. `start` is the first's offset.

    A part ends by what comes before its end alone, so appending to a file keeps its earlier parts.
    """
    whole = digests.Hasher(file.location.read(0, start) if start else b"")
    parts: list[Part] = []
    # A bad record's reason names its line, so the first line belongs to the digest.
    hasher, size, lines, rows = digests.Hasher(seed=line), 0, 0, 0
    for data, more_lines, more_rows in counted:
        if size + len(data) // 2 > base.PART_BYTES and rows:
            parts.append(Part(hasher.hexdigest(), size, rows, [start, start + size, line]))
            start, line = start + size, line + lines
            hasher, size, lines, rows = digests.Hasher(seed=line), 0, 0, 0
        whole.update(data)
        hasher.update(data)
        size, lines, rows = size + len(data), lines + more_lines, rows + more_rows
    parts.append(Part(hasher.hexdigest(), size, rows, [start, start + size, line]))
    return Scan(whole.hexdigest(), parts)


def recut(
    pieces: Iterable[bytes], last_end: Callable[[bytes], int], name: str, what: str, advice: str = ""
) -> Iterator[bytes]:
    """The same bytes, cut only where `last_end` finds the end of a record in a piece."""
    held: list[bytes | memoryview] = []
    size = 0
    for piece in pieces:
        check_size(size, name, what, advice)
        if end := last_end(piece):
            yield b"".join([*held, memoryview(piece)[:end]])
            held, size = [], 0
        held.append(piece[end:])
        size += len(piece) - end
    if size:
        yield b"".join(held)


def _end_of_lines(piece: bytes) -> int:
    end = piece.rfind(b"\n") + 1
    return piece.rfind(b"\r", end, -1) + 1 or end  # a last CR may be half of a CRLF


def check_size(size: int, name: str, what: str, advice: str = "") -> None:
    if size > base.MAX_RECORD_BYTES:
        limit = f"{base.MAX_RECORD_BYTES / 1e6:g} MB"
        raise DataError(f"{name} has {what} of more than {limit}, which is the limit for a record{advice}")


def line_starts(data: bytes) -> np.ndarray[Any, Any]:
    """Where each of `data.splitlines()` starts."""
    codes = np.frombuffer(data, np.uint8)
    ends = codes[:-1] == ord("\n")
    if b"\r" in data:
        ends |= (codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))
    return np.concatenate([[0], np.flatnonzero(ends) + 1])[: len(data)]


def count_lines(data: bytes) -> tuple[int, int]:
    """How many lines there are, and how many of them are not blank."""
    starts = line_starts(data)
    firsts = np.frombuffer(data, np.uint8)[starts]
    empty = (firsts == ord("\n")) | (firsts == ord("\r"))
    indented = np.flatnonzero((firsts <= ord(" ")) & ~empty)
    stops = np.append(starts[1:], len(data))
    spans = zip(starts[indented].tolist(), stops[indented].tolist(), strict=True)
    return len(starts), len(starts) - int(empty.sum()) - sum(data[a:b].isspace() for a, b in spans)


def filled_lines(chunks: Iterable[bytes], span: Sequence[int] | None) -> Iterator[tuple[list[bytes], Sequence[int]]]:
    """The lines that are not blank, with their ends and their numbers, a block's worth at a time."""
    first = span[2] if span else 1
    for data in chunks:
        # `readlines` is several times quicker, but knows only LF.
        lines = data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()
        numbers: Sequence[int] = range(first, first + len(lines))
        first += len(lines)
        if any(map(bytes.isspace, lines)):
            numbers = [number for number, line in zip(numbers, lines, strict=True) if line.strip()]
            lines = [line for line in lines if line.strip()]
        for start in range(0, len(lines), base.BLOCK_ROWS):
            yield lines[start : start + base.BLOCK_ROWS], numbers[start : start + base.BLOCK_ROWS]


def without_ends(lines: Iterable[bytes]) -> Iterator[bytes]:
    return map(bytes.rstrip, lines, repeat(b"\r\n"))


def decoded(data: bytes, line: int) -> str | BadRecord:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        return not_text(line + data.count(b"\n", 0, error.start))


def then_none(items: Iterable[T]) -> Iterator[T | None]:
    """For loops that hold items back, and must let go of them at the end."""
    return chain(items, [None])


def not_text(line: int) -> BadRecord:
    return BadRecord(f"line {line} {NOT_TEXT}")


def in_blocks(records: Iterable[Any]) -> Iterator[Block]:
    """Records that fit in memory together, some of them bad, as blocks."""
    block: list[Any] = []
    for record in records:
        if block and (isinstance(record, BadRecord) or len(block) == base.BLOCK_ROWS):
            yield block
            block = []
        if isinstance(record, BadRecord):
            yield record
        else:
            block.append(record)
    if block:
        yield block


def _range(file: InputFile, start: int, stop: int) -> Iterator[bytes]:
    # A remote file is read with one exact request: a stream would read ahead into the next part.
    local = file.location.is_local
    with file.location.open() if local else io.BytesIO(file.location.read(start, stop)) as stream:
        stream.seek(start if local else 0)
        while start < stop:
            if not (piece := stream.read(min(RUN_BYTES, stop - start))):
                raise DataError(f"{file.name} changed while it was being read: build again")
            start += len(piece)
            yield piece
