"""The plan: every chunk, and where each of its records is staged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.cache.blocks import BlockReader, StoredBlock
from shardwright.engine.plan.ledgers import Numbers
from shardwright.formats.base import ChunkSpec


@dataclass(frozen=True)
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

    @property
    def spec(self) -> ChunkSpec:
        return ChunkSpec(self.split, self.index, self.stop - self.start, self.tokens, self.size)


@dataclass(frozen=True)
class PlannedRows:
    """Rows of the output, as the addresses of their segments. Unless packed, a row is one whole record."""

    block: npt.NDArray[Any]
    row: npt.NDArray[Any]
    size: npt.NDArray[Any]
    """About how many bytes each segment takes."""
    start: Numbers | None = None
    length: Numbers | None = None
    edges: Numbers | None = None
    """If packed, row `i` is the segments from `edges[i]` to `edges[i + 1]`."""

    def __len__(self) -> int:
        return len(self.block) if self.edges is None else len(self.edges) - 1

    def segments(self, start: int, stop: int) -> slice:
        return slice(start, stop) if self.edges is None else slice(int(self.edges[start]), int(self.edges[stop]))

    def between(self, start: int, stop: int) -> "PlannedRows":
        span = self.segments(start, stop)
        edges = None if self.edges is None else self.edges[start : stop + 1] - span.start
        own: dict[str, Any] = {name: array[span] for name, array in self.arrays().items()}
        own["edges"] = edges
        return PlannedRows(**own)

    def row_sizes(self) -> Numbers:
        return self.size if self.edges is None else per_row(self.size, self.edges)

    def arrays(self) -> dict[str, Any]:
        return {name: array for name, array in vars(self).items() if array is not None}


def rejected_lines(cache: Cache, blocks: Sequence[tuple[int, StoredBlock]]) -> Iterator[bytes]:
    reader = BlockReader(cache.root, 0)
    for number, block in blocks:
        yield from (b'{"input":%d,%b' % (number, line[1:]) for line in reader.table(block)["line"].to_pylist())


def per_row(amounts: Numbers, edges: Numbers) -> Numbers:
    return np.add.reduceat(amounts, edges[:-1]) if len(amounts) else amounts


@dataclass(frozen=True)
class Plan:
    chunks: list[PlannedChunk]
    rows: PlannedRows
    blocks: list[StoredBlock]
    schema: str | None
    """That of the staged records, if there are any."""
    per_token: list[str]
    """The fields that are packed."""
    counts: list[dict[str, Any]]
    rejected: list[tuple[int, StoredBlock]]
    dropped: list[tuple[int, StoredBlock]]
    """The blocks that hold the lines of `rejected.jsonl` and of `dropped.jsonl`, each with its input."""
    warnings: list[str]
    lengths: dict[str, Any]
    """A histogram of the records' lengths: `unit`, `edges` and `counts`."""
    dedup_keys: npt.NDArray[np.uint64] = field(default_factory=lambda: np.empty((0, 2), np.uint64))
    """In mode `append`, the hashes that later appends must not repeat."""

    def save(self, cache: Cache, name: str) -> None:
        header = {
            each.name: getattr(self, each.name) for each in fields(self) if each.name not in ("rows", "dedup_keys")
        }
        checksummed.write(cache.plans / name, header, self.rows.arrays() | {"dedup_keys": self.dedup_keys})

    @classmethod
    def load(cls, cache: Cache, name: str) -> Self | None:
        if (found := checksummed.read(cache.plans / name)) is None:
            return None
        header, arrays = found.value, dict(found.arrays)
        header["chunks"] = [PlannedChunk(**chunk) for chunk in header["chunks"]]
        header["blocks"] = [StoredBlock(*block) for block in header["blocks"]]
        for key in ("rejected", "dropped"):
            header[key] = [(number, StoredBlock(*block)) for number, block in header[key]]
        return cls(**header, dedup_keys=arrays.pop("dedup_keys"), rows=PlannedRows(**arrays))
