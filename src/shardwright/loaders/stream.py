"""A split's token shards as one array that is never in memory."""

import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.storage.locks import Descriptor
from shardwright.formats.shared.tokens import DocumentIndex, TokenFormat, TokenSpan, stored_dtype
from shardwright.loaders.chunks import LocalShard, PinnedChunk
from shardwright.loaders.split import PinnedSplit

_MOST_OPEN = 128
# Of all the sources of a mix. A shard takes up to three descriptors, and a process may often have only 1,024.
_MOST_OPEN_IN_MIX = 256


class _OpenShard(NamedTuple):
    descriptor: Descriptor
    byte_offset: int
    local: LocalShard
    documents: Callable[[], tuple[Descriptor, DocumentIndex]]
    """Opens the index beside it, once."""


class TokenReader:
    """Reads with `pread`: as quick as a mapping, but no page stays resident, and a file cut under it is an error
    and not a crash. `scattered` reads keep many shards open, others only one. `among` is how many readers
    share the open files and the cache."""

    def __init__(self, split: PinnedSplit, scattered: bool, among: int = 1) -> None:
        self.split = split
        self._scattered, self._among = scattered, among
        self.counts, self.dtype = _measure(split)
        self.starts = [0, *accumulate(self.counts)]
        self._start_opening()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "opened"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_opening()

    def shard_at(self, token: int) -> int:
        return bisect_right(self.starts, token) - 1

    def read_into(self, buffer: memoryview, firsts: Sequence[int]) -> None:
        """Fill the bytes of `buffer` with equally long runs of tokens, one from each of `firsts` on."""
        starts, width = self.starts, self.dtype.itemsize
        length, filled, used = len(buffer) // width // len(firsts), 0, {}
        for token in firsts:
            stop = token + length
            while token < stop:
                number = bisect_right(starts, token) - 1
                descriptor, byte_offset, local, _ = self.opened(number)
                count = min(stop, starts[number + 1]) - token
                size, offset = count * width, byte_offset + (token - starts[number]) * width
                if os.preadv(descriptor.number, (buffer[filled : filled + size],), offset) < size:
                    raise self.split.chunks[number].files[0].gone()
                if local.held is None:
                    used[number] = descriptor
                    if len(used) == _MOST_OPEN:
                        self._check(used)
                token += count
                filled += size
        self._check(used)

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Where in this range of tokens the dataset itself says that a document or a packed row begins."""
        split, starts, found = self.split, self.starts, []
        if not split.format.token_stream:
            for number in range(self.shard_at(start), self.shard_at(stop - 1) + 1):
                first, shard = starts[number], self.opened(number)
                descriptor, index = shard.documents()
                found += [first + each for each in index.starts(start - first, min(stop, starts[number + 1]) - first)]
                if shard.local.held is None:
                    split.chunks[number].files[1].check(descriptor)
        elif split.pack:
            # Each append begins a row, though the one before it may have ended in a short one.
            length = split.pack["length"]
            for first, end in pairwise(starts[number] for number in (0, *split.appended)):
                found += range(max(first, start + (first - start) % length), min(stop, end), length)
        return found

    def _check(self, used: dict[int, Descriptor]) -> None:
        """An open file outlives a rebuild, but not a writer that overwrites it in place."""
        while used:
            number, descriptor = used.popitem()
            self.split.chunks[number].files[0].check(descriptor)

    def _start_opening(self) -> None:
        capacity = max(min(_MOST_OPEN, _MOST_OPEN_IN_MIX // self._among), 1) if self._scattered else 1
        if self.split.chunks[0].remote:  # what is open cannot be evicted
            largest = max(chunk.size for chunk in self.split.chunks)
            capacity = max(min(capacity, self.split.cache.limit // (2 * largest * self._among)), 1)
        self.opened = lru_cache(capacity)(partial(_open, self.split, self.counts, self.dtype, {}))


def _span(split: PinnedSplit, chunk: PinnedChunk, local: LocalShard | None = None) -> TokenSpan:
    with chunk.unchanged():
        return cast(type[TokenFormat], split.format).token_span(local.shard if local else chunk.shard)


def _measure(split: PinnedSplit) -> tuple[list[int], np.dtype[Any]]:
    """Each shard's tokens, and their type: from the manifest if there is one, else from the headers."""
    if None in split.tokens:
        spans = split.each(partial(_span, split))
        counts, dtypes = [span.count for span in spans], [span.dtype for span in spans]
    else:
        counts, dtypes = cast(list[int], split.tokens), [stored_dtype(chunk.shard.schema) for chunk in split.chunks]
    for chunk, dtype in zip(split.chunks, dtypes, strict=True):
        if dtype != dtypes[0]:
            raise DataError(
                f"the shards have mixed dtypes: {split.chunks[0].shard.location} is {dtypes[0]}, "
                f"and {chunk.shard.location} is {dtype}"
            )
    return counts, dtypes[0]


