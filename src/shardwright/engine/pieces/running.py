"""Running an input's chain over some parts. Each step starts from its checkpoint if it has one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain as chained
from typing import Any

from shardwright import sources
from shardwright.core.records.batch import Batch, in_batches_of
from shardwright.engine.cache.checkpoints import Checkpoint, CheckpointWriter
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.inputs.dividing import keyed_parts
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.pieces import keeping
from shardwright.engine.pieces.readers import PartReader, file_reader
from shardwright.engine.pieces.scope import FileLabel, StepScope
from shardwright.engine.pieces.sharing import SharedStepRun, Sharing
from shardwright.engine.pieces.step_run import Runner, StepRun, streams_for
from shardwright.sources.base import InputFile


@dataclass(frozen=True)
class ChainRun:
    """The chain at work on the records of some files."""

    runner: Runner
    labels: Mapping[int, FileLabel]
    whole_files: Mapping[int, Sequence[PartReader]]
    """Only for a chain that reads a record's whole file."""
    reports_progress: bool = False
    sharing: Sharing | None = None

    def scope(self, depth: int, counts: StepCounts) -> StepScope:
        chain = self.runner.chain
        # Progress follows the first step that reports its own, or else the reading, so each record counts once.
        reporter = next((n for n, step in enumerate(chain.steps, 1) if step.operation.reports_progress), 0)
        return StepScope(chain, self.labels, depth, counts, self._pool, self.reports_progress and depth == reporter)

    def results(self, readers: Sequence[PartReader], counts: Sequence[StepCounts]) -> Iterator[Batch]:
        """The records after a step. `counts` has one entry for reading, and one for each step up to that one."""
        if (depth := len(counts) - 1) == 0:
            yield from self._read(readers, self.scope(0, counts[0]))
            return
        for group in self.runner.chain.groups([reader.part for reader in readers], depth):
            own = [StepCounts() for _ in counts]
            yield from self._step_results(readers[group], own)
            for total, each in zip(counts, own, strict=True):
                total.add(each)

    def _read(self, readers: Sequence[PartReader], scope: StepScope) -> Iterator[Batch]:
        for batch in scope.leaving(batch for reader in readers for batch in reader.batches(scope)):
            yield batch
            scope.advance(len(batch))

    def _step_results(self, group: Sequence[PartReader], counts: list[StepCounts]) -> Iterator[Batch]:
        chain, depth = self.runner.chain, len(counts) - 1
        step, scope = chain.steps[depth - 1], self.scope(depth, counts[-1])
        place = self.runner.cache.checkpoints / chain.results_key([reader.part for reader in group], depth)
        files = [reader.part.file for reader in group if reader.part.file is not None] or list(self.labels)
        # A filter's checkpoint is a mask, so the steps before it still give their records, and count them.
        covered = counts[-1:] if step.operation.filters else counts
        given = self.results(group, counts[:-1])

        checkpoint = None if step.checkpoint is False else Checkpoint.find(place)
        kept = [StepCounts.from_json(each, files) for each in checkpoint.summary] if checkpoint else []
        if checkpoint and self.runner.may_reuse(kept):
            for total, each in zip(covered, kept, strict=True):
                total.add(each)
            if not step.operation.filters:
                yield from keeping.replay(checkpoint, files, scope)
                return
            streams, size = streams_for(step, given, len(group)), step.operation.batch_size
            rebatched = (in_batches_of(size, each) if size else each for each in streams)
            yield from keeping.replay_mask(checkpoint, chained.from_iterable(rebatched))
            return

        if checkpoint and self.runner.retries_rejected:  # the new results may not be kept, and so not replace it
            place.remove()
        work = StepRun(self.runner, depth, scope)
        if self.sharing and step.operation.shareable:
            work = SharedStepRun(self.runner, scope, self.sharing, [reader.part for reader in group], files)
        if step.checkpoint is False or (self.sharing and self.sharing.helps_at):
            yield from work.run(given, len(group))
            return
        with CheckpointWriter(place) as writer:
            keep = work.run_keeping_mask if step.operation.filters else work.run_keeping_batches
            if (yield from keep(given, len(group), writer, files)):
                writer.commit([each.to_json(files) for each in covered])

    def _pool(self, depth: int, file: Any, digest: Callable[[Iterable[Batch]], Any]) -> Any:
        runner = self.runner

        def read(label: FileLabel, number: int, readers: Sequence[PartReader]) -> Any:
            counts = [StepCounts() for _ in range(depth + 1)]
            return digest(ChainRun(runner, {number: label}, {number: readers}).results(readers, counts))

        if isinstance(file, InputFile):
            if (key := (depth, file.location.url)) not in runner.named_pools:
                scanned = ScannedFile(runner.chain.input, file.name, file, sources.scan(file))
                parts = keyed_parts(runner.chain.reading_key, [(-1, scanned)])
                readers = [file_reader(runner.chain, scanned, part) for part in parts]
                runner.named_pools[key] = read(FileLabel(file.name, scanned.shown), -1, readers)
            return runner.named_pools[key]
        # A worker meets an input's files one after another, so only the pools of this piece's files need to stay.
        names = {n: f"{each[0].part.file_digest} {self.labels[n].name}" for n, each in self.whole_files.items()}
        if (key := (depth, names[file])) not in runner.own_pools:
            for old in [old for old in runner.own_pools if old[1] not in names.values()]:
                del runner.own_pools[old]
            runner.own_pools[key] = read(self.labels[file], file, self.whole_files[file])
        return runner.own_pools[key]
