"""Parquet files, one row group for each batch."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import orjson
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.manifest import ChunkEntry
from shardwright.core.records import arrays, features, values
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard, Stretch
from shardwright.formats.shared import fields, nested
from shardwright.formats.shared.shards import check_rows, merged, naming_damage, opened, overlap

# Every format is imported to look for its index, so Parquet's library waits until it is needed.
if TYPE_CHECKING:
    import pyarrow.parquet as pq

    from shardwright.recipe.sections import Output

_LEVELS = {"zstd": 1, "gzip": 6, "snappy": None, "none": None}


class ParquetFormat(Format):
    name = "parquet"
    options = ("compression", "arrays")
    layout = "always_folders"
    batch_bytes = 16 << 20

    def __init__(self, output: "Output", largest_token: int | None = None) -> None:
        super().__init__(output, largest_token)
        self.compression = self.choice("compression", list(_LEVELS)) or "zstd"

    @property
    def filename(self) -> str:
        return "shard-{index:05d}.parquet"

    def encoders(self) -> dict[str, str]:
        # Snappy picks its hash function by the processor that it was compiled for.
        snappy = {"snappy": platform.machine()} if self.compression == "snappy" else {}
        return {"pyarrow": pa.__version__} | snappy

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        for path, arrow_type in fields.walk(schema):
            if arrow_type == pa.struct([]):
                raise DataError(f"field {path!r} holds only empty objects, which no column can: {values.as_any(path)}")
        fields.refuse_unless(_stores, schema, self.name, "change it in a step, or leave it out with `select`")
        return schema

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        import pyarrow.parquet as pq

        ranks: nested.Ranks = {}
        groups: Iterator[tuple[pa.Table, nested.Shapes]] = ((table, {}) for table in tables)
        if self.output.arrays == "lists":
            schema, groups = nested.nest_all(tables, schema, ranks)
        has_features = any(features.of_field(each) or features.has_own_type(each) for each in schema)
        stored = features.annotated(schema) if has_features else schema
        with pq.ParquetWriter(
            sink,
            stored,
            version="2.6",
            compression=self.compression,
            compression_level=_LEVELS[self.compression],
            use_dictionary=[path for field in schema for path in _repetitive(field.name, field.type)],
            write_statistics=[field.name for field in schema if not pa.types.is_nested(field.type)],
            write_page_checksum=True,
        ) as writer:
            all_shapes = []
            for table, shapes in groups:
                writer.write_table(features.in_types_of(stored, table), row_group_size=table.num_rows)
                all_shapes.append(shapes)
            if ranks:
                writer.add_key_value_metadata({nested.SHAPES: orjson.dumps(all_shapes)})
        return Encoded({"ranks": ranks} if self.output.arrays == "lists" else {})

    def index(self, folders: Mapping[str, Sequence[ChunkEntry]], schema: pa.Schema) -> dict[str, bytes]:
        """There is none, but a folder's files must agree in their ranks to be read as one table."""
        for chunks in folders.values():
            nested.ranks_in(chunks)
        return {}

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        with _open(shard) as file:
            return merged(_row_groups(file), size)

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        with _open(shard) as file:
            for number, group in enumerate(_row_groups(file)):
                if wanted := overlap(group.start, group.stop - group.start, start, stop):
                    table = features.with_features(file.read_row_group(number, use_threads=False))
                    if shard.schema is not None and "ranks" in shard.details:
                        shapes = file.metadata.metadata.get(nested.SHAPES)
                        table = nested.unnest(table, shard.schema, orjson.loads(shapes)[number] if shapes else {})
                    yield table[wanted] if shard.schema is None else features.recast(table[wanted], shard.schema)


def _stores(arrow_type: pa.DataType) -> bool:
    if pa.types.is_decimal(arrow_type):
        return bool(0 <= arrow_type.scale <= arrow_type.precision)
    return not pa.types.is_interval(arrow_type)


def _repetitive(path: str, arrow_type: pa.DataType) -> Iterator[str]:
    """Parquet's paths of the columns worth a dictionary. On floats and blobs, trying one only takes time."""
    if arrays.is_list(arrow_type):
        yield from _repetitive(f"{path}.list.element", arrow_type.value_type)
    elif pa.types.is_struct(arrow_type):
        for child in arrow_type:
            yield from _repetitive(f"{path}.{child.name}", child.type)
    elif pa.types.is_integer(arrow_type) or arrow_type in (pa.string(), pa.large_string()):
        yield path


@contextmanager
def _open(shard: Shard) -> Iterator["pq.ParquetFile"]:
    import pyarrow.parquet as pq

    with naming_damage(shard.location, "Parquet"), opened(shard.location) as stream:
        file = pq.ParquetFile(stream, page_checksum_verification=True)
        check_rows(shard, file.metadata.num_rows)
        yield file


def _row_groups(file: "pq.ParquetFile") -> Iterator[Stretch]:
    row = 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        yield Stretch(row, row + group.num_rows, group.total_byte_size)
        row += group.num_rows