def _open(
    split: PinnedSplit, counts: list[int], dtype: np.dtype[Any], offsets: dict[int, int], number: int
) -> _OpenShard:
    chunk = split.chunks[number]
    local = chunk.local(split.cache)
    if number not in offsets:
        span = _span(split, chunk, local)
        if (span.count, span.dtype) != (counts[number], dtype):
            raise DataError(
                f"{chunk.shard.location} is damaged: its header says {span.count} tokens of {span.dtype}, "
                f"and it should hold {counts[number]} of {dtype}"
            )
        offsets[number] = span.byte_offset
    descriptor = Descriptor(local.shard.location.url) if local.held else chunk.files[0].open()
    return _OpenShard(descriptor, offsets[number], local, cache(partial(_open_index, split, chunk, local)))


def _open_index(split: PinnedSplit, chunk: PinnedChunk, local: LocalShard) -> tuple[Descriptor, DocumentIndex]:
    file = chunk.files[1]
    descriptor = Descriptor(str(local.held.folder / file.location.name)) if local.held else file.open()
    with chunk.unchanged():
        return descriptor, cast(type[TokenFormat], split.format).document_index(local.shard, descriptor.number)


class JoinedStreams:
    """Several streams end to end, so that one number names any token of a mix."""

    def __init__(self, parts: Sequence[TokenReader]) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(part.starts[-1] for part in parts)]
        self.dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else np.dtype(np.int64)

    def locate(self, token: int) -> tuple[TokenReader, int]:
        number = bisect_right(self.starts, token) - 1
        return self.parts[number], token - self.starts[number]

    def read_into(self, buffer: memoryview, firsts: Sequence[int]) -> None:
        size = len(buffer) // len(firsts)
        for row, (part, first) in enumerate(map(self.locate, firsts)):
            run = buffer[row * size : (row + 1) * size]
            if part.dtype == self.dtype:
                part.read_into(run, (first,))
            else:
                stored = np.empty(size // self.dtype.itemsize, part.dtype)
                part.read_into(stored.view(np.uint8).data, (first,))
                np.frombuffer(run, self.dtype)[:] = stored


class BatchReader:
    """Turns `runs` runs of tokens into `x` and `y`: one run for the whole batch, or one for each sequence."""

    def __init__(self, stream: TokenReader | JoinedStreams, shape: tuple[int, int], runs: int) -> None:
        self._stream, self._shape, self._runs = stream, shape, runs
        self.tokens = tokens = np.empty((runs, shape[0] * shape[1] // runs + 1), stream.dtype)
        """The runs that were read last."""
        self._bytes = tokens.reshape(-1).view(np.uint8).data
        self._x, self._y = tokens[:, :-1].reshape(shape), tokens[:, 1:].reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchReader, (self._stream, self._shape, self._runs)

    def read(self, firsts: Sequence[int], from_numpy: Callable[[Any], Any] | None) -> tuple[Any, Any]:
        self._stream.read_into(self._bytes, firsts)
        x, y = widened(self._x), widened(self._y)
        return (from_numpy(x), from_numpy(y)) if from_numpy else (x, y)


def widened(tokens: npt.NDArray[Any]) -> npt.NDArray[np.int64]:
    # Arrow's pool reuses freed pages. malloc hands them back, and faulting them in again costs ten times the copy.
    wide = np.ndarray(tokens.shape, np.int64, pa.allocate_buffer(tokens.size * 8))
    wide[...] = tokens
    return wide
