"""Arithmetic on runs that lie end to end, such as the lists of a column or the rows of a batch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal, Protocol

import numpy as np
import numpy.typing as npt

Numbers = npt.NDArray[np.int64]


def offsets_of(lengths: npt.ArrayLike) -> Numbers:
    """Where each run starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: Numbers, lengths: Numbers) -> Numbers:
    """`range(start, start + length)` for each pair, one after another."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


class Ascending(Protocol):
    """An ascending array, or whatever can stand for one."""

    def __getitem__(self, place: int, /) -> Any: ...

    def searchsorted(self, value: int, side: Literal["left", "right"], /) -> Any: ...


def under_ceiling(offsets: Ascending, ceiling: int, start: int, stop: int) -> Iterator[int]:
    """Edges between the longest runs that stay within a ceiling. A row above it is a run alone."""
    yield start
    while start < stop:
        fitting = int(offsets.searchsorted(min(int(offsets[start]) + ceiling, 2**63 - 1), "right")) - 1
        start = min(max(fitting, start + 1), stop)
        yield start


def runs_of(sizes: Sequence[int] | npt.NDArray[Any], most: int) -> list[slice]:
    """The longest runs of neighbours whose sizes add up to no more than `most`. A larger one is a run alone."""
    return [slice(*each) for each in pairwise(under_ceiling(offsets_of(sizes), most, 0, len(sizes)))]


def run_edges(values: npt.NDArray[Any]) -> Numbers:
    """Where each run of equal values starts, and where the last one ends."""
    if len(values) == 0:
        return np.zeros(1, np.int64)
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])
