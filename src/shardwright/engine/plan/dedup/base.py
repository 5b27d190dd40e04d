"""The contract of a rule: a decision about which records are duplicates, which needs the whole corpus."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from shardwright.core.frozen import frozen
from shardwright.engine.partitions import Workspace, sorting
from shardwright.engine.partitions.rows import Joined, Loadable, Partition, TaskStore
from shardwright.engine.plan.dedup.earlier import EarlierRows
from shardwright.engine.plan.ledgers import Ledgers, Stretch, first_addresses
from shardwright.recipe.sections import Dedup

_LINK = np.dtype([("address", np.int64), ("kept", np.int64)])
_NO_LINKS = Partition(_LINK, np.empty(0, _LINK))


@frozen
class Rule(ABC):
    space: Workspace
    ledgers: Ledgers
    options: Dedup

    suffix: ClassVar[str]
    stored: ClassVar[np.dtype[Any]]
    """These two describe the file in which an append leaves what later ones must not repeat. They never change."""
    remembers_removed: ClassVar[bool]
    """Whether that file also has a row for each record that the rule removed."""

    @abstractmethod
    def duplicates(self, stretches: Sequence[Stretch], published: Sequence[EarlierRows]) -> list[Partition]:
        """For each stretch, the `address` of every record to remove, ascending, and that of the earlier one `kept`."""

    @abstractmethod
    def to_store(self, stretches: Sequence[Stretch], into: str) -> list[Partition]:
        """A `stored` row for each of these records, in order, saved in the folder `into`."""


def in_stretches(
    space: Workspace, links: Sequence[Loadable], stretches: Sequence[Stretch], end: int
) -> list[Partition]:
    """Links in any order, as `Rule.duplicates` gives them."""
    routed = sorting.route(space, "dedup", links, "address", first_addresses(stretches), end)
    return space.each("dedup", _save, [Joined([*own, _NO_LINKS]) for own in routed])


def _save(store: TaskStore, source: Loadable) -> Partition:
    return store.save(source.load(store.cache))
