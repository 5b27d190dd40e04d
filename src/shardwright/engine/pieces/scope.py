"""What a running step may ask of the build: places, rejections, figures and pools."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from shardwright.core import usercode
from shardwright.core.errors import DataError
from shardwright.core.records import measures
from shardwright.core.records.batch import Batch, Origins, Scope
from shardwright.core.records.type_names import field_of
from shardwright.engine.cache.drops import MOST_EXAMPLES, Drops
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.chain import Chain
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.pieces.unnamed_drops import place_of, unnamed_drops
from shardwright.executors import Task, open_executor, report_progress
from shardwright.recipe.sections import Run

T = TypeVar("T")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class FileLabel(NamedTuple):
    name: str
    """As in the manifest."""
    shown: str
    """As in messages."""

    @classmethod
    def of(cls, file: ScannedFile) -> Self:
        return cls(file.name, file.shown)


@dataclass(eq=False)
class StepScope(Scope):
    chain: Chain
    labels: Mapping[int, FileLabel]
    """For each number in `Origins.file`."""
    depth: int
    """0 for reading, 1 for the first step, and one past the last step for what follows it."""
    counts: StepCounts
    read_pool: Callable[[int, Any, Callable[[Iterable[Batch]], Any]], Any]
    reports_progress: bool = False

    def __post_init__(self) -> None:
        self.seed, self.skips = self.chain.seed, self.chain.skips
        self._evidence: dict[tuple[int, int], str] = {}

    def entering(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self.counts.rows_in += len(batch)
            yield replace(batch, scope=self)

    def leaving(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in filter(len, batches):
            self.counts.rows_out += len(batch)
            self.counts.tokens_out += measures.total_tokens(batch.data)
            yield batch

    def file_name(self, file: int) -> str | None:
        return None if self.chain.in_memory else self.labels[file].name

    def place(self, file: int, row: int) -> str:
        shown = self.labels[file].shown
        for step in self.chain.steps[: max(self.depth - 1, 0)]:
            if step.operation.renumbers:
                return f"{shown}, the batch from row {row + 1} (step {step.name} is not `aligned`)"
        return f"{shown}, row {row + 1}"

    def reject(self, file: int, row: int, reason: str, cause: BaseException | None = None) -> None:
        if self.skips and not _is_no_fault_of_a_record(cause):
            # The reason is published, so it may hold nothing that differs between runs.
            reason = _ADDRESS.sub("", reason).encode("utf-8", "backslashreplace").decode()
            self.counts.rejected.append((self.labels[file].name, row, reason))
            return
        step = self.chain.steps[self.depth - 1] if 0 < self.depth <= len(self.chain.steps) else None
        named = f"step {step.name}: " if step and step.name not in (step.kind, step.operation.label) else ""
        traceback = usercode.report(cause).split("\n") if cause else []
        raise DataError(f"{self.place(file, row)}: {named}{reason}", *traceback) from None

    def count(self, label: str, amount: int) -> None:
        self.counts.figures[label] += int(amount)

    def dropped(self, file: int, row: int, reason: str) -> None:
        self.counts.dropped.append((self.labels[file].name, row, reason))
        if len(self._evidence) < MOST_EXAMPLES:
            self._evidence[file, row] = reason

    def dropped_all(self, origins: Origins, reason: str, details: pa.Array | None = None) -> None:
        if len(origins):
            first = [] if details is None else [each or "" for each in details[:MOST_EXAMPLES].to_pylist()]
            self.counts.drops.append(Drops(reason, origins.file, origins.row, origins.spans(), first))

    def note_other_drops(self, given: Sequence[Origins], made: Sequence[Origins]) -> None:
        """Once the step is done, account for the records that it neither passed on nor named."""
        operation = self.chain.steps[self.depth - 1].operation
        if not given:
            return
        named = [place_of(each.file, each.row) for each in self.counts.drops]
        numbers = {label.name: file for file, label in self.labels.items()} if self.counts.rejected else {}
        rejected = [(numbers[name], row) for name, row, _ in self.counts.rejected]
        named.append(place_of(*np.array(rejected, np.int64).reshape(-1, 2).T))
        lost = unnamed_drops(Origins.concat(given), made, np.concatenate(named))
        if len(lost):
            reason = operation.drop_reason or ("filtered out" if operation.filters else "gave no record")
            first = zip(lost.file[:MOST_EXAMPLES].tolist(), lost.row[:MOST_EXAMPLES].tolist(), strict=True)
            details = [self._evidence.get(each, "") for each in first]
            self.counts.drops.append(Drops(reason, lost.file, lost.row, lost.spans(), details))

    def advance(self, records: int) -> None:
        if self.reports_progress:
            report_progress(records)

    def warn(self, file: int, row: int, message: str) -> None:
        self.counts.add_warnings({message: (1, self._lasting_place(file, row))})

    def note_lacking(self, paths: Sequence[str], batch: Batch) -> Batch:
        fields = set(batch.field_names() if paths else ())
        self.counts.lacking.update({path: len(batch) for path in paths if field_of(path, fields) is None})
        return batch

    def note_key_kind(self, name: str, kind: str, file: int, row: int) -> None:
        self.counts.add_key_kinds({name: {kind: self._lasting_place(file, row)}})

    def _lasting_place(self, file: int, row: int) -> str:
        """For the cache, which stays good when the input's folder moves."""
        return f"{self.file_name(file) or 'in memory'}, row {row + 1}"

    def pool(self, file: Any, digest: Callable[[Iterable[Batch]], T]) -> T:
        return self.read_pool(self.depth - 1, file, digest)

    def new_worker(self) -> Any:
        return _NewWorker()


class _NewWorker:
    def __init__(self) -> None:
        self._executor = open_executor(Run.model_validate({"workers": 1, "retries": 0}), fork=False)
        self.close = self._executor.close

    def call(self, function: Callable[[Any, Any], T], shared: Any, argument: Any) -> T:
        (result,) = self._executor.run(function, shared, [Task("a second try", argument)])
        return result


def _is_no_fault_of_a_record(error: BaseException | None) -> bool:
    """Whether the system itself refused. However often that happens again, it is no reason to drop a record."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # Libraries such as Pillow raise OSError for bad data too, but without an error number.
        if isinstance(error, MemoryError | ImportError | TimeoutError | ConnectionError) or (
            isinstance(error, OSError) and error.errno is not None
        ):
            return True
        error = error.__cause__ or error.__context__
    return False
