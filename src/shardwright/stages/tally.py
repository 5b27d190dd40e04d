"""What the two partitioned stages report."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from shardwright.builder import PARTITIONS
from shardwright.progress import listed

Partitions = Collection[int] | None
"""None is all of them."""


@dataclass
class Tally:
    """Pieces or chunks by number. It fills as work finishes, so it is still true after a failure."""

    wanted: set[int] = field(default_factory=set)
    built: set[int] = field(default_factory=set)
    reused: set[int] = field(default_factory=set)
    started: bool = False

    def start(self, total: int, partitions: Partitions) -> list[int]:
        self.wanted = {number for number in range(total) if partitions is None or number % PARTITIONS in partitions}
        self.started = True
        return sorted(self.wanted)

    def reuse(self, numbers: Iterable[int]) -> None:
        self.reused |= set(numbers) - self.built

    def build(self, numbers: Collection[int]) -> None:
        self.built.update(numbers)
        self.reused.difference_update(numbers)

    def is_done(self, partition: int) -> bool:
        unfinished = self.wanted - self.built - self.reused
        return self.started and all(number % PARTITIONS != partition for number in unfinished)


def name_missing(numbers: list[int], name: Callable[[int], str], what: str) -> str:
    partitions = ", ".join(f"{each:02d}" for each in sorted({number % PARTITIONS for number in numbers}))
    return f"{what} missing: {listed(list(map(name, numbers)), 16)}. Materialize `{what}` partitions {partitions} first"
