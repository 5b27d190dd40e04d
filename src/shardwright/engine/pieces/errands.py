"""Another stage's tasks, which take their turns among the pieces.

As a run of their own they would leave workers idle, and make each drop what its steps have set up.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from shardwright.executors import Pending, Task

T = TypeVar("T")


class Errand(NamedTuple):
    """The argument of such a task."""

    perform: Callable[[], Any]


class ErrandDone(NamedTuple):
    result: Any


def run_either(work: Callable[[Any, Any], T], shared: Any, argument: Any) -> T | ErrandDone | Pending[ErrandDone]:
    if not isinstance(argument, Errand):
        return work(shared, argument)
    result = argument.perform()
    return result.then(ErrandDone) if isinstance(result, Pending) else ErrandDone(result)


class Errands(ABC):
    def expect(self, unbuilt: Collection[int]) -> None:
        """These pieces are about to be built."""
        return

    @abstractmethod
    def on_built(self, piece: int, size: int) -> None:
        """Its records take `size` bytes."""

    @abstractmethod
    def ready(self) -> Iterator[Task]:
        """Those that can start now, ahead of the next piece."""

    @abstractmethod
    def on_done(self, result: Any) -> None: ...

    def among(self, pieces: Iterable[Task]) -> Iterator[Task]:
        for task in pieces:
            yield from self.ready()
            yield task

    def after(self) -> Iterator[Task | None]:
        """For the workers that fall idle once every piece has started. See `Executor.run` for the Nones."""
        return iter(())
