"""Running an input's chain over some parts. Each step starts from its checkpoint if it has one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from itertools import chain as chained
from typing import Any, NamedTuple

from shardwright import sources
from shardwright.core import digests
from shardwright.core.frozen import frozen
from shardwright.core.records.batch import Batch, in_batches_of
from shardwright.core.storage import Location
from shardwright.engine.cache import DamagedCache, stored_values
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.checkpoints import Checkpoint, CheckpointWriter, DamagedCheckpoint
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.inputs.dividing import keyed_parts
from shardwright.engine.inputs.downloads import Downloads
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.pieces import keeping
from shardwright.engine.pieces.readers import PartReader, file_reader
from shardwright.engine.pieces.scope import FileLabel, StepScope
from shardwright.engine.pieces.sharing import SharedStepRun, Sharing
from shardwright.engine.pieces.step_run import Runner, StepRun, streams_for
from shardwright.sources.base import InputFile
from shardwright.steps.base import PoolByParts

PartSummaries = Mapping[int, Mapping[int, StoredBlock]]
"""What `reading_ahead.py` has stored, by the numbers of the file and the part."""


class _Kept(NamedTuple):
    checkpoint: Checkpoint
    counts: list[StepCounts]

    def add_to(self, totals: Sequence[StepCounts]) -> None:
        for total, each in zip(totals, self.counts, strict=True):
            total.add(each)


@frozen
class ChainRun:
    """The chain at work on the records of some files."""

    runner: Runner
    labels: Mapping[int, FileLabel]
    whole_files: Mapping[int, Sequence[PartReader]]
    """Only for a chain that reads a record's whole file."""
    reports_progress: bool = False
    sharing: Sharing | None = None
    fresh: frozenset[str] = frozenset()
    """The keys of what earlier tasks of this build have stored for these records. A repair need not redo that."""
    gpu_depth: int | None = None
    """The step whose GPUs this worker has."""
    summaries: PartSummaries = field(default_factory=dict)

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

    def after_steps(self, readers: Sequence[PartReader], depth: int) -> Iterator[Batch]:
        """`results` for a pool, whose records are not counted."""
        return self.results(readers, [StepCounts() for _ in range(depth + 1)])

    def _read(self, readers: Sequence[PartReader], scope: StepScope) -> Iterator[Batch]:
        for batch in scope.leaving(batch for reader in readers for batch in reader.batches(scope)):
            scope.note_lacking(scope.chain.typed_paths, batch)
            yield batch
            scope.advance(len(batch))

    def _step_results(self, group: Sequence[PartReader], counts: list[StepCounts]) -> Iterator[Batch]:
        chain, depth = self.runner.chain, len(counts) - 1
        step, scope = chain.steps[depth - 1], self.scope(depth, counts[-1])
        place, files = self._place(group, depth), self._files(group)
        # A filter's checkpoint is a mask, so the steps before it still give their records, and count them.
        covered = counts[-1:] if step.operation.filters else counts
        given = (self._handed_over if depth == self.gpu_depth else self.results)(group, counts[:-1])

        if step.checkpoint is not False and (kept := self._find(place, group)):
            kept.add_to(covered)
            if not step.operation.filters:
                yield from keeping.replay(kept.checkpoint, files, scope)
                return
            streams, size = streams_for(step, given, len(group)), step.operation.batch_size
            rebatched = (in_batches_of(size, each) if size else each for each in streams)
            yield from keeping.replay_mask(kept.checkpoint, chained.from_iterable(rebatched))
            return

        if step.gpus and depth != self.gpu_depth:
            raise DamagedCheckpoint(f"{place} is gone")
        work = StepRun(self.runner, depth, scope)
        if self.sharing and step.operation.shareable:
            work = SharedStepRun(self.runner, scope, self.sharing, [reader.part for reader in group], files)
        if step.checkpoint is False or (self.sharing and self.sharing.helps_at):
            yield from work.run(given, len(group))
            return
        with CheckpointWriter(place) as writer:
            keep = work.run_keeping_mask if step.operation.filters else work.run_keeping_batches
            is_kept = yield from keep(given, len(group), writer, files)
            # A GPU may not give the same results twice, so they must outlast a power cut and a slower rival.
            if is_kept and not (step.gpus and self._find(place, group)):
                writer.commit([each.to_json(files) for each in covered], durable=bool(step.gpus))

    def _place(self, group: Sequence[PartReader], depth: int) -> Location:
        return self.runner.cache.checkpoints / self.runner.chain.results_key([each.part for each in group], depth)

    def _files(self, group: Sequence[PartReader]) -> list[int]:
        return [reader.part.file for reader in group if reader.part.file is not None] or list(self.labels)

    def _find(self, place: Location, group: Sequence[PartReader]) -> _Kept | None:
        if (checkpoint := Checkpoint.find(place)) is None:
            return None
        files = self._files(group)
        counts = [StepCounts.from_json(each, files) for each in checkpoint.summary]
        if place.name in self.fresh or self.runner.may_reuse(counts):
            return _Kept(checkpoint, counts)
        if self.runner.retries_rejected:  # remove it now, since the new run may store no checkpoint over it
            place.remove()
        return None

    def due_on_gpus(self, readers: Sequence[PartReader], depth: int) -> Iterator[tuple[int, Sequence[PartReader]]]:
        """Each group that a GPU step must run on before `results` can reach this depth, with that step's depth."""
        chain = self.runner.chain
        if not chain.gpu_steps(depth):
            return
        step = chain.steps[depth - 1]
        for group in (readers[each] for each in chain.groups([reader.part for reader in readers], depth)):
            kept = step.checkpoint is not False and self._find(self._place(group, depth), group)
            if not kept or step.operation.filters:
                yield from self.due_on_gpus(group, depth - 1)
            if step.gpus and not kept:
                yield depth, group

    def hand_over(self, group: Sequence[PartReader], depth: int) -> str:
        """Store the records that the GPU step at this depth will be given. Returns their key."""
        place, files = self._hand_over_place(group, depth), self._files(group)
        if not self._find(place, group):
            counts = [StepCounts() for _ in range(depth)]
            try:
                with CheckpointWriter(place) as writer:
                    for batch in self.results(group, counts):
                        writer.add(keeping.encode(batch, files))
                    writer.commit([each.to_json(files) for each in counts])
            except keeping.Unkeepable as error:
                self.runner.warnings.add(
                    f"the records that step {self.runner.chain.steps[depth - 1].name} gets cannot be stored, "
                    f"so its few workers run the steps before it too: {error}"
                )
        return place.name

    def run_on_gpus(self, group: Sequence[PartReader]) -> str:
        """Turn a hand-over into a checkpoint. Returns that one's key."""
        assert self.gpu_depth
        for _ in self._step_results(group, [StepCounts() for _ in range(self.gpu_depth + 1)]):
            pass
        self._hand_over_place(group, self.gpu_depth).remove()
        return self._place(group, self.gpu_depth).name

    def _hand_over_place(self, group: Sequence[PartReader], depth: int) -> Location:
        return self.runner.cache.checkpoints / digests.of_json("hand-over", self._place(group, depth).name)

    def _handed_over(self, group: Sequence[PartReader], counts: Sequence[StepCounts]) -> Iterator[Batch]:
        if not (kept := self._find(self._hand_over_place(group, len(counts)), group)):
            yield from self.results(group, counts)
            return
        kept.add_to(counts)
        reading = self.scope(0, counts[0])
        for batch in keeping.replay(kept.checkpoint, self._files(group), reading):
            yield batch
            reading.advance(len(batch))

    def _pool(self, depth: int, file: Any, digest: Callable[[Iterable[Batch]], Any]) -> Any:
        runner = self.runner
        runner.chain.check_may_read_files(depth + 1)

        def read(label: FileLabel, number: int, readers: Sequence[PartReader]) -> Any:
            run = ChainRun(runner, {number: label}, {number: readers})
            if not isinstance(digest, PoolByParts):
                return digest(run.after_steps(readers, depth))
            # Only the first step that reads whole files has summaries.
            stored = {} if runner.chain.reads_whole_file(depth) else self.summaries.get(number, {})
            return digest.join(run._summary(digest, each, depth, stored) for each in readers)

        if isinstance(file, InputFile):
            if (key := (depth, file.location.url)) not in runner.named_pools:
                scanned = ScannedFile(runner.chain.input, file.name, file, sources.scan(file))
                parts = keyed_parts(runner.chain.reading_key, [(-1, scanned)])
                readers = [file_reader(runner.chain, scanned, part, Downloads.of(runner.cache)) for part in parts]
                runner.named_pools[key] = read(FileLabel.of(scanned), -1, readers)
            return runner.named_pools[key]
        # A worker meets an input's files one after another, so only the pools of this piece's files need to stay.
        names = {n: f"{each[0].part.file_digest} {self.labels[n].name}" for n, each in self.whole_files.items()}
        if (key := (depth, names[file])) not in runner.own_pools:
            for old in [old for old in runner.own_pools if old[1] not in names.values()]:
                del runner.own_pools[old]
            runner.own_pools[key] = read(self.labels[file], file, self.whole_files[file])
        return runner.own_pools[key]

    def _summary(
        self, pool: PoolByParts[Any, Any], reader: PartReader, depth: int, stored: Mapping[int, StoredBlock]
    ) -> Any:
        if block := stored.get(reader.part.number):
            with suppress(DamagedCache):
                return stored_values.load(self.runner.cache.root, block)
        return pool.summarize(self.after_steps([reader], depth), False)
