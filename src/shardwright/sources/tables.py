"""What the sources of files that hold Arrow tables share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from shardwright.errors import DataError
from shardwright.records import schemas
from shardwright.sources import base
from shardwright.sources.base import InputFile
from shardwright.storage import LocalPath

_MOST_ROWS = 1 << 20


@contextmanager
def opened(file: InputFile, kind: str) -> Iterator[Any]:
    """The file for pyarrow, whose complaints about the content become a `DataError` with its name."""
    with pa.OSFile(file.location.url) if isinstance(file.location, LocalPath) else file.location.open() as stream:
        try:
            yield stream
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            # pyarrow reports bad content as a bare OSError too; a real one has a number or a class of its own.
            if isinstance(error, MemoryError) or (
                isinstance(error, OSError) and (error.errno or type(error) is not OSError)
            ):
                raise
            cause = " ".join(str(error).split())
            raise DataError(f"{file.name} is cut off, corrupt or not {kind}: {cause}") from None


def grouped(sizes: Sequence[int]) -> Iterator[range]:
    """Runs of row groups or batches that each come to about a part."""
    start = total = 0
    for number, size in enumerate(sizes):
        if total and total + size > base.PART_BYTES:
            yield range(start, number)
            start, total = number, 0
        total += size
    if sizes:
        yield range(start, len(sizes))


def rows_in(budget: int, rows: int, size: int) -> int:
    """How many of these rows come to about `budget` bytes."""
    return min(max(rows * budget // max(size, 1), 1), _MOST_ROWS)


def record_schema(stored: pa.Schema, file: InputFile) -> pa.Schema:
    """The schema that records get: plain types, with their Hugging Face features."""
    if repeated := [name for name in stored.names if len(stored.get_all_field_indices(name)) > 1]:
        raise DataError(f"{file.name} has more than one column named {repeated[0]!r}")
    if b"huggingface" in (stored.metadata or {}):
        from shardwright.records.features import with_features

        stored = with_features(stored)
    return schemas.plain(stored)


def blocks(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.Table]:
    batch.validate(full=True)  # offsets and text come straight from the file
    step = rows_in(base.BLOCK_BYTES, batch.num_rows, batch.nbytes)
    wanted = pa.schema([schema.field(name) for name in batch.schema.names])
    for start in range(0, batch.num_rows, step):
        table = pa.Table.from_batches([batch.slice(start, step)])
        yield table.cast(wanted).replace_schema_metadata() if len(wanted) else table


def wanted_columns(schema: pa.Schema, fields: Sequence[str] | None) -> list[str]:
    """Only the fields asked for; all if it has none of them, so that the message can list them."""
    return [name for name in schema.names if name in (fields or ())] or schema.names
