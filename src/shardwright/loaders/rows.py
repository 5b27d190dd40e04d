"""`open`: a dataset of any format as a sequence of records."""

import operator
import os
import sys
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, SupportsIndex

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.manifest import why_absent
from shardwright.core.origins import Origin
from shardwright.core.records import arrays, nanoseconds, schemas
from shardwright.core.records.values import to_records, to_table
from shardwright.core.storage import Location
from shardwright.formats.base import Shard
from shardwright.formats.finding import Dataset, find_dataset
from shardwright.loaders.arguments import whole
from shardwright.loaders.chunks import CHUNKS_AHEAD, PinnedChunk, fetch_ahead
from shardwright.loaders.origins import SplitOrigins
from shardwright.loaders.prefetch import Prefetcher
from shardwright.loaders.random_access import RandomAccess, read_tables
from shardwright.loaders.split import PinnedSplit, open_split

if TYPE_CHECKING:
    import pandas as pd

_RECORDS_AT_ONCE = 256


def open(path: str | os.PathLike[str], split: str = "train") -> "Rows":
    """One split of a dataset, local or remote, with a length, indexing, slicing and iteration.

    `path` is a build's result, an output path, one version, or another writer's dataset. What it holds now is what the
    result reads for ever: a later build changes nothing, or is reported if it took the files away.
    """
    return Rows(open_split(path, split, _find_shards))


def _find_shards(place: Location, split: str) -> tuple[Dataset, list[Shard]]:
    if (dataset := find_dataset(place)) is None:
        cause = why_absent(place) or "it has no manifest, and no format's index or shards"
        raise DataError(f"{place} holds no finished dataset: {cause}")
    # A split that no record fell into has no chunks to be known by.
    ours = dataset.manifest
    if ours and split not in ours.splits and split in (ours.recipe.get("splits") or ["train"]):
        return dataset, []
    return dataset, dataset.shards(split)


class Rows(Sequence[Any]):
    """Records, read when they are asked for. It pickles, and serves as a torch map-style dataset."""

    def __init__(self, split: PinnedSplit) -> None:
        self._split = split
        self._access = RandomAccess(split)

    def __repr__(self) -> str:
        return f"<rows of {self._split}, in {self._split.format.name}>"

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """One record, or for a slice a list of them."""
        if isinstance(index, slice):
            return self.__getitems__(range(len(self))[index])
        if isinstance(index, str):
            raise TypeError(f"rows are picked by number or slice; for a field, use [row[{index!r}] for row in rows]")
        row = self._row(index)
        return self._run(row, row + 1)[0]

    def origin(self, index: SupportsIndex) -> list[Origin]:
        """The records that `rows[index]` was made of, each with its `input`, `file` and `row`.

        The dataset must have been built with `output.origins`.
        """
        row, found = self._row(index), self._origins
        if self._split.format.token_stream:
            return found.of_tokens(found.tokens_before[row], found.tokens_before[row + 1])
        return found.of_row(row)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """The records of a batch, which torch's `DataLoader` asks for at once."""
        if len(indices) > 1 and 0 <= indices[0] <= len(self) - len(indices):
            run = range(indices[0], indices[0] + len(indices))
            if all(map(operator.eq, indices, run)):
                return self._run(run.start, run.stop)
        return [self[index] for index in indices]

    def __iter__(self) -> Iterator[Any]:
        for table in self._tables():
            for start in range(0, table.num_rows, _RECORDS_AT_ONCE):
                yield from self._records(table.slice(start, _RECORDS_AT_ONCE))

    def to_pandas(self, limit: int | None = None) -> "pd.DataFrame":
        """All the records, or the first `limit`, in memory. A cell holds what indexing gives for that field."""
        from shardwright.core.records.frames import to_frame

        tables, left = [], sys.maxsize if limit is None else whole("limit", limit, 0)
        for table in self._tables():
            tables.append(table.slice(0, left))
            if not (left := left - len(tables[-1])):
                break
        if self._split.format.token_stream:
            tables = [to_table(self._records(each)) for each in tables if len(each)]
        return to_frame(self._warned_of(schemas.concat(tables, str(self._split))))

    def _row(self, index: SupportsIndex) -> int:
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is out of range: {self._split} has {len(self)} rows")
        return row % len(self)

    @cached_property
    def _origins(self) -> SplitOrigins:
        return SplitOrigins.of(self._split)

    def _tables(self) -> Iterator[pa.Table]:
        split, prefetcher = self._split, Prefetcher()
        for number, chunk in enumerate(split.chunks):
            fetch_ahead(split.chunks[number : number + 1 + CHUNKS_AHEAD], split.cache, prefetcher)
            yield from read_tables(split, chunk, chunk.local(split.cache))

    def _editions(self) -> dict[str, int]:
        """The rows there were after each append, by the fingerprint of the data then."""
        return {edition: self._starts[chunks] for edition, chunks in self._split.editions().items()}

    @cached_property
    def _starts(self) -> list[int]:
        """Worked out when first needed: another writer's index may not count rows, and iteration needs no count."""
        return [0, *accumulate(self._split.each(self._count))]

    def _count(self, chunk: PinnedChunk) -> int:
        if chunk.shard.rows is not None:
            return chunk.shard.rows
        with chunk.failing_if_changed():
            return sum(part.stop - part.start for part in self._split.format.divide(chunk.shard, sys.maxsize >> 8))

    def _run(self, start: int, stop: int) -> list[Any]:
        records: list[Any] = []
        while (row := start + len(records)) < stop:
            number = bisect_right(self._starts, row) - 1
            first, end = self._starts[number], min(stop, self._starts[number + 1])
            for table in self._access.read(number, row - first, end - first):
                records += self._records(table)
            if start + len(records) != end:
                raise DataError(f"{self._split.chunks[number].shard.location} is damaged: rows are missing from it")
        return records

    def _records(self, table: pa.Table) -> list[Any]:
        if not self._split.format.token_stream:
            return to_records(self._warned_of(table))
        # The one row is a whole shard, which as a list would take twenty times its size.
        return [{arrays.TOKENS: arrays.to_numpy(arrays.single(table[arrays.TOKENS]).flatten())}]

    def _warned_of(self, table: pa.Table) -> pa.Table:
        for field in table.schema:
            if nanoseconds.can_be_in(field.type) and nanoseconds.rows_with(table[field.name]):
                cause = nanoseconds.describe(field.name)
                warnings.warn(f"{self._split}: {cause}: pyarrow reads the files without this loss", stacklevel=1)
        return table
