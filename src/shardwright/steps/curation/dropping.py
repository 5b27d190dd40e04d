"""What the steps have in common that judge a text, and drop or mark its record with a named reason."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from shardwright.core.frozen import frozen
from shardwright.core.records import arrays
from shardwright.core.records.batch import Batch, warn_all
from shardwright.steps.base import Operation
from shardwright.steps.curation.texts import TextStep

PASSED = -1


@frozen
class Verdicts:
    """What a judge found in some texts."""

    reasons: Sequence[str]
    """A few short names. Each is a figure in the step's counts."""
    failed: npt.NDArray[np.int64]
    """For each text, a place in `reasons`, or `PASSED`."""
    details: pa.Array | None = None
    """For each text, the evidence as a string, for whoever looks at a dropped record."""
    marks: pa.Array | None = None
    """For each text, what `mark` writes. Default: the reason, or an empty string for a text that passed."""
    figures: Mapping[str, int] | None = None
    """What else to add to the step's counts."""
    edited: pa.Array | None = None
    """For each text that passed, what takes its place."""


Judge = Callable[[pa.Array], Verdicts]


class DroppingStep(TextStep):
    mark: str | None = Field(None, min_length=1, description="Keep every record, and write the verdict in this field.")

    @model_validator(mode="after")
    def _spares_the_text(self) -> Self:
        if self.mark == self.field:
            raise ValueError(f"`mark` would overwrite the text in {self.field!r}: name a new field")
        return self

    def operation(self, judge: Judge, report: bool = False, edits: bool = False, **identity: Any) -> Operation:
        """`identity` is the operation's `fingerprint`, `details`, `versions` and `warnings`.

        `report` publishes the evidence. A judge that `edits` gives `Verdicts.edited`.
        """
        apply, filters = partial(self._apply, judge, report), self.mark is None and not edits
        return Operation(apply=apply, filters=filters, shareable=True, publishes_dropped=report, **identity)

    def _apply(self, judge: Judge, report: bool, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch, texts in self.texts(batches):
            verdicts = judge(texts)
            if verdicts.edited is not None:
                edited = pc.replace_with_mask(texts, arrays.from_numpy(verdicts.failed == PASSED), verdicts.edited)
                batch.scope.count("texts edited", pc.not_equal(edited, texts).true_count)
                batch = self.with_texts(batch, edited)
            yield from self.settled(batch, verdicts, report)

    def settled(self, batch: Batch, verdicts: Verdicts, report: bool = False) -> Iterator[Batch]:
        """Count the verdicts, and give the batch with its marks, or what is left of it."""
        for label, amount in (verdicts.figures or {}).items():
            batch.scope.count(label, amount)
        for number in np.unique(verdicts.failed[verdicts.failed != PASSED]).tolist():
            positions, reason = np.flatnonzero(verdicts.failed == number), verdicts.reasons[number]
            batch.scope.count(reason, len(positions))
            if self.mark is None:
                details = None if verdicts.details is None else verdicts.details.take(arrays.from_numpy(positions))
                batch.scope.dropped_all(lost := batch.origins.take(positions), reason, details)
                if report and details is not None:
                    for each in zip(lost.file.tolist(), lost.row.tolist(), details.to_pylist(), strict=True):
                        batch.scope.dropped(*each)
        passes = verdicts.failed == PASSED
        if self.mark is not None:
            if self.mark in batch.field_names():
                warn_all(batch, f"`mark` overwrites the field {self.mark!r}: give each step a new field")
            yield with_field(batch, self.mark, _marks(verdicts))
        elif passes.any():
            yield batch if passes.all() else batch.take(np.flatnonzero(passes))


def _marks(verdicts: Verdicts) -> pa.Array:
    if verdicts.marks is not None:
        return verdicts.marks
    names = arrays.from_texts(["", *verdicts.reasons])
    return names.take(arrays.from_numpy(verdicts.failed - PASSED))


def with_field(batch: Batch, name: str, column: pa.Array) -> Batch:
    if isinstance(data := batch.data, list):
        return batch.with_data([{**each, name: value} for each, value in zip(data, column.to_pylist(), strict=True)])
    if name in data.column_names:
        return batch.with_data(data.set_column(data.column_names.index(name), name, column))
    return batch.with_data(data.append_column(name, column))
