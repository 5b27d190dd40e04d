"""The values in a JSON document, found in bounded memory."""

import json
import re
from collections.abc import Iterator, Sequence

from shardwright.core.errors import DataError, suggest
from shardwright.sources.shared import lines
from shardwright.sources.shared.json_nesting import Nesting
from shardwright.sources.shared.json_records import TOO_DEEP

_SPACE = re.compile(r"[ \t\r\n]*")
_MARGIN = 16
"""This near the buffer's end, a value or a fault may be just the cut: `12` of `12.5`, `tr` of `true`."""

# Only where a value ends matters here, so numbers are left unconverted.
_SKIMMER = json.JSONDecoder(parse_int=len, parse_float=len)


class Document:
    """A cursor over JSON text. A fault of syntax hides where later records start, so it is fatal."""

    def __init__(self, pieces: Iterator[bytes], name: str) -> None:
        self._pieces, self.name = pieces, name
        self._text = ""  # decoded as Latin-1, one character for each byte
        self._at = self._counted = 0
        self._line = 1

    def elements(self, keys: Sequence[str] = ()) -> Iterator[tuple[bytes, int]]:
        """The text and line of each record: the elements of the array under `keys`, or a lone value."""
        for _ in self.find(keys):
            yield from self._elements()

    def find(self, keys: Sequence[str]) -> Iterator[None]:
        """Stops at the value under `keys` in each of the file's documents, for the caller to read it."""
        while self.peek():
            yield from self._under(keys)

    def labels(self, reader: str, of: str = "{[") -> Iterator[bytes]:
        """Stops at each value of an object or an array, with the JSON text of its key or its number."""
        opening = self.peek()
        if opening and opening not in of:
            kinds = " or ".join({"{": "an object", "[": "an array"}[each] for each in of)
            raise DataError(f"{self.name}: line {self._line_now()}: {reader} needs {kinds}")
        for number, _ in enumerate(self._items("[", "]") if opening == "[" else self._items("{", "}")):
            yield b'"%d"' % number if opening == "[" else self._key()

    def skip(self) -> None:
        """Pass a value element by element, as it may be huge."""
        for _ in self._elements():
            pass

    def _key(self) -> bytes:
        if self.peek() != '"':
            raise self._fault("expecting a key in double quotes")
        key = self.value()[0]
        self._take(":")
        return key

    def _elements(self) -> Iterator[tuple[bytes, int]]:
        if self.peek() == "[":
            for _ in self._items("[", "]"):
                yield self.value()
        else:
            yield self.value()

    def _under(self, keys: Sequence[str]) -> Iterator[None]:
        if not keys:
            yield
            return
        if self.peek() != "{":
            raise DataError(f"{self.name} has no object with the key {keys[0]!r} that `records` names")
        seen = []
        for label in self.labels("`records`"):
            seen.append(json.loads(label.decode(errors="replace")))
            if seen[-1] == keys[0]:
                yield from self._under(keys[1:])
            else:
                self.skip()
        if keys[0] not in seen:
            raise DataError(f"{self.name} has no key {keys[0]!r} for `records`: {suggest(keys[0], seen[:50])}")

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        """Stops at the start of each item, for the caller to read it."""
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def value(self) -> tuple[bytes, int]:
        self.peek()
        while True:
            try:
                end = _SKIMMER.raw_decode(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                at_cut = error.pos > len(self._text) - _MARGIN or error.msg.startswith("Unterminated")
                if at_cut and self._grow():
                    continue
                self._at = error.pos
                raise self._fault(error.msg.removesuffix(" at").removesuffix(" starting").lower()) from None
            except RecursionError:
                raise DataError(f"{self.name}: line {self._line_now()} {TOO_DEEP}") from None
            if end <= len(self._text) - _MARGIN or not self._grow():
                found = self._text[self._at : end].encode("latin-1"), self._line_now()
                self._at = end
                return found

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def _take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            raise self._fault(f"expecting {' or '.join(map(repr, expected))}")
        self._at += 1
        return found

    def _grow(self) -> bool:
        """Buffer one more piece, or all the rest of a long value: that is parsed only once it is known to fit."""
        held = self._text[self._at :]
        more, size, nesting = [], len(held), Nesting()
        starts = range(0, size, lines.RUN_BYTES)
        is_open = size > lines.RUN_BYTES and not any(
            nesting.ends_in(held[start : start + lines.RUN_BYTES].encode("latin-1")) for start in starts
        )
        for piece in self._pieces:
            lines.check_size(size, self.name, "a JSON value", ": if it holds the records, set `records` or `orient`")
            more.append(piece.decode("latin-1"))
            size += len(piece)
            if not is_open or nesting.ends_in(piece):
                break
        if more:
            self._line_now()
            self._text = "".join([held, *more])
            self._at = self._counted = 0
        return bool(more)

    def _line_now(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _fault(self, cause: str) -> DataError:
        near = self._text[self._at : self._at + 20].encode("latin-1").decode(errors="replace")
        if not near or cause.startswith("unterminated"):
            return DataError(f"{self.name} is cut off: its JSON ends too early, at line {self._line_now()}")
        return DataError(f"{self.name}: line {self._line_now()} is not valid JSON: {cause} at {near!r}")
