"""MDS, the format of mosaicml-streaming: shards of rows behind a table of offsets, listed in `index.json`."""

import hashlib
import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import pyarrow as pa
import xxhash

from shardwright.core.manifest import ChunkEntry
from shardwright.core.records import arrays, features
from shardwright.core.storage import Location
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard, Stretch
from shardwright.formats.mds import column_encodings
from shardwright.formats.shared import blobs, cells, codecs, plain, rowfile
from shardwright.formats.shared.cells import Cells, Spans
from shardwright.formats.shared.fields import refuse_no_fields
from shardwright.formats.shared.shards import naming_damage
from shardwright.formats.shared.spool import spooled

if TYPE_CHECKING:
    from shardwright.recipe.sections import Output

INDEX = "index.json"
_VERSION = 2
_CODEC_NAMES = {"zstd": "zstd", "gzip": "gz", "bz2": "bz2"}


class Mds(Format):
    name = "mds"
    options = ("compression", "dtype")

    def __init__(self, output: "Output", largest_token: int | None = None) -> None:
        super().__init__(output, largest_token)
        self.codec = codecs.Codec.parse(output.compression, list(_CODEC_NAMES))
        self.compression = _CODEC_NAMES[self.codec.name] if self.codec else None
        self.dtype = plain.token_dtype(output.dtype, largest_token)

    @property
    def filename(self) -> str:
        # Readers keep downloaded shards by name.
        return "shard.{index:05d}.{digest}.mds" + (f".{self.compression}" if self.compression else "")

    def encoders(self) -> dict[str, str]:
        return {"orjson": orjson.__version__} | (self.codec.encoders() if self.codec else {})

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        refuse_no_fields(schema, self.name)
        schema = pa.schema(map(features.media_typed, schema))
        if self.dtype:
            tokens = plain.token_field(schema, self.dtype)
            schema = schema.set(schema.get_field_index(tokens.name), tokens)
        self._encodings(schema, set())
        return schema

    def check(self, chunk: ChunkSpec, schema: pa.Schema) -> None:
        rowfile.check_plan(chunk)

    def _encodings(self, schema: pa.Schema, with_nulls: set[str]) -> dict[str, str]:
        encodings = {field.name: column_encodings.encoding_of(field, field.name in with_nulls) for field in schema}
        if self.dtype:
            encodings[arrays.TOKENS] = f"ndarray:{self.dtype}"
        return dict(sorted(encodings.items()))

    def _settings(self, encodings: Mapping[str, str]) -> dict[str, Any]:
        """What a shard says of itself, both in its own header and in the index."""
        return {
            "version": _VERSION,
            "format": self.name,
            "compression": self.compression,
            "hashes": ["sha256"],
            "size_limit": None,
            "column_names": list(encodings),
            "column_encodings": list(encodings.values()),
            "column_sizes": [column_encodings.fixed_size(encoding) for encoding in encodings.values()],
        }

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        with_nulls: set[str] = set()

        def noted(table: pa.Table) -> pa.Table:
            with_nulls.update(name for name in schema.names if table[name].null_count)
            return table

        with spooled(map(noted, tables)) as again:
            encodings = self._encodings(schema, with_nulls)
            settings = json.dumps(self._settings(encodings), sort_keys=True).encode()
            with rowfile.measured(_rows(table, encodings) for table in again) as (sizes, rows):
                head = rowfile.header(sizes, len(settings)) + settings
                details = self._store(sink, chain([head], rows), len(head) + int(sizes.sum()))
        return Encoded({"encodings": list(encodings.values())} | details)

    def _store(self, sink: Sink, pieces: Iterable[Any], size: int) -> dict[str, Any]:
        if self.codec is None:
            sink.writelines(pieces)
            return {}
        hasher = hashlib.sha256()

        def hashed() -> Iterator[Any]:
            for piece in pieces:
                hasher.update(piece)
                yield piece

        sink.writelines(self.codec.compress(hashed(), size))
        return {"compression": self.compression, "bytes": size, "raw_sha256": hasher.hexdigest()}

    def index(self, folders: Mapping[str, Sequence[ChunkEntry]], schema: pa.Schema) -> dict[str, bytes]:
        return {
            posixpath.join(folder, INDEX): json.dumps(
                {"version": _VERSION, "shards": [self._listing(chunk, folder, schema) for chunk in chunks]},
                sort_keys=True,
            ).encode()
            for folder, chunks in folders.items()
        }

    def _listing(self, chunk: ChunkEntry, folder: str, schema: pa.Schema) -> dict[str, Any]:
        details, name = chunk.details or {}, posixpath.relpath(chunk.file, folder or ".")
        listing = self._settings(dict(zip(sorted(schema.names), details["encodings"], strict=True)))
        files = {"raw_data": _file(name, chunk.file_bytes, chunk.sha256), "zip_data": None}
        if self.compression:
            suffix = f".{self.compression}"
            raw_name = name.removesuffix(suffix) if name.endswith(suffix) else f"{name}.raw"
            files = {
                "raw_data": _file(raw_name, details["bytes"], details["raw_sha256"]),
                "zip_data": files["raw_data"],
            }
        return listing | files | {"samples": chunk.rows}

    @classmethod
    def find(cls, folder: Location, names: Sequence[str]) -> list[Shard] | None:
        index = blobs.read_index(folder / INDEX, "shards") if INDEX in names else None
        if index is None or index.get("version") != _VERSION:
            return None
        with naming_damage(folder / INDEX, "MDS index"):
            if any(listing["format"] != cls.name for listing in index["shards"]):
                return None  # the library's JSON and CSV shards, which are ordinary files
            return [_foreign_shard(folder, listing) for listing in index["shards"]]

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        with naming_damage(shard.location, "MDS"):
            _check_hash(shard.location, shard.details.get("hashes", {}))
        return rowfile.in_one_piece(shard) or super().divide(shard, size)

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        with rowfile.opened(shard, "MDS") as file:
            for rows in rowfile.read(shard, file, start, stop):
                yield blobs.as_stored(_table(rows, shard), shard)


