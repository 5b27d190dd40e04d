"""A step whose pool is its record's own file, taken part by part so that workers can share the reading."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shardwright.core.frozen import frozen
from shardwright.core.records.batch import Batch
from shardwright.steps.base import Operation

Summary = TypeVar("Summary")
T = TypeVar("T")


@frozen(eq=False)
class PoolByParts(Generic[Summary, T]):
    """A `digest` for `Scope.pool`."""

    summarize: Callable[[Iterable[Batch], bool], Summary]
    """Gets one part's batches, and whether its result is for all the workers, and so worth more work."""
    join: Callable[[Iterable[Summary]], T]

    def __call__(self, batches: Iterable[Batch]) -> T:
        """For a scope that does not know the file's parts."""
        return self.join([self.summarize(batches, False)])


@dataclass(frozen=True, kw_only=True)
class PoolingOperation(Operation):
    own_pool: PoolByParts[Any, Any]
    """What it gives `Scope.pool` with a record's own file, if it `reads_whole_file`."""
