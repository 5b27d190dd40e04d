"""The order in which an epoch visits its items, computed for any place without a table of them.

Saved states point into these orders, so they never change.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Protocol

import numpy as np
import numpy.typing as npt

from shardwright.core import ids

Places = npt.NDArray[np.int64]

_ROUNDS = 8
_BLOCKS_IN_WINDOW = 16


def permute(places: Places, size: int, label: str, seed: int) -> Places:
    """Where a seeded bijection of `range(size)` takes each place.

    It is a Feistel network on the smallest square that holds `size`, applied again to whatever lands outside.
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    values = places.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        for number in range(_ROUNDS):
            left, right = right, (left + ids.draw(right, f"{label}/{number}", seed) % side) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def own_places(batches: int, batch_size: int, rank: int, world_size: int) -> Places:
    """One rank's places in so many global batches, with a row for each batch."""
    return (np.arange(batches)[:, None] * world_size + rank) * batch_size + np.arange(batch_size)


class Order(Protocol):
    def items(self, places: Places) -> Places:
        """The item at each place of the epoch."""

    def windows(self, place: int) -> list[list[range]]:
        """The runs of items that are drawn from together: those at `place`, then the next, if any."""


class InOrder:
    def __init__(self, size: int) -> None:
        self._size = size

    def items(self, places: Places) -> Places:
        return places

    def windows(self, place: int) -> list[list[range]]:
        return [[range(place, self._size)]]


class Shuffled:
    """A full shuffle of up to `window` items; of more, one that needs only a window's data at a time.

    The items are cut into even blocks, the blocks are dealt at random to windows, and each window is
    shuffled in itself.
    """

    def __init__(self, size: int, window: int, seed: int, epoch: int) -> None:
        self._seed = seed
        self._label = f"epoch/{epoch}"
        count = -(-size // window) * _BLOCKS_IN_WINDOW
        bounds = np.array([number * size // count for number in range(count + 1)])
        dealt = permute(np.arange(count), count, f"{self._label}/blocks", seed)
        self._first_items = bounds[dealt]
        self._lengths = np.diff(bounds)[dealt]
        self._block_starts = np.concatenate([[0], np.cumsum(self._lengths)])
        self._window_starts = self._block_starts[::_BLOCKS_IN_WINDOW]

    def items(self, places: Places) -> Places:
        windows = np.searchsorted(self._window_starts, places, side="right") - 1
        mixed = np.empty_like(places)
        for window in set(windows.tolist()):
            start, stop = self._window_starts[window : window + 2].tolist()
            inside, label = windows == window, f"{self._label}/window/{window}"
            mixed[inside] = start + permute(places[inside] - start, stop - start, label, self._seed)
        blocks = np.searchsorted(self._block_starts, mixed, side="right") - 1
        return self._first_items[blocks] + mixed - self._block_starts[blocks]

    def windows(self, place: int) -> list[list[range]]:
        window = int(np.searchsorted(self._window_starts, place, side="right")) - 1
        edges = range(0, len(self._lengths) + 1, _BLOCKS_IN_WINDOW)[window : window + 3]
        return [[self._block(block) for block in range(*pair)] for pair in pairwise(edges)]

    def _block(self, number: int) -> range:
        first = int(self._first_items[number])
        return range(first, first + int(self._lengths[number]))


def epoch_order(size: int, window: int, seed: int | None, epoch: int) -> Order:
    return InOrder(size) if seed is None else _shuffles(size, window, seed)(epoch)


@lru_cache(maxsize=256)
def _shuffles(size: int, window: int, seed: int) -> Callable[[int], Shuffled]:
    """A cache for each size, so that the sources of a mix do not push each other out."""
    return lru_cache(maxsize=4)(partial(Shuffled, size, window, seed))
