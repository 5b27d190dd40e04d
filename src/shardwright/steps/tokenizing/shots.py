"""Which solved examples go before each question."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from shardwright.core import ids


class Pool:
    """The distinct shots in order. A question is known by its text, so no copy of it is ever its shot."""

    def __init__(self, shots: Iterable[str]) -> None:
        self._places: dict[str, int] = {}
        for shot in shots:
            self._places.setdefault(shot, len(self._places))
        self.shots = np.array(list(self._places), object)

    def draw(self, own_shots: Sequence[str], record_ids: ids.Ids, count: int, seed: int) -> list[list[str]]:
        """`count` shots for each record, or as many as there are. Asking for more only adds to them."""
        size = len(self.shots)
        # A record that is not in the pool gets the place past its end, which excludes nothing.
        own = np.array([self._places.get(shot, size) for shot in own_shots], np.int64)
        available = size - (own < size)
        taken = own[:, None]
        for number in range(min(count, size)):
            draws = ids.draw(ids.child(record_ids, number), "few_shot", seed)
            places = (draws % np.maximum(available - number, 1).astype(np.uint64)).astype(np.int64)
            for earlier in np.sort(taken).T:  # from a rank among the free places to a place
                places += places >= earlier
            taken = np.column_stack([taken, places])
        drawn: list[list[str]] = self.shots.take(taken[:, 1:], mode="clip").tolist()
        for record in np.flatnonzero(available < count).tolist():
            del drawn[record][available[record] :]
        return drawn


class Pools:
    """A pool for each category. Without categories, every record's is None."""

    def __init__(self, shots: Iterable[tuple[Hashable, str]]) -> None:
        self.shots = list(dict.fromkeys(shots))
        by_category = defaultdict(list)
        for category, shot in self.shots:
            by_category[category].append(shot)
        self._pools = {category: Pool(own) for category, own in by_category.items()}

    def draw(
        self, own_shots: Sequence[tuple[Hashable, str]], record_ids: ids.Ids, count: int, seed: int
    ) -> list[list[str]]:
        """`Pool.draw`, for each record from the pool of its category."""
        members = defaultdict(list)
        for record, (category, _) in enumerate(own_shots):
            members[category].append(record)
        drawn: list[list[str]] = [[] for _ in own_shots]
        for category in members.keys() & self._pools.keys():
            records = members[category]
            own = [own_shots[record][1] for record in records]
            found = self._pools[category].draw(own, record_ids[records], count, seed)
            for record, shots in zip(records, found, strict=True):
                drawn[record] = shots
        return drawn
