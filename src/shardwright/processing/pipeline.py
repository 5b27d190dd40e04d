"""A recipe's steps, ready to run, with the counting and the handling of bad records around them."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from shardwright import sources
from shardwright.cache.ledger import StepTally
from shardwright.errors import DataError, suggest
from shardwright.executors.base import report_progress
from shardwright.processing.feeds import Feed, FileFeed, FileLabel, LastPart, WholeFile
from shardwright.records import measures
from shardwright.records.arrays import TOKENS
from shardwright.records.batch import Batch, Scope
from shardwright.sources.base import InputFile
from shardwright.steps import Operation

T = TypeVar("T")
READ = "read"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_OUR_FOLDER = str(Path(__file__).parent.parent)


@dataclass(frozen=True)
class Stage:
    """One step as it applies to one input."""

    name: str
    operation: Operation
    shared: bool = True


@dataclass(frozen=True)
class Pipeline:
    steps: Sequence[Sequence[Stage]]
    """For each input: its own steps, then the shared ones."""
    seed: int
    skip_bad_records: bool
    key_fields: tuple[str, ...] = ()
    named_pools: dict[tuple[int, int, str], Any] = field(default_factory=dict)
    own_pools: dict[tuple[int, int, str], Any] = field(default_factory=dict)
    """What `Scope.pool` has made in this worker, by input, step and file."""

    def run(
        self, feed: Feed, last_part: LastPart | None = None, depth: int | None = None
    ) -> tuple[Iterator[Batch], list[StepTally]]:
        """The feed's records after the first `depth` steps, and tallies that fill as they are consumed."""
        reading = _StepScope(self, feed, -1)
        batches = _counted(feed.batches(reading, last_part), reading.tally, progress=depth is None)
        tallies = [reading.tally]
        for position, stage in enumerate(self.steps[feed.input][:depth]):
            scope = _StepScope(self, feed, position)
            batches = _counted(stage.operation.apply(self._entering(stage, batches, scope)), scope.tally)
            tallies.append(scope.tally)
        return batches, tallies

    def _entering(self, stage: Stage, batches: Iterator[Batch], scope: "_StepScope") -> Iterator[Batch]:
        doomed = stage.operation.replaces
        for batch in batches:
            scope.tally.rows_in += len(batch)
            origins = batch.origins
            if doomed in self.key_fields:
                origins = replace(origins, keys={**origins.keys, doomed: measures.key_hashes(batch.column(doomed))})
            yield replace(batch, scope=scope, origins=origins)


def hashing_keys(fields: tuple[str, ...]) -> Stage:
    """The last step of a recipe whose `dedup` or splits name fields."""
    return Stage("keys", Operation(apply=partial(_hash_keys, fields)))


def _hash_keys(fields: tuple[str, ...], batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        for name in fields:
            present = batch.field_names()
            hashes = batch.origins.keys.get(name)
            if hashes is None or name in present:
                hashes = measures.key_hashes(batch.column(name))
            batch = replace(batch, origins=replace(batch.origins, keys={**batch.origins.keys, name: hashes}))
            if not (found := hashes.any(axis=1)).all():
                hint = "" if name in present else f": {suggest(name, present)}"
                hint = ": a batch function after `tokenize` needs `keep: true`" if TOKENS in present and hint else hint
                for position in np.flatnonzero(~found).tolist():
                    batch.reject(position, f"`dedup` or a split needs the field {name!r}, which is missing{hint}")
                batch = batch.take(np.flatnonzero(found))
        yield batch


def _counted(batches: Iterable[Batch], tally: StepTally, progress: bool = False) -> Iterator[Batch]:
    for batch in batches:
        if len(batch):
            tally.rows_out += len(batch)
            yield batch
            if progress:
                report_progress(len(batch))


class _StepScope(Scope):
    def __init__(self, pipeline: Pipeline, feed: Feed, position: int) -> None:
        self.seed, self.skips = pipeline.seed, pipeline.skip_bad_records
        self.tally = StepTally()
        self._pipeline, self._feed, self._position = pipeline, feed, position

    def place(self, file: int, row: int) -> str:
        return f"{self._feed.labels[file].shown}, row {row + 1}"

    def reject(self, file: int, row: int, reason: str, cause: BaseException | None = None) -> None:
        if self.skips and not _is_fault_of_the_machine(cause):
            # The reason is published, so it may hold nothing that differs between runs.
            reason = _ADDRESS.sub("", reason).encode("utf-8", "backslashreplace").decode()
            self.tally.rejected.append((self._feed.labels[file].name, row, reason))
            return
        raise DataError(f"{self.place(file, row)}: {reason}{_users_traceback(cause)}") from None

    def count(self, label: str, amount: int) -> None:
        self.tally.figures[label] = self.tally.figures.get(label, 0) + int(amount)

    def pool(self, file: Any, digest: Callable[[Iterable[Batch]], T]) -> T:
        feed, pipeline = self._feed, self._pipeline

        def read(whole: WholeFile, whole_files: dict[int, WholeFile]) -> T:
            feeds = (replace(each, whole_files=whole_files) for each in whole.feeds)
            return digest(batch for each in feeds for batch in pipeline.run(each, depth=self._position)[0])

        if isinstance(file, InputFile):
            key = (feed.input, self._position, file.location.url)
            if key not in pipeline.named_pools:
                pipeline.named_pools[key] = read(_whole(file, feed.input), {})
            return pipeline.named_pools[key]
        # A worker meets an input's files one after another, so only the pools of this feed's need to stay.
        names = {number: f"{each.digest} {feed.labels[number].name}" for number, each in feed.whole_files.items()}
        key = (feed.input, self._position, names[file])
        if key not in pipeline.own_pools:
            for old in [old for old in pipeline.own_pools if old[2] not in names.values()]:
                del pipeline.own_pools[old]
            pipeline.own_pools[key] = read(feed.whole_files[file], {file: feed.whole_files[file]})
        return pipeline.own_pools[key]


def _whole(file: InputFile, input_number: int) -> WholeFile:
    scan = sources.scan(file)
    feed = partial(FileFeed, input=input_number, number=-1, file=file, digest=scan.digest, depends_on=scan.depends_on)
    labels = {-1: FileLabel(file.name, str(file.location))}
    starts = np.cumsum([0, *(part.rows or 0 for part in scan.parts)]).tolist()
    return WholeFile(scan.digest, [feed(labels=labels, part=p, first_row=starts[n]) for n, p in enumerate(scan.parts)])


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


def _users_traceback(cause: BaseException | None) -> str:
    if cause is None:
        return ""
    shown = traceback.TracebackException.from_exception(cause)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(_OUR_FOLDER)]
    return "\n" + "".join(shown.format()).rstrip()
