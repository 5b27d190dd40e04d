"""Data in memory: sequences, DataFrames, Arrow tables and datasets. Their rows travel inside the tasks."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core import digests, usercode
from shardwright.core.errors import RecipeError, suggest
from shardwright.core.records import arrays, content, huggingface, losses, objects
from shardwright.core.records.offsets import offsets_of
from shardwright.sources import base
from shardwright.sources.base import Block, Part, Scan
from shardwright.sources.memory.named_files import NamedFiles
from shardwright.sources.options import ReadOptions

# These decide where a batch function's batches end, and so they decide published bytes.
_FEWEST_PARTS = 32
_MOST_ROWS = 1 << 14
_PROBES = 64

_TABLE, _ITEMS = b"t", b"i"
_CHANGEABLE = {dict, list, np.ndarray}
_KINDS = "a path, a sequence, a DataFrame, an Arrow table or a datasets.Dataset"


class _Table:
    """A table's rows, or those in `shown`. Only the rows asked for are ever gathered."""

    def __init__(self, table: pa.Table, shown: npt.NDArray[np.int64] | None = None) -> None:
        self.table, self.shown = table, shown
        self._batches = [] if shown is None else table.to_batches()
        self._starts = offsets_of([len(batch) for batch in self._batches])

    def __len__(self) -> int:
        return len(self.table if self.shown is None else self.shown)

    def __getitem__(self, rows: slice) -> pa.Table:
        if self.shown is None:
            return self.table[rows]
        # Arrow's own `take` would first join all the chunks of the whole table.
        wanted = self.shown[rows]
        order = np.argsort(wanted, kind="stable")
        numbers, firsts = np.unique(np.searchsorted(self._starts, wanted[order], "right") - 1, return_index=True)
        taken = [
            self._batches[number].take(arrays.from_numpy(group - self._starts[number]))
            for number, group in zip(numbers, np.split(wanted[order], firsts[1:]), strict=False)
        ]
        return pa.Table.from_batches(taken, self.table.schema).take(arrays.from_numpy(np.argsort(order)))


def select(input: ReadOptions) -> Any:
    """The input's data in a form that `scan` and `pack` take."""
    data = input.path
    if unusable := [key for key in ("format", "attach") if getattr(input, key)] + list(input.format_options):
        raise RecipeError(f"{unusable[0]!r} is not an option of data in memory")
    if huggingface.is_dataset(data, "DatasetDict"):
        data = _split(data, input.split)
    elif input.split is not None:
        raise RecipeError(f"`split` picks from a DatasetDict, and this input is a {type(data).__name__}")
    if huggingface.is_dataset(data):
        try:
            return _Table(*huggingface.stored_rows(data))
        except ValueError as error:
            raise RecipeError(f"the Dataset cannot be an input: {error}") from None
    if isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        from shardwright.core.records.frames import from_frame

        return _Table(from_frame(data))
    if isinstance(data, pa.Table | pa.RecordBatch):
        return _Table(huggingface.from_arrow(data))
    if arrays.kind_of_value(data) and data.ndim:
        return np.asarray(data) if isinstance(data, np.memmap) else data
    if isinstance(data, Sequence) and not isinstance(data, str | bytes | bytearray):
        return data
    hint = "; it can be read only once, so pass `list(...)` of it" if isinstance(data, Iterator) else ""
    raise RecipeError(f"an input is {_KINDS}, not a {type(data).__name__}{hint}")


def warnings(input: ReadOptions) -> list[str]:
    """About what is lost of the fields that the input reads and declares no type for."""
    return [
        loss
        for name, loss in losses.of(input.path)
        if name in (input.fields or [name]) and name not in (input.types or {})
    ]


def part_rows(total_rows: int, total_bytes: int, multiple_of: int = 1) -> int:
    """How many rows each part takes.

    Even a few slow items make enough parts to keep every worker busy. It is a power of two, or the
    multiple below one, so that it changes only when the data doubles.
    """
    fitting = base.PART_BYTES * total_rows // max(total_bytes, 1)
    rows = 1 << max(min(total_rows // _FEWEST_PARTS, fitting, _MOST_ROWS), 1).bit_length() - 1
    return max(rows // multiple_of, 1) * multiple_of


def scan(data: Any, multiple_of: int = 1) -> Scan:
    total = len(data)
    probes = range(0, total, total // _PROBES + 1)
    row_bytes = sum(_size(_rows(data, row, row + 1)) for row in probes) // max(len(probes), 1)
    length = part_rows(total, total * row_bytes, multiple_of)
    named, parts, contents = NamedFiles(), [], []
    for start in range(0, total or 1, length):
        stop = min(start + length, total)
        rows = _rows(data, start, stop)
        if isinstance(rows, pa.Table):
            rows = rows.combine_chunks()
            digest, stamps = content.measure(rows)[0], named.in_table(rows)
        else:
            digest, stamps = usercode.fingerprint(rows), named.in_items(rows if isinstance(rows, list) else [])
        contents.append(digest)
        parts.append(Part(digests.of_json(digest, stamps), (stop - start) * row_bytes, stop - start, [start, stop]))
    return Scan(digests.of_json(contents), parts)


def pack(data: Any, start: int, stop: int) -> bytes:
    rows = _rows(data, start, stop)
    if not isinstance(rows, pa.Table):
        return _ITEMS + usercode.dumps(rows, "an item of the input")
    sink = pa.BufferOutputStream()
    sink.write(_TABLE * 8)  # Arrow's buffers stay aligned
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


def unpack(payload: bytes) -> Iterator[Block]:
    if payload.startswith(_TABLE):
        rows = pa.ipc.open_stream(pa.py_buffer(payload)[8:]).read_all()
    else:
        rows = list(usercode.loads(memoryview(payload)[1:]))
        # A function that changes one item must not change its repeats.
        if not _CHANGEABLE.isdisjoint(map(type, rows)) and len(set(map(id, rows))) < len(rows):
            rows = [objects.copied(item, plain=True) if type(item) in _CHANGEABLE else item for item in rows]
    if len(rows):
        yield rows


def _split(splits: Any, name: str | None) -> Any:
    if name is None and len(splits) == 1:
        (name,) = splits
    if name is None:
        raise RecipeError(f"the DatasetDict has the splits {', '.join(splits)}: pick one with `split`")
    if name not in splits:
        raise RecipeError(f"the DatasetDict has no split {name!r}: {suggest(name, splits)}")
    return splits[name]


def _rows(data: Any, start: int, stop: int) -> Any:
    """A table, a list, or an array of numbers, which is hashed and sent in one piece."""
    kind = arrays.kind_of_value(data)
    if isinstance(data, _Table) or (kind and kind.supported):
        return data[start:stop]
    sliceable = isinstance(data, list | tuple | range) or kind
    return list(data[start:stop]) if sliceable else [data[row] for row in range(start, stop)]


def _size(rows: Any) -> int:
    return content.measure(rows)[1] if isinstance(rows, pa.Table) else objects.weigh(rows[0], pixels=False)
