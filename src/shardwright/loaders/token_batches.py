"""What `TokenLoader` and `MixedLoader` share: one rank's batches, planned a few thousand sequences ahead."""

import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from shardwright.core.errors import RecipeError, require
from shardwright.core.origins import Origin
from shardwright.loaders.arguments import rank_in_world, tensor_maker, whole
from shardwright.loaders.batch_reader import BatchReader
from shardwright.loaders.cursor import Cursor
from shardwright.loaders.documents import DocumentReader
from shardwright.loaders.mix_cursor import MixCursor
from shardwright.loaders.order import Places, own_places
from shardwright.loaders.origins import SplitOrigins
from shardwright.loaders.split import PinnedSplit
from shardwright.loaders.token_source import ShardFetcher

if TYPE_CHECKING:
    from shardwright.loaders.torch_dataset import LoaderDataset

Position = TypeVar("Position", Cursor, MixCursor)

_PLANNED_SEQUENCES = 4096

# Each batch looks at this, and asking the system would add 2% to the time of the quickest.
_process = os.getpid()
os.register_at_fork(after_in_child=lambda: globals().update(_process=os.getpid()))


class TokenRange(NamedTuple):
    """Where one sequence of `x` lies in a split's stream of tokens. The last target of `y` is the token `stop`."""

    source: str | None
    """Its name in a mix."""
    split: PinnedSplit
    start: int
    stop: int


class TokenBatches(ABC, Generic[Position]):
    _start: Position
    _reader: BatchReader | DocumentReader
    _planned_from: Position
    _planned: list[list[int]]
    _taken: int
    """How many of the planned batches are read."""

    def __init__(
        self,
        batch_size: int,
        seq_len: int,
        rank: int,
        world_size: int,
        seed: int | None,
        tokens_per_step: int | None,
        tensors: str,
    ) -> None:
        self.batch_size, self.seq_len = whole("batch_size", batch_size, 1), whole("seq_len", seq_len, 1)
        self.rank, self.world_size = rank_in_world(rank, world_size)
        self._seed = None if seed is None else whole("seed", seed)
        self._stride = self.batch_size * self.world_size
        self._batches_per_step = _batches_per_step(tokens_per_step, self._stride * self.seq_len)
        self._from_numpy = tensor_maker(tensors)
        self._downloads = ShardFetcher()
        self._origins: dict[str | None, SplitOrigins] = {}
        self._made_in, self._read_in = _process, 0
        """The processes that made this loader, and that last read from it."""
        self._has_dataset = False
        self._dealt = False
        """Whether this is a dataset's copy, which leaves other workers' batches out."""

    def next_batch(self) -> Any:
        """The next `(x, y)`, or with `boundaries` a dict: new, contiguous arrays that share no memory.

        If it raises, the position stays.
        """
        if self._read_in != _process:
            self._read_in = _process
            self._warn_of_copies()
        if self._taken == len(self._planned):
            cursor = self._cursor
            planned = self._plan(cursor, max(_PLANNED_SEQUENCES // self.batch_size, 1))
            self._move_to(cursor)
            self._planned = planned.tolist()
        batch = self._reader.read(self._planned[self._taken], self._from_numpy)
        self._taken += 1
        return batch

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self.next_batch()

    def __len__(self) -> int:
        # torch's DataLoader asks this first of anything that is no IterableDataset.
        raise TypeError(
            f"a {type(self).__name__} has no length, since it never ends. For torch, use "
            "DataLoader(loader.as_dataset(), batch_size=None)"
        )

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length

    def state_dict(self) -> dict[str, Any]:
        """The position as a little JSON, the same on every rank."""
        if self._has_dataset:
            warnings.warn(
                "this state leaves out what was read through as_dataset(): save the dataset's state_dict(consumed)",
                stacklevel=2,
            )
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state` was saved, on any rank and world size."""
        self._move_to(self._restored(state))

    def reset(self) -> None:
        """Go back to `start_step`."""
        self._move_to(self._start)

    def origins(self, step: int) -> list[Origin]:
        """The records in the `x` of all ranks at this step, each with its `input`, `file`, `row` and `sequence`.

        The data must have been built with `output.origins`. No tokens are read, and the position stays.
        """
        ranges, found = self._ranges_of(step), {}
        # In the order of the tokens, so that each chunk's origins are read once.
        for number, each in sorted(enumerate(ranges), key=lambda pair: pair[1].start):
            if each.source not in self._origins:
                self._origins[each.source] = SplitOrigins.of(each.split)
            place = {"sequence": number} | ({} if each.source is None else {"source": each.source})
            found[number] = [origin | place for origin in self._origins[each.source].of_tokens(each.start, each.stop)]
        return [origin for number in range(len(ranges)) for origin in found[number]]

    def as_dataset(self) -> "LoaderDataset":
        """These batches for torch's `DataLoader(dataset, batch_size=None)`, the same on any number of workers."""
        require("torch", "as_dataset()", "torch")
        from shardwright.loaders.torch_dataset import LoaderDataset

        self._has_dataset = True
        return LoaderDataset(self)

    @abstractmethod
    def _plan(self, cursor: Position, most: int) -> Places:
        """For each of this rank's next batches, at least one and at `most`, where its runs of tokens start."""

    @abstractmethod
    def _restored(self, state: Mapping[str, Any]) -> Position: ...

    @abstractmethod
    def _ranges_of(self, step: int) -> list[TokenRange]:
        """Where a step's sequences come from: each of its global batches in turn, and in each, rank after rank.

        It reads no tokens, and leaves the position as it is.
        """

    @property
    def _cursor(self) -> Position:
        return self._planned_from.skip(self._taken)

    def _move_to(self, cursor: Position) -> None:
        self._planned_from, self._planned, self._taken = cursor, [], 0

    def _skip(self, batches: int) -> None:
        if self._taken + batches <= len(self._planned):
            self._taken += batches
        else:
            self._move_to(self._cursor.skip(batches))

    def _own_places(self, batches: int) -> Places:
        return own_places(batches, self.batch_size, self.rank, self.world_size)

    def _warn_of_copies(self) -> None:
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        if not worker or worker.id != 1 or self._dealt:  # one worker's warning is enough
            return
        # A loader that a worker made may have a rank of its own, if the world has room for one in each worker.
        if self._made_in != self._read_in or self.world_size % worker.num_workers:
            warnings.warn(
                f"each of the DataLoader's {worker.num_workers} workers runs a copy of this {type(self).__name__}, so "
                f"every batch arrives {worker.num_workers} times: use DataLoader(loader.as_dataset(), batch_size=None)",
                stacklevel=3,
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
