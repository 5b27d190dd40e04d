"""Parquet files, divided by row groups."""

from collections.abc import Iterator
from typing import Any

from shardwright import digests
from shardwright.sources import base, tables
from shardwright.sources.base import Block, InputFile, Part, Scan, Source

_MOST_SLICES = 4
"""A slice decodes the rows before it in its row group too, so a huge group is cut in only a few."""


class Parquet(Source):
    name = "parquet"
    suffixes = (".parquet", ".parq", ".pq")

    def scan(self, file: InputFile) -> Scan:
        digest = digests.of_stream(file.location.blocks())
        with tables.opened(file, "Parquet") as stream:
            footer = _reader(stream).metadata
            groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        parts = []
        for run in tables.grouped([group.total_byte_size for group in groups]):
            size = sum(groups[number].total_byte_size for number in run)
            rows = sum(groups[number].num_rows for number in run)
            slices = min(max(size // (4 * base.PART_BYTES), 1), _MOST_SLICES, rows)
            for number in range(slices):
                start, stop = rows * number // slices, rows * (number + 1) // slices
                where = [run.start, run.stop, start]
                parts.append(Part(digests.of_json(digest, where, stop), size // slices, stop - start, where))
        return Scan(digest, parts)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        first_group, stop_group, start = part.where
        assert part.rows is not None
        stop = start + part.rows
        with tables.opened(file, "Parquet") as stream:
            reader = _reader(stream)
            schema = tables.record_schema(reader.schema_arrow, file)
            columns = tables.wanted_columns(schema, self.fields)
            # Sizes in the footer are of encoded values, which a dictionary can shrink without bound.
            step = min(tables.rows_in(base.BLOCK_BYTES, part.rows, part.size), base.BLOCK_ROWS)
            for batch in reader.iter_batches(step, range(first_group, stop_group), columns, use_threads=False):
                if start < batch.num_rows:
                    yield from tables.blocks(batch.select(columns)[max(start, 0) : stop], schema)
                start, stop = start - batch.num_rows, stop - batch.num_rows
                if stop <= 0:
                    return
            raise OSError("it holds fewer rows than its footer says")


def _reader(stream: Any) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
