"""What may still hold the records that an output's `exclude` lists, so that `gc` removes it or names it."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import field, replace
from itertools import islice
from typing import NamedTuple

from shardwright.core.frozen import frozen
from shardwright.core.manifest import Manifest
from shardwright.core.storage import Location
from shardwright.engine.inputs.snapshot import ScannedFile, source_key
from shardwright.engine.inputs.store import StoredSnapshot
from shardwright.engine.output import Destination


class KeptDataset(NamedTuple):
    name: str
    """Its version's id."""
    folder: Location
    manifest: Manifest


@frozen
class Kept:
    """What `gc` leaves, of all the outputs that use one cache."""

    datasets: list[KeptDataset]
    snapshots: dict[str, StoredSnapshot]
    """By id."""
    suspects: list[Location] = field(default_factory=list)
    """The datasets that may hold listed records. The cache keeps no copy of their files."""
    cut_down: set[str] = field(default_factory=set)
    """The snapshots that may hold some. Of their work, only the other records' pieces and checkpoints stay."""

    def harmless_files(self) -> set[str]:
        datasets = (each for each in self.datasets if each.folder not in self.suspects)
        return {entry.sha256 for each in datasets for entry in each.manifest.entries}


def purged(
    kept: Kept, of_versions: Mapping[str, StoredSnapshot], output: Destination, newest: StoredSnapshot | None
) -> Kept:
    """Apply the list of the output's `newest` snapshot. `of_versions` has the snapshot of each version, if known."""
    if newest is None:  # the cache is gone, but the manifest still tells which list was the last
        published = output.published()
        newest = StoredSnapshot(output=output.path.url, description=published[1].recipe if published else {})
    if "exclude" not in newest.description:
        return kept
    listed = _Listed(newest)
    cleaned = {name: listed.cleaned(each) for name, each in kept.snapshots.items() if listed.may_be_in(each)}
    suspects = [
        each.folder
        for each in kept.datasets
        if listed.may_be_published(each.manifest, of_versions.get(each.name), output.path.contains(each.folder))
    ]
    return Kept(kept.datasets, kept.snapshots | cleaned, sorted(suspects, key=str), set(cleaned))


class _Listed:
    """The records that one snapshot has dropped."""

    def __init__(self, newest: StoredSnapshot) -> None:
        self._newest = newest
        self._listed = {_reading(each): each.excluded for each in newest.files}
        self._digests = {each.scan.digest for each in newest.files if each.excluded}
        self._urls = {each.file.location.url for each in newest.files if each.file}

    def may_be_in(self, other: StoredSnapshot) -> bool:
        return any(rows != [] for rows in self._rows_held(other))

    def may_be_published(self, dataset: Manifest, snapshot: StoredSnapshot | None, is_own: bool) -> bool:
        if all(each == self._newest.description["exclude"] for each in dataset.lists):
            return False
        if is_own and dataset.history:  # the snapshot says what is listed, and the chunks may hold it still
            return True
        unknown = {entry.xxh3 for entry in dataset.inputs}
        unknown -= {each.scan.digest for each in snapshot.files} if snapshot else set()
        return bool((snapshot and self.may_be_in(snapshot)) or (unknown if is_own else unknown & self._digests))

    def cleaned(self, other: StoredSnapshot) -> StoredSnapshot:
        """Without the pieces and checkpoints that may hold a listed record."""
        held = list(self._rows_held(other))
        inputs = {each.input for each, rows in zip(other.files, held, strict=True) if rows != []}
        pieces, checkpoints, keys = [], [], iter(other.checkpoints)
        for key, (number, files, start, stop, steps) in zip(other.pieces, other.extents, strict=False):
            own = list(islice(keys, steps))
            if not (any(_within(held[file], start, stop) for file in files) if files else number in inputs):
                pieces.append(key)
                checkpoints += own
        return replace(other, pieces=pieces, checkpoints=checkpoints)

    def _rows_held(self, other: StoredSnapshot) -> Iterator[list[int] | None]:
        """For each of its files, the listed rows that it has not dropped. None if any row may be one."""
        has_same_list = other.description.get("exclude") == self._newest.description["exclude"]
        for each in other.files:
            if has_same_list:
                yield []
            elif (rows := self._listed.get(_reading(each))) is not None:
                yield sorted(set(rows).difference(each.excluded))
            else:  # an earlier state of a listed file, or one read in another way, has never been matched
                is_related = each.scan.digest in self._digests or (each.file and each.file.location.url in self._urls)
                yield None if is_related or other.output == self._newest.output else []


def _reading(each: ScannedFile) -> tuple[str, str | None]:
    """Equal for files that give the same record in every row."""
    return each.scan.digest, source_key(each.file.source) if each.file else None


def _within(rows: list[int] | None, start: int, stop: int | None) -> bool:
    if rows is None:
        return True
    first = bisect_left(rows, start)
    return first < len(rows) and (stop is None or rows[first] < stop)
