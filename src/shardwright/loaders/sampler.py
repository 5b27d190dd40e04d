"""`RowSampler`: which rows each rank reads next."""

import os
from collections.abc import Iterator, Mapping, Sized
from itertools import accumulate
from typing import Any

import numpy as np

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records.arrays import TOKENS
from shardwright.loaders.arguments import named_sources, rank_in_world, whole
from shardwright.loaders.cursor import Cursor
from shardwright.loaders.mix_cursor import MixCursor
from shardwright.loaders.order import Order, Places, epoch_order, own_places
from shardwright.loaders.rows import Rows
from shardwright.loaders.same_tokenizer import check_same_tokenizer
from shardwright.loaders.split import PinnedSplit
from shardwright.loaders.weights import Schedule, Weights

_PLANNED_ROWS = 4096


class RowSampler:
    """Batches of row numbers for one rank, fit to be a torch `DataLoader`'s `batch_sampler`.

    Each pass yields the rest of the present epoch, and the next pass is the next epoch. Rank *r* gets
    the *r*-th `batch_size` rows of each global batch, so ranks are disjoint and get equally many
    batches; the epoch's last incomplete global batch is dropped. With `evaluation` nothing is dropped
    or repeated, and so a rank's last batch may be short or absent.

    `rows` is the result of `open`, anything else with a length, or a number of rows. `seed`
    reshuffles each epoch, the same for every world size, and `window` limits how many rows are
    shuffled together. `start_step` skips so many global batches.

    With `weights`, `rows` maps names to datasets, which are mixed as `MixedLoader` mixes its sources. The
    numbers then count through the datasets end to end, as in `ConcatDataset(rows.values())`, and a pass never ends.
    """

    _pass_start: Cursor | MixCursor
    _given: int
    """The global batches of this pass so far."""

    def __init__(
        self,
        rows: Sized | int | Mapping[str, Sized | int],
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        start_step: int = 0,
        seed: int | None = None,
        window: int | None = None,
        evaluation: bool = False,
        weights: Weights | None = None,
        check_tokenizers: bool = True,
    ) -> None:
        self.batch_size = whole("batch_size", batch_size, 1)
        self.rank, self.world_size = rank_in_world(rank, world_size)
        self._seed = None if seed is None else whole("seed", seed)
        self._window = None if window is None else whole("window", window, 1)
        if window is not None and seed is None:
            raise RecipeError("window limits a shuffle, and there is none: give a seed too")
        stride = self.batch_size * self.world_size
        settings = {"seed": self._seed, "window": self._window, "evaluation": bool(evaluation)}
        first: Cursor | MixCursor
        if weights is None:
            if (count := _count(rows)) < (1 if evaluation else stride):
                raise DataError(
                    f"there are {count} rows, less than one global batch of {stride} (batch_size × world_size)"
                )
            self._source = _label(rows)
            first = Cursor(_sizes(rows), stride, settings, evaluation).at_batch(0)
        elif evaluation:
            raise RecipeError("evaluation reads each row once, and so takes no weights: use a sampler for each source")
        else:
            first = self._mix(rows, weights, stride, settings)
            if check_tokenizers:
                check_same_tokenizer(_tokenized(rows))
        self._first: Cursor | MixCursor = first
        self._start = first.skip(whole("start_step", start_step, 0))
        self.reset()

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        if isinstance(self._pass_start, MixCursor):
            raise RecipeError("each source of a mix has its own epochs: see progress()")
        return self._pass_start.after(self._given).epoch

    def progress(self, consumed: int | None = None) -> dict[str, dict[str, float]]:
        """For each source of a mix, the `rows` that all ranks have taken and the `epochs` that they make.

        `consumed` is as for `state_dict`.
        """
        if not isinstance(cursor := self._cursor(consumed), MixCursor):
            raise RecipeError("progress() is for a sampler with weights: see epoch")
        return cursor.progress("rows")

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if isinstance(cursor := self._cursor(), MixCursor):
            raise TypeError("a mix has no length, since it never ends")
        whole_batches, remainder = divmod(cursor.size, cursor.stride)
        return whole_batches + (cursor.keep_remainder and remainder > self.rank * self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        return _Pass(self._batches())

    def _batches(self) -> Iterator[tuple[list[int], bool]]:
        """Each with whether it is the epoch's last."""
        start = self._cursor()
        # An evaluation that was broken off starts over, unless it is resumed from a state.
        if isinstance(start, Cursor) and start.keep_remainder and self._given and start.place:
            start = start.after(start.batches_left)
        self._pass_start, self._given = start, 0
        for given, batch in enumerate(self._epoch(start) if isinstance(start, Cursor) else self._mixed(start), 1):
            self._pass_start, self._given = start, given
            if batch:
                yield batch, isinstance(start, Cursor) and given == start.batches_left

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The position as a little JSON, the same on every rank.

        A `DataLoader` with workers draws batches ahead of the training loop. Pass `consumed`, the number
        that the loop has taken in this pass, to save the loop's position and not the workers'.
        """
        return self._cursor(consumed).state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass start where `state` was saved, on any rank and world size."""
        if isinstance(self._first, MixCursor):
            self._pass_start = self._first.restored(state, self._labels)
        else:
            self._pass_start = self._first.restored(state, self._source)
        self._given = 0

    def reset(self) -> None:
        """Go back to `start_step`."""
        self._pass_start, self._given = self._start, 0

    def _mix(self, rows: Any, weights: Weights, stride: int, settings: Mapping[str, Any]) -> MixCursor:
        schedule = Schedule(weights, named_sources("with weights, rows", rows))
        counts = {name: _count(each) for name, each in rows.items()}
        for name, count in counts.items():
            if not count:
                raise DataError(f"source {name!r} has no rows")
        self._labels = {name: _label(each) for name, each in rows.items()}
        self._offsets = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        sources = {name: Cursor(_sizes(each), 1, settings).at_batch(0) for name, each in rows.items()}
        return MixCursor(schedule, sources, stride)

    def _cursor(self, consumed: int | None = None) -> Cursor | MixCursor:
        start, batches = self._pass_start, self._given if consumed is None else whole("consumed", consumed, 0)
        if isinstance(start, Cursor) and batches > start.batches_left:
            raise RecipeError(
                f"consumed is {consumed}, but this pass has only {start.batches_left} batches: "
                "count from the pass's first batch"
            )
        return start.skip(batches)

    def _order(self, cursor: Cursor) -> Order:
        return epoch_order(cursor.size, self._window or cursor.size, self._seed, cursor.epoch)

    def _epoch(self, start: Cursor) -> Iterator[list[int]]:
        order, planned = self._order(start), max(_PLANNED_ROWS // self.batch_size, 1)
        for first in range(0, start.batches_left, planned):
            batches = min(planned, start.batches_left - first)
            places = start.place + first * start.stride + self._own_places(batches)
            yield from self._in_batches(order.items(places[places < start.size]), batches)

    def _mixed(self, cursor: MixCursor) -> Iterator[list[int]]:
        while True:
            batches = cursor.batches_to_plan(_PLANNED_ROWS // self.batch_size)
            rows = np.empty(batches * self.batch_size, np.int64)
            for name, where, items in cursor.items(self._own_places(batches), self._order):
                rows[where] = self._offsets[name] + items
            yield from self._in_batches(rows, batches)
            cursor = cursor.skip(batches)

    def _own_places(self, batches: int) -> Places:
        return own_places(batches, self.batch_size, self.rank, self.world_size).ravel()

    def _in_batches(self, rows: Places, batches: int) -> Iterator[list[int]]:
        return (rows[number * self.batch_size : (number + 1) * self.batch_size].tolist() for number in range(batches))


class _Pass(Iterator[list[int]]):
    """One pass, with the state that a `StatefulDataLoader` saves beside the sampler's.

    If it restored a finished pass as the start of the next, its workers would fetch batches that it then discards.
    """

    def __init__(self, batches: Iterator[tuple[list[int], bool]]) -> None:
        self._batches, self._is_over = batches, False

    def __next__(self) -> list[int]:
        if self._is_over:
            raise StopIteration
        batch, self._is_over = next(self._batches)
        return batch

    def state_dict(self) -> dict[str, bool]:
        return {"is_over": self._is_over}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._is_over = state["is_over"]


def _count(rows: Any) -> int:
    if isinstance(rows, str | bytes | os.PathLike):  # whose length would be that of the name
        raise RecipeError(f"rows is a path, {os.fsdecode(rows)!r}: give the dataset, as `sw.open(path)` returns it")
    return len(rows) if isinstance(rows, Sized) else whole("rows", rows, 0)


def _sizes(rows: Any) -> dict[str, int]:
    return rows._editions() if isinstance(rows, Rows) else {str(_count(rows)): _count(rows)}


def _label(rows: Any) -> str:
    return rows._split.label if isinstance(rows, Rows) else f"these {_count(rows)} rows"


def _tokenized(sources: Any) -> dict[str, PinnedSplit]:
    """Those that are known to hold token ids."""
    splits = {name: rows._split for name, rows in sources.items() if isinstance(rows, Rows)}
    fields = {name: getattr(split.chunks[0].shard.schema, "names", ()) for name, split in splits.items()}
    return {name: split for name, split in splits.items() if split.tokenizers or TOKENS in fields[name]}
