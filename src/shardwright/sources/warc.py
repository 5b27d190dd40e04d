"""WARC: a record for each HTML page that a crawler fetched."""

import io
import re
from functools import partial
from typing import TYPE_CHECKING, Any

from shardwright.sources import base
from shardwright.sources.shared.web_archives import Content, Unreadable, WebArchive

if TYPE_CHECKING:
    from fastwarc.warc import HeaderMap

_HTML = ("text/html", "application/xhtml+xml")
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?[ \t\r\n]*+<[!?a-zA-Z]")
_MAX_HEADER_BYTES = 1 << 20


class Warc(WebArchive):
    name = "warc"
    suffixes = (".warc",)
    field = "html"
    record_types = ("response", "resource")

    def content_of(self, headers: "HeaderMap", block: bytes) -> Content | str:
        from w3lib.encoding import html_body_declared_encoding, http_content_type_encoding, read_bom

        # What the crawler saw in the content overrules what the server said.
        identified = _media_type(headers.get("WARC-Identified-Payload-Type"))
        if identified and identified not in _HTML:
            return identified
        declared, http, body = headers.get("Content-Type"), None, block
        if _media_type(declared) == "application/http":
            http, body = _response(block)
            if http.status_code != 200:
                return f"status {http.status_code}"
            declared = http.get("Content-Type")
        if not identified and _media_type(declared) not in _HTML:
            return _media_type(declared) or "no media type"
        if len(block) > base.MAX_RECORD_BYTES:
            return Content(block)
        truncated = False
        if http is not None:
            length = http.get("Content-Length") or ""
            truncated = bool(re.fullmatch("[0-9]{1,18}", length)) and len(body) < int(length)
            # Some crawlers store the decoded page under the server's own headers.
            body = body if _MARKUP.match(body) else _decoded(http, body)
        encoding = read_bom(body)[0] or http_content_type_encoding(declared) or html_body_declared_encoding(body)
        return Content(body, encoding, truncated)


def _media_type(header: str | None) -> str:
    return (header or "").partition(";")[0].strip().lower()


def _response(block: bytes) -> tuple["HeaderMap", bytes]:
    """The HTTP headers and the body. In a record of its own, a fault cannot spoil the reading of the archive."""
    from fastwarc.warc import WarcRecord

    record = WarcRecord()
    record.set_bytes_content(block)
    record.is_http = True
    try:
        record.parse_http(auto_decode="none", max_header_len=_MAX_HEADER_BYTES, quirks_mode=True)
    except OSError as error:
        raise Unreadable(f"has HTTP headers that cannot be parsed ({error})") from None
    if record.http_headers.status_code is None:
        raise Unreadable("has no HTTP status")
    return record.http_headers, record.reader.read()


def _decoded(http: "HeaderMap", body: bytes) -> bytes:
    """Undo chunking and compression. As in a browser, a coding of another name, such as `none`, changes nothing."""
    from fastwarc.stream_io import BrotliReader, ChunkedReader, GzipReader, ZstdReader

    readers: dict[str, Any] = {
        "chunked": ChunkedReader,
        "gzip": GzipReader,
        "x-gzip": GzipReader,
        "deflate": partial(GzipReader, zlib=True),
        "br": BrotliReader,
        "zstd": ZstdReader,
    }
    codings = ",".join((*http.get_multiple("Content-Encoding"), *http.get_multiple("Transfer-Encoding")))
    for coding in reversed(codings.lower().replace(",", " ").split()):
        if coding in readers and len(body) <= base.MAX_RECORD_BYTES:
            try:
                body = readers[coding](io.BytesIO(body)).read(base.MAX_RECORD_BYTES + 1)
            except OSError as error:
                raise Unreadable(f"has a {coding} body that cannot be decoded ({error})") from None
    return body
