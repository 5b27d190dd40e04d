"""Which solved examples go before each question."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.core import ids
from shardwright.core.records import arrays, taking, values
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.steps.tokenizing.runs import Runs, Tokens


class Solved(NamedTuple):
    """Questions with their answers, as they read among the shots of another."""

    texts: Sequence[str]
    categories: Sequence[Hashable] | None
    """None if the step has no `category`."""

    def by_category(self) -> dict[Hashable, Sequence[int]]:
        if self.categories is None:
            return {None: range(len(self.texts))}
        found = defaultdict(list)
        for place, category in enumerate(self.categories):
            found[category].append(place)
        return dict(found)


class Drawn(NamedTuple):
    """A row for each question. Only the first `counts` places of a row stand for shots."""

    places: Numbers
    counts: Numbers


class Pool:
    """The distinct shots in order. A question is known by its text, so no copy of it is ever its shot."""

    def __init__(self, shots: Iterable[str]) -> None:
        self.shots = list(dict.fromkeys(shots))
        self._places = dict(zip(self.shots, range(len(self.shots)), strict=True))

    def draw(self, own_shots: Sequence[str], record_ids: ids.Ids, count: int, seed: int) -> Drawn:
        """`count` shots for each record, or as many as there are. Asking for more only adds to them."""
        size = len(self.shots)
        # A record that is not in the pool gets the place past its end, which excludes nothing.
        own = np.fromiter(map(self._places.get, own_shots, repeat(size)), np.int64, len(own_shots))
        available = size - (own < size)
        taken = own[:, None]
        for number in range(min(count, size)):
            draws = ids.draw(ids.child(record_ids, number), "few_shot", seed)
            places = (draws % np.maximum(available - number, 1).astype(np.uint64)).astype(np.int64)
            for earlier in np.sort(taken).T:  # from a rank among the free places to a place
                places += places >= earlier
            taken = np.column_stack([taken, places])
        return Drawn(taken[:, 1:], np.minimum(available, count))


class EncodedShots:
    """The ids of the shots that have been needed so far. A shot is known by its place in the pools.

    A batch takes time for its own shots alone, however large the pools are.
    """

    def __init__(self, shots: int) -> None:
        self._entries = np.full(shots, -1)
        self._count = 0
        self._ids: Tokens = np.empty(0, np.uint16)
        self._byte_offsets = np.zeros(shots + 1, np.int64)

    def of(self, shots: Numbers, encode: Callable[[Numbers], Runs]) -> Runs:
        if len(new := np.unique(shots[self._entries[shots] < 0])):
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
    """A pool for each category. `shots` has those of one pool after another."""

    def __init__(self, solved: Iterable[Solved]) -> None:
        self.solved = list(solved)
        texts: dict[Hashable, list[str]] = defaultdict(list)
        for each in self.solved:
            for category, places in each.by_category().items():
                texts[category] += map(each.texts.__getitem__, places)
        self._pools = {category: Pool(own) for category, own in texts.items()}
        self.shots = list(chain.from_iterable(pool.shots for pool in self._pools.values()))
        sizes = np.array([len(pool.shots) for pool in self._pools.values()], np.int64)
        self._starts = dict(zip(self._pools, np.cumsum(sizes) - sizes, strict=True))
        self.column = values.to_array(self.shots, "shots").cast(pa.large_string())
        self.encoded: dict[tuple[str, str], EncodedShots] = defaultdict(partial(EncodedShots, len(self.shots)))
        """By the texts that are encoded with each shot, before it and after it."""
        self._joined: dict[tuple[Pools, ...], Pools] = {}

    def joined(self, *others: "Pools") -> "Pools":
        """With the pools of other files. Each piece asks again, and so finds the shots that are encoded already."""
        if others and others not in self._joined:
            self._joined[others] = Pools(chain.from_iterable(each.solved for each in (self, *others)))
        return self._joined.get(others, self)

    @cached_property
    def are_trimmed(self) -> bool:
        """Whether every shot starts and ends with something other than white space."""
        return all(self.shots) and self.shots == list(map(str.strip, self.shots))

    def draw(self, own: Solved, record_ids: ids.Ids, count: int, seed: int) -> Drawn:
        """`Pool.draw`, for each record from the pool of its category. The places are in `shots`."""
        count, records = min(count, len(self.shots)), len(own.texts)
        drawn = Drawn(np.zeros((records, count), np.int64), np.zeros(records, np.int64))
        for category, members in own.by_category().items():
            if pool := self._pools.get(category):
                rows = np.array(members)
                found = pool.draw(list(map(own.texts.__getitem__, members)), record_ids[rows], count, seed)
                drawn.places[rows, : found.places.shape[1]] = found.places + self._starts[category]
                drawn.counts[rows] = found.counts
        return drawn
