"""JSON Lines: one object a line, in UTF-8, plain or compressed."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from itertools import pairwise, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records import arrays, features, json_text, media, schemas, values, varying
from shardwright.core.records.offsets import offsets_of
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard, Stretch
from shardwright.formats.shared import fields
from shardwright.formats.shared.codecs import BufferStream, Codec
from shardwright.formats.shared.shards import check_rows, merged, naming_damage, opened, overlap

if TYPE_CHECKING:
    from shardwright.recipe.sections import Output

_SUFFIXES = {"none": "", "gzip": ".gz", "zstd": ".zst"}
_MAGICS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
_BLOCK_BYTES = 1 << 20

_dump_line = partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)


class JsonLinesFormat(Format):
    name = "jsonl"
    options = ("compression",)
    layout = "always_folders"
    keeps_objects = True

    def __init__(self, output: "Output", largest_token: int | None = None) -> None:
        super().__init__(output, largest_token)
        # Readers pick the codec by the name, so a name that promises one decides it.
        named = next((codec for codec, end in _SUFFIXES.items() if end and self._named(end)), None)
        self.compression = self.choice("compression", list(_SUFFIXES)) or named or "none"
        if named and named != self.compression:
            raise RecipeError(f"output.filename says {named}, and output.compression {self.compression}")

    def _named(self, suffix: str) -> bool:
        return (self.output.filename or "").endswith(suffix)

    @property
    def filename(self) -> str:
        return "shard-{index:05d}.jsonl" + _SUFFIXES[self.compression]

    def encoders(self) -> dict[str, str]:
        codec = {"gzip": ["deflate"], "zstd": ["zstandard"]}.get(self.compression, [])
        return {"orjson": orjson.__version__} | {package: version(package) for package in codec}

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        advice = "turn it into text, numbers or lists in a step, or write parquet"
        schema = pa.schema(map(features.media_typed, schema))
        fields.refuse_unless(_stores, _with_urls(schema), self.name, advice)
        return schema

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        text = map(_lines, tables)
        if self.compression == "gzip":
            sink.writelines(_gzip(text))
        elif self.compression == "zstd":  # as one frame: some readers stop in silence after the first
            sink.writelines(Codec("zstd", 3).compress(text))
        else:
            sink.writelines(text)
        return Encoded()

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        stretches, row, offset = [], 0, 0
        with _open(shard, 0) as (stream, compressed):
            for block in _whole_lines(stream):
                rows = block.count(b"\n")
                stretches.append(Stretch(row, row + rows, len(block), {"row": row, "offset": offset}))
                row, offset = row + rows, offset + len(block)
        check_rows(shard, row)
        return [Stretch(0, row, offset)] if compressed else merged(stretches, size)

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        row = shard.details.get("row", 0)
        with _open(shard, shard.details.get("offset", 0)) as (stream, _):
            for block in _whole_lines(stream):
                rows = block.count(b"\n")
                if wanted := overlap(row, rows, start, stop):
                    yield _table(block.split(b"\n")[wanted], shard.schema)
                row += rows
                # The last row reads on to the end, where a compressed stream has its checksum.
                if stop is not None and row >= stop and row != shard.rows:
                    return
        check_rows(shard, row)


def _stores(arrow_type: pa.DataType) -> bool:
    if pa.types.is_struct(arrow_type):
        return not (arrays.array_kind(arrow_type) or arrays.is_tuple(arrow_type))
    simple = (pa.null(), pa.bool_(), pa.string(), pa.large_string())
    return arrays.is_number(arrow_type) or arrow_type in simple or arrays.is_list(arrow_type)


def _with_urls(schema: pa.Schema) -> pa.Schema:
    """Media is stored as data URLs, as chat APIs and browsers take it."""
    return pa.schema(
        each.with_type(arrays.retyped(each.type, media.is_media, lambda _: pa.string())) for each in schema
    )


def _to_urls(column: pa.Array, *_: Any) -> pa.Array:
    return pa.array([each and each.to_data_url() for each in media.unpack(column)], pa.large_string())


def _from_urls(urls: pa.Array, arrow_type: pa.DataType, _: str) -> pa.Array:
    return media.of_contents(
        pa.array([url and media.of_data_url(url) for url in urls.to_pylist()], pa.binary()), arrow_type
    )


def _lines(table: pa.Table) -> bytes:
    names = table.column_names
    columns = [_json_values(arrays.single(table[name]), name) for name in names]
    records = map(dict, map(zip, repeat(names), zip(*columns, strict=True)))
    # Each result is let go at once: orjson's are allocated far larger than a short line.
    text = io.BytesIO()
    text.writelines(map(_dump_line, records))
    return text.getvalue()


def _json_values(column: pa.Array, name: str) -> list[Any]:
    _refuse_nonfinite(column, name)
    column = arrays.rebuilt(column, column.type, name, media.is_media, _to_urls)
    if json_text.is_within(column.type):
        return [orjson.Fragment(json_text.dump(value)) for value in values.to_values(column)]
    if arrays.is_list(column.type) and pa.types.is_integer(column.type.value_type) and not column.null_count:
        numbers, lengths = arrays.list_parts(column)
        if not numbers.null_count:  # tokens: orjson reads numpy's memory, with no object for each number
            flat = arrays.to_numpy(numbers)
            return [flat[start:stop] for start, stop in pairwise(offsets_of(lengths).tolist())]
    return column.to_pylist()


def _refuse_nonfinite(column: pa.Array, path: str) -> None:
    if arrays.is_list(column.type):
        _refuse_nonfinite(column.flatten(), f"{path}[]")
    elif pa.types.is_struct(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            _refuse_nonfinite(child, f"{path}.{field.name}")
    elif pa.types.is_floating(column.type):
        numbers = arrays.to_numpy(column.drop_null() if column.null_count else column)
        if not np.isfinite(numbers).all():
            raise DataError(
                f"field {path!r} holds NaN or infinity, which JSON has no word for: "
                "add a `drop_nonfinite` step, or write parquet"
            )


def _gzip(text: Iterable[bytes]) -> Iterator[bytes]:
    """One gzip member for each block. libdeflate, unlike the system's zlib, is the same everywhere."""
    import deflate

    return (bytes(deflate.gzip_compress(block, 3)) for block in BufferStream(text).blocks(_BLOCK_BYTES))


