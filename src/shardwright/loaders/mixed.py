"""`MixedLoader`: batches of tokens from several datasets, by weights that may change."""

import os
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from shardwright.core.errors import DataError, RecipeError
from shardwright.loaders.arguments import named_sources, whole
from shardwright.loaders.batch_reader import BatchReader
from shardwright.loaders.cursor import Cursor
from shardwright.loaders.documents import DocumentReader, boundary_token
from shardwright.loaders.mix_cursor import MixCursor
from shardwright.loaders.order import Order, Places
from shardwright.loaders.same_tokenizer import check_same_tokenizer
from shardwright.loaders.token_batches import TokenBatches, TokenRange
from shardwright.loaders.token_source import TokenSource, warn_if_cache_is_small
from shardwright.loaders.weights import Schedule, Weights


class MixedLoader(TokenBatches[MixCursor]):
    """`TokenLoader` over several datasets, each of which gives its weight's share of the sequences.

    `sources` maps names to paths. `weights` maps names to numbers, or first steps to such mappings. Each source
    goes through its own epochs at its own pace. The global batches are the same on any world size.

    A state loads under other weights, or with sources added or dropped: each goes on from where it was.
    Sources whose manifests name different tokenizers are refused, unless `check_tokenizers` is false.

        weights = {0: {"web": 9, "code": 1}, 50_000: {"web": 1, "code": 1}}
        loader = MixedLoader({"web": "out/web", "code": "out/code"}, weights, batch_size=8, seq_len=1024, seed=0)
        x, y = loader.next_batch()
    """

    def __init__(
        self,
        sources: Mapping[str, str | os.PathLike[str]],
        weights: Weights,
        batch_size: int = 8,
        seq_len: int = 1024,
        rank: int = 0,
        world_size: int = 1,
        *,
        split: str = "train",
        start_step: int = 0,
        tokens_per_step: int | None = None,
        seed: int | None = None,
        tensors: Literal["numpy", "torch"] = "numpy",
        boundaries: bool = False,
        bos: int | None = None,
        eos: int | None = None,
        check_tokenizers: bool = True,
    ) -> None:
        super().__init__(batch_size, seq_len, rank, world_size, seed, tokens_per_step, tensors)
        schedule, token = Schedule(weights, named_sources("sources", sources)), boundary_token(boundaries, bos, eos)
        skipped = whole("start_step", start_step, 0) * self._batches_per_step

        self._sources = {
            name: TokenSource(path, split, self.seq_len, self._seed, len(sources)) for name, path in sources.items()
        }
        if check_tokenizers:
            check_same_tokenizer({name: source.split for name, source in self._sources.items()})
        cursors = {name: self._first_cursor(name) for name in sources}
        self._first = self._known = MixCursor(schedule, cursors, self._stride, self._batches_per_step)
        self._start = self._first.skip(skipped)

        streams = [source.stream for source in self._sources.values()]
        self._offsets = dict(
            zip(sources, accumulate((stream.starts[-1] for stream in streams), initial=0), strict=False)
        )
        shape = (self.batch_size, self.seq_len)
        self._reader = DocumentReader(streams, shape, token) if boundaries else BatchReader(streams, shape, shape[0])
        self.reset()
        warn_if_cache_is_small(self._readers(self._start))

    @property
    def step(self) -> int:
        """The step of the next batch, from 0."""
        return self._cursor.batch // self._batches_per_step

    def progress(self, step: int | None = None) -> dict[str, dict[str, float]]:
        """For each source, the `tokens` that all ranks have taken and the `epochs` that they make.

        By default that is up to now. With `step` it is up to the start of that step, which may lie ahead.
        """
        return (self._cursor if step is None else self._at_step(step)).progress("tokens", self.seq_len)

    def load_state_dict(self, state: Mapping[str, Any], *, step: int | None = None) -> None:
        """Go on from where `state` was saved, on any rank and world size, and under this loader's weights.

        It may be the state of a `TokenLoader` on one of the sources. That does not count steps, so give the `step`
        that the run goes on with. A mix's own state needs none.
        """
        if isinstance(state, Mapping) and "tails" in state:
            state = self._as_mix(state, step)
        elif step is not None and step != (own := self._restored(state).batch // self._batches_per_step):
            raise RecipeError(f"step is {step}, and the state was saved at step {own}")
        super().load_state_dict(state)
        self._known = self._planned_from

    def reset(self) -> None:
        """Go back to `start_step`."""
        super().reset()
        self._known = self._first

    def _first_cursor(self, name: str) -> Cursor:
        source = self._sources[name]
        cursor = Cursor(source.sizes(), 1, {"seq_len": self.seq_len, "seed": self._seed})
        if not source.sequences.count(len(source.split.chunks)):
            raise DataError(
                f"source {name!r}: {source.split} has {source.stream.starts[-1]} tokens, less than one sequence: "
                f"that takes {self.seq_len + 1} (seq_len + 1)"
            )
        return cursor.at_batch(0)

    def _as_mix(self, state: Mapping[str, Any], step: int | None) -> dict[str, Any]:
        """A `TokenLoader`'s state, as that of a mix in which only its source has been read."""
        if step is None:
            raise RecipeError("a TokenLoader's state counts no steps: use load_state_dict(state, step=...)")
        if state["tails"] != "carry":
            raise RecipeError(f"the state was saved with tails={state['tails']!r}, and a mix drops no tails")
        names = [name for name, cursor in self._first.sources.items() if state.get("data") in list(cursor.sizes)]
        if len(names) != 1:
            raise DataError(f"the state is a TokenLoader's, so one source must have its data, and {len(names)} have")
        own = {key: value for key, value in state.items() if key != "tails"} | {"taken": state.get("position")}
        return self._first.state() | {"step": whole("step", step, 0), "sources": {names[0]: own}}

    def _restored(self, state: Mapping[str, Any]) -> MixCursor:
        return self._first.restored(state, {name: source.split.label for name, source in self._sources.items()})

    def _plan(self, cursor: MixCursor, most: int) -> Places:
        places = self._own_places(cursor.batches_to_plan(most))
        firsts, batches = np.empty(places.size, np.int64), len(places)
        for name, where, sequences in cursor.items(places.ravel(), self._order):
            source = self._sources[name]
            own = source.sequences.first_tokens(sequences)
            firsts[where] = self._offsets[name] + own
            if (count := source.within_shard(own)) < len(own):
                batches = min(batches, max(int(where[count]) // self.batch_size, 1))
        self._downloads.fetch_ahead(self._readers(cursor))
        return firsts.reshape(places.shape)[:batches]

    def _ranges_of(self, step: int) -> list[TokenRange]:
        ranges = {}
        places = np.arange(self._stride * self._batches_per_step)
        for name, where, sequences in self._at_step(step).items(places, self._order):
            source = self._sources[name]
            for place, first in zip(where.tolist(), source.sequences.first_tokens(sequences).tolist(), strict=True):
                ranges[place] = TokenRange(name, source.split, first, first + self.seq_len)
        return [ranges[place] for place in range(len(places))]

    def _at_step(self, step: int) -> MixCursor:
        batch, known = whole("step", step, 0) * self._batches_per_step, self._known
        if batch >= known.batch:
            return known.skip(batch - known.batch)
        # A state holds no history. These weights are taken for the past only if they lead to that very state.
        if self._first.skip(known.batch).state() != known.state():
            raise RecipeError(
                f"step {step} lies before the state that was loaded, and that run had other weights, sources, data or "
                "batches: ask a loader that is made as that run's was, with each change of weights in its schedule"
            )
        return self._first.skip(batch)

    def _order(self, cursor: Cursor) -> Order:
        # It depends on the seed and the length of a sequence, which all sources share.
        return next(iter(self._sources.values())).order(cursor)

    def _readers(self, cursor: MixCursor) -> list[tuple[TokenSource, Cursor]]:
        """The sources that have a weight at this point."""
        shares = cursor.schedule.shares_at(cursor.batch // self._batches_per_step)
        return [(self._sources[name], cursor.sources[name]) for name in shares]
