"""A later stage's tasks, which take their turns among the pieces.

As a run of their own they would leave workers idle, and make each drop what its steps have set up.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from shardwright.executors import Task


class Errand(NamedTuple):
    """The argument of such a task."""

    perform: Callable[[], Any]


class ErrandDone(NamedTuple):
    result: Any


class Errands(ABC):
    def begin(self, unbuilt: Collection[int]) -> None:
        """These are the pieces that are about to be built."""
        return

    @abstractmethod
    def on_built(self, piece: int, size: int) -> None:
        """Its records take `size` bytes."""

    @abstractmethod
    def ready(self) -> Iterator[Task]:
        """Those that can start now. Any that are left when the last piece starts are not asked for."""

    @abstractmethod
    def on_done(self, result: Any) -> None: ...

    def among(self, pieces: Iterable[Task]) -> Iterator[Task]:
        for task in pieces:
            yield from self.ready()
            yield task
