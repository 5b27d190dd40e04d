"""Every record of a build in input order, as columns of numbers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core import ids
from shardwright.core.records.arrays import offsets_of
from shardwright.core.records.schemas import from_text
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.ledger import Ledger, StepCounts
from shardwright.engine.inputs.snapshot import ScannedFile, Unit

Numbers = npt.NDArray[np.int64]


@dataclass
class Ledgers:
    """A record is known by its number: its place in these columns."""

    units: Sequence[Unit]
    files: Sequence[ScannedFile]
    unit_starts: Numbers
    """The number of each unit's first record, then the total."""
    columns: dict[str, npt.NDArray[Any]]
    """As in a ledger. In a one-pass build there is only `id`."""
    tallies: list[list[StepCounts]]
    blocks: list[StoredBlock] = field(default_factory=list)
    shifts: Numbers = field(default_factory=lambda: np.empty(0, np.int64))
    """What to add to a number in each unit to get its place among all the blocks' rows."""
    schemas: dict[str, int] = field(default_factory=dict)
    """Each schema in order of appearance, with the first unit that has it."""
    uneven: set[str] = field(default_factory=set)

    @classmethod
    def of_ledgers(cls, units: Sequence[Unit], files: Sequence[ScannedFile], loaded: Sequence[Ledger]) -> Self:
        found = {}
        staged = 0
        for ledger in loaded:
            start = 0
            for report in ledger.units:
                found[report.key] = (ledger, report, start, staged + start)
                start += report.rows
            staged += start
        entries = [found[unit.key] for unit in units]
        starts = offsets_of([report.rows for _, report, _, _ in entries])
        parts = defaultdict(list)
        schemas: dict[str, int] = {}
        for number, (ledger, report, start, _) in enumerate(entries):
            for name, column in ledger.columns.items():
                parts[name].append(column[start : start + report.rows])
            for place in report.schemas:
                schemas.setdefault(ledger.schemas[place], number)
        columns = {name: np.concatenate(each) for name, each in parts.items()}
        return cls(
            units,
            files,
            starts,
            columns,
            tallies=[report.steps for _, report, _, _ in entries],
            blocks=[block for ledger in loaded for block in ledger.blocks],
            shifts=np.array([place for *_, place in entries], np.int64) - starts[:-1],
            schemas=schemas,
            uneven={name for ledger in loaded for name in ledger.uneven},
        )

    @classmethod
    def of_row_counts(cls, units: Sequence[Unit], files: Sequence[ScannedFile], steps: Sequence[int]) -> Self:
        """For a one-pass build. `steps` says how many steps each input has."""
        counts = [unit.rows or 0 for unit in units]
        record_ids = [
            ids.child(ids.of_file(unit.input, files[unit.file or 0].name), np.arange(rows) + unit.first_row)
            for unit, rows in zip(units, counts, strict=True)
        ]
        tallies = [[StepCounts(rows, rows)] * (1 + steps[unit.input]) for unit, rows in zip(units, counts, strict=True)]
        return cls(units, files, offsets_of(counts), {"id": np.concatenate(record_ids)} if units else {}, tallies)

    def __len__(self) -> int:
        return int(self.unit_starts[-1])

    @cached_property
    def has_tokens(self) -> bool:
        """Whether every record has."""
        return "tokens" in self.columns and bool(self.columns["tokens"].min() >= 0)

    def placed_schemas(self) -> list[tuple[pa.Schema, str]]:
        """Each schema with the first place that has it, for `schemas.unify`."""
        return [(from_text(text), self.unit_place(unit)) for text, unit in self.schemas.items()]

    def column(self, name: str) -> npt.NDArray[Any]:
        if len(self) == 0:
            return np.empty((0, 2) if name.startswith("key:") else 0, np.int64 if name in _COUNTS else np.uint64)
        return self.columns[name]

    def unit_of(self, records: Numbers) -> Numbers:
        return np.searchsorted(self.unit_starts, records, side="right") - 1

    def input_of(self, records: Numbers) -> Numbers:
        return np.array([unit.input for unit in self.units], np.int64)[self.unit_of(records)]

    def addresses(self, records: Numbers) -> tuple[Numbers, Numbers]:
        """Each record's block and its row there; in a one-pass build, its unit and its row there."""
        unit = self.unit_of(records)
        if not self.blocks:
            return unit, records - self.unit_starts[unit]
        block_starts = offsets_of([block.rows for block in self.blocks])
        staged = records + self.shifts[unit]
        block = np.searchsorted(block_starts, staged, side="right") - 1
        return block, staged - block_starts[block]

    def identities(self, records: Numbers) -> ids.Ids:
        """A hash of each record that changes whenever its content may."""
        unit_keys = np.array([int(unit.key[:16], 16) for unit in self.units], np.uint64)
        hashes = ids.child(unit_keys[self.unit_of(records)], self.column("id")[records])
        return ids.child(hashes, self.columns["size"][records]) if "size" in self.columns else hashes

    def unit_place(self, number: int) -> str:
        unit = self.units[number]
        if unit.file is None:
            return f"the sample of inputs[{unit.input}]"
        return self.files[unit.file].shown + (f" (from row {unit.first_row + 1})" if unit.first_row else "")

    def place(self, record: int) -> str:
        unit = self.units[int(self.unit_of(np.array([record]))[0])]
        shown = f"a file of inputs[{unit.input}]" if unit.file is None else self.files[unit.file].shown
        return f"{shown}, row {self.columns['row'][record] + 1}"


_COUNTS = ("row", "size", "tokens")
