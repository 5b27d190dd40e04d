"""Parquet files, divided by row groups."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardwright.core import digests
from shardwright.sources import base
from shardwright.sources.base import Block, InputFile, Part, Scan, Source
from shardwright.sources.shared import spark_times, tables

_MOST_ROWS = 4096
"""The footer's sizes are of encoded values, which say little where a dictionary holds long ones."""


class Parquet(Source):
    name = "parquet"
    suffixes = (".parquet", ".parq", ".pq")

    def scan(self, file: InputFile) -> Scan:
        digest = digests.of_stream(file.location.blocks())
        with tables.opened(file, "Parquet") as stream:
            reader = _reader(stream)
            footer = reader.metadata
            groups = map(footer.row_group, range(footer.num_row_groups))
            extents = [tables.Extent(at, each.num_rows, each.total_byte_size) for at, each in enumerate(groups)]
            scan = tables.scan(file, digest, extents, reader.schema_arrow)
            far, warnings = spark_times.examine(reader, _reader(stream, "us", footer), self.fields)
        parts = [replace(part, where=part.where | {"far": far}) for part in scan.parts] if far else scan.parts
        return replace(scan, parts=parts, warnings=[*scan.warnings, *warnings])

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        with tables.opened(file, "Parquet") as stream:
            reader = _reader(stream)
            stored = reader.schema_arrow
            if far := part.where.get("far"):
                # pyarrow has one unit for the whole file. `tables.blocks` casts the other columns back.
                reader = _reader(stream, "us", reader.metadata)
                for name in far:
                    stored = stored.set(stored.names.index(name), reader.schema_arrow.field(name))
            schema = tables.record_schema(stored, file)
            columns = tables.wanted_columns(schema, self.fields)
            groups = range(part.where["first"], part.where["last"] + 1)
            step = min(tables.rows_in(base.BLOCK_BYTES, part.rows or 0, part.size), _MOST_ROWS)
            for batch in tables.rows_of(part, reader.iter_batches(step, groups, columns, use_threads=False)):
                wanted = batch.select(columns)
                wanted.validate(full=True)  # the reader does not check that text is UTF-8
                yield from tables.blocks(wanted, schema)


def _reader(stream: Any, int96_unit: str = "ns", footer: Any = None) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(
        stream,
        metadata=footer,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )
