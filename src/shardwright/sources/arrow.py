"""Arrow's IPC files and streams, Feather included, divided by batches."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.sources.base import Block, InputFile, Part, Scan, Source
from shardwright.sources.shared import tables

_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Arrow(Source):
    name = "arrow"
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

    def scan(self, file: InputFile) -> Scan:
        digest = digests.of_stream(file.location.blocks())
        with tables.opened(file, "Arrow", mapped=True) as stream:
            extents = [tables.Extent(at, batch.num_rows, batch.nbytes) for at, batch in _batches(stream, file)]
            return tables.scan(file, digest, extents, _reader(stream).schema)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        with tables.opened(file, "Arrow", mapped=True) as stream:
            batches = (batch for _, batch in _batches(stream, file, part.where["first"]))
            for batch in tables.rows_of(part, batches):
                schema = tables.record_schema(batch.schema, file)
                yield from tables.blocks(batch.select(tables.wanted_columns(schema, self.fields)), schema)


def _reader(stream: Any) -> Any:
    stream.seek(0)
    is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stream.seek(0)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(
        stream, options=pa.ipc.IpcReadOptions(use_threads=False)
    )


def _batches(stream: Any, file: InputFile, first: int = 0) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The batches from an address on, each with its own: a number in a file, an offset in a stream."""
    reader = _reader(stream)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        for number in range(first, reader.num_record_batches):
            yield number, _checked(reader.get_batch(number))
        return
    if first and not any(_has_dictionary(field.type) for field in reader.schema):
        stream.seek(first)
    at = stream.tell()
    for batch in reader:
        if at >= first:
            yield at, _checked(batch)
        at = stream.tell()
    # pyarrow takes a cut between two batches for the end, and stops at the first of two joined streams.
    stream.seek(at)
    if stream.read(len(_END_OF_STREAM) + 1) not in (_END_OF_STREAM, _END_OF_STREAM[4:]):
        raise DataError(f"{file.name} is cut off or corrupt: its Arrow stream does not end where the file does")


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Lengths and offsets come straight from the file, and pyarrow would follow wrong ones out of bounds."""
    batch.validate(full=True)
    return batch


def _has_dictionary(arrow_type: pa.DataType) -> bool:
    """Dictionaries lie between the batches, so a stream with any must be read from its start."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    children = (arrow_type.field(number).type for number in range(arrow_type.num_fields))
    return pa.types.is_dictionary(arrow_type) or any(map(_has_dictionary, children))
