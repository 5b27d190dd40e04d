"""What the steps that name fields have in common."""

from collections.abc import Collection, Iterator, Mapping

from shardwright.core.errors import suggest
from shardwright.core.records import nesting, widening
from shardwright.core.records.batch import Batch


def having(batches: Iterator[Batch], fields: Collection[str], step: str) -> Iterator[Batch]:
    """The records that have all of `fields`. The others are bad records; a null value is none.

    Each record is judged alone, so a mistyped name can never turn into a column of nulls.
    """
    wanted = set(fields)
    for batch in batches:
        data = nesting.lifted(batch.data, fields)
        if not isinstance(data, list):
            if wanted.issubset(data.column_names):
                widening.warn(batch, wanted.__contains__, widening.LACKING)
                yield batch
                continue
            lacking = dict.fromkeys(range(len(batch)), data.column_names)
        else:
            lacking = {
                position: list(record) if isinstance(record, Mapping) else []
                for position, record in enumerate(data)
                if not (isinstance(record, dict | Mapping) and record.keys() >= wanted)
            }
        for position, present in lacking.items():
            name = next(name for name in fields if name not in present)
            batch.reject(position, f"{step}: the record has no field {name!r}: {suggest(name, map(str, present))}")
        if len(lacking) < len(batch):
            yield batch.without(lacking)
