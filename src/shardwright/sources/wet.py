"""WET: Common Crawl's plain text of each page, in the records of a WARC file."""

from typing import TYPE_CHECKING

from shardwright.sources.shared.web_archives import Content, WebArchive

if TYPE_CHECKING:
    from fastwarc.warc import HeaderMap


class Wet(WebArchive):
    name = "wet"
    suffixes = (".wet",)
    field = "text"
    record_types = ("conversion",)

    def content_of(self, headers: "HeaderMap", block: bytes) -> Content | str:
        from w3lib.encoding import http_content_type_encoding

        declared = headers.get("Content-Type") or "text/plain"
        if not declared.lower().startswith("text/plain"):
            return declared
        return Content(block, http_content_type_encoding(declared))
