"""Building pieces whose chain has steps with `gpus`.

Such a piece takes three tasks. An ordinary worker runs the steps before the GPU step, and stores their records
as a hand-over. A worker of the step's own pool turns that into the step's checkpoint. An ordinary worker then
builds the piece from the checkpoint. The three overlap, so only a few hand-overs exist at a time.

Each round serves one step, which therefore has all the GPUs. Pieces that need another wait for a later round.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain as chained
from typing import NamedTuple

from shardwright.core.errors import BuildError
from shardwright.core.progress import NoBars
from shardwright.engine.cache.checkpoints import DamagedCheckpoint
from shardwright.engine.chain import BoundStep
from shardwright.engine.inputs.snapshot import Piece
from shardwright.engine.pieces.helping import Helping
from shardwright.engine.pieces.staging import Built, PieceTask, try_piece
from shardwright.engine.pieces.step_run import Runner
from shardwright.engine.stage import Build
from shardwright.executors import Task

_MOST_VISITS = 4
"""A piece goes back to the same GPU step only if it finds that step's checkpoint damaged."""


class _Unfinished(NamedTuple):
    number: int
    depth: int
    """Of the GPU step that the piece waits for, or has just been through."""
    stored: set[str]
    """The keys of the hand-overs or checkpoints that the task made."""
    warnings: set[str]


def _on_cpu(runners: Sequence[Runner], task: PieceTask) -> Built | _Unfinished:
    """Build the piece, or else get ready for the first GPU step that it still needs."""
    runner = runners[task.input]
    run = task.chain_run(runner, reports_progress=False)
    while True:
        with suppress(DamagedCheckpoint):
            if not (due := list(run.due_on_gpus(task.readers, len(runner.chain.steps)))):
                return try_piece(runner, task)
            first = min(depth for depth, _ in due)
            stored = {run.hand_over(group, depth) for depth, group in due if depth == first}
            return _Unfinished(task.number, first, stored, runner.warnings)


def _on_gpus(runners: Sequence[Runner], task: PieceTask) -> _Unfinished:
    assert task.gpu_depth
    runner, stored = runners[task.input], set()
    run = task.chain_run(runner)
    with suppress(DamagedCheckpoint):  # the piece's next task finds out what is missing
        for depth, group in list(run.due_on_gpus(task.readers, len(runner.chain.steps))):
            if depth == task.gpu_depth:
                stored.add(run.run_on_gpus(group))
    return _Unfinished(task.number, task.gpu_depth, stored, runner.warnings)


class GpuRounds:
    def __init__(self, build: Build, runners: Sequence[Runner], on_built: Callable[[Built], None]) -> None:
        self._build, self._runners, self._on_built = build, runners, on_built
        self._under_way: dict[int, Task] = {}
        self._built: set[int] = set()
        self._fresh: dict[int, frozenset[str]] = defaultdict(frozenset)
        self._warnings: set[str] = set()
        self._visits: Counter[tuple[int, int]] = Counter()

    def run(self, pieces: Mapping[int, Piece], tasks: Iterable[Task], total: int, unit: str) -> dict[int, Piece]:
        """One round. Returns the pieces that need another."""
        with ExitStack() as stack:

            def on_cpus(given: Iterable[Task]) -> Iterator[Built | _Unfinished]:
                helping = Helping(replace(self._build, progress=NoBars()), self._runners, pieces)
                return stack.enter_context(closing(helping.run(_on_cpu, given, total, unit)))

            # Progress follows the ordinary workers until a piece needs GPUs, and from then on the GPUs.
            outcomes = on_cpus(map(self._begin, tasks))
            with self._build.progress.stage("pieces", total, unit) as advance:
                while isinstance(first := next(outcomes, None), Built):
                    advance(size := self._end(first))
                    total -= size
            if first is not None:
                pool = stack.enter_context(self._build.gpu_pool(step := self._step(first)))
                requests = self._requests(step, chained([first], outcomes))
                helping = Helping(replace(self._build, executor=pool), self._runners, pieces)
                served = stack.enter_context(closing(helping.run(_on_gpus, requests, total, unit)))
                for outcome in on_cpus(map(self._next_task, served)):
                    self._end(outcome)
        return {number: piece for number, piece in pieces.items() if number not in self._built}

    def _begin(self, task: Task) -> Task:
        self._under_way[task.argument.number] = task
        return self._task(task.argument.number)

    def _task(self, number: int, gpu_depth: int | None = None) -> Task:
        task = self._under_way[number]
        return replace(task, argument=replace(task.argument, fresh=self._fresh[number], gpu_depth=gpu_depth))

    def _note(self, outcome: _Unfinished) -> None:
        self._fresh[outcome.number] |= outcome.stored
        self._warnings |= outcome.warnings

    def _next_task(self, outcome: _Unfinished) -> Task:
        self._note(outcome)
        return self._task(outcome.number)

    def _end(self, outcome: Built | _Unfinished) -> int:
        """The piece is through with this round. Returns its size."""
        if isinstance(outcome, Built):
            self._on_built(outcome._replace(warnings=outcome.warnings | self._warnings))
            self._built.add(outcome.number)
            del self._fresh[outcome.number]
        else:
            self._note(outcome)
        return self._under_way.pop(outcome.number).size

    def _step(self, outcome: _Unfinished) -> BoundStep:
        return self._runners[self._under_way[outcome.number].argument.input].chain.steps[outcome.depth - 1]

    def _requests(self, step: BoundStep, outcomes: Iterable[Built | _Unfinished]) -> Iterator[Task]:
        """A task for each piece that waits for this step, which several inputs may share."""
        for outcome in outcomes:
            if isinstance(outcome, Built) or self._step(outcome).operation is not step.operation:
                self._end(outcome)
                continue
            self._note(outcome)
            task = self._task(outcome.number, outcome.depth)
            self._visits[outcome.number, outcome.depth] += 1
            if self._visits[outcome.number, outcome.depth] > _MOST_VISITS:
                raise BuildError(
                    f"{task.name}: the results of step {step.name} never come back from the cache. They must load "
                    "without a GPU, all workers must share the cache, and steps before a filter must be deterministic"
                )
            yield replace(task, name=f"step {step.name} on {task.name}")
