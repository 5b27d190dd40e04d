"""Planning the pieces that are built so far, to find chunks that can be written already.

Such a plan is a guess: a later piece may widen the schema, for one. But a chunk's key covers all that decides its
bytes, so the final plan never takes a wrong chunk, and a wrong guess only wastes work.
"""

import math
import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace

from shardwright.core.progress import NoBars
from shardwright.engine.chunks.early import EarlyChunks, Tried
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.partitions import Workspace
from shardwright.engine.pieces.errands import Errands
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.plan.planner import make_plan
from shardwright.engine.prepared import PreparedRecipe
from shardwright.engine.stage import Build
from shardwright.executors import Task
from shardwright.executors.inline import InlineExecutor

_SHARE_OF_TIME = 1 / 20
"""What guesses may take of one core. Each plans from the first record on, so they grow rarer."""
_SECONDS_FOR_A_RECORD = 5e-7
_SHARE_OF_ROOM = 1 / 8
"""Where pieces are freed, a guess is also made whenever the staged records have grown by this much."""
_MARGIN = 1.03
"""Staged records take a little more room than a plan counts, and a guess just short of a full chunk is wasted."""


def can_guess(prepared: PreparedRecipe, *, total_is_known: bool) -> bool:
    """Whether later records cannot move earlier ones. With near-dedup they can, by joining two clusters.

    `total_is_known` says whether all the inputs' records have been counted.
    """
    recipe = prepared.recipe
    # One record more or less moves every edge, so no piece may be freed on the strength of such a guess.
    if recipe.chunk.count and not (total_is_known and recipe.run.keep_pieces and _expects_a_row_each(prepared)):
        return False
    looks_ahead = (recipe.pack and recipe.pack.strategy == "best_fit") or any(rule.near for rule in recipe.dedup_rules)
    return prepared.keeps_input_order and not looks_ahead


def _expects_a_row_each(prepared: PreparedRecipe) -> bool:
    """Whether each record is likely to give one row. A step may still show otherwise, which ends the guessing."""
    recipe, chains = prepared.recipe, prepared.chains
    drops = any(step.operation.filters or step.operation.drop_reason for chain in chains for step in chain.steps)
    skips = any(chain.skips for chain in chains)
    return not (drops or skips or recipe.exclude or recipe.dedup_rules or recipe.pack or recipe.splits)


