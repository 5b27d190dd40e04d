"""Sharing a slow step among the workers, where one piece holds most of an input.

The records that reach the step are cut into shares, always between its batches. The piece's own task times the
first ones, and stops if the rest would take long. Every worker then reads the piece, and stores the results of its
own shares. Last, the piece's task runs again and finds them. It passes on the very batches that the step would
have made alone, so no key and no byte depends on whether a step was shared.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain as chained

from shardwright.core import digests
from shardwright.core.records.batch import Batch
from shardwright.engine.cache.checkpoints import Checkpoint, CheckpointWriter
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.chain import KeyedPart
from shardwright.engine.pieces import keeping
from shardwright.engine.pieces.scope import StepScope
from shardwright.engine.pieces.step_run import Runner, StepRun
from shardwright.executors import report_progress

SHARES = 128
"""About how many a piece is cut into. A large one has more, since a share ends where a block of records does."""
WORTH_SHARING_SECONDS = 1.0
_TIMES_THE_READING = 4
"""Every worker repeats all that comes before the step, so the step must take this much longer than that."""
_CHEAP_IN_A_ROW = 3
"""After so many cheap shares the records are no longer cut, which would only slow the step down."""


class SlowStep(Exception):
    """Ends a piece's task, so that the step at this depth can be shared."""

    def __init__(self, depth: int) -> None:
        self.depth = depth


@dataclass
class Sharing:
    """One task's role in the sharing of a piece."""

    may_stop_at: frozenset[int] = frozenset()
    """The depths at which it may raise `SlowStep`."""
    begun: bool = False
    """Whether the cache may hold shares of the piece."""
    helps_at: int | None = None
    """Set for a task that only makes shares at this depth: those whose number is `turn` modulo `turns`."""
    turn: int = 0
    turns: int = 1


class SharedStepRun(StepRun):
    """Takes each share's results from the cache if they are there, and puts them there if they are slow to make."""

    def __init__(
        self, runner: Runner, scope: StepScope, sharing: Sharing, parts: Sequence[KeyedPart], files: list[int]
    ) -> None:
        super().__init__(runner, scope.depth, scope)
        self._sharing, self._files, self._helps = sharing, files, sharing.helps_at == scope.depth
        if self._helps:
            scope.reports_progress = self._step.operation.reports_progress
        self._folder = runner.cache.shares / runner.chain.results_key(parts, scope.depth)
        self._stored = set(self._folder.children() if sharing.begun else ())
        self._expected = sum(part.expected_rows for part in parts)
        self._arrived = self._done = self._shares = self._cheap = 0
        self._reading = 0.0
        self._slow: list[tuple[int, float]] = []
        """The records and the seconds of each share that this run has stored."""

    def _apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        batches, rejoin = self._timed(batches), self._step.operation.rejoin
        if rejoin is None:
            yield from chained.from_iterable(map(self._results, self._cut(batches)))
            return
        for batch in batches:
            yield from rejoin(chained.from_iterable(map(self._results, self._cut([batch]))))

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        started = time.perf_counter()
        for batch in batches:
            self._reading += time.perf_counter() - started
            self._arrived += len(batch)
            yield batch
            started = time.perf_counter()

    def _cut(self, batches: Iterable[Batch]) -> Iterator[list[Batch]]:
        """Each share, as stretches of these batches. Unless the step is cheap, the records alone decide the cuts."""
        operation = self._step.operation
        waiting: list[Batch] = []
        start = stop = 0
        for batch in batches:
            first, stop = stop, stop + len(batch)
            # A step with neither a batch size nor a way to rejoin takes each batch whole.
            multiple = operation.batch_size or (1 if operation.rejoin else stop)
            length = max(max(self._expected, self._arrived) // SHARES // multiple, 1) * multiple
            while start < (last := stop - stop % multiple):
                is_cheap = self._cheap >= _CHEAP_IN_A_ROW and not self._stored
                end = last if is_cheap else min(start - start % length + length, last)
                yield [*waiting, batch.take(slice(max(start - first, 0), end - first))]
                waiting, start = [], end
            if start < stop:
                waiting.append(batch.take(slice(max(start - first, 0), None)))
        if waiting:
            yield waiting

    def _results(self, share: list[Batch]) -> Iterator[Batch]:
        # With the ids in its name, a share is never taken for other records that have come to be in its place.
        # The results carry the fields' hashes that the records came with, and another recipe may need more of those.
        record_ids = digests.of_stream(batch.origins.id.tobytes() for batch in share)
        name = digests.of_json(self._done, record_ids, sorted(share[0].origins.keys))
        records = sum(map(len, share))
        if not self._helps:
            yield from self._replayed(name) or self._made_here(name, share)
        elif self._shares % self._sharing.turns == self._sharing.turn:
            if name not in self._stored:
                deque(self._made_here(name, share), maxlen=0)
            if not self._scope.reports_progress:
                report_progress(records)
        self._done, self._shares = self._done + records, self._shares + 1

    def _replayed(self, name: str) -> Iterator[Batch] | None:
        if name not in self._stored or not (found := Checkpoint.find((self._folder / name).remembering())):
            return None
        stored, seconds = found.summary
        if not self._runner.may_reuse([counts := StepCounts.from_json(stored, self._files)]):
            return None
        self._scope.counts.add(counts)
        self._seconds += seconds  # which decides whether the step gets a checkpoint
        return keeping.replay(found, self._files, self._scope)

    def _made_here(self, name: str, share: list[Batch]) -> Iterator[Batch]:
        if self._scope.depth in self._sharing.may_stop_at and self._is_worth_sharing():
            raise SlowStep(self._scope.depth)
        scope, judge = replace(self._scope, counts=StepCounts()), keeping.Judge(was_cheap=False)
        judge.add(records := sum(map(len, share)))
        seconds, keeps, started = 0.0, True, time.perf_counter()
        with CheckpointWriter(self._folder / name) as writer:
            for batch in self._step.operation.apply(replace(each, scope=scope) for each in share):
                seconds += time.perf_counter() - started
                judge.add(0, keeping.size_of(batch))
                if keeps := keeps and (self._helps or not judge.is_cheap(seconds)):
                    try:
                        writer.add(keeping.encode(batch, self._files))
                    except keeping.Unkeepable:
                        keeps = False
                yield replace(batch, scope=self._scope)
                started = time.perf_counter()
            seconds += time.perf_counter() - started
            if keeps := keeps and (self._helps or not judge.is_cheap(seconds)):
                self._pause()
                self._record_imports()
                self._resume()
                writer.commit([scope.counts.to_json(self._files), seconds])
                self._sharing.begun = True
                self._slow.append((records, seconds))
        self._cheap = 0 if keeps or self._helps else self._cheap + 1
        self._scope.counts.add(scope.counts)

    def _is_worth_sharing(self) -> bool:
        """The first share may include `setup` and imports, so it only tells what another worker needs to start."""
        if len(self._slow) < 2:
            return False
        records, seconds = map(sum, zip(*self._slow[1:], strict=True))
        # A compressed file's number of records is a guess. Once that is passed, as many again may well come.
        left = max(self._expected - self._done, self._arrived) * seconds / records
        return left > WORTH_SHARING_SECONDS + 2 * self._slow[0][1] and seconds > _TIMES_THE_READING * self._reading
