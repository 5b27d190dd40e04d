"""A batch of records on its way through the steps, with where each came from."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core import ids
from shardwright.core.records import arrays, leaves, nanoseconds, nesting, schemas, taking, values, varying
from shardwright.core.records.earlier_types import with_earlier_types
from shardwright.core.records.objects import all_keys

T = TypeVar("T")
Rows = TypeVar("Rows", bound=Sized)

INFERRED = {b"shardwright.inferred": b""}
"""The metadata of an `earlier` schema that was found for Python records. They never were in a table of it."""


class Scope(ABC):
    """What a step may ask of the build that runs it."""

    seed: int
    skips: bool = True
    """Whether `reject` may return. If not, a step need not hold results back in case their record fails."""

    @abstractmethod
    def place(self, file: int, row: int) -> str:
        """A record's file and row, for messages."""

    @abstractmethod
    def reject(self, file: int, row: int, reason: str, cause: BaseException | None = None) -> None:
        """Report a bad record, which the caller then leaves out.

        Raises unless the recipe says `on_bad_record: skip`, and even then if `cause` is an error of
        the operating system, a time-out or lack of memory. `cause` is the exception out of the user's own code;
        its traceback is shown.
        """

    @abstractmethod
    def count(self, label: str, amount: int) -> None:
        """Add to a figure that the manifest reports for this step, such as shots dropped."""

    @abstractmethod
    def pool(self, file: Any, digest: Callable[[Iterable["Batch"]], T]) -> T:
        """A whole file as it leaves the steps before this one, through `digest`, whose result is kept.

        `file` is a number from `Origins.file`, which needs `Operation.reads_whole_file`, or an
        `InputFile` that the operation has fingerprinted.
        """

    def file_name(self, file: int) -> str | None:
        """The name of a file of `Origins.file`, as in the manifest. None for data in memory."""
        return None

    def dropped(self, file: int, row: int, reason: str) -> None:  # noqa: B027
        """Name a record that the step leaves out on purpose. Unlike `reject`, this never fails the build."""

    def dropped_all(self, origins: "Origins", reason: str, details: pa.Array | None = None) -> None:  # noqa: B027
        """Name many records that the step leaves out for one reason.

        `reason` is a short name that is counted and published. `details` has a string of evidence for each record,
        which may quote it and is never published.
        """

    def advance(self, records: int) -> None:  # noqa: B027
        """For an operation that `reports_progress`: this many more of the records that it was given are done."""

    def warn(self, file: int, row: int, message: str) -> None:  # noqa: B027
        """Report a doubt about a record that stays. The build shows each message once, with a count and a place."""

    def new_worker(self) -> Any:
        """A new process in which to try a failed record again, with `call(function, shared, argument)` and `close`."""
        return None


@dataclass(frozen=True)
class Origins:
    """Where each record of a batch came from."""

    id: ids.Ids
    file: npt.NDArray[np.int64]
    row: npt.NDArray[np.int64]
    """The row in its file, from 0. Bad records have rows; blank lines and headers do not."""
    keys: Mapping[str, ids.Ids] = field(default_factory=dict)
    """Hashes of fields that a step has replaced, kept for `dedup` and splits."""
    span: npt.NDArray[np.int64] | None = None
    """After a batch function that is not `aligned`: over how many rows from `row` the record's batch lay. It is 0
    if the batch was no stretch of one file, as in a sample."""
    signatures: Mapping[str, npt.NDArray[np.uint16]] = field(default_factory=dict)
    """As `keys`, for near-duplicates."""

    def __len__(self) -> int:
        return len(self.id)

    def take(self, positions: Any) -> "Origins":
        keys = {name: hashes[positions] for name, hashes in self.keys.items()}
        span = None if self.span is None else self.span[positions]
        signatures = {name: each[positions] for name, each in self.signatures.items()}
        return Origins(self.id[positions], self.file[positions], self.row[positions], keys, span, signatures)

    def spans(self) -> npt.NDArray[np.int64]:
        return np.ones(len(self), np.int64) if self.span is None else self.span

    def as_one(self) -> "Origins":
        """The origin of what is made of the whole batch: its first record, with a span over the others."""
        spans = self.spans()
        is_stretch = spans.all() and (self.file == self.file[0]).all() and self.row[0] == self.row.min()
        span = (self.row + spans).max() - self.row[0] if is_stretch else 0
        return Origins(self.id[:1], self.file[:1], self.row[:1], span=np.array([span], np.int64))

    def children(self, parents: npt.ArrayLike, ordinals: npt.ArrayLike) -> "Origins":
        """The origins of results that each have a parent's position and an ordinal under it."""
        taken = self.take(np.asarray(parents, np.int64))
        # A hash has two halves. Splits use the first, so it stays, and siblings go to one split. Dedup uses
        # both, so the second changes, and siblings are not taken for duplicates.
        for hashes in taken.keys.values():
            hashes[:, 1] = np.where(hashes.any(axis=1), ids.child(hashes[:, 1], ordinals), 0)
        # Each ordinal permutes a signature's values in its own way, so only results at the same ordinal stay alike.
        for each in taken.signatures.values():
            salts = ids.child(np.uint64(0), np.add.outer(np.multiply(ordinals, each.shape[1]), range(each.shape[1])))
            each[:] = np.where(each.any(axis=1, keepdims=True), each * (salts | 1) + (salts >> 32), 0)
        return replace(taken, id=ids.child(taken.id, ordinals))

    @staticmethod
    def concat(parts: Sequence["Origins"]) -> "Origins":
        return Origins(
            np.concatenate([part.id for part in parts]),
            np.concatenate([part.file for part in parts]),
            np.concatenate([part.row for part in parts]),
            {name: np.concatenate([part.keys[name] for part in parts]) for name in parts[0].keys},
            None if all(part.span is None for part in parts) else np.concatenate([part.spans() for part in parts]),
            {name: np.concatenate([part.signatures[name] for part in parts]) for name in parts[0].signatures},
        )


