"""An input's chain: its own steps, then the shared ones, ready to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from shardwright.core import digests, ids
from shardwright.steps import Operation

READ = "read"
"""What counts and `rejected.jsonl` call the reading of an input."""
KEY_USERS = ("splits", "dedup")
"""The sections of a recipe that may name a field, in the order in which a record that lacks it is rejected."""


class Keyed(Protocol):
    """What keys need to know of a part."""

    @property
    def key(self) -> str: ...

    @property
    def file_digest(self) -> str: ...


@dataclass(frozen=True)
class BoundStep:
    """One step as it applies to one input."""

    kind: str
    operation: Operation
    shared: bool
    key: str
    """A digest of its options, its code and what that uses."""


@dataclass(frozen=True)
class Chain:
    input: int
    reading_key: str
    """A digest of the options that decide the input's records before any step."""
    steps: Sequence[BoundStep]
    seed: int
    skips: bool
    """Whether a bad record is left out, rather than the end of the build."""
    key_fields: Mapping[str, str]
    """The field that each of `KEY_USERS` names, if any. The plan needs its hashes."""

    @property
    def batch_multiple(self) -> int:
        """Rows that we divide ourselves are divided so that no batch of a batch function comes up short."""
        return next(filter(None, (step.operation.batch_size for step in self.steps)), 1)

    @property
    def reads_whole_file(self) -> bool:
        return any(step.operation.reads_whole_file for step in self.steps)

    @cached_property
    def key(self) -> str:
        """A digest of all but the input's content that decides its pieces."""
        return digests.of_json(self.reading_key, [step.key for step in self.steps], self.skips, self.key_fields)

    def piece_key(self, parts: Sequence[Keyed]) -> str:
        files = [part.file_digest for part in parts] if self.reads_whole_file else None
        return digests.of_json(self.key, [part.key for part in parts], files)

    def file_id(self, name: str) -> np.uint64:
        return ids.of_file(self.input, name)
