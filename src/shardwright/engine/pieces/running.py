"""Running an input's chain over a piece's parts, and counting what becomes of the records."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from shardwright import sources
from shardwright.core import usercode
from shardwright.core.errors import DataError
from shardwright.core.records import measures
from shardwright.core.records.batch import Batch, Scope
from shardwright.engine.cache import Cache
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.chain import BoundStep, Chain
from shardwright.engine.inputs.dividing import keyed_parts
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.pieces.readers import PartReader, file_reader
from shardwright.executors.base import report_progress
from shardwright.sources.base import InputFile

T = TypeVar("T")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class FileLabel(NamedTuple):
    name: str
    """As in the manifest."""
    shown: str
    """As in messages."""


@dataclass(frozen=True)
class Runner:
    """A chain as one worker holds it for a whole build."""

    chain: Chain
    cache: Cache
    named_pools: dict[tuple[int, str], Any] = field(default_factory=dict)
    own_pools: dict[tuple[int, str], Any] = field(default_factory=dict)
    """What `Scope.pool` has made, by step and file."""


@dataclass(frozen=True)
class ChainRun:
    """The chain at work on the records of some files."""

    runner: Runner
    labels: Mapping[int, FileLabel]
    """For each number in `Origins.file`."""
    whole_files: Mapping[int, Sequence[PartReader]]
    """Only for a chain that reads a record's whole file."""
    reports_progress: bool = False

    def results(self, readers: Sequence[PartReader], counts: Sequence[StepCounts]) -> Iterator[Batch]:
        """The records after as many steps as `counts` has room for, beside reading. It fills as they come."""
        for reader in readers:
            batches = self._read(reader, StepScope(self, -1, counts[0]))
            for position, own in enumerate(counts[1:]):
                batches = self._apply(self.runner.chain.steps[position], batches, StepScope(self, position, own))
            yield from batches

    def _read(self, reader: PartReader, scope: "StepScope") -> Iterator[Batch]:
        for batch in scope.leaving(reader.batches(scope)):
            yield batch
            if self.reports_progress:
                report_progress(len(batch))

    def _apply(self, step: BoundStep, batches: Iterator[Batch], scope: "StepScope") -> Iterator[Batch]:
        replaced = step.operation.replaces
        if replaced and replaced in self.runner.chain.key_fields.values():
            batches = (_with_hashes(batch, replaced) for batch in batches)
        return scope.leaving(step.operation.apply(scope.entering(batches)))


def _with_hashes(batch: Batch, name: str) -> Batch:
    keys = {**batch.origins.keys, name: measures.key_hashes(batch.column(name))}
    return replace(batch, origins=replace(batch.origins, keys=keys))


class StepScope(Scope):
    def __init__(self, run: ChainRun, position: int, counts: StepCounts) -> None:
        self.seed, self.skips = run.runner.chain.seed, run.runner.chain.skips
        self._run, self._position, self._counts = run, position, counts

    def entering(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._counts.rows_in += len(batch)
            yield replace(batch, scope=self)

    def leaving(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in filter(len, batches):
            self._counts.rows_out += len(batch)
            yield batch

    def place(self, file: int, row: int) -> str:
        return f"{self._run.labels[file].shown}, row {row + 1}"

    def reject(self, file: int, row: int, reason: str, cause: BaseException | None = None) -> None:
        if self.skips and not _is_fault_of_the_machine(cause):
            # The reason is published, so it may hold nothing that differs between runs.
            reason = _ADDRESS.sub("", reason).encode("utf-8", "backslashreplace").decode()
            self._counts.rejected.append((self._run.labels[file].name, row, reason))
            return
        raise DataError(
            f"{self.place(file, row)}: {reason}" + (f"\n{usercode.report(cause)}" if cause else "")
        ) from None

    def count(self, label: str, amount: int) -> None:
        self._counts.figures[label] = self._counts.figures.get(label, 0) + int(amount)

    def pool(self, file: Any, digest: Callable[[Iterable[Batch]], T]) -> T:
        run, runner = self._run, self._run.runner

        def read(label: FileLabel, number: int, readers: Sequence[PartReader]) -> T:
            counts = [StepCounts() for _ in range(self._position + 1)]
            return digest(ChainRun(runner, {number: label}, {number: readers}).results(readers, counts))

        if isinstance(file, InputFile):
            if (key := (self._position, file.location.url)) not in runner.named_pools:
                scanned = ScannedFile(runner.chain.input, file.name, file, sources.scan(file))
                parts = keyed_parts(runner.chain.reading_key, [(-1, scanned)])
                readers = [file_reader(runner.chain, scanned, part) for part in parts]
                runner.named_pools[key] = read(FileLabel(file.name, scanned.shown), -1, readers)
            return runner.named_pools[key]
        # A worker meets an input's files one after another, so only the pools of this piece's files need to stay.
        names = {n: f"{each[0].part.file_digest} {run.labels[n].name}" for n, each in run.whole_files.items()}
        if (key := (self._position, names[file])) not in runner.own_pools:
            for old in [old for old in runner.own_pools if old[1] not in names.values()]:
                del runner.own_pools[old]
            runner.own_pools[key] = read(run.labels[file], file, run.whole_files[file])
        return runner.own_pools[key]


def _is_fault_of_the_machine(error: BaseException | None) -> bool:
    """Whether another run might not have raised it. To skip such a record would make bytes depend on luck."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        names = " ".join(cls.__name__ for cls in type(error).__mro__)
        # Pillow and gzip raise OSError for bad data, but without an error number.
        if isinstance(error, OSError) and not (error.errno is None and _BAD_DATA.search(f"{names} {error}")):
            return True
        if isinstance(error, MemoryError | ImportError) or _TRANSIENT.search(names) or "allocate memory" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


_BAD_DATA = re.compile(r"UnidentifiedImageError|BadGzipFile|image file is truncated|broken data stream")
_TRANSIENT = re.compile(r"Timeout|OutOfMemory|Connection|TransportError")
