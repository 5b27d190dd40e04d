"""Reading runs of tokens from the shards, as one array that is never in memory."""

import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.loaders.stream import MOST_OPEN, OpenShard, ShardStream

_INT64 = np.dtype(np.int64)


class BatchReader:
    """Turns `runs` runs of tokens into `x` and `y`: one run for the whole batch, or one for each sequence.

    The streams lie end to end, so that one number names any token of a mix. It reads with `pread`: as quick as a
    mapping, but no page stays resident, and a file cut under it is an error and not a crash.
    """

    def __init__(self, streams: Sequence[ShardStream], shape: tuple[int, int], runs: int) -> None:
        self._streams, self._shape, self._wide_bytes = streams, shape, shape[0] * shape[1] * 8
        dtype = streams[0].dtype if len({stream.dtype for stream in streams}) == 1 else _INT64
        self._starts = [0, *accumulate(count for stream in streams for count in stream.counts)]
        self._shards = [
            (stream, number, stream.dtype == dtype) for stream in streams for number in range(len(stream.counts))
        ]
        self._length, self._width = shape[0] * shape[1] // runs + 1, dtype.itemsize
        self.tokens = tokens = np.empty((runs, self._length), dtype)
        """The runs that were read last."""
        self._bytes = tokens.reshape(-1).view(np.uint8).data
        self._x, self._y = tokens[:, :-1].reshape(shape), tokens[:, 1:].reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchReader, (self._streams, self._shape, len(self.tokens))

    def stream_at(self, token: int) -> ShardStream:
        return self._shards[bisect_right(self._starts, token) - 1][0]

    def read(
        self, firsts: Sequence[int], from_numpy: Callable[[Any], Any] | None, begins: list[int] | None = None
    ) -> tuple[Any, Any]:
        """A run from each of `firsts` on. `begins` gains the places in `tokens` where shards say documents begin."""
        starts, width, filled, used = self._starts, self._width, 0, {}
        for token in firsts:
            stop = token + self._length
            while token < stop:
                number = bisect_right(starts, token) - 1
                stream, own_number, same_dtype = self._shards[number]
                shard = stream.opened(own_number)
                first, end = token - starts[number], starts[number + 1]
                count = (stop if stop < end else end) - token
                if same_dtype:
                    part = self._bytes[filled * width : (filled + count) * width]
                    if os.preadv(shard.descriptor.number, (part,), shard.byte_offset + first * width) < count * width:
                        raise shard.chunk.files[0].gone()
                else:
                    self.tokens.reshape(-1)[filled : filled + count] = _stored(shard, stream.dtype, first, count)
                if begins is not None:
                    for start in shard.documents.starts(first, first + count):
                        begins.append(filled + start - first)
                if shard.local.held is None:
                    used[number] = shard
                    if len(used) == MOST_OPEN:
                        _check(used)
                token += count
                filled += count
        _check(used)
        x, y = self.widened(self._x), self.widened(self._y)
        return (from_numpy(x), from_numpy(y)) if from_numpy else (x, y)

    def widened(self, tokens: npt.NDArray[Any]) -> npt.NDArray[np.int64]:
        """A new batch of int64 with these values."""
        # Arrow's pool reuses freed pages. malloc hands them back, and faulting them in again costs ten times the copy.
        wide = np.ndarray(self._shape, _INT64, pa.allocate_buffer(self._wide_bytes))
        wide[...] = tokens
        return wide


def _stored(shard: OpenShard, dtype: np.dtype[Any], first: int, count: int) -> npt.NDArray[Any]:
    data = os.pread(shard.descriptor.number, count * dtype.itemsize, shard.byte_offset + first * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise shard.chunk.files[0].gone()
    return np.frombuffer(data, dtype)


def _check(used: dict[int, OpenShard]) -> None:
    """An open file outlives a rebuild, but not a writer that overwrites it in place."""
    for shard in used.values():
        for file, descriptor in shard.files:
            file.check(descriptor)
    used.clear()
