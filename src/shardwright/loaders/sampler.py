"""`RowSampler`: which rows each rank reads next."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from shardwright.core.errors import DataError, RecipeError
from shardwright.loaders.arguments import rank_in_world, whole
from shardwright.loaders.cursor import Cursor
from shardwright.loaders.order import epoch_order
from shardwright.loaders.rows import Rows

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
    """

    def __init__(
        self,
        rows: Sized | int,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        start_step: int = 0,
        seed: int | None = None,
        window: int | None = None,
        evaluation: bool = False,
    ) -> None:
        count = len(rows) if isinstance(rows, Sized) else whole("rows", rows, 0)
        self.batch_size = whole("batch_size", batch_size, 1)
        self.rank, self.world_size = rank_in_world(rank, world_size)
        self._seed = None if seed is None else whole("seed", seed)
        self._window = None if window is None else whole("window", window, 1)
        if window is not None and seed is None:
            raise RecipeError("window limits a shuffle, and there is none: give a seed too")
        stride = self.batch_size * self.world_size
        if count < (1 if evaluation else stride):
            raise DataError(f"there are {count} rows, less than one global batch of {stride} (batch_size × world_size)")
        self._source = str(rows) if isinstance(rows, Rows) else f"these {count} rows"
        sizes = rows._editions() if isinstance(rows, Rows) else {str(count): count}
        settings = {"seed": self._seed, "window": self._window, "evaluation": bool(evaluation)}
        self._start = Cursor(sizes, stride, settings, evaluation).at_batch(whole("start_step", start_step, 0))
        self._cursor = self._pass_start = self._start

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.epoch

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        whole_batches, remainder = divmod(self._cursor.size, self._cursor.stride)
        return whole_batches + (self._cursor.keep_remainder and remainder > self.rank * self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        # An evaluation that was broken off starts over, unless it is resumed from a state.
        if self._cursor.keep_remainder and self._cursor is not self._pass_start and self._cursor.place:
            self._cursor = self._cursor.after(self._cursor.batches_left)
        start = self._pass_start = self._cursor
        order = epoch_order(start.size, self._window or start.size, self._seed, start.epoch)
        own = start.place + self.rank * self.batch_size + np.arange(self.batch_size)
        planned = max(_PLANNED_ROWS // self.batch_size, 1)
        for first in range(0, start.batches_left, planned):
            numbers = range(first, min(first + planned, start.batches_left))
            places = (np.array(numbers)[:, None] * start.stride + own).ravel()
            rows = order.items(places[places < start.size]).tolist()
            for number in numbers:
                self._cursor = start.after(number + 1)
                offset = (number - first) * self.batch_size
                if batch := rows[offset : offset + self.batch_size]:
                    yield batch

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The position as a little JSON, the same on every rank.

        A `DataLoader` with workers draws batches ahead of the training loop. Pass `consumed`, the number
        that the loop has taken in this pass, to save the loop's position and not the workers'.
        """
        if consumed is None:
            return self._cursor.state()
        if whole("consumed", consumed, 0) > self._pass_start.batches_left:
            raise RecipeError(
                f"consumed is {consumed}, but this pass has only {self._pass_start.batches_left} batches: "
                "count from the pass's first batch"
            )
        return self._pass_start.after(int(consumed)).state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass start where `state` was saved, on any rank and world size."""
        self._cursor = self._pass_start = self._start.restored(state, self._source)

    def reset(self) -> None:
        """Go back to `start_step`."""
        self._cursor = self._pass_start = self._start
