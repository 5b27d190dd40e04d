"""`rename`: give fields other names."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
from pydantic import Field, field_validator

from shardwright.core.records.batch import Batch, lifted
from shardwright.steps.base import Operation, Step
from shardwright.steps.fields import having


class Rename(Step):
    name = "rename"

    fields: dict[str, str] = Field(min_length=1, description="Old names and their new ones.")

    @field_validator("fields")
    @classmethod
    def _distinct(cls, fields: dict[str, str]) -> dict[str, str]:
        names = list(fields.values())
        if len(set(names)) < len(names):
            raise ValueError(f"two fields would be named {max(names, key=names.count)!r}")
        return fields

    def prepare(self, folder: str) -> Operation:
        return Operation(apply=self._apply, one_to_one=True)

    def _apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        rename = self.fields.get
        for batch in having((lifted(batch, self.fields) for batch in batches), self.fields, self.name):
            batch = self._without_clashes(batch)
            if not len(batch):
                continue
            if isinstance(batch.data, list):
                data = [{rename(name, name): value for name, value in each.items()} for each in batch.data]
            else:
                data = batch.data.rename_columns([rename(name, name) for name in batch.data.column_names])
            earlier, drawn_from = (each and self._renamed(each) for each in (batch.earlier, batch.drawn_from))
            yield replace(batch, data=data, earlier=earlier, drawn_from=drawn_from)

    def _without_clashes(self, batch: Batch) -> Batch:
        """A record that has a field of the new name already would lose one of the two."""
        clashes: dict[int, str] = {}
        for name in self._added():
            if name in batch.field_names():
                rows = batch.data if isinstance(batch.data, list) else [(name,)] * len(batch)
                clashes |= {position: name for position, fields in enumerate(rows) if name in fields}
        for position, name in sorted(clashes.items()):
            batch.reject(position, f"rename: the record has a field {name!r} already: leave it out with `select`")
        return batch.without(clashes)

    def _renamed(self, schema: pa.Schema) -> pa.Schema:
        kept = [field for field in schema if field.name not in self._added()]
        return pa.schema([field.with_name(self.fields.get(field.name, field.name)) for field in kept], schema.metadata)

    def _added(self) -> list[str]:
        return [name for name in self.fields.values() if name not in self.fields]
