"""Which solved examples go before each question."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple, Self

import numpy as np
from xxhash import xxh3_128_digest

from shardwright.core import ids
from shardwright.core.records import arrays
from shardwright.core.records.flat_columns import FlatColumn
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.steps.tokenizing.batches import as_utf8
from shardwright.steps.tokenizing.encoded_shots import EncodedShots, ShotIds


class Solved(NamedTuple):
    """Questions with their answers, as they read among the shots of another.

    A pool may have millions, so it keeps no Python string of any.
    """

    texts: FlatColumn
    keys: Sequence[bytes]
    """A digest of each text."""
    categories: Sequence[Hashable]
    """Each is None if the step has no `category`."""
    are_trimmed: bool
    """Whether every text starts and ends with something other than white space."""
    ids: ShotIds | None = None
    """If they were encoded ahead of their use."""

    @classmethod
    def of(cls, texts: list[str], categories: Sequence[Hashable]) -> Self:
        forms = as_utf8(texts)
        column = FlatColumn.of_texts(arrays.from_bytes(forms, text=True))
        are_trimmed = all(texts) and texts == list(map(str.strip, texts))
        return cls(column, list(map(xxh3_128_digest, forms)), categories, are_trimmed)

    @classmethod
    def joined(cls, parts: Sequence["Solved"]) -> Self:
        texts, keys, categories, are_trimmed, _ = zip(cls.of([], []), *parts, strict=True)
        return cls(FlatColumn.joined(texts), list(chain(*keys)), list(chain(*categories)), all(are_trimmed))

    def by_category(self) -> Mapping[Hashable, Sequence[int]]:
        if len(distinct := set(self.categories)) == 1:
            return {distinct.pop(): range(len(self.keys))}
        found = defaultdict(list)
        for row, category in enumerate(self.categories):
            found[category].append(row)
        return found


class Drawn(NamedTuple):
    """A line for each question. Only the first `counts` numbers of a line stand for shots."""

    shots: Numbers
    """Their rows in `Pools.solved`."""
    counts: Numbers


class Pool:
    """The distinct shots in order. A question is known by its text, so no copy of it is ever its shot."""

    def __init__(self, keys: Iterable[Hashable], rows: Sequence[int]) -> None:
        """A key stands for a text, and a row says where that text is kept."""
        self._firsts: dict[Hashable, int] = {}
        """Where among the keys each comes first."""
        firsts = np.fromiter(map(self._firsts.setdefault, keys, range(len(rows))), np.int64, len(rows))
        is_first = firsts == np.arange(len(firsts))
        self._rows, self._distinct_before = np.asarray(rows, np.int64)[is_first], offsets_of(is_first)

    def draw(self, own_keys: Sequence[Hashable], record_ids: ids.Ids, count: int, seed: int) -> Drawn:
        """`count` shots for each record, or as many as there are. Asking for more only adds to them."""
        size = len(self._rows)
        # A record that is not in the pool gets the last offset. That is the place past the end, which excludes nothing.
        firsts = np.fromiter(map(self._firsts.get, own_keys, repeat(-1)), np.int64, len(own_keys))
        own = self._distinct_before[firsts]
        available = size - (own < size)
        taken = own[:, None]
        for number in range(min(count, size)):
            draws = ids.draw(ids.child(record_ids, number), "few_shot", seed)
            places = (draws % np.maximum(available - number, 1).astype(np.uint64)).astype(np.int64)
            for earlier in np.sort(taken).T:  # from a rank among the free places to a place
                places += places >= earlier
            taken = np.column_stack([taken, places])
        # Where the pool has run out, the places are past its end and stand for nothing.
        return Drawn(self._rows.take(taken[:, 1:], mode="clip"), np.minimum(available, count))


class Pools:
    """A pool for each category."""

    def __init__(self, parts: Sequence[Solved]) -> None:
        self.solved = solved = Solved.joined(parts)
        by_category = solved.by_category().items()
        self._pools = {category: Pool(map(solved.keys.__getitem__, rows), rows) for category, rows in by_category}
        self.encoded = EncodedShots(solved.texts)
        for part, first in zip(parts, offsets_of([len(each.keys) for each in parts]), strict=False):
            if part.ids:
                self.encoded.learn(first + np.arange(len(part.keys)), part.ids)
        self._joined: dict[tuple[Pools, ...], Pools] = {}

    def joined(self, *others: "Pools") -> "Pools":
        """With the pools of other files. Each piece asks again, and so finds the shots that are encoded already."""
        if others and others not in self._joined:
            self._joined[others] = Pools([each.solved for each in (self, *others)])
        return self._joined.get(others, self)

    def draw(self, own: Solved, record_ids: ids.Ids, count: int, seed: int) -> Drawn:
        """`Pool.draw`, for each record from the pool of its category."""
        count, records = min(count, len(self.solved.keys)), len(own.keys)
        drawn = Drawn(np.zeros((records, count), np.int64), np.zeros(records, np.int64))
        for category, members in own.by_category().items():
            if pool := self._pools.get(category):
                rows = np.array(members)
                found = pool.draw(list(map(own.keys.__getitem__, members)), record_ids[rows], count, seed)
                drawn.shots[rows, : found.shots.shape[1]] = found.shots
                drawn.counts[rows] = found.counts
        return drawn
