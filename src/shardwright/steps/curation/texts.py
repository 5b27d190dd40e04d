"""Reading and replacing a field of text in batches, whichever form they have."""

from collections.abc import Iterator

import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from shardwright.core.records import arrays, nesting
from shardwright.core.records.batch import Batch
from shardwright.steps.base import Step
from shardwright.steps.fields import having


class TextStep(Step):
    field: str = Field("text", min_length=1, description="The field that holds the text.")

    def texts(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, pa.Array]]:
        """Each batch with its texts, as `large_string` without nulls. A record that has no text is a bad record."""
        for batch in having(batches, [self.field], self.name):
            if not isinstance(batch.data, list):
                table: pa.Table = nesting.lifted(batch.data, [self.field])
                column = table[self.field]
                if column.type in (pa.string(), pa.large_string()) and not column.null_count:
                    yield batch, arrays.single(column.cast(pa.large_string()))
                    continue
            values = batch.column(self.field)
            try:
                encoded = list(map(str.encode, values))
            except (TypeError, UnicodeEncodeError):
                faults = {position: fault for position, value in enumerate(values) if (fault := _fault(value))}
                for position, fault in faults.items():
                    batch.reject(position, f"{self.name}: field {self.field!r} {fault}")
                batch = batch.without(faults)
                encoded = list(map(str.encode, batch.column(self.field)))
            if encoded:
                yield batch, arrays.from_bytes(encoded, text=True).cast(pa.large_string())

    def with_texts(self, batch: Batch, texts: pa.Array) -> Batch:
        """The batch with other texts in the field, and all else as it was."""
        if isinstance(table := batch.data, list) or self.field not in table.column_names:
            records = zip(batch.records(), texts.to_pylist(), strict=True)
            return batch.with_data([nesting.replaced(record, self.field, text) for record, text in records])
        field = table.field(self.field)
        return batch.with_data(table.set_column(table.column_names.index(self.field), field, texts.cast(field.type)))


def joined_lines(lines: pa.Array, counts: npt.ArrayLike) -> pa.Array:
    """Texts made of so many of the lines each."""
    line_feed = arrays.from_bytes([b"\n"], text=True).cast(lines.type)[0]
    return pc.binary_join(arrays.list_array(lines, counts), line_feed)


def _fault(value: object) -> str | None:
    if not isinstance(value, str):
        return f"must be text, not {'null' if value is None else type(value).__name__}"
    try:
        value.encode()
    except UnicodeEncodeError:
        return "holds a lone surrogate"
    return None
