"""Which records were left out on purpose, and why."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays

MOST_DETAILS = 5


@dataclass(frozen=True)
class Drops:
    """Records that one step left out for one reason. `file`, `row` and `span` are as in `Origins`."""

    reason: str
    """A short name that many records share. It is published, so it quotes no record."""
    file: npt.NDArray[np.int64]
    row: npt.NDArray[np.int64]
    span: npt.NDArray[np.int64]
    details: Sequence[str] = ()
    """The evidence against the first few. It may quote them, so it never leaves the cache."""

    def __len__(self) -> int:
        return len(self.row)

    def to_json(self, files: Sequence[int]) -> list[Any]:
        """A file's number changes when another is added, so what is stored is its place in `files`."""
        numbers = np.searchsorted(files, self.file), self.row, self.span
        return [self.reason, *(each.tolist() for each in numbers), self.details]

    @classmethod
    def from_json(cls, stored: list[Any], files: Sequence[int]) -> Self:
        reason, *numbers, details = stored
        file, row, span = (np.array(each, np.int64) for each in numbers)
        return cls(reason, np.asarray(files)[file], row, span, details)

    def among(self, files: Sequence[int]) -> Self:
        """With each file as its place in `files`."""
        return replace(self, file=np.searchsorted(files, self.file))


def as_table(by_step: Iterable[Iterable[Drops]]) -> pa.Table | None:
    """A row for each record: `step` (a place in `by_step`), `reason`, `file`, `row`, `span` and `detail`."""
    steps = [(step, drops) for step, own in enumerate(by_step) for drops in own]
    if not steps:
        return None
    lengths = [len(drops) for _, drops in steps]
    reasons = sorted({drops.reason for _, drops in steps})
    codes = np.repeat(np.array([reasons.index(drops.reason) for _, drops in steps], np.int32), lengths)
    numbers = {"step": np.repeat([step for step, _ in steps], lengths)}
    numbers |= {name: np.concatenate([getattr(drops, name) for _, drops in steps]) for name in ("file", "row", "span")}
    columns = {name: arrays.from_numpy(arrays.narrowed(each)) for name, each in numbers.items()}
    columns["reason"] = pa.DictionaryArray.from_arrays(arrays.from_numpy(codes), _texts(reasons))
    starts = arrays.offsets_of(lengths).tolist()
    rows = [start + n for start, (_, drops) in zip(starts, steps, strict=False) for n in range(len(drops.details))]
    details = _texts([detail for _, drops in steps for detail in drops.details])
    columns["detail"] = arrays.spread(details, rows, starts[-1])
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _texts(texts: Sequence[str]) -> pa.Array:
    return arrays.from_bytes([text.encode("utf-8", "backslashreplace") for text in texts], text=True)
