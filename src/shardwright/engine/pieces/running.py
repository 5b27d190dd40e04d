"""A recipe's steps, ready to run, with the counting and the handling of bad records around them."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from shardwright import sources
from shardwright.core.errors import DataError
from shardwright.core.records import measures
from shardwright.core.records.batch import Batch, Scope
from shardwright.engine.cache.ledger import StepCounts
from shardwright.engine.chain import BoundStep, Pipeline
from shardwright.engine.pieces.readers import Feed, FileFeed, FileLabel, LastPart, WholeFile
from shardwright.executors.base import report_progress
from shardwright.sources.base import InputFile

T = TypeVar("T")
READ = "read"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_OUR_FOLDER = str(Path(__file__).parents[2])


def run(
    pipeline: Pipeline, feed: Feed, last_part: LastPart | None = None, depth: int | None = None
) -> tuple[Iterator[Batch], list[StepCounts]]:
    """The feed's records after the first `depth` steps, and tallies that fill as they are consumed."""
    reading = _StepScope(pipeline, feed, -1)
    batches = _counted(feed.batches(reading, last_part), reading.tally, progress=depth is None)
    tallies = [reading.tally]
    for position, stage in enumerate(pipeline.steps[feed.input][:depth]):
        scope = _StepScope(pipeline, feed, position)
        batches = _counted(stage.operation.apply(_entering(pipeline, stage, batches, scope)), scope.tally)
        tallies.append(scope.tally)
    return batches, tallies


def _entering(pipeline: Pipeline, stage: BoundStep, batches: Iterator[Batch], scope: "_StepScope") -> Iterator[Batch]:
    doomed = stage.operation.replaces
    for batch in batches:
        scope.tally.rows_in += len(batch)
        origins = batch.origins
        if doomed in pipeline.key_fields:
            origins = replace(origins, keys={**origins.keys, doomed: measures.key_hashes(batch.column(doomed))})
        yield replace(batch, scope=scope, origins=origins)


def _counted(batches: Iterable[Batch], tally: StepCounts, progress: bool = False) -> Iterator[Batch]:
    for batch in batches:
        if len(batch):
            tally.rows_out += len(batch)
            yield batch
            if progress:
                report_progress(len(batch))


class _StepScope(Scope):
    def __init__(self, pipeline: Pipeline, feed: Feed, position: int) -> None:
        self.seed, self.skips = pipeline.seed, pipeline.skip_bad_records
        self.tally = StepCounts()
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
            return digest(batch for each in feeds for batch in run(pipeline, each, depth=self._position)[0])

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
