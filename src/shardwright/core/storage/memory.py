"""What a store has already told about some files, so that one job asks each question once."""

from collections.abc import Callable
from typing import NamedTuple

from shardwright.core.storage.base import Stat

Listing = dict[str, Stat | None]
FIRST_WINDOW = 256 << 10
_MOST_BYTES = 16 << 20


class Span(NamedTuple):
    """A range of a file."""

    data: bytes
    size: int | None = None
    """Of the whole file, if the server told it."""
    version: str | None = None
    stat: Stat | None = None
    """If the very reply that brought the data gave it."""


class Memory:
    """Listings, stats, and the first bytes of files. A method takes a URL, and the function that asks the store."""

    def __init__(self, keeps: bool = True) -> None:
        self.keeps = keeps
        self._listings: dict[str, Listing] = {}
        self._files: dict[str, Span | None] = {}
        """The newest reply about each file, with its first bytes or with none. None if it is missing."""
        self._bytes = 0

    def forget(self, prefix: str = "") -> None:
        """Drop all that tells of the URLs that start so. Other threads may be taking notes meanwhile."""
        for url in list(self._listings):
            if f"{url}/".startswith(prefix) or prefix.startswith(f"{url}/"):
                self._listings.pop(url, None)
        for url in list(self._files):
            if url.startswith(prefix) and (span := self._files.pop(url, None)):
                self._bytes -= len(span.data)

    def learn(self, other: "Memory") -> None:
        for url, span in other._files.items():
            self.note(url, span)

    def stat(self, url: str, ask: Callable[[], Stat | None]) -> Stat | None:
        if self._is_absent(url):
            return None
        folder, _, name = url.rpartition("/")
        known = self._files.get(url)
        if not (stat := known.stat if known else self._listings.get(folder, {}).get(name)):
            stat = ask()
            self.note(url, stat and Span(b"", stat.size, None, stat))
        return stat

    def listing(self, url: str, ask: Callable[[bool], Listing], recursive: bool = False) -> Listing:
        found = {} if self._is_absent(f"{url}/") else self._listings.get(url)
        if found is None or (recursive and None in found.values()):
            found = ask(recursive)
            if self.keeps and not recursive:
                self._listings[url] = found
        return found

    def span(self, url: str, start: int, stop: int | None, ask: Callable[[int, int | None], Span]) -> Span:
        if self._is_absent(url):
            raise FileNotFoundError
        head = self._files.get(url)
        if head and head.data and (len(head.data) == head.size or (stop is not None and stop <= len(head.data))):
            return head._replace(data=head.data[start:stop])
        try:
            span = ask(start, stop)
        except FileNotFoundError:
            self.note(url, None)
            raise
        same = head.data if head and head.version == span.version else b""
        self.note(url, span._replace(data=same) if start else span)
        return span

    def note(self, url: str, span: Span | None) -> None:
        """Take in the newest reply, whose data is from the file's start."""
        if not self.keeps:
            return
        if span and (len(span.data) > FIRST_WINDOW or self._bytes > _MOST_BYTES):
            span = span._replace(data=b"")
        old, self._files[url] = self._files.get(url), span
        self._bytes += len(span.data if span else b"") - len(old.data if old else b"")

    def _is_absent(self, url: str) -> bool:
        """Whether it is known that there is no such file, or, with a slash at the end, no such folder."""
        if (known := self._files.get(url, False)) is not False:
            return known is None
        if self._listings.get(url):  # a folder, then
            return True
        folder, slash, name = url.removesuffix("/").rpartition("/")
        if (listing := self._listings.get(folder)) is not None:
            return (f"{name}/" if url.endswith("/") else name) not in listing
        return bool(slash and self._listings) and self._is_absent(f"{folder}/")
