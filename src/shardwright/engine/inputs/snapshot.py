"""What a snapshot holds."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import numpy.typing as npt

from shardwright.core import digests
from shardwright.core.manifest import InputEntry, Manifest
from shardwright.sources.base import InputFile, Scan, Source


def source_key(source: Source) -> str:
    return digests.of_json(type(source).__qualname__, source.model_dump(mode="json"))


@dataclass(frozen=True, slots=True)
class ScannedFile:
    input: int
    name: str
    file: InputFile | None
    """None for data in memory."""
    scan: Scan

    @property
    def shown(self) -> str:
        return str(self.file.location) if self.file else f"inputs[{self.input}]"

    @property
    def entry(self) -> InputEntry:
        size = self.file.stat.size if self.file else None
        return InputEntry(input=self.input, file=self.name, size=size, xxh3=self.scan.digest)


@dataclass(frozen=True, slots=True)
class Unit:
    """Raw records that go through the steps together: a part of a file, or a stretch of a sample.

    Units are fixed by the inputs' content, and are all that can influence a byte.
    """

    key: str
    input: int
    file: int | None
    """A place in `Snapshot.files`; None in a sample, where `first_row` is a place in the sample."""
    part: int
    first_row: int
    rows: int | None
    size: int
    chosen: npt.NDArray[np.int64] | None = None
    """The rows of the file to read, where a `limit` or a `sample` leaves out others."""

    @property
    def expected_rows(self) -> int:
        """For showing progress. A compressed stream's rows are not known until it is read."""
        return max(self.size // 1000, 1) if self.rows is None else self.rows


@dataclass(frozen=True)
class Piece:
    """A task's worth of units. How units are grouped into pieces never changes a byte."""

    units: tuple[Unit, ...]

    @cached_property
    def key(self) -> str:
        return digests.of_json([unit.key for unit in self.units])


@dataclass(frozen=True)
class Sample:
    """An input that is read in random order. Its chosen records are staged raw, then gathered."""

    pieces: list[Piece]
    units: list[Unit]
    file: npt.NDArray[np.int64]
    row: npt.NDArray[np.int64]
    """With `file`, the chosen records in the sample's order."""


@dataclass(frozen=True)
class Snapshot:
    prepared: str
    """The job's fingerprint."""
    ticket: int
    """Orders the snapshots of one output by when their inputs were listed."""
    files: list[ScannedFile]
    """With mode `append`, these include the files that are published already."""
    units: list[Unit]
    pieces: list[Piece]
    """Empty in a one-pass build, which stages nothing."""
    samples: dict[int, Sample]
    one_pass: bool
    base: Manifest | None = None
    """With mode `append`, what this build adds to."""
    passed_over: list[str] = field(default_factory=list)

    @cached_property
    def new_files(self) -> list[ScannedFile]:
        published = {(entry.input, entry.file) for entry in self.base.inputs} if self.base else set()
        return [each for each in self.files if (each.input, each.name) not in published]

    @cached_property
    def id(self) -> str:
        """Equal for snapshots that give the same output."""
        files = [(each.input, each.name, each.scan.digest) for each in self.files]
        base = self.base and (self.base.digest, len(self.base.inputs))
        return digests.of_json(self.prepared, files, [unit.key for unit in self.units], base)
