"""Where in the stream of tokens each training sequence starts."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from shardwright.loaders.order import Places


class CarriedTails:
    """The shards are one stream, cut into sequences from its start. A last token is only ever a target."""

    def __init__(self, counts: Sequence[int], seq_len: int) -> None:
        self._ends = [0, *accumulate(counts)]
        self._seq_len = seq_len

    def count(self, shards: int) -> int:
        """The sequences in the first so many shards."""
        return max(self._ends[shards] - 1, 0) // self._seq_len

    def first_tokens(self, sequences: Places) -> Places:
        return sequences * self._seq_len


class DroppedTails:
    """Each shard gives the whole global batches that fit in it with one token to spare."""

    def __init__(self, counts: Sequence[int], seq_len: int, global_batch: int) -> None:
        kept = [max(count - 1, 0) // (seq_len * global_batch) * global_batch for count in counts]
        self._tokens_before = np.array([0, *accumulate(counts)])
        self._sequences_before = np.array([0, *accumulate(kept)])
        self._seq_len = seq_len

    def count(self, shards: int) -> int:
        return int(self._sequences_before[shards])

    def first_tokens(self, sequences: Places) -> Places:
        shards = np.searchsorted(self._sequences_before, sequences, side="right") - 1
        return self._tokens_before[shards] + (sequences - self._sequences_before[shards]) * self._seq_len
