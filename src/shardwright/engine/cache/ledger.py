"""A piece's ledger: all that the plan needs to know of its records, and none of their content."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from shardwright.core.records.token_fields import TokenFields
from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.drops import Drops, examples_of

_MOST_WARNINGS = 20
"""For one step. A message may quote its record, so there could be as many as there are records."""


def ledger_file(key: str) -> str:
    """Where a piece's ledger is, relative to the cache."""
    return f"pieces/{key}.ledger"


def records_file(key: str) -> str:
    """Where its records are."""
    return f"pieces/{key}.blocks"


def extras_file(key: str) -> str:
    """Where its other blocks are, if it has any. They stay when its records are freed."""
    return f"pieces/{key}.extras"


@dataclass
class StepCounts:
    """What became of the records in one step, while it runs."""

    rows_in: int = 0
    rows_out: int = 0
    tokens_out: int = 0
    rejected: list[tuple[str, int, str]] = field(default_factory=list)
    """Each with its file's name, its row and the reason."""
    dropped: list[tuple[str, int, str]] = field(default_factory=list)
    """The same, for those that it left out on purpose and named one by one, for `dropped.jsonl`."""
    drops: list[Drops] = field(default_factory=list)
    """All that it left out on purpose."""
    figures: Counter[str] = field(default_factory=Counter)
    warnings: dict[str, tuple[int, str]] = field(default_factory=dict)
    """Each message, with the number of records that got it and the place of the first."""
    lacking: Counter[str] = field(default_factory=Counter)
    """Each of `Chain.typed_paths` or `Operation.named_fields`, with the number of records in batches without it."""
    key_kinds: dict[str, dict[str, str]] = field(default_factory=dict)
    """For `dedup` and splits: each field's `measures.key_kinds`, with the place of the first record of each."""

    def add_warnings(self, warnings: dict[str, tuple[int, str]]) -> None:
        for message, (records, place) in warnings.items():
            if message in self.warnings or len(self.warnings) < _MOST_WARNINGS:
                earlier, first = self.warnings.get(message, (0, place))
                self.warnings[message] = (earlier + records, first)

    def add_key_kinds(self, later: dict[str, dict[str, str]]) -> None:
        for name, kinds in later.items():
            self.key_kinds[name] = kinds | self.key_kinds.get(name, {})

    def add(self, other: "StepCounts") -> None:
        self.rows_in += other.rows_in
        self.rows_out += other.rows_out
        self.tokens_out += other.tokens_out
        self.drops += other.drops
        self.rejected += other.rejected
        self.dropped += other.dropped
        self.add_warnings(other.warnings)
        self.figures.update(other.figures)
        self.lacking.update(other.lacking)
        self.add_key_kinds(other.key_kinds)

    def totals(self, name_of: Callable[[int], str]) -> dict[str, Any]:
        """All but the records themselves, under the names that the manifest has for them. `name_of` names a file."""
        reasons: Counter[str] = Counter()
        for each in self.drops:
            reasons[each.reason] += len(each)
        amounts = {"rejected": len(self.rejected), "dropped": len(self.dropped), "drops": reasons}
        return vars(self) | amounts | {"examples": examples_of(self.drops, name_of)}

    def to_json(self, files: Sequence[int]) -> dict[str, Any]:
        """For a checkpoint of these files."""
        filled = {name: value for name, value in vars(self).items() if value}
        return filled | {"drops": [each.to_json(files) for each in self.drops]}

    @classmethod
    def from_json(cls, stored: dict[str, Any], files: Sequence[int]) -> Self:
        return replace(cls(**stored), drops=[Drops.from_json(each, files) for each in stored["drops"]])


@dataclass
class Ledger:
    counts: list[dict[str, Any]]
    """`StepCounts.totals` for reading, for each step, and for each of `chain.KEY_USERS`."""
    blocks: list[StoredBlock]
    rejected: list[StoredBlock]
    dropped: list[StoredBlock]
    """These hold the piece's lines of `rejected.jsonl` and of `dropped.jsonl`."""
    schemas: dict[str, int]
    """Each schema in order of appearance, with the first record that has it."""
    token_fields: TokenFields
    columns: checksummed.Arrays
    """For each record: `id`, `file` (among the piece's), `row`, `size`, `tokens` (-1 without `input_ids`), and
    `key:<field>` hashes. After a batch function that is not `aligned`, also `span`, as in `Origins`."""
    drops: list[StoredBlock] = field(default_factory=list)
    """These hold `drops.as_table`, in which `step` is a place in `counts`, and `file` is among the piece's."""
    sampled_files: list[int] | None = None
    """Which of a sample's files are the piece's."""
    signatures: list[StoredBlock] = field(default_factory=list)
    """These have a column for each of `Chain.signed_fields`, with the values of one record after another.
    None spans two of `blocks`."""

    def column(self, name: str) -> npt.NDArray[Any]:
        if name == "span" and name not in self.columns:
            return np.ones(len(self.columns["row"]), np.uint8)
        return self.columns[name]

    def files_among(self, possible: npt.NDArray[np.int32]) -> npt.NDArray[np.int32]:
        """The piece's files as places in a snapshot, given its `Snapshot.files_of`."""
        return possible if self.sampled_files is None else possible[self.sampled_files]

    def save(self, cache: Cache, key: str) -> None:
        lists = [self.blocks, self.rejected, self.dropped, self.drops, self.signatures]
        header = [self.counts, *lists, self.schemas, sorted(self.token_fields.uneven), self.token_fields.padded]
        checksummed.write(cache.root / ledger_file(key), [*header, self.sampled_files], self.columns)

    @classmethod
    def load(cls, cache: Cache, key: str) -> Self | None:
        if (found := checksummed.read(cache.root / ledger_file(key))) is None:
            return None
        counts, *lists, schemas, uneven, padded, sampled = found.value
        blocks, rejected, dropped, drops, signatures = ([StoredBlock(*block) for block in each] for each in lists)
        token_fields = TokenFields(frozenset(uneven), padded)
        return cls(counts, blocks, rejected, dropped, schemas, token_fields, found.arrays, drops, sampled, signatures)
