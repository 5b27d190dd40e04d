"""What the sources of files that hold Arrow tables share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.records import losses, schemas
from shardwright.core.records.arrays import cast_table
from shardwright.core.records.offsets import runs_of
from shardwright.core.storage import mapping, names
from shardwright.formats.shared.shards import is_system_error
from shardwright.sources import base
from shardwright.sources.base import InputFile, Part, Scan

_MOST_SLICES = 8
"""A slice may have to decode the rows before it too, so a huge row group is cut in only a few."""


class Extent(NamedTuple):
    """A row group or a batch."""

    address: int
    rows: int
    size: int


@contextmanager
def opened(file: InputFile, kind: str, *, mapped: bool = False) -> Iterator[Any]:
    """The file for pyarrow, whose complaints about the content become a `DataError` with its name."""
    if codec := names.compression(file.name):
        raise DataError(f"{file.name}: {kind} cannot be read through {codec}: decompress the file first")
    local = mapping.open_mapped if mapped else pa.OSFile
    with local(file.location.url) if file.location.is_local else file.location.open() as stream:
        try:
            yield stream
        except pa.ArrowMemoryError as error:  # a damaged length asks for petabytes
            raise DataError(f"{file.name} is corrupt, or has a batch too large for memory: {error}") from None
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if is_system_error(error):
                raise
            cause = " ".join(str(error).split())
            raise DataError(f"{file.name} is cut off, corrupt or not {kind}: {cause}") from None


def scan(file: InputFile, digest: str, extents: Sequence[Extent], stored: pa.Schema) -> Scan:
    return Scan(digest, _parts(digest, extents), warnings=list(_losses(file, stored)), shapes=[stored.names])


def _losses(file: InputFile, stored: pa.Schema) -> Iterator[str]:
    """What the file says only in its metadata, which records do not carry."""
    fields, declared = file.source.fields, file.source.types or {}
    for name, loss in losses.of_schema(stored):
        if name in (fields or [name]) and name not in declared:
            yield f"{loss}: save it in a plain type, declare that one in `schema`, or leave it out with `fields`"
    for name in _range_indexes(stored):
        if name in (fields or [name]) and name not in stored.names:
            yield (
                f"pandas kept the index {name!r} out of the columns, so it is not read: "
                "save the file after `reset_index()`, or name the other columns in `fields`"
            )


def _range_indexes(stored: pa.Schema) -> list[str]:
    try:
        return [
            str(each["name"])
            for each in stored.pandas_metadata["index_columns"]
            if isinstance(each, dict) and each["name"]
        ]
    except (KeyError, TypeError, ValueError):  # none that pandas could read either
        return []


def _parts(digest: str, extents: Sequence[Extent]) -> list[Part]:
    """Small extents joined, and huge ones sliced."""
    found = []
    for run in (extents[each] for each in runs_of([extent.size for extent in extents], base.PART_BYTES)):
        rows, size = sum(extent.rows for extent in run), sum(extent.size for extent in run)
        slices = min(max(size // (2 * base.PART_BYTES), 1), _MOST_SLICES, rows)
        for number in range(slices):
            start, stop = rows * number // slices, rows * (number + 1) // slices
            where = {"first": run[0].address, "last": run[-1].address, "start": start}
            found.append(Part(digests.of_json(digest, where, stop), size // slices, stop - start, where))
    return found or [Part(digest, 0, 0, {"first": 0, "last": -1, "start": 0})]


def rows_of(part: Part, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A part's own rows, out of the batches from its first extent on."""
    if not part.rows:
        return
    start, stop = part.where["start"], part.where["start"] + part.rows
    for batch in batches:
        if max(start, 0) < batch.num_rows:
            yield batch[max(start, 0) : stop]
        start, stop = start - batch.num_rows, stop - batch.num_rows
        if stop <= 0:
            return
    raise pa.ArrowInvalid("it holds fewer rows than it says")


def rows_in(budget: int, rows: int, size: int) -> int:
    """How many of these rows come to about `budget` bytes."""
    return max(rows * budget // max(size, 1), 1)


def record_schema(stored: pa.Schema, file: InputFile) -> pa.Schema:
    """The schema that records get: plain types, with their Hugging Face features."""
    if (repeated := next(_repeated(list(stored)), None)) is not None:
        raise DataError(f"{file.name} has more than one column named {repeated!r}")
    if b"huggingface" in (stored.metadata or {}):
        from shardwright.core.records.features import with_features

        stored = with_features(stored)
    return schemas.plain(stored)


def _repeated(fields: list[pa.Field], prefix: str = "") -> Iterator[str]:
    yield from (prefix + name for name, count in Counter(field.name for field in fields).items() if count > 1)
    for field in fields:
        if children := [field.type.field(at) for at in range(field.type.num_fields)]:
            yield from _repeated(children, f"{prefix}{field.name}.")


def blocks(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.Table]:
    step = rows_in(base.BLOCK_BYTES, batch.num_rows, batch.nbytes)
    wanted = pa.schema([schema.field(name) for name in batch.schema.names])
    for start in range(0, batch.num_rows, step):
        table = pa.Table.from_batches([batch.slice(start, step)])
        yield cast_table(table, wanted)


def wanted_columns(schema: pa.Schema, fields: Sequence[str] | None) -> list[str]:
    """Only the fields asked for; all if it has none of them, so that the message can list them."""
    wanted = set(fields or ())
    return [name for name in schema.names if name in wanted] or schema.names
