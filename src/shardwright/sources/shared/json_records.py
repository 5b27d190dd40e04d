"""JSON texts as records, at orjson's speed, with no value changed."""

import codecs
import json
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import orjson

from shardwright.core.records.values import MAX_DEPTH
from shardwright.sources.base import BadRecord, Block
from shardwright.sources.shared import lines

Texts = tuple[list[bytes], Sequence[int]]
"""JSON texts, and the lines that they start on."""

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which is the limit"
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def parse(texts: Sequence[bytes], numbers: Sequence[int]) -> Iterator[Block]:
    """One record from each text. `numbers` are the lines that they start on."""
    try:
        records = list(map(orjson.loads, texts))
        if set(map(type, records)) == {dict} and _beyond_doubt(records):
            return iter([records])
    except orjson.JSONDecodeError:
        pass
    return lines.in_blocks(map(_record, texts, numbers))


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
        for depth, level in enumerate(_levels([value])):
            if depth > MAX_DEPTH + 1:
                raise RecursionError
            mappings = (each for each in level if type(each) is dict)
            "".join(chain((each for each in level if type(each) is str), *mappings)).encode()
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


def _record(text: bytes, line: int) -> Any:
    value = parse_value(text, line)
    if isinstance(value, dict | BadRecord):
        return value
    return BadRecord(f"line {line} holds {_KINDS.get(type(value), 'a number')}, and a record is a JSON object")


def _beyond_doubt(values: list[Any]) -> bool:
    """orjson turns an integer past 64 bits into a float, so any float that large is in doubt."""
    for _ in range(MAX_DEPTH + 2):
        kinds = set(map(type, values))
        if float in kinds and max(map(abs, _only(float, values, kinds))) >= 2.0**63:
            return False
        if not (values := _children(values, kinds)):
            return True
    return False


def _levels(values: list[Any]) -> Iterator[list[Any]]:
    while values:
        yield values
        values = _children(values, set(map(type, values)))


def _children(values: list[Any], kinds: set[type]) -> list[Any]:
    mappings = map(dict.values, _only(dict, values, kinds))
    return list(chain.from_iterable(chain(mappings, _only(list, values, kinds))))


def _only(kind: type, values: list[Any], kinds: set[type]) -> list[Any]:
    if kind not in kinds:
        return []
    return values if len(kinds) == 1 else [value for value in values if type(value) is kind]


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise OverflowError(text)
    return number


_EXACT = json.JSONDecoder(parse_float=_finite)
