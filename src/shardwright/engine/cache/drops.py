"""Which records were left out on purpose, and why."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.frozen import frozen
from shardwright.core.records import arrays

MOST_EXAMPLES = 5
"""For each step and reason."""
_DETAIL_CHARACTERS = 300

Examples = dict[str, list[dict[str, Any]]]
"""For each reason its first records: `file` by name, `row` from 0, `span`, and a `detail` that may be empty."""


@frozen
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
    """A row for each record: `step` (a place in `by_step`), `reason`, `file`, `row` and `span`."""
    steps = [(step, drops) for step, own in enumerate(by_step) for drops in own]
    if not steps:
        return None
    lengths = [len(drops) for _, drops in steps]
    reasons = sorted({drops.reason for _, drops in steps})
    codes = np.repeat(np.array([reasons.index(drops.reason) for _, drops in steps], np.int32), lengths)
    numbers = {"step": np.repeat([step for step, _ in steps], lengths)}
    numbers |= {name: np.concatenate([getattr(drops, name) for _, drops in steps]) for name in ("file", "row", "span")}
    columns = {name: arrays.from_numpy(arrays.narrowed(each)) for name, each in numbers.items()}
    names = arrays.from_texts(reasons)
    columns["reason"] = pa.DictionaryArray.from_arrays(arrays.from_numpy(codes), names)
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def examples_of(drops: Iterable[Drops], name_of: Callable[[int], str]) -> Examples:
    found: Examples = {}
    for each in drops:
        own = found.setdefault(each.reason, [])
        for place in range(min(len(each), MOST_EXAMPLES - len(own))):
            detail = each.details[place][:_DETAIL_CHARACTERS] if each.details else ""
            file, row, span = (int(column[place]) for column in (each.file, each.row, each.span))
            own.append({"file": name_of(file), "row": row, "span": span, "detail": detail})
    return found


def add_examples(earlier: Examples, later: Examples) -> None:
    for reason, more in later.items():
        earlier[reason] = [*earlier.get(reason, ()), *more][:MOST_EXAMPLES]
