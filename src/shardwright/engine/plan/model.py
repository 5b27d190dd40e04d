"""The plan: every chunk, and where each of its records is staged."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt

from shardwright.core.frozen import frozen
from shardwright.core.manifest import InputCounts
from shardwright.core.origins import Origin
from shardwright.core.records.offsets import Numbers
from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.cache.blocks import BlockList, BlockReader, StoredBlock
from shardwright.engine.partitions.rows import Partition, Rows, columns_of
from shardwright.formats.base import ChunkSpec

if TYPE_CHECKING:
    from shardwright.engine.plan.cutting import Cut


@frozen
class PlannedChunk:
    key: str
    """Changes whenever its bytes may."""
    split: str
    index: int
    start: int
    stop: int
    """Its rows among the plan's."""
    rows: int
    skip: int
    tokens: int | None
    size: int
    windows: range = range(0)
    """Those of the plan that hold its rows."""
    blocks: range = range(0)
    """The numbers of the staged blocks that hold its records are all among these."""

    @property
    def spec(self) -> ChunkSpec:
        return ChunkSpec(self.split, self.index, self.stop - self.start, self.tokens, self.size)


@frozen
class PlannedRows:
    """Rows of the output, as the addresses of their segments. Unless packed, a row is one whole record."""

    address: Numbers
    size: npt.NDArray[Any]
    """About how many bytes each segment takes."""
    tokens: npt.NDArray[Any] | None = None
    """If every record has tokens. The first segment of a packed row counts the row's padding too."""
    start: Numbers | None = None
    length: Numbers | None = None
    edges: Numbers | None = None
    """If packed, row `i` is the segments from `edges[i]` to `edges[i + 1]`."""
    file: Numbers | None = None
    file_row: Numbers | None = None
    """With `output.origins`, each segment's place in `Snapshot.files`, and its row in that file."""
    span: Numbers | None = None
    """With those, if a step renumbers its records. See `Origins.span`."""

    @classmethod
    def of(cls, segments: Rows) -> Self:
        columns: dict[str, Any] = {name: each.astype(np.int64) for name, each in columns_of(segments, "opens").items()}
        return cls(**columns, edges=row_edges(segments))

    def __len__(self) -> int:
        return len(self.address) if self.edges is None else len(self.edges) - 1

    def segments(self, start: int, stop: int) -> slice:
        return slice(start, stop) if self.edges is None else slice(int(self.edges[start]), int(self.edges[stop]))

    def between(self, start: int, stop: int) -> "PlannedRows":
        span = self.segments(start, stop)
        own: dict[str, Any] = {name: array[span] for name, array in vars(self).items() if array is not None}
        own["edges"] = None if self.edges is None else self.edges[start : stop + 1] - span.start
        return PlannedRows(**own)


@frozen
class Window:
    """Rows that a worker gathers at once: some whole chunks, or a stretch of one."""

    start: int
    stop: int
    segments: Partition
    blocks: Numbers | None
    """The numbers of the staged blocks that hold its records, unless those are scattered first."""

    def load(self, cache: Cache) -> PlannedRows:
        return PlannedRows.of(self.segments.load(cache))

    def narrowed(self, start: int, stop: int) -> "Window":
        """The part of it among the plan's rows from `start` to `stop`, so that a task is sent no others.

        A window that is stored in a file stays whole, since only its place is sent.
        """
        if isinstance(segments := self.segments.content, StoredBlock):
            return self
        start, stop = max(start, self.start), min(stop, self.stop)
        first, end = start - self.start, stop - self.start
        own = segments[first:end] if (edges := row_edges(segments)) is None else segments[edges[first] : edges[end]]
        return Window(start, stop, Partition(own.dtype, own), self.blocks)

    def rows_of(self, chunk: "PlannedChunk | Cut") -> tuple[int, int]:
        """Which of its rows belong to this chunk."""
        return max(chunk.start, self.start) - self.start, min(chunk.stop, self.stop) - self.start


def row_edges(segments: Rows) -> Numbers | None:
    """Where each packed row starts, and where the last one ends. None unless these are packed."""
    if "opens" not in (segments.dtype.names or ()):
        return None
    return np.append(np.flatnonzero(segments["opens"]), len(segments))


def per_row(amounts: Numbers, edges: Numbers | None) -> Numbers:
    return amounts if edges is None or len(amounts) == 0 else np.add.reduceat(amounts, edges[:-1])


def rejected_lines(cache: Cache, blocks: Sequence[tuple[int, StoredBlock]]) -> Iterator[bytes]:
    reader = BlockReader(cache.root, 0)
    for number, block in blocks:
        yield from (b'{"input":%d,%b' % (number, line[1:]) for line in reader.table(block)["line"].to_pylist())


@frozen
class Plan:
    key: str
    """A digest of the ledgers, and of the memory budget that decides the windows."""
    chunks: list[PlannedChunk]
    windows: list[Window]
    blocks: BlockList
    scatters: bool
    """Whether the records are regrouped by window before they are gathered."""
    schema: str | None
    """That of the staged records, if there are any."""
    per_token: list[str]
    """The fields that are packed."""
    counts: list[dict[str, Any]]
    by_input: list[InputCounts]
    examples: list[Origin]
    """Some dropped records, each with its `step` and `reason`. A `detail` may quote it, so they are not published."""
    drop_files: dict[str, Partition]
    """With `output.origins`, the bytes of the files that list all dropped records, by name."""
    rejected: list[tuple[int, StoredBlock]]
    dropped: list[tuple[int, StoredBlock]]
    """The blocks that hold the lines of `rejected.jsonl` and of `dropped.jsonl`, each with its input."""
    warnings: list[str]
    lengths: dict[str, Any]
    """A histogram of the records' lengths: `unit`, `edges` and `counts`."""
    dedup_files: dict[str, list[Partition]]
    """See `Deduplicated.files`."""

    def save(self, cache: Cache, name: str) -> None:
        checksummed.write_object(cache.plans / name, self)

    @classmethod
    def load(cls, cache: Cache, name: str) -> Self | None:
        return checksummed.read_object(cache.plans / name)
