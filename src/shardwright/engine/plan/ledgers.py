"""Every record of a build in input order, as columns of numbers."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records.arrays import offsets_of
from shardwright.core.records.schemas import from_text
from shardwright.engine.cache.ledger import Ledger
from shardwright.engine.inputs.snapshot import Snapshot

Numbers = npt.NDArray[np.int64]


class Ledgers:
    """All the pieces' ledgers, joined. A record is known by its number: its place in the columns."""

    def __init__(self, snapshot: Snapshot, ledgers: Sequence[Ledger]) -> None:
        self.snapshot = snapshot
        self.counts = [ledger.counts for ledger in ledgers]
        self.blocks = [block for ledger in ledgers for block in ledger.blocks]
        by_input = [(piece.input, ledger) for piece, ledger in zip(snapshot.pieces, ledgers, strict=True)]
        self.rejected = [(number, block) for number, ledger in by_input for block in ledger.rejected]
        self.dropped = [(number, block) for number, ledger in by_input for block in ledger.dropped]
        self.uneven = {name for ledger in ledgers for name in ledger.uneven}
        self._starts = offsets_of([sum(block.rows for block in ledger.blocks) for ledger in ledgers])
        self._schemas: dict[str, int] = {}
        parts = defaultdict(list)
        for ledger, start in zip(ledgers, self._starts.tolist(), strict=False):
            for name, column in ledger.columns.items():
                parts[name].append(column)
            for text, first in ledger.schemas.items():
                self._schemas.setdefault(text, start + first)
        self._columns = {name: np.concatenate(each) for name, each in parts.items()}

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def has_tokens(self) -> bool:
        """Whether every record has."""
        return len(self) > 0 and bool(self._columns["tokens"].min() >= 0)

    def placed_schemas(self) -> list[tuple[pa.Schema, str]]:
        """Each schema with the first place that has it, for `schemas.unify`."""
        places = ((text, *self._origin(record)) for text, record in self._schemas.items())
        return [(from_text(text), f"{file} (from row {row + 1})" if row else file) for text, file, row in places]

    def column(self, name: str) -> npt.NDArray[Any]:
        if len(self) == 0:
            return np.empty((0, 2) if name.startswith("key:") else 0, np.int64 if name in _COUNTS else np.uint64)
        return self._columns[name]

    def input_of(self, records: Numbers) -> Numbers:
        return np.array([piece.input for piece in self.snapshot.pieces], np.int64)[self._piece_of(records)]

    def place(self, record: int) -> str:
        file, row = self._origin(record)
        return f"{file}, row {row + 1}"

    def _piece_of(self, records: Any) -> Any:
        return np.searchsorted(self._starts, records, side="right") - 1

    def _origin(self, record: int) -> tuple[str, int]:
        files = self.snapshot.files_of(self.snapshot.pieces[self._piece_of(record)])
        return self.snapshot.files[files[self._columns["file"][record]]].shown, int(self._columns["row"][record])


_COUNTS = ("size", "tokens")
