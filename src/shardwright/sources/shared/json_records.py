"""JSON texts as records, at orjson's speed, with no value changed."""

import codecs
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import orjson
from pydantic import Field, field_validator

from shardwright.core.options import Names
from shardwright.core.records import objects
from shardwright.core.records.values import MAX_DEPTH
from shardwright.sources.base import BadRecord, Block, InputFile, Part
from shardwright.sources.shared import lines

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which is the limit"
NO_OBJECT = "and a record is a JSON object"
SHAPES_SEEN = 8
"""How many records a scan parses at the start of a file."""

_MOST_KEYS = 100
"""An object with more is keyed by ids, which the cache need not remember."""
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_FILLED_LINE = re.compile(rb"\S[^\r\n]*")


class JsonSource(lines.TextSource):
    """The base of sources whose records are JSON values."""

    columns: Names | None = Field(None, description="Names for the values of a row that has none of its own.")
    value_field: str | None = Field(
        None, min_length=1, description="The field for each JSON value that is not an object."
    )

    @field_validator("columns")
    @classmethod
    def _distinct(cls, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if columns and len(set(columns)) < len(columns):
            raise ValueError("a name is there twice")
        return columns

    def read_lines(self, file: InputFile, part: Part) -> Iterator[Block]:
        for texts, numbers in lines.filled_lines(self.chunks(file, part.where), part.where):
            yield from self.parse(texts, numbers)

    def some_lines(self, file: InputFile) -> list[bytes]:
        """The first few lines that are not blank, and one from further on. Only a file of one line gives one."""
        seen: list[bytes] = []
        for data in islice(self.chunks(file), 2):
            seen += [match[0] for match in islice(_FILLED_LINE.finditer(data), SHAPES_SEEN)]
            if len(seen) > 1:
                return [*seen, data.rstrip().rpartition(b"\n")[2]]
        return seen

    def parse(self, texts: Sequence[bytes], numbers: Sequence[int]) -> Iterator[Block]:
        """One record from each text. `numbers` are the lines that they start on."""
        try:
            values = list(map(orjson.loads, texts))
        except orjson.JSONDecodeError:
            values = []
        if not values or not _beyond_doubt(values):
            # With its end, a line that is cut off would be reported as a fault in the next.
            values = list(map(parse_value, lines.without_ends(texts), numbers))
        if set(map(type, values)) == {dict}:
            return iter([values])
        return lines.in_blocks(map(self._record, values, numbers))

    def shapes(self, values: Sequence[Any]) -> list[tuple[str, ...]]:
        """The distinct lists of fields in the records that these values make."""
        records = (self._record(value, 0) for value in values)
        return list(dict.fromkeys(tuple(islice(each, _MOST_KEYS)) for each in records if isinstance(each, dict)))

    def _record(self, value: Any, line: int) -> Any:
        if isinstance(value, dict | BadRecord):
            return value
        if isinstance(value, list) and self.columns:
            if len(value) != len(self.columns):
                return BadRecord(f"line {line} holds {len(value):,} values for {len(self.columns):,} columns")
            return dict(zip(self.columns, value, strict=True))
        if self.value_field:
            return {self.value_field: value}
        advice = {
            list: ": name its values in `columns`, or the field for all of it in `value_field`",
            str: ": to read such values, set `value_field: text`",
            type(None): "",
        }.get(type(value), ": to read such values, name their field in `value_field`")
        return BadRecord(f"line {line} holds {_KINDS.get(type(value), 'a number')}, {NO_OBJECT}{advice}")


def parsed(texts: Sequence[bytes]) -> list[Any]:
    """For a scan, which wants only the keys: it leaves out what is huge, or needs the slower parser."""
    values = []
    for text in texts:
        with suppress(orjson.JSONDecodeError):
            values += [orjson.loads(text)] if len(text) <= lines.RUN_BYTES else []
    return values


def parse_value(text: bytes, line: int = 1) -> Any:
    """Any JSON value, or a `BadRecord`."""
    try:
        value = orjson.loads(text)
        if _beyond_doubt([value]):
            return value
    except orjson.JSONDecodeError:
        pass
    # The standard parser is slower, but it keeps integers of any size and knows NaN.
    try:
        value = _EXACT.decode(text.removeprefix(codecs.BOM_UTF8).decode())
        for depth, (level, kinds) in enumerate(objects.levels([value])):
            if level and depth > MAX_DEPTH + 1:
                raise RecursionError
            "".join(chain(objects.only({str}, level, kinds), *objects.only({dict}, level, kinds))).encode()
    except UnicodeDecodeError as error:
        return lines.not_text(line + text.count(b"\n", 0, error.start))
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(error.object[error.start]):04x}"
        return BadRecord(f"line {line} holds the lone surrogate {escape}, which is not a character")
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        return BadRecord(f"line {line + error.lineno - 1} is not valid JSON: {cause} at column {error.colno}")
    except RecursionError:
        return BadRecord(f"line {line} {TOO_DEEP}")
    except (OverflowError, ValueError):
        return BadRecord(f"line {line} holds a number too large to store")
    return value


def _beyond_doubt(values: list[Any]) -> bool:
    """orjson turns an integer past 64 bits into a float, so any float that large is in doubt."""
    for depth, (level, kinds) in enumerate(objects.levels(values)):
        if level and depth > MAX_DEPTH + 1:
            return False
        if max(map(abs, objects.only({float}, level, kinds)), default=0) >= 2.0**63:
            return False
    return True


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise OverflowError(text)
    return number


_EXACT = json.JSONDecoder(parse_float=_finite)