@dataclass(frozen=True)
class Batch:
    """Records as an Arrow table or as Python values, whichever their maker had.

    They are converted only when someone asks for the other form, so parsed JSON reaches a user's
    function, and one function's result the next, untouched.
    """

    data: pa.Table | list[Any]
    origins: Origins
    scope: Scope
    earlier: pa.Schema | None = None
    """The types that Python records had in Arrow; a field gets its own back if its values still fit."""
    drawn_from: pa.Schema | None = None
    """The schema of a whole sample, while these of its records are as they were read. `table` widens them to
    it, so that the fields are in the order of the input, whichever record was drawn first."""

    def __len__(self) -> int:
        return len(self.origins)

    def records(self) -> list[Any]:
        return self.data if isinstance(self.data, list) else in_python(self, values.to_records, self.data)

    def column(self, name: str) -> list[Any]:
        """One field as Python values, by its name or a dotted one; None where a record lacks it."""
        try:
            return column_of(self.data, name) or [None] * len(self)  # a table without columns has no rows
        except values.Unstorable as error:
            raise error.placed(self.place) from None

    def field_names(self) -> list[str]:
        if self.drawn_from is not None:
            return self.drawn_from.names
        if isinstance(self.data, list):
            return all_keys([record for record in self.data if type(record) is dict or isinstance(record, Mapping)])
        return self.data.column_names

    def table(self, without: Sequence[str] = ()) -> pa.Table:
        """The records in Arrow. Fields named in `without` are left out, and never converted."""
        return self._table(without, exact=False)

    def exact_table(self, without: Sequence[str] = ()) -> pa.Table:
        """`table`, for passing records on: nested objects that a struct would change stay as they are, as text."""
        return self._table(without, exact=True)

    def _table(self, without: Sequence[str], exact: bool) -> pa.Table:
        left_out = set(without)
        try:
            table = self._own_table(left_out, exact)
        except values.Unstorable as error:
            raise error.placed(self.place) from None
        if self.drawn_from is None:
            return table
        drawn = pa.schema([field for field in self.drawn_from if field.name not in left_out])
        return (varying if exact else schemas).conform(table, drawn)

    def _own_table(self, without: set[str], exact: bool) -> pa.Table:
        if not isinstance(self.data, list):
            table = self.data.select([n for n, name in enumerate(self.data.column_names) if name not in without])
            return table if exact else varying.as_structs(table)
        records = self.data
        if without:
            records = [{name: value for name, value in each.items() if name not in without} for each in records]
        earlier = varying.struct_schema(self.earlier or pa.schema([]))
        table = (varying if exact else values).to_table(records, earlier)
        for name in varying.filled_with_nulls(records, table.schema) if exact else ():
            cause = f"the objects in field {name!r} differ in their keys, so each gets those that it lacks, as nulls"
            warn_all(self, f"{cause}: give them the same keys, or turn their dates, bytes, tuples and arrays into JSON")
        return with_earlier_types(table, earlier)

    def with_data(self, data: pa.Table | list[Any], origins: Origins | None = None) -> "Batch":
        """A step's results: one for each record, or with `origins` of their own."""
        return Batch(data, self.origins if origins is None else origins, self.scope, known_schema(self))

    def take(self, positions: npt.ArrayLike | slice) -> "Batch":
        chosen = positions if isinstance(positions, slice) else np.asarray(positions, np.int64)
        return replace(self, data=taken(self.data, chosen), origins=self.origins.take(chosen))

    def without(self, positions: Collection[int]) -> "Batch":
        """The batch less some records, such as those just rejected."""
        return self.take(np.delete(np.arange(len(self)), list(positions))) if positions else self

    def place(self, position: int) -> str:
        return self.scope.place(int(self.origins.file[position]), int(self.origins.row[position]))

    def reject(self, position: int, reason: str, cause: BaseException | None = None) -> None:
        """See `Scope.reject`."""
        self.scope.reject(int(self.origins.file[position]), int(self.origins.row[position]), reason, cause)

    def warn(self, position: int, message: str) -> None:
        """See `Scope.warn`."""
        self.scope.warn(int(self.origins.file[position]), int(self.origins.row[position]), message)

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        first = batches[0]
        if len(batches) == 1:
            return first
        origins = Origins.concat([batch.origins for batch in batches])
        _refuse_clashing_features(batches)
        if all(isinstance(batch.data, list) for batch in batches):
            return replace(first, data=[record for batch in batches for record in batch.data], origins=origins)
        tables = [batch.exact_table() for batch in batches]
        if varying.would_change(found := [table.schema for table in tables]):
            records = [record for table in tables for record in values.to_records(table)]
            return Batch(records, origins, first.scope, varying.one_schema(found))
        schema = schemas.unify((table.schema, batch.place(0)) for table, batch in zip(tables, batches, strict=True))
        return replace(first, data=arrays.stacked([schemas.conform(each, schema) for each in tables]), origins=origins)


