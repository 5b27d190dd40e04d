"""Building pieces, with all the workers helping where one piece's step turns out slow. `sharing.py` says how."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain as chained
from typing import NamedTuple, TypeVar

from shardwright.engine.cache.checkpoints import DamagedCheckpoint
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.inputs.snapshot import Piece
from shardwright.engine.pieces.errands import ErrandDone, Errands, run_either
from shardwright.engine.pieces.sharing import Sharing, SlowStep
from shardwright.engine.pieces.staging import Built, PieceTask
from shardwright.engine.pieces.step_run import Runner
from shardwright.engine.stage import Build
from shardwright.executors import Task

T = TypeVar("T")
Work = Callable[[Sequence[Runner], PieceTask], T]

_LARGE = 1.5
"""A piece may be shared if it is this many times what one worker should get of its input."""


class _Stopped(NamedTuple):
    number: int
    depth: int


class Helping:
    def __init__(self, build: Build, runners: Sequence[Runner], pieces: Mapping[int, Piece]) -> None:
        self._build, self._runners, self._pieces = build, runners, pieces
        self._sizes: Counter[int] = Counter()
        for piece in pieces.values():
            self._sizes[piece.input] += _size(piece)
        self._large: dict[int, Task] = {}

    def run(
        self, work: Work[T], pieces: Iterable[Task], total: int, unit: str, errands: Errands | None = None
    ) -> Generator[T, None, None]:
        pieces = map(self._with_sharing, pieces)
        tasks: Iterable[Task | None] = chained(errands.among(pieces), errands.after()) if errands else pieces
        function = partial(run_either, partial(_work_or_stop, work))
        while True:
            stopped = []
            outcomes: Iterator[T | _Stopped | ErrandDone]
            outcomes = self._build.run("pieces", function, self._runners, tasks, total, unit)
            for outcome in outcomes:
                if isinstance(outcome, _Stopped):
                    stopped.append(outcome)
                elif isinstance(outcome, ErrandDone):
                    assert errands
                    errands.on_done(outcome.result)
                else:
                    yield outcome
            if not stopped:
                return
            total = sum(self._large[each.number].size for each in stopped)
            steps = {self._runners[self._pieces[number].input].chain.steps[depth - 1].name for number, depth in stopped}
            list(self._build.run(", ".join(sorted(steps)), _help, self._runners, self._helpers(stopped), total, unit))
            for number, depth in stopped:
                task = self._large[number]
                later = task.argument.sharing.may_stop_at - {depth}
                self._large[number] = _with(task, Sharing(later, begun=True))
            tasks = [self._large[each.number] for each in stopped]

    def _with_sharing(self, task: Task) -> Task:
        piece = self._pieces[task.argument.number]
        chain = self._runners[piece.input].chain
        if not (depths := [depth for depth, step in enumerate(chain.steps, 1) if step.operation.shareable]):
            return task
        begun = bool(self._begun) and not self._begun.isdisjoint(chain.checkpoint_keys(piece.parts))
        if _size(piece) * self._build.executor.workers < _LARGE * self._sizes[piece.input]:
            return _with(task, Sharing(begun=True)) if begun else task
        begun = begun or bool(chain.gpu_steps())  # then the piece's earlier tasks may have left shares too
        self._large[task.argument.number] = _with(task, Sharing(frozenset(depths), begun))
        return self._large[task.argument.number]

    @cached_property
    def _begun(self) -> set[str]:
        """What builds that did not finish have left."""
        return set(self._build.prepared.cache.shares.children())

    def _helpers(self, stopped: Collection[_Stopped]) -> Iterator[Task]:
        total = sum(_size(self._pieces[each.number]) for each in stopped)
        for number, depth in stopped:
            task = self._large[number]
            turns = math.ceil(self._build.executor.workers * _size(self._pieces[number]) / total)
            for turn in range(turns):
                helper = _with(task, Sharing(begun=True, helps_at=depth, turn=turn, turns=turns))
                yield replace(helper, size=len(range(turn, task.size, turns)))


def _size(piece: Piece) -> int:
    return max(sum(part.size for part in piece.parts), 1)


def _with(task: Task, sharing: Sharing) -> Task:
    return replace(task, argument=replace(task.argument, sharing=sharing))


def _work_or_stop(work: Work[T], runners: Sequence[Runner], task: PieceTask) -> T | _Stopped:
    try:
        outcome = work(runners, task)
    except SlowStep as slow:
        return _Stopped(task.number, slow.depth)
    if isinstance(outcome, Built) and task.sharing and task.sharing.begun:
        runner = runners[task.input]
        for key in runner.chain.checkpoint_keys([reader.part for reader in task.readers]):
            # A second try at this task may be writing there.
            with suppress(OSError):
                (runner.cache.shares / key).remove()
    return outcome


def _help(runners: Sequence[Runner], task: PieceTask) -> None:
    assert task.sharing and task.sharing.helps_at
    run = task.chain_run(runners[task.input], reports_progress=False)
    with suppress(DamagedCheckpoint):  # the piece's own task makes the shares that are missing
        for _ in run.results(task.readers, [StepCounts() for _ in range(task.sharing.helps_at + 1)]):
            pass
