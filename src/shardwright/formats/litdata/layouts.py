"""LitData's two other chunk layouts: rows in zstd frames, and an Arrow file in place of rows."""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard

from shardwright.core.records import canonical
from shardwright.core.records.offsets import offsets_of
from shardwright.core.storage import Location
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import Shard
from shardwright.formats.shared import cells, rowfile
from shardwright.formats.shared.cells import Cells, Spans
from shardwright.formats.shared.codecs import BufferStream, Codec
from shardwright.formats.shared.shards import overlap, read_range, size_of

BATCH_ROWS = 256
"""The rows in a batch of the Arrow file, as litdata's reader assumes, and the most that we put in a frame."""

_FOOTER_MAGIC = b"LDARW01\0"
_FOOTER_END = struct.Struct("<I8s")  # the Arrow file's size, the magic
_FRAMES_MAGIC = b"LDFZ01\0\0"
_FRAMES_START = struct.Struct("<8sHHIII")  # magic, version, flags, rows, rows in a frame, frames
_FRAME = struct.Struct("<IIQII")  # first row, rows, position, size, decompressed size


def write_frames(sink: Sink, blocks: Iterable[Sequence[Cells]], codec: Codec) -> None:
    with rowfile.measured(blocks) as (sizes, pieces):
        offsets, rows = offsets_of(sizes), len(sizes)
        # A reader inflates a whole frame for one row, so large rows get small frames.
        frame_rows = min(max(cells.BLOCK_BYTES * rows // int(offsets[-1]), 1), BATCH_ROWS)
        firsts = range(0, rows, frame_rows)
        start = _FRAMES_START.pack(_FRAMES_MAGIC, 1, 0, rows, frame_rows, len(firsts))
        header = [start, offsets.astype("<u4").tobytes()]
        sink.reserve(sum(map(len, header)) + _FRAME.size * len(firsts))
        stream, compressor = BufferStream(pieces), zstandard.ZstdCompressor(codec.level, write_checksum=True)
        for first in firsts:
            last = min(first + frame_rows, rows)
            data = stream.read(int(offsets[last] - offsets[first]))
            frame = compressor.compress(data)
            header.append(_FRAME.pack(first, last - first, sink.tell(), len(frame), len(data)))
            sink.write(frame)
        sink.fill(0, b"".join(header))


def has_frames(file: Location) -> bool:
    return file.read(0, len(_FRAMES_MAGIC)) == _FRAMES_MAGIC


def read_frames(shard: Shard, start: int, stop: int | None) -> Iterator[Spans]:
    file = shard.location
    _, version, _, count, frame_rows, frames = _FRAMES_START.unpack(read_range(file, 0, _FRAMES_START.size))
    if version != 1 or frames != -(-count // frame_rows):
        raise ValueError("its table of frames is not one of version 1")
    start, stop = rowfile.row_range(shard, count, start, stop)
    table = _FRAMES_START.size + 4 * (count + 1)
    entries = list(_FRAME.iter_unpack(read_range(file, table, table + _FRAME.size * frames)))
    if size_of(file) != entries[-1][2] + entries[-1][3]:
        raise ValueError("it does not end with its last frame")
    for number in range(start // frame_rows, -(-stop // frame_rows)):
        first, rows, position, size, plain_size = entries[number]
        offsets = rowfile.read_offsets(file, _FRAMES_START.size, first, first + rows)
        expected = (number * frame_rows, min(frame_rows, count - first), offsets[-1] - offsets[0])
        if (first, rows, plain_size) != expected:
            raise ValueError(f"frame {number} does not match the offsets")
        if wanted := overlap(first, rows, start, stop):
            data = _inflate(read_range(file, position, position + size))
            if len(data) != plain_size:
                raise ValueError(f"frame {number} has the wrong size")
            yield Spans.between(data, offsets[wanted.start : wanted.stop + 1] - offsets[0])


def inflate_each(rows: Spans) -> Spans:
    """Rows that are each a zstd frame."""
    plain = [_inflate(row) for row in rows.values()]
    return Spans.between(b"".join(plain), offsets_of([len(row) for row in plain]))


def _inflate(frame: Any) -> bytes:
    # As a stream, so that memory follows the real content and not the size that the frame claims.
    inflater = zstandard.ZstdDecompressor().decompressobj()
    try:
        data = inflater.decompress(frame)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    if not inflater.eof:
        raise ValueError("a zstd frame ends early")
    return data


class _FromHere(io.RawIOBase):
    """The rest of a sink as a file of its own: an Arrow file's positions count from its start."""

    def __init__(self, sink: Sink) -> None:
        self.sink, self.start = sink, sink.tell()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self.sink.write(data)

    def tell(self) -> int:
        return self.sink.tell() - self.start


def write_footer(sink: Sink, tables: Iterable[pa.Table], schema: pa.Schema, rows: int, codec: Codec | None) -> None:
    sink.write(rowfile.header(np.zeros(rows, np.int64)))
    file = _FromHere(sink)
    options = pa.ipc.IpcWriteOptions(compression=codec and pa.Codec(codec.name, codec.level), use_threads=False)
    with pa.ipc.new_file(file, schema, options=options) as writer:
        for batch in _batches(tables):
            writer.write_table(batch)
    rowfile.checked_size(sink.tell())
    sink.write(_FOOTER_END.pack(file.tell(), _FOOTER_MAGIC))


def _batches(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting = None
    for table in tables:
        waiting = table if waiting is None else pa.concat_tables([waiting, table])
        while waiting.num_rows >= BATCH_ROWS:
            yield from canonical.batches([waiting[:BATCH_ROWS]], rowfile.MAX_BYTES)
            waiting = waiting[BATCH_ROWS:]
    if waiting:
        yield from canonical.batches([waiting], rowfile.MAX_BYTES)


def footer_range(file: Location) -> tuple[int, int] | None:
    """Where the chunk's Arrow file is, if it has one."""
    end = size_of(file) - _FOOTER_END.size
    if end <= 0:
        return None
    size, magic = _FOOTER_END.unpack(read_range(file, end, end + _FOOTER_END.size))
    return (end - size, end) if magic == _FOOTER_MAGIC and size < end else None


def read_footer(
    shard: Shard, file: Location, where: tuple[int, int], start: int, stop: int | None
) -> Iterator[pa.Table]:
    count = int(rowfile.read_words(file, 0, 1)[0])
    start, stop = rowfile.row_range(shard, count, start, stop)
    data = read_range(file, *where)
    if data[:6] == b"ARROW1":
        reader = pa.ipc.open_file(data)
        first = start - start % BATCH_ROWS
        batches = map(reader.get_batch, range(start // BATCH_ROWS, -(-stop // BATCH_ROWS)))
    else:  # older releases wrote an Arrow stream
        first, batches = 0, pa.ipc.open_stream(data)
    taken, size = [], 0
    for batch in batches:
        if shard.schema is not None and batch.schema != shard.schema:
            raise ValueError("its fields are not those in its manifest")
        batch.validate(full=True)
        if wanted := overlap(first, batch.num_rows, start, stop):
            taken.append(batch[wanted])
            size += taken[-1].nbytes
        if size >= cells.BLOCK_BYTES:
            yield pa.Table.from_batches(taken).combine_chunks()
            taken, size = [], 0
        first += batch.num_rows
    if first < stop:
        raise ValueError(f"its Arrow file ends at row {first}")
    if taken:
        yield pa.Table.from_batches(taken).combine_chunks()
