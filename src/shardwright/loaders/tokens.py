"""`TokenLoader`: batches of tokens for one rank, from a position that is one number."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from shardwright.core.errors import DataError, RecipeError, require
from shardwright.loaders.arguments import one_of, rank_in_world, whole
from shardwright.loaders.cache import SIZE_VARIABLE
from shardwright.loaders.chunks import CHUNKS_AHEAD, fetch_ahead
from shardwright.loaders.cursor import Cursor
from shardwright.loaders.order import Order, epoch_order
from shardwright.loaders.prefetch import Prefetcher
from shardwright.loaders.sequences import CarriedTails, DroppedTails
from shardwright.loaders.split import open_split
from shardwright.loaders.stream import BatchReader, TokenReader
from shardwright.loaders.token_shards import find_token_shards

# Part of the seeded order, so it never changes.
_WINDOW_TOKENS = 1 << 31
_PLANNED_SEQUENCES = 4096


class TokenLoader:
    """Endless `(x, y)` batches of shape `batch_size` × `seq_len` in int64, where `y` is `x` moved by one token.

    `path` is a local folder, `s3://…` or `hf://datasets/owner/name` that holds `npy`, `llmc` or `megatron`
    shards, ours or another writer's. Rank *r* takes the *r*-th `batch_size` sequences of each global batch.

    `start_step` skips so many steps of `tokens_per_step` tokens (by default, one global batch) without
    reading them. `seed` reshuffles the sequences each epoch, the same for every world size. With
    `tails="carry"` the shards are one stream; with `"drop"` no batch crosses a shard's end.

        loader = TokenLoader("out/docs", batch_size=8, seq_len=1024, rank=rank, world_size=world_size)
        loader.load_state_dict(checkpoint["loader"])
        x, y = loader.next_batch()
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        batch_size: int = 8,
        seq_len: int = 1024,
        rank: int = 0,
        world_size: int = 1,
        split: str = "train",
        start_step: int = 0,
        tokens_per_step: int | None = None,
        seed: int | None = None,
        tensors: Literal["numpy", "torch"] = "numpy",
        tails: Literal["carry", "drop"] = "carry",
    ) -> None:
        self.batch_size, self.seq_len = whole("batch_size", batch_size, 1), whole("seq_len", seq_len, 1)
        self.rank, self.world_size = rank_in_world(rank, world_size)
        self._seed = None if seed is None else whole("seed", seed)
        global_batch = self.batch_size * self.world_size
        skipped = whole("start_step", start_step, 0) * _batches_per_step(tokens_per_step, global_batch * self.seq_len)
        settings = {"seq_len": self.seq_len, "seed": self._seed, "tails": one_of("tails", tails, ("carry", "drop"))}
        self._from_numpy = None
        if one_of("tensors", tensors, ("numpy", "torch")) == "torch":
            self._from_numpy = require("torch", 'tensors="torch"', "torch").from_numpy

        self._split = open_split(path, split, find_token_shards)
        self._stream = TokenReader(self._split, scattered=seed is not None)
        self._sequences: CarriedTails | DroppedTails = CarriedTails(self._stream.counts, self.seq_len)
        if tails == "drop":
            self._sequences = DroppedTails(self._stream.counts, self.seq_len, global_batch)
            settings["global_batch"] = global_batch
        if self._sequences.count(len(self._split.chunks)) < global_batch:
            raise self._too_little(tails)
        sizes = {edition: self._sequences.count(shards) for edition, shards in self._split.editions().items()}
        self._start = Cursor(sizes, global_batch, settings).at_batch(skipped)
        self._runs = 1 if seed is None else self.batch_size
        self._reader = BatchReader(self._stream, (self.batch_size, self.seq_len), self._runs)
        self._prefetcher = Prefetcher()
        self.reset()
        self._warn_if_cache_is_small()

    @property
    def total_tokens(self) -> int:
        """In the whole split."""
        return self._stream.starts[-1]

    @property
    def batches_per_epoch(self) -> int:
        """How often `next_batch` is called in the present epoch, on each rank."""
        return self._cursor.batches_per_epoch

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.epoch

    def next_batch(self) -> tuple[Any, Any]:
        """The next `(x, y)`: new, contiguous arrays that share no memory. If it raises, the position stays."""
        if self._taken == len(self._planned):
            self._plan()
        x, y = self._reader.read(self._planned[self._taken])
        self._taken += 1
        return (self._from_numpy(x), self._from_numpy(y)) if self._from_numpy else (x, y)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self

    def __next__(self) -> tuple[Any, Any]:
        return self.next_batch()

    def state_dict(self) -> dict[str, Any]:
        """The position as a little JSON, the same on every rank."""
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state` was saved, on any rank and world size."""
        self._move_to(self._start.restored(state, str(self._split)))

    def reset(self) -> None:
        """Go back to `start_step`."""
        self._move_to(self._start)

    @property
    def _cursor(self) -> Cursor:
        return self._planned_from.after(self._taken)

    def _move_to(self, cursor: Cursor) -> None:
        self._planned_from, self._taken = cursor, 0
        self._planned: list[list[int]] = []

    def _order(self, cursor: Cursor) -> Order:
        return epoch_order(cursor.size, max(_WINDOW_TOKENS // self.seq_len, 1), self._seed, cursor.epoch)

    def _plan(self) -> None:
        """Work out where the next batches' runs of tokens start: one run for each, or one for each sequence."""
        cursor = self._cursor
        batches = min(cursor.batches_left, max(_PLANNED_SEQUENCES // self.batch_size, 1))
        runs = np.arange(self._runs)
        places = cursor.place + cursor.stride * np.arange(batches)[:, None] + self.rank * self.batch_size + runs
        firsts = self._sequences.first_tokens(self._order(cursor).items(places.ravel())).reshape(places.shape)
        if self._split.chunks[0].remote:
            if self._seed is None:
                shard = self._stream.shard_at(int(firsts[0, 0]))
                self._stream.opened(shard)  # which lets go of the one before, and so makes room
                firsts = firsts[firsts[:, 0] < self._stream.starts[shard + 1]]  # to fetch further from the next
            upcoming = [self._split.chunks[number] for number in self._upcoming_shards(cursor)]
            fetch_ahead(upcoming, self._split.cache, self._prefetcher)
        self._move_to(cursor)
        self._planned = [batch.tolist() for batch in firsts]

    def _upcoming_shards(self, cursor: Cursor) -> list[int]:
        """In the order of their first use, on into the next epoch."""
        next_epoch = cursor.after(cursor.batches_left)
        now, later = (self._order(each).windows(each.place) for each in (cursor, next_epoch))
        if self._seed is not None:
            return [number for window in (now + later)[:2] for number in self._shards_of(window)]
        present = self._shards_of([range(cursor.place, cursor.place + cursor.stride)])
        return [*self._shards_of(now[0]), *self._shards_of(later[0])][: len(present) + CHUNKS_AHEAD]

    def _shards_of(self, runs: Sequence[range]) -> list[int]:
        numbers: dict[int, None] = {}
        for run in filter(None, runs):
            first, last = self._sequences.first_tokens(np.array([run[0], run[-1]])).tolist()
            numbers |= dict.fromkeys(
                range(self._stream.shard_at(first), self._stream.shard_at(last + self.seq_len) + 1)
            )
        return list(numbers)

    def _warn_if_cache_is_small(self) -> None:
        if self._seed is not None and self._split.chunks[0].remote:
            window = self._order(self._start).windows(self._start.place)[0]
            needed = sum(self._split.chunks[number].size for number in self._shards_of(window))
            if needed > self._split.cache.limit:
                warnings.warn(
                    f"with a seed, batches are drawn from {needed:,} bytes of shards at a time, and the cache holds "
                    f"{self._split.cache.limit:,}, so shards will be downloaded over and over: set {SIZE_VARIABLE} "
                    f"to {2 * needed} or more",
                    stacklevel=3,
                )

    def _too_little(self, tails: str) -> DataError:
        needed = self.batch_size * self.seq_len * self.world_size + 1
        holder, tokens = (
            (f"the largest shard of {self._split}", max(self._stream.counts))
            if tails == "drop"
            else (self._split, self.total_tokens)
        )
        return DataError(
            f"{holder} has {tokens} tokens, less than one batch: that takes {needed} "
            "(batch_size × seq_len × world_size + 1)"
        )


def _batches_per_step(tokens_per_step: int | None, batch_tokens: int) -> int:
    if tokens_per_step is None:
        return 1
    batches, rest = divmod(whole("tokens_per_step", tokens_per_step, 1), batch_tokens)
    if rest:
        raise RecipeError(
            f"tokens_per_step is {tokens_per_step}, which is not a multiple of the global batch of {batch_tokens} "
            "tokens (batch_size × seq_len × world_size)"
        )
    return batches
