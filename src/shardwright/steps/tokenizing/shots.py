"""Which solved examples go before each question."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from xxhash import xxh3_128_digest

from shardwright.core import ids
from shardwright.core.records import arrays, taking
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.steps.tokenizing.runs import Runs, Tokens
from shardwright.steps.tokenizing.tokenizer import Tokenizer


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
    """The ids of the shots that have been needed so far, and of the texts between them. Each has a place here.

    A batch takes time for its own shots alone, however large the pools are.
    """

    def __init__(self, texts: pa.Array) -> None:
        self._texts = texts
        self._shots: dict[tuple[str, str], Numbers] = defaultdict(partial(np.full, len(texts), -1))
        """The places of the shots, by the texts that are encoded with each: before it, and after it."""
        self._others: dict[str, int] = {}
        self._count = 0
        self._ids: Tokens = np.empty(0, np.uint16)
        self._byte_offsets = np.zeros(1, np.int64)

    def places(self, tokenizer: Tokenizer, start: str, shots: Numbers, end: str) -> Numbers:
        """A shot is known by its row in `Pools.solved`."""
        known = self._shots[start, end]
        # Asked for counts, numpy sorts, which is quicker here than its hashing.
        new, _ = np.unique(shots[known[shots] < 0], return_counts=True)
        if len(new):
            texts = self._texts.take(arrays.from_numpy(new)).to_pylist()
            known[new] = self._add(tokenizer.encode([start + text + end for text in texts]))
        return known[shots]

    def place(self, tokenizer: Tokenizer, text: str) -> int:
        if text not in self._others:
            (self._others[text],) = self._add(tokenizer.encode([text]))
        return self._others[text]

    def take(self, places: Numbers) -> Runs:
        buffers = [None, pa.py_buffer(self._byte_offsets), pa.py_buffer(self._ids)]
        taken = pa.Array.from_buffers(pa.large_binary(), self._count, buffers).take(arrays.from_numpy(places))
        lists = taking.from_byte_strings(taken, pa.list_(pa.from_numpy_dtype(self._ids.dtype)))
        ids, lengths = arrays.list_parts(lists)
        return Runs(arrays.to_numpy(ids), lengths)

    def _add(self, runs: Runs) -> Numbers:
        first, width = self._count, runs.ids.itemsize
        used = int(self._byte_offsets[first]) // width
        # Most pools have fewer tokens than half their bytes, and room that is never written takes no memory.
        self._ids = _with_tail(self._ids, used, runs.ids, self._texts.nbytes // 2)
        self._byte_offsets = _with_tail(self._byte_offsets, first, (used + offsets_of(runs.lengths)) * width)
        self._count += len(runs)
        return np.arange(first, self._count)


def _with_tail(kept: npt.NDArray[Any], used: int, tail: npt.NDArray[Any], least: int = 0) -> npt.NDArray[Any]:
    """`kept[:used]`, then `tail`, then room for more. Doubling that spares a copy of them all for each batch."""
    if (needed := used + len(tail)) > len(kept):
        earlier, kept = kept, np.empty(max(2 * needed, least), tail.dtype)
        kept[:used] = earlier[:used]
    kept[used:needed] = tail
    return kept


class Pools:
    """A pool for each category."""

    def __init__(self, parts: Sequence[Solved]) -> None:
        self.solved = solved = Solved.joined(parts)
        by_category = solved.by_category().items()
        self._pools = {category: Pool(map(solved.keys.__getitem__, rows), rows) for category, rows in by_category}
        self.encoded = EncodedShots(solved.texts)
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
