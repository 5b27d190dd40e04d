"""The ids of many texts in one array, so that no Python runs for each."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.frozen import frozen
from shardwright.core.records import arrays, taking
from shardwright.core.records.offsets import Numbers, offsets_of

Tokens = npt.NDArray[Any]


class Marks(NamedTuple):
    """The ids, such as BOS and EOS, to put around each text."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


NO_MARKS = Marks()


@frozen(eq=False)
class Runs:
    ids: Tokens
    lengths: Numbers

    @classmethod
    def of(cls, runs: Sequence[Tokens], dtype: npt.DTypeLike) -> "Runs":
        ids = np.concatenate(runs, dtype=dtype, casting="unsafe") if len(runs) else np.empty(0, dtype)
        return cls(ids, np.fromiter(map(len, runs), np.int64, len(runs)))

    @classmethod
    def joined(cls, parts: Sequence["Runs"]) -> "Runs":
        return cls(np.concatenate([each.ids for each in parts]), np.concatenate([each.lengths for each in parts]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Tokens]:
        return (self.ids[start:stop] for start, stop in pairwise(offsets_of(self.lengths).tolist()))

    def take(self, places: Numbers) -> "Runs":
        ids, lengths = arrays.list_parts(taking.take(self.column(), arrays.from_numpy(places)))
        return Runs(arrays.to_numpy(ids), lengths)

    def merged(self, counts: npt.ArrayLike) -> "Runs":
        """So many neighbours at a time as one run."""
        return Runs(self.ids, np.diff(offsets_of(self.lengths)[offsets_of(counts)]))

    def column(self) -> pa.Array:
        return arrays.list_array(arrays.from_numpy(self.ids), self.lengths)
