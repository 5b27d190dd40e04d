"""`TokenLoader`: batches of tokens for one rank, from a position that is one number."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from shardwright.core.errors import DataError, RecipeError
from shardwright.loaders.arguments import one_of, whole
from shardwright.loaders.batch_reader import BatchReader
from shardwright.loaders.cursor import Cursor
from shardwright.loaders.documents import DocumentReader, boundary_token
from shardwright.loaders.order import Places
from shardwright.loaders.sequences import DroppedTails
from shardwright.loaders.token_batches import TokenBatches, TokenRange
from shardwright.loaders.token_source import TokenSource, warn_if_cache_is_small


class TokenLoader(TokenBatches[Cursor]):
    """Endless `(x, y)` batches of shape `batch_size` × `seq_len` in int64, where `y` is `x` moved by one token.

    `path` is a local folder, `s3://…` or `hf://datasets/owner/name` that holds `npy`, `llmc` or `megatron`
    shards, ours or another writer's. Rank *r* takes the *r*-th `batch_size` sequences of each global batch.

    `start_step` skips so many steps of `tokens_per_step` tokens (by default, one global batch) without
    reading them. `seed` reshuffles the sequences each epoch, the same for every world size. With
    `tails="carry"` the shards are one stream; with `"drop"` no batch crosses a shard's end.

    With `boundaries` a batch is a dict that keeps documents apart. Megatron's index says where they begin. For
    other formats give the id of the token that starts each document as `bos`, or that ends each as `eos`.

        loader = TokenLoader("out/docs", batch_size=8, seq_len=1024, rank=rank, world_size=world_size)
        loader.load_state_dict(checkpoint["loader"])
        x, y = loader.next_batch()
    """

    _known: tuple[int, Cursor] | None
    """The earliest global batch whose number and position are both known."""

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
        *,
        boundaries: bool = False,
        bos: int | None = None,
        eos: int | None = None,
    ) -> None:
        super().__init__(batch_size, seq_len, rank, world_size, seed, tokens_per_step, tensors)
        skipped = whole("start_step", start_step, 0) * self._batches_per_step
        settings = {"seq_len": self.seq_len, "seed": self._seed, "tails": one_of("tails", tails, ("carry", "drop"))}
        token = boundary_token(boundaries, bos, eos)

        self._source = source = TokenSource(path, split, self.seq_len, self._seed)
        if tails == "drop":
            source.sequences = DroppedTails(source.stream.counts, self.seq_len, self._stride)
            settings["global_batch"] = self._stride
        if source.sequences.count(len(source.split.chunks)) < self._stride:
            raise self._too_little(tails)
        self._start = Cursor(source.sizes(), self._stride, settings).at_batch(skipped)
        self._runs = 1 if seed is None and not boundaries else self.batch_size
        shape = (self.batch_size, self.seq_len)
        if boundaries:
            self._reader = DocumentReader([source.stream], shape, token)
        else:
            self._reader = BatchReader([source.stream], shape, self._runs)
        self.reset()
        warn_if_cache_is_small([(source, self._start)])

    @property
    def total_tokens(self) -> int:
        """In the whole split."""
        return self._source.stream.starts[-1]

    @property
    def batches_per_epoch(self) -> int:
        """How often `next_batch` is called in the present epoch, on each rank."""
        return self._cursor.batches_per_epoch

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.epoch

    def load_state_dict(self, state: Mapping[str, Any], *, step: int | None = None) -> None:
        """Go on from where `state` was saved, on any rank and world size.

        A state does not count steps. If it was saved between two, give the later one as `step`, for `origins`.
        """
        batch = None if step is None else whole("step", step, 0) * self._batches_per_step
        super().load_state_dict(state)
        self._known = None if batch is None else (batch, self._planned_from)

    def reset(self) -> None:
        """Go back to `start_step`."""
        super().reset()
        self._known = 0, self._start.at_batch(0)

    def _restored(self, state: Mapping[str, Any]) -> Cursor:
        return self._start.restored(state, self._source.split.label)

    def _plan(self, cursor: Cursor, most: int) -> Places:
        places = self._own_places(min(cursor.batches_left, most))[:, : self._runs]
        firsts = self._first_tokens(cursor, places.ravel()).reshape(places.shape)
        batches = self._source.within_shard(firsts[:, 0])
        self._downloads.fetch_ahead([(self._source, cursor)])
        return firsts[:batches]

    def _ranges_of(self, step: int) -> list[TokenRange]:
        start = self._at_step(step)
        return [
            TokenRange(None, self._source.split, first, first + self.seq_len)
            for batch in range(self._batches_per_step)
            for first in self._first_tokens(start.skip(batch), np.arange(self._stride)).tolist()
        ]

    def _at_step(self, step: int) -> Cursor:
        batch = whole("step", step, 0) * self._batches_per_step
        if self._known is None or batch < self._known[0]:
            raise RecipeError(
                f"the state that was loaded does not tell where step {step} lies. For steps after it, load it with "
                "load_state_dict(state, step=...). If the run never changed its data or its global batch, a new "
                "loader without a state knows every step"
            )
        return self._known[1].skip(batch - self._known[0])

    def _first_tokens(self, cursor: Cursor, places: Places) -> Places:
        return self._source.sequences.first_tokens(self._source.order(cursor).items(cursor.place + places))

    def _too_little(self, tails: str) -> DataError:
        needed, split = self._stride * self.seq_len + 1, self._source.split
        holder, tokens = (
            (f"the largest shard of {split}", max(self._source.stream.counts))
            if tails == "drop"
            else (split, self.total_tokens)
        )
        return DataError(
            f"{holder} has {tokens} tokens, less than one batch: that takes {needed} "
            "(batch_size × seq_len × world_size + 1)"
        )
