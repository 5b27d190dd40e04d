"""LitData: chunks of rows behind a table of offsets, listed in `index.json`."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.manifest import ChunkEntry
from shardwright.core.records import arrays, values
from shardwright.core.records.arrays import BARE, TOKENS, ArrayKind
from shardwright.core.storage import Location
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard, Stretch
from shardwright.formats.litdata import layouts
from shardwright.formats.litdata.rows import Tree, headerless_kind, headerless_serializer
from shardwright.formats.shared import blobs, codecs, plain, rowfile
from shardwright.formats.shared.cells import Cells, Spans
from shardwright.formats.shared.fields import refuse_no_fields
from shardwright.formats.shared.ndarrays import Flat, kind_of
from shardwright.formats.shared.shards import naming_damage

if TYPE_CHECKING:
    from shardwright.recipe.sections import Output

INDEX = "index.json"
_ROWS, _TOKENS = "PyTreeLoader", "TokensLoader"
_OWN_DTYPE = "auto"
"""Tokens keep the type that they have, and tensors stay tensors."""


class LitData(Format):
    name = "litdata"
    options = ("compression", "dtype")
    stores_pixels = True

    def __init__(self, output: "Output", largest_token: int | None = None) -> None:
        super().__init__(output, largest_token)
        self.codec = codecs.Codec.parse(output.compression, ["zstd"])
        self.dtype = _OWN_DTYPE if output.dtype == _OWN_DTYPE else plain.token_dtype(output.dtype, largest_token)
        if self.codec and self.dtype:
            raise RecipeError(
                "output.compression cannot go with output.dtype: litdata's TokensLoader reads compressed "
                "chunks only by replacing them with their content"
            )

    @property
    def filename(self) -> str:
        return "chunk-{index:05d}.bin"

    def encoders(self) -> dict[str, str]:
        return {"orjson": orjson.__version__, "pyarrow": pa.__version__} | (self.codec.encoders() if self.codec else {})

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        if self.dtype:
            return pa.schema([_token_field(schema, self.dtype)])
        refuse_no_fields(schema, self.name)
        _tree(schema)
        return schema

    def warnings(self, schema: pa.Schema) -> list[str]:
        return plain.about_undeclared_media(self.name, schema)

    def check(self, chunk: ChunkSpec, schema: pa.Schema) -> None:
        if self.dtype:
            chunk = replace(chunk, size=(chunk.tokens or 0) * _token_kind(schema).stored_dtype.itemsize)
        rowfile.check_plan(chunk)

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        if self.dtype:
            size = _write_rows(sink, (self._token_rows(arrays.single(table[TOKENS])) for table in tables))
            return Encoded({"dim": size // _token_kind(schema).stored_dtype.itemsize})
        tree = _tree(schema)
        if tree is None:
            layouts.write_footer(sink, tables, schema, chunk.rows, self.codec)
        elif self.codec:
            layouts.write_frames(sink, map(tree.encode, tables), self.codec)
        else:
            _write_rows(sink, map(tree.encode, tables))
        return Encoded()

    def _token_rows(self, lists: pa.Array) -> list[Cells]:
        plain.refuse_nulls(self.name, TOKENS, lists)
        flat = Flat.of_column(lists, TOKENS)
        if (flat.ranks != 1).any():
            raise DataError(f"field {TOKENS!r} holds arrays that are not flat, and TokensLoader reads only flat ones")
        return [flat.data_cells()]

    def index(self, folders: Mapping[str, Sequence[ChunkEntry]], schema: pa.Schema) -> dict[str, bytes]:
        files = {}
        for folder, chunks in folders.items():
            index: dict[str, Any] = {"chunks": [_listing(chunk, folder) for chunk in chunks]}
            index["config"] = self._config(schema) | {"chunk_size": max((chunk.rows for chunk in chunks), default=0)}
            # Readers cache a remote dataset under this value, so it follows the content and not the clock.
            index["updated_at"] = digests.of_json(index, [chunk.sha256 for chunk in chunks])
            files[posixpath.join(folder, INDEX)] = json.dumps(index, sort_keys=True).encode()
        return files

    def _config(self, schema: pa.Schema) -> dict[str, Any]:
        config: dict[str, Any] = {"chunk_bytes": None, "compression": None, "encryption": None, "item_loader": _ROWS}
        tree = Tree(headerless_serializer(_token_kind(schema))) if self.dtype else _tree(schema)
        if self.dtype:
            config["item_loader"] = _TOKENS
        elif self.codec and tree is None:
            config["ipc_compression"] = self.codec.name
        elif self.codec:
            config |= {"compression": self.codec.name, "compression_level": "batch"}
        # The reader takes a footer's rows as they are, and only needs some tree to set itself up.
        tree = tree or Tree.of_schema(pa.schema((name, pa.null()) for name in schema.names))
        return config | {"data_format": tree.data_format(), "data_spec": tree.data_spec()}

    @classmethod
    def find(cls, folder: Location, names: Sequence[str]) -> list[Shard] | None:
        index = blobs.read_index(folder / INDEX, "chunks") if INDEX in names else None
        if index is None or not isinstance(index["chunks"], list) or "config" not in index:
            return None
        with naming_damage(folder / INDEX, "LitData index"):
            if not index["chunks"]:
                return []
            config = index["config"]
            if config.get("item_loader") == "ParquetLoader":  # an index of plain Parquet files
                return None
            if config.get("encryption") or config.get("item_loader", _ROWS) not in (_ROWS, _TOKENS):
                cause = "is encrypted" if config.get("encryption") else f"needs litdata's {config['item_loader']}"
                raise DataError(f"the dataset {cause}, and cannot be read")
            return [_foreign_shard(folder, names, chunk, config) for chunk in index["chunks"]]

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        return rowfile.in_one_piece(shard) or super().divide(shard, size)

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        with rowfile.opened(shard, "LitData") as file:
            for table in _tables(shard, file, start, stop):
                yield blobs.as_stored(table, shard)


def _tree(schema: pa.Schema) -> Tree | None:
    """The tree of a row, or None for records that need an Arrow footer.

    Rows come first, because litdata misses a footer when it fetches one remote row, or rows are large.
    """
    try:
        return Tree.of_schema(schema)
    except DataError:
        if schema.names == [BARE] or any(arrays.holds(field.type, values.needs_decoding) for field in schema):
            raise
        return None


def _token_field(schema: pa.Schema, dtype: str) -> pa.Field:
    checked = plain.token_field(schema, "int64" if dtype == _OWN_DTYPE else dtype)
    return schema.field(TOKENS) if dtype == _OWN_DTYPE else checked


def _token_kind(schema: pa.Schema) -> ArrayKind:
    kind = kind_of(schema[0].type)
    assert kind is not None
    return kind


def _write_rows(sink: Sink, blocks: Iterable[Sequence[Cells]]) -> int:
    with rowfile.measured(blocks) as (sizes, pieces):
        sink.write(rowfile.header(sizes))
        sink.writelines(pieces)
    return int(sizes.sum())


def _listing(chunk: ChunkEntry, folder: str) -> dict[str, Any]:
    return {
        "filename": posixpath.relpath(chunk.file, folder or "."),
        "chunk_size": chunk.rows,
        "chunk_bytes": chunk.file_bytes,
        "dim": (chunk.details or {}).get("dim"),
    }


def _foreign_shard(folder: Location, names: Sequence[str], chunk: dict[str, Any], config: dict[str, Any]) -> Shard:
    name, compression = chunk["filename"], config.get("compression")
    details = {"data_format": config["data_format"], "data_spec": config["data_spec"]}
    # Indexes from before `item_loader` existed tell tokens by their one leaf and their `dim`.
    if config.get("item_loader", _TOKENS if chunk.get("dim") and len(config["data_format"]) == 1 else _ROWS) == _TOKENS:
        details["dim"] = chunk["dim"]
    granularity = config.get("compression_level") or "chunk"
    if compression and granularity == "sample":
        details["compressed_rows"] = True
    elif compression and granularity == "chunk":
        # litdata's own reader replaces such a chunk with its content, under this name.
        inflated = name.replace(f".{compression}", "")
        if name not in names and inflated in names:
            name = inflated
        elif name != inflated:
            details |= {"compression": compression, "bytes": rowfile.checked_size(chunk["chunk_bytes"])}
    return Shard(blobs.listed_file(folder, name), int(chunk["chunk_size"]), details)


def _tables(shard: Shard, file: Location, start: int, stop: int | None) -> Iterator[pa.Table]:
    if "dim" in shard.details:
        yield from (_tokens(shard, rows) for rows in rowfile.read(shard, file, start, stop))
        return
    tree: Tree | None
    if shard.schema is None:
        tree = Tree.of_config(shard.details["data_spec"], shard.details["data_format"])
    else:
        tree = _tree(shard.schema)
    if (tree is None or shard.schema is None) and (footer := layouts.footer_range(file)):
        yield from layouts.read_footer(shard, file, footer, start, stop)
        return
    if tree is None:
        raise ValueError("it does not end with its Arrow footer")
    if layouts.has_frames(file):
        blocks = layouts.read_frames(shard, start, stop)
    else:
        blocks = rowfile.read(shard, file, start, stop)
    if shard.details.get("compressed_rows"):
        blocks = map(layouts.inflate_each, blocks)
    yield from (tree.decode(rows, shard.allow_pickle) for rows in blocks)


def _tokens(shard: Shard, rows: Spans) -> pa.Table:
    if shard.schema is not None:
        flat = Flat.of_spans(_token_kind(shard.schema), rows)
        return pa.Table.from_arrays([flat.column(shard.schema[0].type)], [TOKENS])
    tokens, lengths = rows.runs(headerless_kind(shard.details["data_format"][0]).dtype)
    return pa.Table.from_arrays([arrays.list_array(arrays.from_numpy(tokens), lengths)], [TOKENS])
