"""Which fields go into which member of a sample, and how each member is encoded."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.frozen import frozen
from shardwright.core.records import arrays, media, values
from shardwright.core.storage.names import MEDIA_SUFFIXES
from shardwright.formats.shared import cells, ndarrays, npz, plain, samples
from shardwright.formats.shared.cells import Cells, Mask
from shardwright.formats.shared.ndarrays import Flat
from shardwright.formats.webdataset import media_members

MAX_NAME_BYTES = 48
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]*(\.[a-z0-9_-]+)*")
_DECODED = (*samples.TEXT_SUFFIXES, *samples.INTEGER_SUFFIXES)
_MEMBER_NAMES = ("txt", "cls", "json", "npy", "npz")
"""A field with such a suffix is surely meant as that member."""

FieldPath = tuple[str, ...]
"""A field, or one nested in it."""

Encoding = Literal["bytes", "text", "integer", "json", "npy", "npz", "media"]


@frozen
class MemberRule:
    name: str
    encoding: Encoding
    fields: Mapping[FieldPath, pa.DataType]
    by_name: bool = False
    """It holds a mapping from its fields' names to their values, and not one field's value."""

    @property
    def name_bytes(self) -> int:
        """How long its name may be in a sample."""
        return len(self.name) + (media_members.ADDED_BYTES if self.encoding == "media" else 0)

    def is_named(self, found: str) -> bool:
        if self.encoding == "media":
            return media_members.is_named(self.name, found, *self.fields.values())
        return found == self.name

    def encode(self, table: pa.Table) -> Iterator[tuple[Any, list[Cells], Mask]]:
        """Its name, or one for each sample; its bytes in each sample; and which samples have it, as a null does not."""
        column = self._column(table)
        if self.encoding == "media":
            yield from media_members.encode(self.name, column, self._field)
        else:
            present = ~arrays.nulls_of(column)
            yield self.name.encode(), self._cells(column, present), present

    def _cells(self, column: pa.Array, present: Mask) -> list[Cells]:
        if self.encoding == "npz":
            return [_npz(column, present, "" if self.by_name else f"{self._field}.")]
        if self.encoding == "npy":
            return _npy(column, self._field)
        if self.encoding == "json":
            return [cells.of_values(plain.json_texts(column))]
        return [cells.of_column(column.cast(pa.string()) if self.encoding == "integer" else column)]

    def decode(self, found_samples: Sequence[Mapping[str, bytes]]) -> dict[FieldPath, pa.Array]:
        """The reverse of `encode`, but for the widths of numbers, which the caller restores."""
        if self.encoding == "media":
            return {path: media_members.decode(self.name, found_samples, each) for path, each in self.fields.items()}
        stored = [sample.get(self.name) for sample in found_samples]
        load: Any = {"bytes": bytes, "text": bytes.decode, "integer": int, "json": json.loads}.get(self.encoding)
        load = load or (npz.load_npy if self.encoding == "npy" else npz.load_npz)
        loaded = [None if data is None else load(data) for data in stored]
        columns = {}
        for path, arrow_type in self.fields.items():
            name = ".".join(path)
            found = [each[name] if each and name in each else None for each in loaded] if self.by_name else loaded
            as_arrays = self.encoding in ("npy", "npz")
            columns[path] = (
                _restored(found, arrow_type, name) if as_arrays else values.to_array(found, name, arrow_type)
            )
        return columns

    @property
    def _field(self) -> str:
        return ".".join(next(iter(self.fields)))

    def _column(self, table: pa.Table) -> pa.Array:
        columns = [column_at(table, path) for path in self.fields]
        if not self.by_name:
            return columns[0]
        return arrays.struct_array(columns, [".".join(path) for path in self.fields], np.zeros(len(table), np.bool_))


def check(option: Mapping[str, Any]) -> None:
    """Check `output.members` as far as that is possible without the data."""
    if not option:
        raise RecipeError("output.members: name at least one member, or leave the option out")
    for name, given in option.items():
        if not _NAME.fullmatch(name) or len(name) > MAX_NAME_BYTES:
            raise RecipeError(
                f"output.members: {name!r} cannot name a member: use at most {MAX_NAME_BYTES} lower-case "
                "letters, digits, `-` and `_`, with dots between words, as in input.npz"
            )
        names = given if isinstance(given, list | tuple) else [given]
        if not names or not all(isinstance(each, str) for each in names):
            raise RecipeError(f"output.members.{name}: expected a field's name, or a list of them")
        if len(names) > 1 and _suffix(name) not in ("npz", *samples.JSON_SUFFIXES):
            raise RecipeError(f"output.members.{name}: only a .json or .npz member holds several fields")


def plan(option: Mapping[str, Any] | None, schema: pa.Schema, key: FieldPath) -> list[MemberRule]:
    """Raises `DataError` for a field that its member cannot hold."""
    if option is None:
        return _default_members(schema, key)
    return [_member(name, given, schema) for name, given in option.items()]


def find_field(schema: pa.Schema, name: str, option: str) -> tuple[FieldPath, pa.DataType]:
    """The field with this name, or else with this dotted path."""
    known = {".".join(path): (path, each) for path, each in _paths(schema) if len(path) > 1}
    known |= {field.name: ((field.name,), field.type) for field in schema}
    if name not in known:
        raise DataError(f"{option}: the records have no field {name!r}: {suggest(name, known)}")
    return known[name]


def column_at(table: pa.Table, path: FieldPath) -> pa.Array:
    column = arrays.single(table[path[0]])
    for depth, name in enumerate(path[1:], 1):
        plain.refuse_nulls("webdataset", ".".join(path[:depth]), column)
        column = column.field(name)
    return column


def _paths(fields: Any, parent: FieldPath = ()) -> Iterator[tuple[FieldPath, pa.DataType]]:
    for field in fields:
        yield (*parent, field.name), field.type
        if plain.is_record(field.type) or media.is_media(field.type):
            yield from _paths(field.type, (*parent, field.name))


def _suffix(name: str) -> str:
    return name.rpartition(".")[2]


def _is_array(arrow_type: pa.DataType) -> bool:
    kind = ndarrays.kind_of(arrow_type)
    return kind is not None and kind.dtype != "bfloat16"  # which numpy lacks


def _encoding(suffix: str, arrow_type: pa.DataType) -> Encoding | None:
    """How a member with this suffix holds one value of this type, if it can."""
    if plain.is_bytes(arrow_type) or pa.types.is_null(arrow_type):
        return "bytes"
    if media_members.holds(arrow_type):
        return None if suffix in (*_DECODED, *_MEMBER_NAMES) else "media"
    if suffix in samples.JSON_SUFFIXES:
        return "json" if plain.is_json(arrow_type) else None
    if suffix == "npy":
        return "npy" if _is_array(arrow_type) else None
    if suffix == "npz":
        return "npz" if plain.is_record(arrow_type) and all(_is_array(each.type) for each in arrow_type) else None
    if pa.types.is_integer(arrow_type) and suffix in _DECODED:
        return "integer"
    unsuited = (*samples.INTEGER_SUFFIXES, *samples.PICKLE_SUFFIXES, "pth", "gz")
    return "text" if plain.is_text(arrow_type) and suffix not in unsuited else None


def _member(name: str, given: str | Sequence[str], schema: pa.Schema) -> MemberRule:
    listed = [given] if isinstance(given, str) else given
    fields, suffix = dict(find_field(schema, each, f"output.members.{name}") for each in listed), _suffix(name)
    encoding = _encoding(suffix, next(iter(fields.values()))) if len(fields) == 1 else None
    as_json = suffix in samples.JSON_SUFFIXES
    if encoding and not (as_json and given is listed and not plain.is_bytes(next(iter(fields.values())))):
        return MemberRule(name, encoding, fields)
    for path, arrow_type in fields.items():
        if not (plain.is_json(arrow_type) if as_json else suffix == "npz" and _is_array(arrow_type)):
            raise plain.refusal(f"the member {name}", ".".join(path), arrow_type)
    return MemberRule(name, "json" if as_json else "npz", fields, by_name=True)


def _default_members(schema: pa.Schema, key: FieldPath) -> list[MemberRule]:
    """Bytes, media and arrays get a member each, as do fields named like one; all others share `json`."""
    members: list[MemberRule] = []
    shared: dict[FieldPath, pa.DataType] = {}

    def add(wanted: str, encoding: Encoding, fields: dict[FieldPath, pa.DataType], by_name: bool = False) -> None:
        words = re.findall(r"[a-z0-9_-]+", wanted.lower()[-(MAX_NAME_BYTES - 8) :])
        name = base = ".".join(words).lstrip("_-.") or "bin"
        if encoding == "bytes" and _suffix(name) in _DECODED and _suffix(name) not in _MEMBER_NAMES:
            # Such as an `id` of 16 bytes, which readers would try to parse.
            name = base = f"{name}.bin"
        if encoding == "media" and f".{_suffix(name)}" not in MEDIA_SUFFIXES:
            name = base = f"{name}.{media_members.ANY_SUFFIX}"
        rule, number = MemberRule(name, encoding, fields, by_name), 1
        while any(rule.is_named(each.name) or each.is_named(rule.name) or each.name == rule.name for each in members):
            number += 1
            rule = replace(rule, name=f"{number}.{base}")
        members.append(rule)

    def place(field: pa.Field, path: FieldPath) -> None:
        name, own = ".".join(path), {path: field.type}
        suffix = _suffix(name) if _suffix(name) in _MEMBER_NAMES else None
        is_array_feature = b'"Array' in (field.metadata or {}).get(arrays.FEATURE, b"")
        if plain.is_bytes(field.type):
            add(name, "bytes", own)
        elif media_members.holds(field.type):
            add(name, "media", own)
        elif suffix and not pa.types.is_null(field.type) and (encoding := _encoding(suffix, field.type)):
            add(name, encoding, own)
        elif _is_array(field.type) and (is_array_feature or arrays.array_kind(field.type)):
            add(f"{name}.npy", "npy", own)
        elif plain.is_json(field.type):
            shared.update(own)
        elif plain.is_record(field.type):
            for child in field.type:
                place(child, (*path, child.name))
        else:
            raise plain.refusal("webdataset", name, field.type)

    for field in schema:
        if not (field.name,) == key == (samples.KEY,):
            place(field, (field.name,))
    if len({".".join(path) for path in shared}) < len(shared):
        raise DataError("a field's name is also the dotted path of a nested field: rename it")
    if shared or not members:
        add("fields.json" if any(each.name == "json" for each in members) else "json", "json", shared, by_name=True)
    return members


def _npy(column: pa.Array, field: str) -> list[Cells]:
    """The parts of each row's `.npy` file; empty for a null."""
    present = ~arrays.nulls_of(column)
    parts = npz.npy_cells(Flat.of_column(column if present.all() else column.drop_null(), field))
    return [cells.merge(part, present.astype(np.int64)) for part in parts]


def _npz(records: pa.Array, present: Mask, prefix: str) -> Cells:
    names = records.type.names
    files = [
        zip(*map(cells.buffers, _npy(column, prefix + name)), strict=True)
        for name, column in zip(names, records.flatten(), strict=True)
    ]
    archives = []
    for wanted, *row in zip(present.tolist(), *files, strict=True):
        joined = map(b"".join, row)
        archives.append(
            npz.npz((name, data) for name, data in zip(names, joined, strict=True) if data) if wanted else b""
        )
    return cells.of_values(archives)


def _restored(found: Sequence[Any], target: pa.DataType, field: str) -> pa.Array:
    """numpy arrays, or mappings of them, as the lists, tensors or numbers that they were."""
    missing = np.array([each is None for each in found])
    if plain.is_record(target):
        children = [_restored([(each or {}).get(child.name) for each in found], child.type, field) for child in target]
        return arrays.struct_array(children, target.names, missing)
    if missing.all():
        return pa.nulls(len(found))
    column = Flat.of_column(values.to_array([each for each in found if each is not None], field), field).column(target)
    if not missing.any():
        return column
    places = arrays.struct_array([arrays.from_numpy(np.cumsum(~missing) - 1)], ["place"], missing).flatten()[0]
    return column.take(places)
