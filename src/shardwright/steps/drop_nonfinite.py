"""`drop_nonfinite`: leave out the records that hold NaN or an infinity."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pydantic import Field

from shardwright.core.options import Names
from shardwright.core.records import arrays, json_text, widening
from shardwright.core.records.batch import Batch, lifted
from shardwright.steps.base import Operation, Step
from shardwright.steps.fields import having

Mask = npt.NDArray[np.bool_]

# A 16-bit float is NaN or infinite when every bit of its exponent is set.
_FLOAT16_EXPONENT = 0x7C00
_BFLOAT16_EXPONENT = 0x7F80


class DropNonfinite(Step):
    name = "drop_nonfinite"

    fields: Names | None = Field(None, min_length=1, description="The fields to look at. Default: all.")
    report: bool = Field(False, description="List the dropped records in `dropped.jsonl`, beside the shards.")

    def prepare(self, folder: str) -> Operation:
        return Operation(apply=self._apply, publishes_dropped=self.report, drop_reason="NaN or an infinity")

    def _apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in having(batches, self.fields, self.name) if self.fields else batches:
            flat = lifted(batch, self.fields or ())
            others = [name for name in flat.field_names() if name not in self.fields] if self.fields else []
            table = flat.exact_table(without=others)
            if not others and flat is batch:  # whatever comes next need not convert the records again
                batch = batch.with_data(widening.marked(table, batch.data))
            spoiled: dict[int, list[str]] = {}
            for name, column in zip(table.column_names, table.columns, strict=True):
                for position in np.flatnonzero(np.concatenate(list(map(_nonfinite, column.chunks)))).tolist():
                    spoiled.setdefault(position, []).append(name)
            for position, names in spoiled.items():
                where = "" if names == [arrays.BARE] else f" in {', '.join(names)}"
                file, row = int(batch.origins.file[position]), int(batch.origins.row[position])
                batch.scope.dropped(file, row, f"NaN or an infinity{where}")
            if len(spoiled) < len(batch):
                yield batch.without(spoiled)


def _nonfinite(values: pa.Array, bfloat16: bool = False) -> Mask:
    """Which values hold NaN or an infinity, at any depth. A null holds neither."""
    arrow_type = values.type
    if pa.types.is_map(arrow_type):
        return _nonfinite(arrays.entries(values))
    found = np.zeros(len(values), np.bool_)
    if arrays.is_list(arrow_type):
        children, lengths = arrays.list_parts(values)
        culprits = np.flatnonzero(_nonfinite(children, bfloat16))
        found[np.searchsorted(np.cumsum(lengths), culprits, side="right")] = True
    elif kind := arrays.array_kind(arrow_type):
        found = _nonfinite(values.flatten()[0], kind.dtype == "bfloat16")
    elif json_text.is_json_text(arrow_type):
        found = json_text.nonfinite(values)
    elif pa.types.is_struct(arrow_type):
        for child in values.flatten():
            found |= _nonfinite(child)
    elif bfloat16 or pa.types.is_floating(arrow_type):
        numbers = arrays.to_numpy(values)
        if numbers.itemsize == 2:
            exponent = _BFLOAT16_EXPONENT if bfloat16 else _FLOAT16_EXPONENT
            found = numbers.view(np.uint16) & exponent == exponent
        else:
            found = ~np.isfinite(numbers)
        if values.null_count:
            found &= arrays.to_numpy(values.is_valid())
    return found
