"""Feeds: stretches of raw records that travel to a worker and give it batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from shardwright import sources
from shardwright.core import ids
from shardwright.core.errors import DataError
from shardwright.core.records import schemas
from shardwright.core.records.batch import Batch, Origins, Scope
from shardwright.core.storage import Location
from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.cache.gathering import Selection, gather
from shardwright.engine.inputs.stamps import unchanged
from shardwright.sources import base
from shardwright.sources.base import BadRecord, InputFile, Part, row_count

LastPart = dict[tuple[str, int, str], list[base.Block]]
"""Holds the part read last, for a task whose chunks each take some of its rows."""


@dataclass(frozen=True)
class FileLabel:
    name: str
    """As in the manifest."""
    shown: str
    """As in messages."""


@dataclass(frozen=True, kw_only=True)
class Feed(ABC):
    input: int
    labels: Mapping[int, FileLabel]
    """For each number in `Origins.file`."""
    whole_files: Mapping[int, "WholeFile"] = field(default_factory=dict)
    """Only for steps that read a record's whole file."""

    @abstractmethod
    def batches(self, scope: Scope, last_part: LastPart | None = None) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class WholeFile:
    digest: str
    feeds: list[Feed]


@dataclass(frozen=True, kw_only=True)
class _Consecutive(Feed):
    """Rows of one file from `first_row` on; all of them, or those in `chosen`."""

    number: int
    first_row: int
    chosen: npt.NDArray[np.int64] | None = None

    def _numbered(self, blocks: Iterable[base.Block], scope: Scope) -> Iterator[Batch]:
        file_id = ids.of_file(self.input, self.labels[self.number].name)
        stop = self.first_row
        for block in blocks:
            start, stop = stop, stop + row_count(block)
            if self.chosen is None:
                rows = np.arange(start, stop)
            else:
                rows = self.chosen[slice(*np.searchsorted(self.chosen, [start, stop]))]
            if len(rows) and isinstance(block, BadRecord):
                scope.reject(self.number, start, block.reason)
            elif len(rows) and not isinstance(block, BadRecord):
                every_row = np.arange(start, stop)
                origins = Origins(ids.child(file_id, every_row), np.full(stop - start, self.number), every_row)
                whole = Batch(block, origins, scope)
                dense = rows[-1] - rows[0] + 1 == len(rows)
                yield whole.take(slice(rows[0] - start, rows[-1] + 1 - start) if dense else rows - start)
            if self.chosen is not None and stop > self.chosen[-1]:
                return


@dataclass(frozen=True, kw_only=True)
class FileFeed(_Consecutive):
    file: InputFile
    part: Part
    digest: str
    depends_on: Mapping[str, str]

    def batches(self, scope: Scope, last_part: LastPart | None = None) -> Iterator[Batch]:
        with unchanged(self.file, self.digest, self.depends_on):
            if last_part is None:
                yield from self._numbered(self._blocks(), scope)
                return
            if (key := (self.file.location.url, self.first_row, self.part.digest + str(self.input))) not in last_part:
                last_part.clear()
                last_part[key] = list(self._blocks())
            yield from self._numbered(last_part[key], scope)

    def _blocks(self) -> Iterator[base.Block]:
        rows = 0
        for block in sources.read(self.file, self.part):
            rows += row_count(block)
            yield block
        if self.part.rows not in (None, rows):
            raise DataError(f"{self.file.location} gave {rows:,} records where {self.part.rows:,} were counted")


@dataclass(frozen=True, kw_only=True)
class MemoryFeed(_Consecutive):
    payload: bytes
    fields: tuple[str, ...] | None
    types: dict[str, object] | None

    def batches(self, scope: Scope, last_part: LastPart | None = None) -> Iterator[Batch]:
        from shardwright.sources import memory

        return self._numbered(sources.shape(memory.unpack(self.payload), self.fields, self.types), scope)


@dataclass(frozen=True, kw_only=True)
class SampleFeed(Feed):
    """Records that were staged raw, in a sample's order."""

    cache: Location
    selection: Selection
    schema: str
    size: int
    origins: Origins
    bad_records: list[tuple[int, int, str]]
    """Those that were drawn but could not be parsed: file, row and reason."""

    def batches(self, scope: Scope, last_part: LastPart | None = None) -> Iterator[Batch]:
        for file, row, reason in self.bad_records:
            scope.reject(file, row, reason)
        start = 0
        for table in gather(BlockReader(self.cache, 0), self.selection, schemas.from_text(self.schema), self.size):
            yield Batch(table, self.origins.take(slice(start, start := start + len(table))), scope)