def known_schema(batch: Batch) -> pa.Schema | None:
    """What is known of the fields' types without converting a record."""
    return batch.earlier if isinstance(batch.data, list) else batch.data.schema


def _refuse_clashing_features(batches: Sequence[Batch]) -> None:
    """Joined Python records keep one batch's features, which would give the others' class labels wrong names."""
    fields = (each for batch in batches for each in known_schema(batch) or ())
    features = {(each.name, feature) for each in fields if (feature := (each.metadata or {}).get(arrays.FEATURE))}
    if disputed := {name for name, count in Counter(name for name, _ in features).items() if count > 1}:
        own = ((each, each.table(without=list(set(each.field_names()) - disputed))) for each in filter(len, batches))
        schemas.unify((table.schema, batch.place(0)) for batch, table in own)


def in_python(batch: Batch, convert: Callable[[pa.Table], T], table: pa.Table) -> T:
    """`convert` of a table of the batch's records. What Python cannot hold is reported with its place."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        for position in nanoseconds.rows_with(column):
            batch.warn(position, f"{nanoseconds.describe(name)}: a function sees them only under `batch: arrow`")
    try:
        return convert(table)
    except values.Unstorable as error:
        raise error.placed(batch.place) from None


def warn_all(batch: Batch, message: str) -> None:
    for position in range(len(batch)):
        batch.warn(position, message)


def column_of(data: pa.Table | list[Any], name: str) -> list[Any]:
    data = nesting.lifted(data, [name])
    if isinstance(data, list):
        return [each.get(name) if type(each) is dict or isinstance(each, Mapping) else None for each in data]
    return values.field_values(data[name], name) if data.schema.get_field_index(name) >= 0 else [None] * len(data)


def taken(data: pa.Table | list[Any], positions: npt.NDArray[np.int64] | slice) -> pa.Table | list[Any]:
    if isinstance(positions, slice):
        return data[positions]
    if isinstance(data, list):
        return [data[position] for position in positions.tolist()]
    runs = taking.long_runs(positions, data.get_total_buffer_size() * len(positions) // max(len(data), 1))
    if not (runs and len(runs) > 1 and data.num_columns):
        return taking.take_rows(data, positions)
    # Slices need no copy at all, but keep the whole table in memory.
    slices = arrays.stacked([data.slice(positions[start], stop - start) for start, stop in runs])
    return leaves.trimmed(slices) if 2 * len(positions) > len(data) else slices.combine_chunks()


def in_batches_of(size: int, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Whatever sizes arrive, only the last batch is short."""
    waiting: list[Batch] = []
    room = size
    for whole in batches:
        batch, start = replace(whole, drawn_from=None), 0
        while len(batch) - start >= room:
            yield Batch.concat([*waiting, batch.take(slice(start, start + room))])
            waiting, start, room = [], start + room, size
        if start < len(batch):
            waiting.append(batch.take(slice(start, None)))
            room -= len(batch) - start
    if waiting:
        yield Batch.concat(waiting)


def lifted(batch: Batch, names: Collection[str]) -> Batch:
    """See `nesting.lifted`."""
    if not any("." in name for name in names):
        return batch
    known = known_schema(batch)
    earlier = known and nesting.lifted_schema(known, names)
    return replace(batch.with_data(nesting.lifted(batch.data, names)), earlier=earlier)


def halved(
    rows: Rows, attempt: Callable[[Rows], T | BaseException], take: Callable[[Any, slice], Any] = Batch.take
) -> Iterator[tuple[Rows, T | BaseException]]:
    """Stretches of a batch in order, each with its outcome. One that fails is halved until it is one record."""
    outcome = attempt(rows)
    if len(rows) <= 1 or not isinstance(outcome, BaseException):
        yield rows, outcome
    else:
        for half in slice(len(rows) // 2), slice(len(rows) // 2, None):
            yield from halved(take(rows, half), attempt, take)
