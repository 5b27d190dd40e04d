"""What earlier appends left for `dedup`, as rows with addresses."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from shardwright.core import origins
from shardwright.core.frozen import frozen
from shardwright.core.manifest import Manifest
from shardwright.core.storage import Location
from shardwright.engine.cache import Cache
from shardwright.engine.inputs import append
from shardwright.engine.partitions.rows import Rows, columns_of, rows_of
from shardwright.engine.prepared import PreparedRecipe


@frozen
class EarlierRows:
    """Rows of a file that an earlier append left. Their addresses are negative, so they come before all records."""

    file: Location
    dtype: np.dtype[Any]
    start: int
    rows: int
    first_address: int

    def divided(self, most: int) -> list[Self]:
        return [
            replace(self, start=self.start + n, rows=min(most, self.rows - n), first_address=self.first_address + n)
            for n in range(0, self.rows, most)
        ]

    def load(self, cache: Cache) -> Rows:
        data = self.file.read(self.start * self.dtype.itemsize, (self.start + self.rows) * self.dtype.itemsize)
        return rows_of(address=self.first_address + np.arange(self.rows), **columns_of(np.frombuffer(data, self.dtype)))


class EarlierAppends:
    def __init__(self, prepared: PreparedRecipe, base: Manifest | None) -> None:
        self.first_address = 0
        self._prepared, self._base = prepared, base
        self._added: dict[str, EarlierRows] = {}

    def add(self, ending: str, dtype: np.dtype[Any]) -> list[EarlierRows]:
        """Give addresses to the rows of one rule's files, ascending from the first append to the last."""
        entries = [entry for entry in append.dedup_entries(self._base) if entry.file.endswith(ending)]
        for entry in reversed(entries):
            self.first_address -= (rows := entry.file_bytes // dtype.itemsize)
            file = append.whole_copy(self._prepared, entry)
            self._added[entry.file] = EarlierRows(file, dtype, 0, rows, self.first_address)
        return [self._added[entry.file] for entry in entries]

    def places(self, dtype: np.dtype[Any]) -> list[EarlierRows]:
        """The places that go with those rows, in the order of addresses. An append without origins has none."""
        entries = {entry.file: entry for entry in self._base.entries} if self._base else {}
        return [
            replace(rows, file=append.whole_copy(self._prepared, entry), dtype=dtype)
            for name, rows in reversed(self._added.items())
            if (entry := entries.get(origins.kept_name(name)))
        ]
