"""What a snapshot holds."""

from dataclasses import field
from functools import cached_property

import numpy as np
import numpy.typing as npt

from shardwright.core import digests
from shardwright.core.frozen import frozen
from shardwright.core.manifest import InputEntry, Manifest
from shardwright.engine.cache.borrowing import Lender
from shardwright.engine.chain import KeyedPart
from shardwright.sources.base import InputFile, Scan, Source


def source_key(source: Source) -> str:
    return digests.of_json(
        type(source).__qualname__, source.model_dump(mode="json"), *source.library_versions().items()
    )


@frozen
class Matches:
    """What the list of `exclude` finds in a file, or in one of its parts."""

    list_digest: str
    keys: list[str]
    """Those under which the parts' hashes are cached."""
    rows: list[int] = field(default_factory=list)
    values: list[int] = field(default_factory=list)
    """The places in the list of the values that these rows have."""
    usable: int = 0
    lacking: int = 0
    """How many records have a value that a line could spell, and how many have none."""

    def with_parts(self, parts: list["Matches"]) -> "Matches":
        rows, values = sorted(n for each in parts for n in each.rows), {n for each in parts for n in each.values}
        usable, lacking = sum(each.usable for each in parts), sum(each.lacking for each in parts)
        return Matches(self.list_digest, self.keys, rows, sorted(values), usable, lacking)


@frozen(slots=True)
class ScannedFile:
    input: int
    name: str
    file: InputFile | None
    """None for data in memory."""
    scan: Scan
    matches: Matches | None = None

    @property
    def excluded(self) -> list[int]:
        return self.matches.rows if self.matches else []

    @property
    def lender(self) -> Lender | None:
        """None unless it is on a local disk."""
        file = self.file
        return Lender(file.location.url, file.stat.stamp) if file and file.location.is_local else None

    @property
    def shown(self) -> str:
        return str(self.file.location) if self.file else f"inputs[{self.input}]"

    @property
    def identity(self) -> tuple[int, str, str]:
        """That of its `entry`."""
        return self.input, self.name, self.scan.digest

    @property
    def entry(self) -> InputEntry:
        size = self.file.stat.size if self.file else None
        return InputEntry(input=self.input, file=self.name, size=size, xxh3=self.scan.digest)


@frozen(slots=True)
class Piece:
    """The work of one task: one part, or several small files that follow each other in one input."""

    key: str
    parts: tuple[KeyedPart, ...]

    @property
    def input(self) -> int:
        return self.parts[0].input


@frozen
class DrawnRecords:
    """The records that an input's `sample` picks."""

    groups: list[tuple[KeyedPart, ...]]
    """The parts that hold them, in input order, grouped as pieces are."""
    among: dict[str, int]
    """By key, the number of rows in each part of which only some are drawn."""
    part_rows: int
    """In the order of their draws, this many make a part of the sample."""

    @cached_property
    def files(self) -> npt.NDArray[np.int32]:
        return np.unique(np.array([part.file for group in self.groups for part in group], np.int32))

    @property
    def keys(self) -> list[str]:
        """Those under which the groups' records are cached."""
        return [digests.of_json("sample", [part.key for part in group]) for group in self.groups]


@frozen
class Snapshot:
    fingerprint: str
    """That of the prepared recipe."""
    sequence_number: int
    """Orders the snapshots of one output by when their inputs were listed."""
    files: list[ScannedFile]
    """With mode `append`, these include the files that are published already."""
    pieces: list[Piece]
    samples: dict[int, DrawnRecords]
    base: Manifest | None = None
    """With mode `append`, what this build adds to."""
    passed_over: list[str] = field(default_factory=list)
    published_inputs: list[InputEntry] | None = None
    """When a published append is gone through again, the manifest's. They include empty files that have since gone."""

    @cached_property
    def new_files(self) -> list[ScannedFile]:
        published = {entry.identity for entry in self.base.inputs} if self.base else set()
        return [each for each in self.files if each.identity not in published]

    @cached_property
    def id(self) -> str:
        """Equal for snapshots that give the same output."""
        files = [(each.input, each.name, each.scan.digest) for each in self.files]
        base = self.base and (self.base.digest, len(self.base.inputs))
        return digests.of_json(self.fingerprint, files, [piece.key for piece in self.pieces], base)

    @cached_property
    def places_in_manifest(self) -> npt.NDArray[np.int64]:
        """Each file's place in the manifest's `inputs`, where an append's new files come last."""
        entries = self.published_inputs or (self.base.inputs if self.base else [])
        listed = dict.fromkeys(each.identity for own in (entries, self.files) for each in own)
        places = {identity: place for place, identity in enumerate(listed)}
        return np.array([places[each.identity] for each in self.files], np.int64)

    def files_of(self, piece: Piece) -> npt.NDArray[np.int32]:
        """The files that a piece's records may come from, in ascending order. See `Ledger.files_among`."""
        if piece.parts[0].file is None:
            return self.samples[piece.input].files
        return np.array([part.file for part in piece.parts], np.int32)
