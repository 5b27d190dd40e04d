"""The ids of the shots that have been needed so far, kept so that none is encoded again."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays, taking
from shardwright.core.records.flat_columns import FlatColumn
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.steps.tokenizing.runs import Runs, Tokens
from shardwright.steps.tokenizing.tokenizer import Tokenizer


class ShotIds(NamedTuple):
    """The ids of some shots, each encoded with `start` before it and `end` after it."""

    start: str
    end: str
    runs: Runs

    @classmethod
    def of(cls, tokenizer: Tokenizer, start: str, texts: FlatColumn, end: str) -> Self:
        count = len(texts.entries)
        parts = FlatColumn.joined([FlatColumn.of_texts(arrays.from_texts([start, end])), texts])
        order = np.column_stack(np.broadcast_arrays(0, 2 + np.arange(count), 1))  # start, shot, end
        whole = parts.take(order.ravel()).concatenated(np.full(count, 3))
        return cls(start, end, tokenizer.encode_utf8(whole.to_pylist()))


class EncodedShots:
    """Each shot has a numbered place here, and so has each text between shots. One `take` joins a batch's ids.

    A batch takes time for its own shots alone, however large the pools are.
    """

    def __init__(self, texts: FlatColumn) -> None:
        self._texts, self._text_bytes = texts, sum(each.size for each in texts.buffers or ())
        self._shots: dict[tuple[str, str], Numbers] = defaultdict(partial(np.full, len(texts.entries), -1))
        """The places of the shots, by the texts that are encoded with each: before it, and after it."""
        self._others: dict[str, int] = {}
        self._count = 0
        self._ids: Tokens = np.empty(0, np.uint16)
        self._byte_offsets = np.zeros(1, np.int64)

    def places(self, tokenizer: Tokenizer, start: str, shots: Numbers, end: str) -> Numbers:
        """The places of these rows of the texts, each encoded with `start` before it and `end` after it."""
        known = self._shots[start, end]
        # Asked for counts, numpy sorts, which is quicker here than its hashing.
        new, _ = np.unique(shots[known[shots] < 0], return_counts=True)
        if len(new):
            self.learn(new, ShotIds.of(tokenizer, start, self._texts.take(new), end))
        return known[shots]

    def learn(self, shots: Numbers, ids: ShotIds) -> None:
        self._shots[ids.start, ids.end][shots] = self._add(ids.runs)

    def place(self, tokenizer: Tokenizer, text: str) -> int:
        """The place of a text that is not a shot."""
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
        self._ids = _with_tail(self._ids, used, runs.ids, self._text_bytes // 2)
        self._byte_offsets = _with_tail(self._byte_offsets, first, (used + offsets_of(runs.lengths)) * width)
        self._count += len(runs)
        return np.arange(first, self._count)


def _with_tail(kept: npt.NDArray[Any], used: int, tail: npt.NDArray[Any], least: int = 0) -> npt.NDArray[Any]:
    """`kept[:used]`, then `tail`, then room for more. Doubling the room spares a copy of all for each batch."""
    if (needed := used + len(tail)) > len(kept):
        earlier, kept = kept, np.empty(max(2 * needed, least), tail.dtype)
        kept[:used] = earlier[:used]
    kept[used:needed] = tail
    return kept
