"""Running one step over one group of parts, and keeping its results if they are worth it."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from itertools import chain as chained
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from shardwright.core.errors import DataError
from shardwright.core.frozen import frozen
from shardwright.core.records.batch import Batch, Origins
from shardwright.core.records.offsets import run_edges
from shardwright.core.usercode import ImportedFile, ImportWatch
from shardwright.engine.cache import Cache
from shardwright.engine.cache.checkpoints import CheckpointWriter
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.chain import BoundStep, Chain
from shardwright.engine.imports import record_imports
from shardwright.engine.pieces import keeping, keys
from shardwright.engine.pieces.readers import PartReader
from shardwright.engine.pieces.scope import StepScope

_WORTH_A_WARNING_SECONDS = 0.2


@frozen
class Runner:
    """A chain as one worker holds it for a whole build, with what it remembers from piece to piece."""

    chain: Chain
    cache: Cache
    retries_rejected: bool
    indirect_imports: dict[str, ImportedFile]
    """One dict for all the chains; see `ImportWatch`."""
    stores_pixels: bool = False
    """Whether the recipe's format does."""
    whole_data: dict[int, Sequence[PartReader]] = field(default_factory=dict)
    """Its entry of `ChainRun.whole_files`, if the input is data in memory."""
    was_cheap: dict[int, bool] = field(default_factory=dict)
    watches: dict[int, ImportWatch] = field(default_factory=dict)
    """These two are by depth."""
    named_pools: dict[tuple[int, str], Any] = field(default_factory=dict)
    own_pools: dict[tuple[int, str], Any] = field(default_factory=dict)
    """What `Scope.pool` has made, by depth and file."""
    warnings: set[str] = field(default_factory=set)

    def may_reuse(self, counts: list[StepCounts]) -> bool:
        """Results that lack rejected records are only for a build that would reject them too."""
        return (self.chain.skips and not self.retries_rejected) or not any(each.rejected for each in counts)


class StepRun:
    """One step's work on one group, timed and watched apart from the steps before and after it."""

    def __init__(self, runner: Runner, depth: int, scope: StepScope) -> None:
        self._runner, self._scope = runner, scope
        self._step = step = runner.chain.steps[depth - 1]
        self._judge = keeping.Judge(runner.was_cheap.get(depth, False))
        if step.operation.watch_imports and depth not in runner.watches:
            runner.watches[depth] = ImportWatch(step.imported, runner.indirect_imports)
        self._watch = runner.watches.get(depth)
        self._seconds = 0.0
        self._given: list[Origins] = []
        self._made: list[Origins] = []
        # A later recipe may ask a checkpoint for the hashes of a field that is gone by then.
        replaced, later = step.operation.replaces, runner.chain.steps[depth - 1 :]
        needed = any(replaced in names for names in runner.chain.key_fields.values())
        needed = needed or any(each.checkpoint is not False for each in later)
        self._hashed = replaced if needed else None

    def run(self, given: Iterable[Batch], parts: int) -> Iterator[Batch]:
        if name := self._hashed:
            sign = name in self._runner.chain.signed_fields
            given = (keys.hashed(batch, name, batch.column(name), sign) for batch in given)
        if named := self._step.operation.named_fields:
            given = map(partial(self._scope.note_lacking, named), given)
        given = _noting_origins(self._scope.entering(given), self._given)
        streams = streams_for(self._step, _between(given, self._pause, self._resume), parts)
        made: Iterable[Batch] = chained.from_iterable(map(self._apply, streams))
        if self._step.operation.renumbers:
            made = map(_with_spans, made)
        yield from _noting_origins(self._scope.leaving(_between(made, self._resume, self._pause)), self._made)
        if not self._step.operation.one_to_one:
            self._scope.note_other_drops(self._given, self._made)
        self._record_imports()

    def _apply(self, batches: Iterator[Batch]) -> Iterable[Batch]:
        return self._step.operation.apply(batches)

    def _record_imports(self) -> None:
        if self._watch and (files := self._watch.new_files()):
            record_imports(self._step, self._runner.cache, files)

    def run_keeping_batches(
        self, given: Iterable[Batch], parts: int, writer: CheckpointWriter, files: list[int]
    ) -> Generator[Batch, None, bool]:
        """Returns whether the checkpoint is whole and worth keeping."""
        given_up, obstacle = False, None
        for batch in self.run(given, parts):
            self._judge.add(len(batch), keeping.size_of(batch))
            given_up = given_up or (not self._step.checkpoint and self._judge.gives_up(self._seconds))
            if not (given_up or obstacle):
                try:
                    writer.add(keeping.encode(batch, files))
                except keeping.Unkeepable as error:
                    obstacle = str(error)
            yield batch
        return self._is_kept(obstacle) and not given_up

    def run_keeping_mask(
        self, given: Iterable[Batch], parts: int, writer: CheckpointWriter, files: list[int]
    ) -> Generator[Batch, None, bool]:
        yield from self.run(given, parts)
        before, after = ([origins.id for origins in each] for each in (self._given, self._made))
        self._judge.add(sum(map(len, before)))
        try:
            if kept := self._is_kept(None):
                writer.add(keeping.encode_mask(before, after))
        except keeping.Unkeepable as error:
            return self._is_kept(str(error))
        return kept

    def _is_kept(self, obstacle: str | None) -> bool:
        if obstacle and self._step.gpus:
            raise DataError(f"step {self._step.name} has `gpus`, so its results must be kept, but {obstacle}")
        self._runner.was_cheap[self._scope.depth] = cheap = self._judge.is_cheap(self._seconds)
        worth_it = bool(self._step.checkpoint) or not cheap
        if worth_it and obstacle and (self._step.checkpoint or self._seconds > _WORTH_A_WARNING_SECONDS):
            self._runner.warnings.add(
                f"the results of step {self._step.name} cannot be kept, so any later change runs it again: {obstacle}"
            )
        return worth_it and not obstacle

    def _resume(self) -> None:
        if self._watch:
            self._watch.enter()
        self._seconds -= time.perf_counter()

    def _pause(self) -> None:
        self._seconds += time.perf_counter()
        if self._watch:
            self._watch.leave()


def _between(batches: Iterable[Batch], before: Callable[[], None], after: Callable[[], None]) -> Iterator[Batch]:
    """Calls `before` and `after` around the making of each batch."""
    batches = iter(batches)
    while True:
        before()
        try:
            batch = next(batches, None)
        finally:
            after()
        if batch is None:
            return
        yield batch


def streams_for(step: BoundStep, batches: Iterator[Batch], parts: int) -> Iterator[Iterator[Batch]]:
    """What each call of `apply` gets: one part's batches, unless the step spans files."""
    if parts == 1 or step.operation.spans_files:
        return iter([batches])
    apart = (each for batch in batches for each in _by_file(batch))
    return (stream for _, stream in groupby(apart, key=lambda batch: batch.origins.file[0]))


def _by_file(batch: Batch) -> Iterable[Batch]:
    files = batch.origins.file
    if files[0] == files[-1]:
        return [batch]
    edges = run_edges(files).tolist()
    return (batch.take(slice(*each)) for each in pairwise(edges))


def _noting_origins(batches: Iterable[Batch], noted: list[Origins]) -> Iterator[Batch]:
    for batch in batches:
        noted.append(replace(batch.origins, keys={}, signatures={}))
        yield batch


def _with_spans(batch: Batch) -> Batch:
    """A plug-in may renumber its results without saying which rows they come from."""
    if batch.origins.span is not None:
        return batch
    return replace(batch, origins=replace(batch.origins, span=np.zeros(len(batch), np.int64)))
