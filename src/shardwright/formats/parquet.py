"""Parquet files, one row group for each batch."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, features, json_text, values
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard, Stretch
from shardwright.formats.shared import fields
from shardwright.formats.shared.shards import check_rows, merged, naming_damage, opened, overlap

# Every format is imported to look for its index, so Parquet's library waits until it is needed.
if TYPE_CHECKING:
    import pyarrow.parquet as pq

    from shardwright.recipe.sections import Output

_LEVELS = {"zstd": 1, "gzip": 6, "snappy": None, "none": None}


class ParquetFormat(Format):
    name = "parquet"
    options = ("compression",)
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

        has_features = any(arrays.FEATURE in (each.metadata or {}) or json_text.is_within(each.type) for each in schema)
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
            for table in tables:
                writer.write_table(features.with_json_type(table, stored), row_group_size=table.num_rows)
        return Encoded()

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        with _open(shard) as file:
            return merged(_row_groups(file), size)

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        with _open(shard) as file:
            for number, group in enumerate(_row_groups(file)):
                if wanted := overlap(group.start, group.stop - group.start, start, stop):
                    table = file.read_row_group(number, use_threads=False)[wanted]
                    table = features.with_features(table)
                    yield table if shard.schema is None else features.recast(table, shard.schema)


def _stores(arrow_type: pa.DataType) -> bool:
    return not (pa.types.is_union(arrow_type) or pa.types.is_interval(arrow_type))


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
