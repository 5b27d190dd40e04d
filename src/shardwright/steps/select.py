"""`select`: keep only some fields."""

from collections.abc import Iterator

from pydantic import Field, field_validator

from shardwright.core.options import Names
from shardwright.core.records.batch import Batch, lifted
from shardwright.steps.base import Operation, Step
from shardwright.steps.fields import having


class Select(Step):
    name = "select"

    fields: Names = Field(min_length=1, description="The fields to keep, in this order.")

    @field_validator("fields")
    @classmethod
    def _each_once(cls, fields: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(fields)) < len(fields):
            raise ValueError(f"{max(fields, key=fields.count)!r} is listed twice")
        return fields

    def prepare(self, folder: str) -> Operation:
        return Operation(apply=self._apply, one_to_one=True)

    def _apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        fields = list(self.fields)
        for batch in having((lifted(batch, fields) for batch in batches), fields, self.name):
            if isinstance(batch.data, list):
                yield batch.with_data([{name: record[name] for name in fields} for record in batch.data])
            else:
                yield batch.with_data(batch.data.select(fields))
