"""`open`: a dataset of any format as a sequence of records."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from shardwright.errors import DataError, suggest
from shardwright.formats import FORMATS
from shardwright.records.values import to_records
from shardwright.storage import locate


class Rows:
    def __init__(self, path: str | os.PathLike[str], split: str) -> None:
        from shardwright.formats.finding import find_dataset

        dataset = find_dataset(locate(path))
        if dataset is None:
            raise DataError(f"{path} holds no dataset")
        if split not in dataset.splits:
            raise DataError(f"{path} has no split {split!r}: {suggest(split, dataset.splits)}")
        self._format = FORMATS.get(dataset.format) if isinstance(dataset.format, str) else dataset.format
        self._shards = dataset.splits[split]
        self._starts = [0, *accumulate(shard.rows for shard in self._shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]
        chunk = bisect_right(self._starts, row) - 1
        row -= self._starts[chunk]
        return to_records(next(self._format.read(self._shards[chunk], row, row + 1)))[0]

    def __iter__(self) -> Iterator[Any]:
        for shard in self._shards:
            for table in self._format.read(shard):
                yield from to_records(table)


def open(path: str | os.PathLike[str], split: str = "train") -> Rows:
    return Rows(path, split)
