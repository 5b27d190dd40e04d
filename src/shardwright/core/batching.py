"""Taking a stream of things a handful at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], size_of: Callable[[T], int], enough: int, most: float = math.inf) -> Iterator[list[T]]:
    """Runs of neighbours. Each ends once its sizes add up to `enough`, or it has `most` items."""
    run, size = [], 0
    for item in items:
        run.append(item)
        size += size_of(item)
        if size >= enough or len(run) >= most:
            yield run
            run, size = [], 0
    if run:
        yield run