@contextmanager
def _open(shard: Shard, offset: int) -> Iterator[tuple[pa.NativeFile, bool]]:
    """The text from `offset` on, and whether it is stored compressed."""
    with naming_damage(shard.location, "JSON Lines"), opened(shard.location) as stream:
        codec = None if offset else _MAGICS.get(stream.read(2))
        stream.seek(offset)
        yield (pa.CompressedInputStream(stream, codec) if codec else stream), bool(codec)


def _whole_lines(stream: pa.NativeFile) -> Iterator[bytes]:
    pending: list[bytes] = []
    while block := stream.read(_BLOCK_BYTES):
        if end := block.rfind(b"\n") + 1:
            yield b"".join([*pending, block[:end]])
            pending = []
        pending.append(block[end:])
    if any(pending):
        raise ValueError("its last line is cut off")


def _table(lines: list[bytes], schema: pa.Schema | None) -> pa.Table:
    if schema is None or not any(arrays.holds(each.type, media.is_media) for each in schema):
        return _parse(lines, schema)
    parsed = map(arrays.single, _parse(lines, _with_urls(schema)).columns)
    columns = [
        arrays.rebuilt(column, each.type, "", media.is_media, _from_urls)
        for column, each in zip(parsed, schema, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _parse(lines: list[bytes], schema: pa.Schema | None) -> pa.Table:
    if schema is not None and any(json_text.is_within(field.type) for field in schema):
        return schemas.conform(values.to_table(list(map(json.loads, lines)), schema), schema)
    records = list(map(orjson.loads, lines))
    if schema is None:
        return varying.to_table(records)
    return pa.Table.from_arrays(pa.array(records, pa.struct(schema)).flatten(), schema=schema)
