"""Telling when a file's one JSON object looks like many records. This only advises: options decide the reading."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from shardwright.core.progress import in_bytes
from shardwright.sources.base import LARGE_RECORD_BYTES, spelt
from shardwright.sources.shared.json_records import SHAPES_SEEN

_SEEN_BYTES, _ARRAY_BYTES = 4_000_000, 64_000
_DECODER = json.JSONDecoder()
_ENVELOPES = {"data", "results", "records", "rows", "items", "hits", "docs", "value", "examples"}
"""The keys under which web APIs and published datasets usually put their records."""
_DEEPEST = 4
_MANY_KEYS = 100
"""An object with more keys than this is keyed by ids, rather than by the names of fields."""


class Layout(NamedTuple):
    options: dict[str, str]
    """Those that read the object as many records."""
    typical: bool
    """Whether writers of tables produce this, and single records hardly ever look so."""


class Start(NamedTuple):
    """What the start of a document shows."""

    size: int
    values: list[Any]
    """The first few that would be records."""
    is_one_record: bool = False
    layout: Layout | None = None


def look(pieces: Iterable[bytes], keys: Sequence[str] = (), most: int = _SEEN_BYTES) -> Start:
    """The value under `keys`, judged by the first `most` bytes of the document."""
    start = bytearray()
    for piece in pieces:
        # The usual file is a long array, of which a little is enough.
        if (
            not start
            and piece.lstrip().startswith(b"[")
            and len((early := _judge(piece, keys, _ARRAY_BYTES)).values) > 1
        ):
            return early
        start += piece
        if len(start) > most:
            break
    return _judge(bytes(start), keys, most)


def _judge(data: bytes, keys: Sequence[str], most: int) -> Start:
    cut, size = len(data) > most, len(data)
    try:
        value, is_alone = _first_value(data[:most].decode(errors="replace").strip(), cut)
    except (ValueError, RecursionError):  # reading the file says what is wrong with it
        return Start(size, [])
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, list):
        whole = value[:-1] if cut else value
        return Start(size, whole[:SHAPES_SEEN], is_alone and len(value) == 1)
    if not isinstance(value, dict) or not is_alone:
        return Start(size, [value])
    return Start(size, [value], True, _layout(value, keys, cut, size >= LARGE_RECORD_BYTES))


def _first_value(text: str, cut: bool) -> tuple[Any, bool]:
    """As much of it as there is, and whether nothing follows it."""
    try:
        value, end = _DECODER.raw_decode(text)
    except ValueError:
        return from_json(text.encode(), allow_partial=cut), True
    return value, end == len(text)


def first_row(table: dict[str, Any], orient: str) -> Any:
    """Something with the keys of the table's first record."""
    if orient == "split":
        return dict.fromkeys(map(str, table["columns"])) if isinstance(table.get("columns"), list) else None
    return table if orient == "columns" else next(iter(table.values()), None)


def warnings(start: Start) -> list[str]:
    """What to say of a document that gives one record."""
    keep = "to keep it as one, set `orient: records`"
    if start.layout:
        many = f"to read those, set {spelt(start.layout.options)}"
        return [f"it is read as one record, and looks like many: {many}; {keep}"]
    if start.is_one_record and start.size >= LARGE_RECORD_BYTES:
        many = "if it holds many, name their key in `records`, or their layout in `orient`"
        return [f"it is read as one record of more than {in_bytes(LARGE_RECORD_BYTES)}: {many}; {keep}"]
    return []


def line_warnings(line: bytes) -> list[str]:
    """What to say of a JSON Lines file that has only this line. One small record is nothing unusual there."""
    start = look([line[: _SEEN_BYTES + 1]])
    if not start.is_one_record or not (start.size >= LARGE_RECORD_BYTES or (start.layout and start.layout.typical)):
        return []
    options = spelt({"format": "json"} | (start.layout.options if start.layout else {}))
    keep = "to keep it as one, set `format: json` and `orient: records`"
    return [f"it has one line, which is read as one record: if it holds many, set {options}; {keep}"]


def _layout(value: dict[str, Any], keys: Sequence[str], cut: bool, large: bool) -> Layout | None:
    under = {"records": ".".join(keys)} if keys else {}
    if value.keys() != {"data"} and (table := _table(value, cut)):
        return Layout(under | table.options, table.typical or large)
    weights = {key: len(json.dumps(member)) for key, member in value.items()}
    total = sum(weights.values())
    for key in sorted(value, key=lambda key: (key not in _ENVELOPES, -weights[key])):
        is_bulk = 2 * weights[key] > total
        if "." in key or not key or not (is_bulk or key in _ENVELOPES or (large and isinstance(value[key], list))):
            continue
        if (
            isinstance(value[key], dict)
            and len(keys) < _DEEPEST
            and (inner := _layout(value[key], [*keys, key], cut, large))
        ):
            return inner
        if isinstance(value[key], list) and _are_records(value[key], large or key in _ENVELOPES):
            return Layout({"records": ".".join([*keys, key])}, large or (is_bulk and key in _ENVELOPES))
    return None


def _are_records(elements: list[Any], expected: bool) -> bool:
    if not elements or not isinstance(elements[0], dict | str):
        return False
    if isinstance(elements[0], str):
        return expected or len(elements) > 1
    return expected or not {"role", "from"} & elements[0].keys()  # the turns of one conversation


def _table(value: dict[str, Any], cut: bool) -> Layout | None:
    members = list(value.values())
    if cut and len(members) > 1:  # the last is not whole
        members.pop()
    if isinstance(value.get("columns"), list) and value.keys() <= {"columns", "index", "data"} and len(value) > 1:
        return Layout({"orient": "split"}, True)
    kinds = set(map(type, members))
    if kinds == {dict} and all(members):
        return _table_of_objects(list(value), members)
    if len(members) > _MANY_KEYS and len(kinds) == 1:
        return Layout({"orient": "index"}, False)
    is_columns = kinds == {list} and len(set(map(len, members))) == 1 and len(members[0]) > 1
    if is_columns and not all(isinstance(member[0], dict) for member in members):
        return Layout({"orient": "columns"}, False)
    return None


def _table_of_objects(outer: list[str], members: list[dict[str, Any]]) -> Layout | None:
    """An object of objects is a table by column or by row."""
    inner = members[0].keys()
    is_full = all(member.keys() == inner for member in members)
    if is_full and all(map(str.isdigit, inner)):
        return Layout({"orient": "columns"}, True)
    if all(map(str.isdigit, outer)):
        return Layout({"orient": "index"}, True)
    if len(members) == 1 or any(inner.isdisjoint(member) for member in members):
        return None
    # A column's values have one type, and a table is usually longer than it is wide.
    uniform = all(len(set(map(type, member.values())) - {type(None)}) <= 1 for member in members)
    return Layout({"orient": "columns" if is_full and uniform and len(inner) >= len(members) else "index"}, False)