def _rows(table: pa.Table, encodings: Mapping[str, str]) -> list[Cells]:
    """A row is one uint32 size for each value whose encoding fixes none, then the values."""
    columns = {
        name: column_encodings.encode(arrays.single(table[name]), each, name) for name, each in encodings.items()
    }
    sizes = [
        cells.total_sizes(columns[name]) for name, each in encodings.items() if not column_encodings.fixed_size(each)
    ]
    head = [cells.of_numbers(np.stack(sizes, axis=1), "<u4")] if sizes else []
    return [*head, *chain.from_iterable(columns.values())]


def _table(rows: Spans, shard: Shard) -> pa.Table:
    encodings, types = shard.details["encodings"], {field.name: field.type for field in shard.schema or ()}
    names = shard.details.get("names") or sorted(types)
    fixed = shard.details.get("sizes") or map(column_encodings.fixed_size, encodings)
    sizes = [size or rows.take_sizes() for size in fixed]
    columns = [
        column_encodings.decode(rows.take(size), encoding, name, types.get(name), shard.allow_pickle)
        for name, encoding, size in zip(names, encodings, sizes, strict=True)
    ]
    rows.finish()
    return pa.Table.from_arrays(columns, names)


def _file(name: str, size: int, sha256: str) -> dict[str, Any]:
    return {"basename": name, "bytes": size, "hashes": {"sha256": sha256}}


def _foreign_shard(folder: Location, listing: dict[str, Any]) -> Shard:
    details = {key: listing[f"column_{key}"] for key in ("names", "encodings", "sizes")}
    stored, packed = listing["raw_data"], listing.get("zip_data")
    # The library's own reader replaces a compressed shard with its content.
    if packed and not (
        blobs.listed_file(folder, stored["basename"]).is_file()
        and not blobs.listed_file(folder, packed["basename"]).is_file()
    ):
        details |= {"compression": listing["compression"], "bytes": rowfile.checked_size(stored["bytes"])}
        stored = packed
    details["hashes"] = stored.get("hashes") or {}
    return Shard(blobs.listed_file(folder, stored["basename"]), int(listing["samples"]), details)


def _check_hash(file: Location, hashes: Mapping[str, str]) -> None:
    for name, expected in hashes.items():
        if algorithm := getattr(xxhash if name.startswith("xxh") else hashlib, name, None):
            hasher = algorithm()
            for block in file.blocks():
                hasher.update(block)
            if hasher.hexdigest() != expected:
                raise ValueError(f"its {name} checksum is not the one in its index")
            return
