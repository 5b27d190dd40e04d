"""Which solved examples go before each question."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from shardwright.core import ids
from shardwright.core.records import arrays, taking
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.steps.tokenizing.runs import Runs, Tokens


class Solved(NamedTuple):
    """Questions with their answers, as they read among the shots of another.

    A pool may have millions, so it keeps no Python string of any.
    """

    texts: pa.Array
    keys: Sequence[bytes]
    """A digest of each text."""
    categories: Sequence[Hashable]
    """Each is None if the step has no `category`."""
    are_trimmed: bool
    """Whether every text starts and ends with something other than white space."""

    @classmethod
    def of(cls, texts: list[str], categories: Sequence[Hashable]) -> Self:
        forms = list(map(str.encode, texts))
        column = arrays.from_bytes(forms, text=True).cast(pa.large_string())
        are_trimmed = all(texts) and texts == list(map(str.strip, texts))
        return cls(column, list(map(xxh3_128_digest, forms)), categories, are_trimmed)

    @classmethod
    def joined(cls, parts: Sequence["Solved"]) -> Self:
        texts, keys, categories, are_trimmed = zip(cls.of([], []), *parts, strict=True)
        return cls(pa.concat_arrays(texts), list(chain(*keys)), list(chain(*categories)), all(are_trimmed))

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

    def __init__(self, keys: Iterable[Hashable], rows: Iterable[int]) -> None:
        """A key stands for a text, and a row says where that text is kept."""
        distinct = dict(zip(keys, rows, strict=True))
        self._rows = np.fromiter(distinct.values(), np.int64, len(distinct))
        self._places = dict(zip(distinct, range(len(distinct)), strict=True))

    def draw(self, own_keys: Sequence[Hashable], record_ids: ids.Ids, count: int, seed: int) -> Drawn:
        """`count` shots for each record, or as many as there are. Asking for more only adds to them."""
        size = len(self._rows)
        # A record that is not in the pool gets the place past its end, which excludes nothing.
        own = np.fromiter(map(self._places.get, own_keys, repeat(size)), np.int64, len(own_keys))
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


class EncodedShots:
    """The ids of the shots that have been needed so far. A shot is known by its row in `Pools.solved`.

    A batch takes time for its own shots alone, however large the pools are.
    """

    def __init__(self, shots: int) -> None:
        self._entries = np.full(shots, -1)
        self._count = 0
        self._ids: Tokens = np.empty(0, np.uint16)
        self._byte_offsets = np.zeros(shots + 1, np.int64)

    def of(self, shots: Numbers, encode: Callable[[Numbers], Runs]) -> Runs:
        # Asked for counts, numpy sorts, which is quicker here than its hashing.
        new, _ = np.unique(shots[self._entries[shots] < 0], return_counts=True)
        if len(new):
            self._add(new, encode(new))
        buffers = [None, pa.py_buffer(self._byte_offsets), pa.py_buffer(self._ids)]
        known = pa.Array.from_buffers(pa.large_binary(), self._count, buffers)
        taken = known.take(arrays.from_numpy(self._entries[shots]))
        ids, lengths = arrays.list_parts(
            taking.from_byte_strings(taken, pa.list_(pa.from_numpy_dtype(self._ids.dtype)))
        )
        return Runs(arrays.to_numpy(ids), lengths)

    def _add(self, shots: Numbers, runs: Runs) -> None:
        first, self._count = self._count, self._count + len(shots)
        used = self._byte_offsets[first] // runs.ids.itemsize
        if (needed := used + len(runs.ids)) > len(self._ids):  # doubling spares a copy of them all for each batch
            earlier, self._ids = self._ids, np.empty(2 * needed, runs.ids.dtype)
            self._ids[:used] = earlier[:used]
        self._ids[used:needed] = runs.ids
        self._byte_offsets[first : self._count + 1] = (used + offsets_of(runs.lengths)) * runs.ids.itemsize
        self._entries[shots] = np.arange(first, self._count)


class Pools:
    """A pool for each category."""

    def __init__(self, parts: Sequence[Solved]) -> None:
        self.solved = solved = Solved.joined(parts)
        by_category = solved.by_category().items()
        self._pools = {category: Pool(map(solved.keys.__getitem__, rows), rows) for category, rows in by_category}
        self.encoded: dict[tuple[str, str], EncodedShots] = defaultdict(partial(EncodedShots, len(solved.keys)))
        """By the texts that are encoded with each shot, before it and after it."""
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
