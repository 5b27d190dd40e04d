"""Rows of numbers, held as one NumPy array with named fields, and partitions of them in the cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from shardwright.engine.cache import Cache
from shardwright.engine.cache.blocks import BlockReader, LazyFile, StoredBlock
from shardwright.engine.stage import fetch_all

Rows = npt.NDArray[Any]


def rows_of(**columns: npt.NDArray[Any]) -> Rows:
    length = len(next(iter(columns.values())))
    rows = np.empty(length, [(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
    for name, column in columns.items():
        rows[name] = column
    return rows


def columns_of(rows: Rows, *left_out: str) -> dict[str, npt.NDArray[Any]]:
    return {name: rows[name] for name in rows.dtype.names or () if name not in left_out}


def stacked(parts: Sequence[Rows]) -> Rows:
    """`np.concatenate`, which would copy field by field."""
    if len(parts) == 1:
        return parts[0]
    assert all(part.dtype == parts[0].dtype for part in parts)
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


class Loadable(Protocol):
    """Rows that a task can get: a stored partition, or one that is worked out when it is loaded."""

    @property
    def rows(self) -> int:
        """How many there are, at most."""

    def load(self, cache: Cache) -> Rows: ...


# Stored plans hold pickles of partitions, which would not load into a class made by `frozen`.
@dataclass(frozen=True, slots=True)
class Partition:
    dtype: np.dtype[Any]
    content: StoredBlock | Rows
    """The rows themselves, if they are too few to be worth a file."""

    @property
    def rows(self) -> int:
        return self.content.rows if isinstance(self.content, StoredBlock) else len(self.content)

    def load(self, cache: Cache) -> Rows:
        if isinstance(self.content, StoredBlock):
            return np.frombuffer(BlockReader(cache.root, 0).checked(self.content), self.dtype)
        return self.content


@dataclass(frozen=True, slots=True)
class Joined:
    """Neighbours, loaded as one."""

    members: Sequence[Loadable]

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.members)

    def load(self, cache: Cache) -> Rows:
        return stacked(fetch_all(cache, lambda each: each.load(cache), self.members))


@dataclass(frozen=True, slots=True)
class Mapped:
    """What a function makes of some rows. It gives no more rows than it gets."""

    source: Loadable
    function: Callable[[Rows], Rows]

    @property
    def rows(self) -> int:
        return self.source.rows

    def load(self, cache: Cache) -> Rows:
        return self.function(self.source.load(cache))


def total_rows(sources: Iterable[Loadable]) -> int:
    return sum(each.rows for each in sources)


class TaskStore(LazyFile):
    """Where one task reads, and the one file that it writes. Without a file, what it saves stays in memory."""

    def __init__(self, cache: Cache, file: str | None = None) -> None:
        super().__init__(cache.root, file)
        self.cache = cache

    def save(self, rows: Rows) -> Partition:
        if self._file is None or len(rows) == 0:
            return Partition(rows.dtype, rows)
        return Partition(rows.dtype, self.writer.add_bytes(rows.view(np.uint8).data, len(rows)))
