"""What WARC and WET files have in common: records with headers, of which some are pages.

FastWARC finds the records. It takes the end of the file for the end of a record, so the checks for a cut are here.
"""

import codecs
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, NamedTuple

from pydantic import Field

from shardwright.core.errors import DataError
from shardwright.core.progress import listed
from shardwright.formats.shared.shards import is_system_error
from shardwright.sources import base
from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan
from shardwright.sources.shared import lines
from shardwright.sources.shared.compression import open_decompressed

if TYPE_CHECKING:
    from fastwarc.warc import HeaderMap


class Content(NamedTuple):
    body: bytes
    encoding: str | None = None
    """The one that the page declares."""
    truncated: bool = False


class Unreadable(Exception):
    """A page that cannot be decoded. The message goes on from its URL."""


class WebArchive(lines.TextSource):
    libraries: ClassVar = dict.fromkeys(("fastwarc", "w3lib"), "shardwright[crawl]")
    field: ClassVar[str]
    """The one that gets a page's content."""
    record_types: ClassVar[tuple[str, ...]]
    """The values of `WARC-Type` that a page may have."""

    encoding: str | None = Field(None, description="For pages that declare none. Default: UTF-8.")

    @abstractmethod
    def content_of(self, headers: "HeaderMap", block: bytes) -> Content | str:
        """A record's page, or a few words for what it holds instead. Raises `Unreadable`."""

    def scan(self, file: InputFile) -> Scan:
        others, warnings = Counter[str](), []
        if next(self._pages(file, others), None) is None and others:
            kinds = listed([f"{kind} ({count:,})" for kind, count in others.most_common()])
            warnings.append(f"none of its records is a page that `format: {self.name}` reads; it holds {kinds}")
        # Without the fields that both have, WARC and WET files of the same pages get a warning if read together.
        return replace(self.scan_whole(file), shapes=[(self.field,)], warnings=warnings)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        pages, size = [], 0
        for page in self._pages(file, Counter()):
            pages.append(page)
            size += len(page.reason if isinstance(page, BadRecord) else page[self.field])
            if size >= base.BLOCK_BYTES or len(pages) == base.BLOCK_ROWS:
                yield from lines.in_blocks(pages)
                pages, size = [], 0
        yield from lines.in_blocks(pages)

    def _pages(self, file: InputFile, others: Counter[str]) -> Iterator[dict[str, Any] | BadRecord]:
        """The records that are no pages take up no row. They are counted in `others`."""
        for headers, block in _records(file):
            kind = headers.get("WARC-Type") or "unknown"
            try:
                content = self.content_of(headers, block) if kind.lower() in self.record_types else kind
                if isinstance(content, str):
                    others[content] += 1
                else:
                    yield self._page(headers, content)
            except Unreadable as fault:
                yield BadRecord(f"the page {headers.get('WARC-Target-URI')} {fault}")

    def _page(self, headers: "HeaderMap", content: Content) -> dict[str, Any]:
        if len(content.body) > base.MAX_RECORD_BYTES or "WARC-Segment-Number" in headers:
            raise Unreadable(f"is larger than {base.MAX_RECORD_BYTES / 1e6:g} MB, or stored in several segments")
        try:
            names = "WARC-Record-ID", "WARC-Target-URI", "WARC-Date"
            id, url, date = ((headers.get_bytes(name.encode()) or b"").decode() for name in names)
        except UnicodeDecodeError:
            raise Unreadable("has a WARC header that is not valid UTF-8") from None
        encoding = content.encoding or self.encoding or "utf-8"
        truncated = content.truncated or "WARC-Truncated" in headers
        try:
            # A crawler may stop in the middle of a character.
            text = codecs.getincrementaldecoder(encoding)().decode(content.body, final=not truncated)
        except UnicodeError:
            whence = "which it declares" if content.encoding else "and declares no other encoding: set `encoding`"
            raise Unreadable(f"is not valid {encoding}, {whence}") from None
        url = url.removeprefix("<").removesuffix(">")  # WARC 1.0 asked for the brackets, and wget writes them
        return {"id": id, "url": url, "date": date, self.field: text.removeprefix("\ufeff"), "truncated": truncated}


def _records(file: InputFile) -> Iterator[tuple["HeaderMap", bytes]]:
    """Each record's headers and block. A block past the limit is cut one byte after it."""
    from fastwarc.warc import ArchiveIterator

    whole = 0
    with open_decompressed(file) as content:
        stream: Any = _Forwards(content)
        try:
            for record in ArchiveIterator(stream, parse_http=False, stream_detect=False):
                length = record.content_length
                block = record.reader.read(min(length, base.MAX_RECORD_BYTES + 1))
                if not (record.headers.get("Content-Length") or "").isdecimal():
                    raise DataError(f"{file.name} is cut off or corrupt: WARC record {whole + 1:,} has no length")
                if len(block) + record.consume() < length:
                    raise DataError(f"{file.name} is cut off: it ends within WARC record {whole + 1:,}")
                whole += 1
                yield record.headers, block
        except OSError as error:
            if is_system_error(error):
                raise
            fault = f"is cut off or corrupt after WARC record {whole:,}" if whole else "is not a WARC file"
            raise DataError(f"{file.name} {fault} ({error})") from None
    if not stream.tail.endswith(b"\r\n\r\n"):
        raise DataError(f"{file.name} is cut off: it does not end as a WARC record does")


class _Forwards:
    """A stream as FastWARC needs it: it asks even a decompressed one for its position, by a `seek` of nothing."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._position = stream, 0
        self.tail = b""

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        self.tail = (self.tail + data[-4:])[-4:]
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        assert (offset, whence) == (0, 1)
        return self._position

    def tell(self) -> int:
        return self._position