class Guesses(ExitStack, Errands):
    """Plans run on a thread, since the driver's own must keep the workers busy.

    A guess does not wait for the chunks of the one before it, or the pieces would run ever further ahead. The final
    plan must wait for them all. So if a slow chunk outlasts the pieces, one more guess starts the remaining chunks.

    A snapshot that `grows` gets more files and pieces before each call of `expect`.
    """

    def __init__(self, build: Build, snapshot: Snapshot, *, grows: bool = False) -> None:
        super().__init__()
        run, chunk = build.prepared.recipe.run, build.prepared.recipe.chunk
        self._snapshot, self._grows, self._frees = snapshot, grows, not run.keep_pieces
        self._snapshot_id, self._count = snapshot.id, chunk.count
        self._chunk_bytes = self._lacking_bytes = chunk.bytes or 2 * (chunk.tokens or 0)
        """About how much a chunk takes, and how much the next one lacked at the last guess."""
        executor = InlineExecutor(run.model_copy(update={"workers": build.executor.workers}))
        self._build = replace(build, executor=executor, progress=NoBars())
        self._spaces: set[Workspace] = set()
        self.callback(self._clear)
        self._thread = self.enter_context(ThreadPoolExecutor(1))
        self.enter_context(executor)
        self._planning: Future[dict[Workspace, EarlyChunks]] | None = None
        self._early: dict[Workspace, EarlyChunks] = {}
        """The chunks of the latest guesses, by the place where each one's plan is kept."""
        self._schemas: set[str | None] = set()
        self._miscounted = False
        """Whether a step has changed the number of rows, which `chunk.count` divides."""
        self._last_seconds, self._writing_seconds = 0.0, math.inf
        """How long the last guess took, and the last early chunk after its guess. Before any, assume it is slow."""
        self._built = self._bytes = self._guessed_bytes = self._guessed_records = self._first_unbuilt = 0
        self._began = self._guessed_at = time.monotonic()
        self._unbuilt: set[int] = set()
        self._sizes_ahead: dict[int, int] = {}
        """Of the built pieces that come after an unbuilt one. No guess covers these yet."""
        self._records = [0]
        """How many come before each piece."""

    def expect(self, unbuilt: Collection[int]) -> None:
        self._unbuilt.update(unbuilt)
        for piece in self._snapshot.pieces[len(self._records) - 1 :]:
            self._records.append(self._records[-1] + sum(part.expected_rows for part in piece.parts))

    def on_built(self, piece: int, size: int) -> None:
        self._unbuilt.discard(piece)
        self._sizes_ahead[piece] = size

    def ready(self) -> Iterator[Task]:
        if self._planning and self._planning.done():
            self._early, self._planning = self._early | self._planning.result(), None
        for early in self._early.values():
            yield from early.ready()
        self._count_pieces_in_order()
        if not self._planning and self._is_due():
            self._planning = self._start_guess(self._first_unbuilt)

    def after(self) -> Iterator[Task | None]:
        while self._unbuilt:
            yield from self.ready()
            yield None
        pieces, is_held_up = len(self._snapshot.pieces), any(early.under_way for early in self._early.values())
        if is_held_up and not self._was_wrong and self._cost(pieces) < self._writing_seconds:
            self._planning = self._start_guess(pieces)
            wait([self._planning])  # no piece is left to hand out meanwhile
            yield from self.ready()

    def _start_guess(self, pieces: int) -> Future[dict[Workspace, EarlyChunks]]:
        self._guessed_bytes = self._bytes
        self._early = {space: early for space, early in self._early.items() if early.under_way}
        under_way = {key for early in self._early.values() for key in early.under_way}
        return self._thread.submit(self._guess, pieces, under_way, set(self._early))

    def on_done(self, result: Tried) -> None:
        for early in self._early.values():
            if not early.under_way.isdisjoint(result[0]):
                self._writing_seconds = time.monotonic() - early.planned_at
            early.on_done(result)

    @property
    def _was_wrong(self) -> bool:
        """A schema that has changed once may well do so again, and each time all the early chunks are lost."""
        return len(self._schemas - {None}) > 1 or self._miscounted

    def _count_pieces_in_order(self) -> None:
        while self._unbuilt and self._first_unbuilt not in self._unbuilt:
            if (size := self._sizes_ahead.pop(self._first_unbuilt, None)) is not None:
                self._built, self._bytes = self._built + 1, self._bytes + size
            self._first_unbuilt += 1

    def _is_due(self) -> bool:
        grown = self._bytes - self._guessed_bytes
        if self._was_wrong or grown < self._build.window_bytes or not self._may_have_filled_a_chunk(grown):
            return False
        now, cost = time.monotonic(), self._cost(self._first_unbuilt)
        if not self._grows and len(self._unbuilt) * (now - self._began) / self._built < cost:
            return False  # the pieces would end first
        has_time = cost <= _SHARE_OF_TIME * (now - self._guessed_at)
        return has_time or (self._frees and grown >= _SHARE_OF_ROOM * self._guessed_bytes)

    def _may_have_filled_a_chunk(self, grown: int) -> bool:
        if not self._count:
            return grown >= _MARGIN * self._lacking_bytes
        chunk_rows = math.ceil(self._records[-1] / self._count)
        begun_at_last_guess = max(math.ceil(self._guessed_records / chunk_rows), 1)
        return self._records[self._first_unbuilt] > begun_at_last_guess * chunk_rows

    def _cost(self, pieces: int) -> float:
        """About how many seconds a plan of so many pieces takes."""
        return self._last_seconds + _SECONDS_FOR_A_RECORD * (self._records[pieces] - self._guessed_records)

    def _guess(self, pieces: int, under_way: set[str], in_use: set[Workspace]) -> dict[Workspace, EarlyChunks]:
        started, cache = time.monotonic(), self._build.prepared.cache
        self._clear(in_use)
        self._spaces.add(space := Workspace(self._build, cache.scattered_for(self._snapshot_id, os.urandom(16).hex())))
        so_far = replace(self._snapshot, files=self._snapshot.files[:], pieces=self._snapshot.pieces[:pieces])
        try:
            ledgers, records = Ledgers(self._build, so_far), self._records[pieces]
            if self._count and len(ledgers) != records:
                self._miscounted = True
                return {}
            plan = make_plan(space, ledgers, "", space.folder, self._records[-1] - records)
            self._schemas.add(plan.schema)
            if not plan.chunks or self._was_wrong:
                return {}
            last = set({chunk.split: number for number, chunk in enumerate(plan.chunks)}.values())
            self._chunk_bytes = max(self._chunk_bytes, *(chunk.size for chunk in plan.chunks))
            self._lacking_bytes = self._chunk_bytes - min(plan.chunks[number].size for number in last)
            unfinished = {number for number, chunk in enumerate(plan.chunks) if chunk.key in under_way}
            if self._grows or pieces < len(self._snapshot.pieces):
                unfinished |= last
            written = set(cache.receipts.children())
            wanted = [n for n, chunk in enumerate(plan.chunks) if n not in unfinished and chunk.key not in written]
            return {space: EarlyChunks(self._build, so_far, plan, wanted, unfinished)}
        except Exception:  # a partial plan may fail where the full one does not, as on too many rejections
            return {}
        finally:
            self._guessed_at = time.monotonic()
            self._last_seconds, self._guessed_records = self._guessed_at - started, self._records[pieces]

    def _clear(self, in_use: Collection[Workspace] = ()) -> None:
        for space in self._spaces.difference(in_use):
            space.remove()
            self._spaces.remove(space)
