"""Which solved examples go before each question."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_128_digest

from shardwright.core import ids
from shardwright.core.records import arrays
from shardwright.core.records.flat_columns import FlatColumn
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.steps.tokenizing.encoded_shots import EncodedShots, ShotIds

Keys = npt.NDArray[np.bytes_]
"""A 128-bit digest of each text."""


def keys_of(texts: Iterable[bytes]) -> Keys:
    return np.frombuffer(b"".join(map(xxh3_128_digest, texts)), "S16")


class Solved(NamedTuple):
    """Questions with their answers, as they read among the shots of another.

    A pool may have millions, so their texts and keys are kept in arrays.
    """

    texts: FlatColumn
    keys: Keys
    categories: Sequence[Hashable]
    """Each is None if the step has no `category`."""
    are_trimmed: bool
    """Whether every text starts and ends with something other than white space."""
    ids: ShotIds | None = None
    """If they were encoded ahead of their use."""

    @classmethod
    def of(cls, texts: list[str], in_utf8: list[bytes], categories: Sequence[Hashable]) -> Self:
        column = FlatColumn.of_texts(arrays.from_bytes(in_utf8, text=True))
        return cls(column, keys_of(in_utf8), categories, all(texts) and texts == list(map(str.strip, texts)))

    @classmethod
    def joined(cls, parts: Sequence["Solved"]) -> Self:
        texts, keys, categories, are_trimmed, _ = zip(cls.of([], [], []), *parts, strict=True)
        return cls(FlatColumn.joined(texts), np.concatenate(keys), list(chain(*categories)), all(are_trimmed))


def _rows_by_category(categories: Sequence[Hashable]) -> dict[Hashable, Numbers]:
    if len(distinct := set(categories)) == 1:
        return {distinct.pop(): np.arange(len(categories))}
    found = defaultdict(list)
    for row, category in enumerate(categories):
        found[category].append(row)
    return {category: np.array(rows) for category, rows in found.items()}


class Drawn(NamedTuple):
    """A line for each question. Only the first `counts` numbers of a line stand for shots."""

    shots: Numbers
    """Their rows in `Pools.solved`."""
    counts: Numbers


class Pool:
    """The distinct shots in order. A question is known by its text, so no copy of it is ever its shot."""

    def __init__(self, keys: Keys, rows: Numbers) -> None:
        """A key stands for a text, and a row says where that text is kept."""
        self._sorted_keys, firsts = np.unique(keys, return_index=True)
        is_first = np.zeros(len(keys), np.bool_)
        is_first[firsts] = True
        self._rows, self._place_of_key = rows[is_first], offsets_of(is_first)[firsts]

    def draw(self, own_keys: Keys, record_ids: ids.Ids, count: int, seed: int) -> Drawn:
        """`count` shots for each record, or as many as there are. Asking for more only adds to them."""
        size = len(self._rows)
        nearest = np.minimum(self._sorted_keys.searchsorted(own_keys), size - 1)
        # A record that is not in the pool gets the place past the end, which excludes nothing.
        own = np.where(self._sorted_keys[nearest] == own_keys, self._place_of_key[nearest], size)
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
        by_category = _rows_by_category(solved.categories).items()
        self._pools = {category: Pool(solved.keys[rows], rows) for category, rows in by_category}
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

    def draw(self, keys: Keys, categories: Sequence[Hashable], record_ids: ids.Ids, count: int, seed: int) -> Drawn:
        """`Pool.draw`, for each record from the pool of its category."""
        count = min(count, len(self.solved.keys))
        drawn = Drawn(np.zeros((len(keys), count), np.int64), np.zeros(len(keys), np.int64))
        for category, rows in _rows_by_category(categories).items():
            if pool := self._pools.get(category):
                found = pool.draw(keys[rows], record_ids[rows], count, seed)
                drawn.shots[rows, : found.shots.shape[1]] = found.shots
                drawn.counts[rows] = found.counts
        return drawn
