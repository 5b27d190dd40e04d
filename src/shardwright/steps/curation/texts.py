"""Reading a field of text out of batches, whichever form they have."""

from collections.abc import Iterator

import pyarrow as pa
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
                column = nesting.lifted(batch.data, [self.field])[self.field]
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


def _fault(value: object) -> str | None:
    if not isinstance(value, str):
        return f"must be text, not {'null' if value is None else type(value).__name__}"
    try:
        value.encode()
    except UnicodeEncodeError:
        return "holds a lone surrogate"
    return None
