"""The folder `origins/` of a dataset: where each chunk's records came from, and which records were dropped.

Its files are Arrow IPC files. Their names hold no split's name and no suffix of a data format, so that no
reader that globs for shards takes one of them.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.frozen import frozen
from shardwright.core.manifest import FileEntry, Manifest
from shardwright.core.records import arrays
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.core.storage import Location

Origin = dict[str, Any]
"""`input`, `file` and `row`, and what else applies of the keys in docs/tracing.md."""

_ROWS = re.compile(r"origins/\d+\.rows")
_DROPS = re.compile(r"origins/(\d+)-(\d+)-\d+\.drops")
_KEPT = re.compile(r"origins/dedup-[\d-]+\.\w+\.kept")


def named(input: int, input_name: str | None, file: str, row: int, span: int) -> Origin:
    """A record's place as users count it, given as `Origins` has it."""
    origin: Origin = {"input": input, "file": file, "row": row + 1}
    if input_name:
        origin["input_name"] = input_name
    if span != 1:
        origin |= {"batch": True, "last_row": row + span if span else None}
    return origin


def is_ours(name: str) -> bool:
    """A split may be called `origins` too."""
    return bool(_ROWS.fullmatch(name) or _DROPS.fullmatch(name) or _KEPT.fullmatch(name))


def kept_name(dedup_file: str) -> str:
    """Beside each row of an append's `dedup-*` file, this has the place of the record that stayed."""
    return f"origins/{dedup_file}.kept"


def rows_name(chunk: int) -> str:
    """`chunk` is a place in the manifest's `chunks`."""
    return f"origins/{chunk:06d}.rows"


def drops_name(first_file: int, last_file: int, number: int) -> str:
    """For records of these files, as places in the manifest's `inputs`. A large file's drops take several."""
    return f"origins/{first_file:06d}-{last_file:06d}-{number}.drops"


def drops_entries(manifest: Manifest) -> Iterator[tuple[range, FileEntry]]:
    """Each file of drops, with the input files that it may hold records of."""
    for entry in manifest.files:
        if found := _DROPS.fullmatch(entry.file):
            yield range(int(found[1]), int(found[2]) + 1), entry


@frozen
class ChunkOrigins:
    """The segments of a chunk's rows, in order. Unless rows are packed, each is one segment: a whole record."""

    file: Numbers
    """A place in the manifest's `inputs`."""
    row: Numbers
    span: Numbers
    """These two are as in `Origins`."""
    chunk_row: Numbers
    first_token: Numbers
    """Among the record's own tokens."""
    tokens: Numbers
    padding: Numbers
    """The tokens that follow the segment and come from no record."""
    skip: int = 0
    """How many tokens of the first row earlier chunks hold. A row that a chunk's end cuts is listed whole."""

    @classmethod
    def of(cls, file: Any, row: Any, skip: int = 0, **others: Any) -> Self:
        """Columns that are left out, or None, get their usual values."""
        given = {"file": file, "row": row} | {name: each for name, each in others.items() if each is not None}
        return cls(**_usual(len(file)) | {name: np.asarray(each, np.int64) for name, each in given.items()}, skip=skip)

    def to_bytes(self) -> bytes:
        """A column that has its usual values is not stored."""
        usual = _usual(len(self.file))
        columns = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "skip"}
        stored = {name: each for name, each in columns.items() if not np.array_equal(each, usual.get(name, ()))}
        return encode(stored, {"skip": str(self.skip)})

    @classmethod
    def read(cls, folder: Location, entry: FileEntry) -> Self:
        table = read_table(folder, entry)
        known = {each.name for each in fields(cls)}.intersection(table.column_names)
        return cls.of(**{name: numbers(table, name) for name in known}, skip=int(table.schema.metadata[b"skip"]))

    @cached_property
    def starts(self) -> Numbers:
        """Where each segment starts among the chunk's tokens. It is negative for what earlier chunks hold."""
        return offsets_of(self.tokens + self.padding)[:-1] - self.skip

    @property
    def rows_before(self) -> int:
        """1 if its first row begins in an earlier chunk, which then counts it."""
        return int(self.skip > 0)


def _usual(length: int) -> dict[str, Numbers]:
    zeros = np.zeros(length, np.int64)
    return {"span": zeros + 1, "chunk_row": np.arange(length), "first_token": zeros, "tokens": zeros, "padding": zeros}


def encode(columns: Mapping[str, Numbers | pa.Array], metadata: Mapping[str, str] | None = None) -> bytes:
    values = [
        each if isinstance(each, pa.Array) else arrays.from_numpy(arrays.narrowed(each)) for each in columns.values()
    ]
    table, sink = pa.Table.from_arrays(values, list(columns), metadata=metadata), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def read_table(folder: Location, entry: FileEntry) -> pa.Table:
    data = (folder / entry.file).read_if_any()
    if data is None or digests.sha256([data]) != entry.sha256:
        raise DataError(f"{folder / entry.file} is missing, damaged or replaced: build with --repair, or open it again")
    return pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def numbers(table: pa.Table, name: str) -> Numbers:
    return arrays.to_numpy(arrays.single(table[name])).astype(np.int64)
