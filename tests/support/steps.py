"""Run steps over a few records, without a build."""

import pickle
from collections import Counter
from dataclasses import dataclass, field

import cloudpickle
import numpy as np

from shardwright.core import ids
from shardwright.core.errors import DataError
from shardwright.core.options import explained
from shardwright.core.records.batch import Batch, Origins, Scope
from shardwright.steps import STEPS, Operation, Step


@dataclass
class SmallScope(Scope):
    """One file, `data.jsonl`. `files` holds the batches that `pool` gives for each file."""

    seed: int = 0
    skips: bool = False
    rejected: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    named_drops: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    files: dict = field(default_factory=dict)

    def place(self, file, row):
        return f"data.jsonl, row {row}"

    def reject(self, file, row, reason, cause=None):
        if not self.skips or isinstance(cause, OSError | MemoryError):
            raise DataError(f"{self.place(file, row)}: {reason}") from cause
        self.rejected.append((row, reason))

    def warn(self, file, row, message):
        self.warnings.append((row, message))

    def dropped(self, file, row, reason):
        self.named_drops.append((row, reason))

    def count(self, label, amount):
        self.counts[label] += amount

    def pool(self, file, digest):
        if not hasattr(file, "source"):
            return digest(self.files[int(file)])
        blocks = (block for part in file.source.scan(file).parts for block in file.source.read(file, part))
        batches = []
        for block in blocks:
            batches.append(batch_of(block, self, first_row=sum(map(len, batches))))
        return digest(batches)


@dataclass
class Outcome:
    batches: list
    scope: SmallScope

    @property
    def records(self):
        return [record for batch in self.batches for record in batch.records()]

    @property
    def table(self):
        return Batch.concat(self.batches).table()

    @property
    def ids(self):
        return [each for batch in self.batches for each in batch.origins.id.tolist()]

    @property
    def rows(self):
        return [each for batch in self.batches for each in batch.origins.row.tolist()]

    @property
    def rejected(self):
        return self.scope.rejected


def batch_of(data, scope=None, first_row=0):
    """A list of records or a table, as consecutive rows of one file."""
    rows = np.arange(first_row, first_row + len(data))
    origins = Origins(ids.child(ids.of_file(0, "data.jsonl"), rows), np.zeros(len(data), np.int64), rows)
    return Batch(data, origins, scope or SmallScope())


def make_step(given):
    """A step from its form in a recipe: `{"select": {"fields": ["text"]}}`."""
    if isinstance(given, Step):
        return given
    ((name, options),) = given.items()
    with explained(name):
        return STEPS.get(name).model_validate(options)


def prepare(given, folder="."):
    return make_step(given).prepare(str(folder))


def run_step(given, data, *, folder=".", batch_rows=None, seed=0, skip=False):
    """Run a step or an operation over `data` as a worker does: from its pickle, `batch_rows` at a time."""
    operation = given if isinstance(given, Operation) else prepare(given, folder)
    operation = pickle.loads(cloudpickle.dumps(operation))
    scope = SmallScope(seed, skip)
    whole, size = batch_of(data, scope), batch_rows or max(len(data), 1)
    scope.files[0] = [whole.take(slice(start, start + size)) for start in range(0, len(data), size)]
    return Outcome(list(operation.apply(iter(scope.files[0]))), scope)
