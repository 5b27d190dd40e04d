"""An input's chain: its own steps, then the shared ones, each with a key that covers all before it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from shardwright.core import digests, ids
from shardwright.core.errors import RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.text import minhash
from shardwright.steps import Operation
from shardwright.steps.base import PoolByParts, PoolingOperation

READ = "read"
"""What counts and `rejected.jsonl` call the reading of an input."""
KEY_USERS = ("splits", "dedup")
"""The sections of a recipe that may name a field, in the order in which a record that lacks it is rejected."""


@frozen(slots=True)
class KeyedPart:
    """Raw records that go through the steps together: a part of a file, or of a sample."""

    key: str
    """A hash of all that decides its records before any step runs."""
    input: int
    file: int | None
    """A place in `Snapshot.files`. None in a sample, where `first_row` is a place in the sample."""
    number: int
    """Its place in its file's `Scan.parts`."""
    first_row: int
    rows: int | None
    size: int
    file_digest: str
    """Of its whole file, or of all a sample's files, for a step that reads beyond the part."""
    chosen: npt.NDArray[np.int64] | None = None
    """The rows of the file to read, where a `limit` or a `sample` leaves out others."""
    joins_at: float = math.inf
    """It joins the previous part's group if `Chain.span` is greater than this. So below 1, it always joins."""
    excluded: Sequence[int] = ()
    """The rows of the file in this part that `exclude` lists, in order."""

    @property
    def expected_rows(self) -> int:
        """A compressed stream's rows are not known until it is read."""
        return max(self.size // 1000, 1) if self.rows is None else self.rows


@frozen
class BoundStep:
    """One step as it applies to one input."""

    kind: str
    name: str
    operation: Operation
    shared: bool
    options: Mapping[str, Any]
    """With the recipe's seed, if the step uses it."""
    checkpoint: bool | None
    """Whether its results are kept. None leaves that to what they cost."""
    gpus: float = 0
    """For each of its workers. With any, it runs on a pool of its own, and `checkpoint` is true."""
    places: Sequence[str] = ()
    """The recipe's folder and the current one, from which it may import modules while it runs."""
    imported: Mapping[str, str | None] = field(default_factory=dict)
    """The files that it imported so in earlier builds, each with its digest now."""
    edited: Mapping[str, str | None] = field(default_factory=dict)
    """What of these has changed since it was first seen. `imports.with_imports` fills in all three."""

    @cached_property
    def code_key(self) -> str:
        return digests.of_json(self.kind, self.options, self.operation.fingerprint, dict(self.operation.environment))

    @cached_property
    def own_key(self) -> str:
        """A digest of all that decides what it makes of its records. Its name, `checkpoint` and `gpus` do not."""
        return digests.of_json(self.code_key, self.edited)


@frozen
class Chain:
    """A `depth` is a number of steps: at depth 0, records are as they were read."""

    input: int
    identity: str
    """What stands for the input in record ids: its name, or else its number."""
    in_memory: bool
    reading_key: str
    """A digest of the options that decide the input's records before any step."""
    steps: Sequence[BoundStep]
    seed: int
    skips: bool
    """Whether a bad record is left out, rather than the end of the build."""
    key_fields: Mapping[str, Sequence[str]]
    """The fields that each of `KEY_USERS` names, if any. The plan needs their hashes."""
    signed_fields: Sequence[str]
    """Those of which it also needs MinHash signatures."""
    picking: Mapping[str, Any]
    """The input's `limit` and `sample`, and the seed of the sample."""
    typed_paths: Sequence[str]
    """The keys of the input's `schema`."""

    @property
    def name(self) -> str | None:
        return None if self.identity == str(self.input) else self.identity

    @property
    def label(self) -> str:
        """What messages call the input."""
        return f"input {self.name}" if self.name else f"inputs[{self.input}]"

    @property
    def batch_multiple(self) -> int:
        """The first batch size among the steps. Parts of samples and data in memory hold a multiple of it."""
        return next(filter(None, (step.operation.batch_size for step in self.steps)), 1)

    def reads_whole_file(self, depth: int | None = None) -> bool:
        return any(step.operation.reads_whole_file for step in self.steps[:depth])

    def pool_by_parts(self) -> tuple[int, PoolByParts[Any, Any]] | None:
        """The depth of the first step that reads whole files, and its pool, if it takes them part by part."""
        for depth, step in enumerate(self.steps, 1):
            if (operation := step.operation).reads_whole_file:
                return (depth, operation.own_pool) if isinstance(operation, PoolingOperation) else None
        return None

    def gpu_steps(self, depth: int | None = None) -> list[BoundStep]:
        return [step for step in self.steps[:depth] if step.gpus]

    def check_may_read_files(self, depth: int) -> None:
        """The step at this depth takes whole files through the steps before it, in its own worker."""
        for step in self.gpu_steps(depth - 1):
            raise RecipeError(
                f"step {self.steps[depth - 1].name} reads whole files, so it cannot come after step {step.name}, "
                "which has `gpus`: change their order, or build in two recipes"
            )

    def span(self, depth: int | None = None) -> int:
        """The largest batch so far that may span files."""
        sizes = (step.operation.batch_size or 1 for step in self.steps[:depth] if step.operation.spans_files)
        return max(sizes, default=1)

    def groups(self, parts: Sequence[KeyedPart], depth: int | None = None) -> Iterator[slice]:
        """The stretches of these parts whose results are made and kept together. Deeper ones join shallower ones."""
        span = self.span(depth)
        starts = [place for place, part in enumerate(parts) if place == 0 or part.joins_at >= span]
        return (slice(*each) for each in pairwise([*starts, len(parts)]))

    @cached_property
    def _keys(self) -> list[str]:
        return list(accumulate((step.own_key for step in self.steps), digests.of_json, initial=self.reading_key))

    @cached_property
    def key(self) -> str:
        """A digest of all but the input's content that decides its pieces."""
        signed = dict.fromkeys(self.signed_fields, minhash.VERSION)
        return digests.of_json(self._keys[-1], self.skips, self.key_fields, signed)

    def results_key(self, parts: Sequence[KeyedPart], depth: int) -> str:
        """The key of one group's records at this depth, under which a checkpoint is kept."""
        files = [part.file_digest for part in parts] if self.reads_whole_file(depth) else None
        return digests.of_json(self._keys[depth], [part.key for part in parts], files)

    def checkpoint_keys(self, parts: Sequence[KeyedPart]) -> Iterator[str]:
        """Every key under which a step's results for these parts may be kept."""
        for depth in range(1, len(self.steps) + 1):
            yield from (self.results_key(parts[group], depth) for group in self.groups(parts, depth))

    def piece_key(self, parts: Sequence[KeyedPart]) -> str:
        return digests.of_json(self.key, self.results_key(parts, len(self.steps)))

    def file_id(self, name: str) -> np.uint64:
        return ids.of_file(self.identity, name)
