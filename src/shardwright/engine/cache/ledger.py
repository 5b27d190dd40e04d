"""A piece's ledger: all that the plan needs to know of its records, and none of their content."""

from dataclasses import dataclass, field
from typing import Self

from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.cache.blocks import StoredBlock


@dataclass
class StepCounts:
    rows_in: int = 0
    rows_out: int = 0
    rejected: list[tuple[str, int, str]] = field(default_factory=list)
    """Each with its file's name, its row and the reason."""
    figures: dict[str, int] = field(default_factory=dict)


@dataclass
class UnitReport:
    """What came of one unit. Its records follow those of the unit before it in the piece."""

    key: str
    rows: int
    schemas: list[int]
    """Its records' schemas in order of appearance, as places in `Ledger.schemas`."""
    steps: list[StepCounts]
    """Reading, then each step."""


@dataclass
class Ledger:
    units: list[UnitReport]
    blocks: list[StoredBlock]
    schemas: list[str]
    uneven: list[str]
    """Fields that, in some record, do not hold one value for each token."""
    columns: checksummed.Arrays
    """For each record: `id`, `row`, `size`, `tokens` (-1 without `input_ids`), and `key:<field>` hashes."""

    def save(self, cache: Cache, key: str) -> None:
        header = [self.units, [list(block) for block in self.blocks], self.schemas, self.uneven]
        checksummed.write(cache.pieces / f"{key}.ledger", header, self.columns)

    @classmethod
    def load(cls, cache: Cache, key: str) -> Self | None:
        if (found := checksummed.read(cache.pieces / f"{key}.ledger")) is None:
            return None
        units, blocks, schemas, uneven = found.value
        reports = [UnitReport(**unit | {"steps": [StepCounts(**step) for step in unit["steps"]]}) for unit in units]
        return cls(reports, [StoredBlock(*block) for block in blocks], schemas, uneven, found.arrays)
