"""Scans that need not be made again: the last snapshot's, and those of builds that ended before they had one."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

from shardwright.core.storage import Location
from shardwright.engine.inputs import store
from shardwright.engine.inputs.snapshot import ScannedFile, source_key
from shardwright.engine.inputs.stamps import stamps_hold
from shardwright.engine.stage import Build
from shardwright.sources.base import InputFile, Scan

_SAVE_EVERY_SECONDS = 1.0
# On an object store, each save costs one request to write it and another to remove it.
_SAVE_TO_A_STORE_EVERY_SECONDS = 10.0
_SAVE_EVERY_BYTES = 256_000_000
"""Large files are saved at once, since the next to be hashed may take very long."""


class KnownScans:
    def __init__(self, build: Build, earlier: Sequence[ScannedFile]) -> None:
        self._build = build
        self._known = _by_place(earlier)
        self._stored: list[Location] = []
        self._unsaved: list[ScannedFile] = []
        self._unsaved_bytes = 0
        self._saved_at: float | None = None
        """None while nothing is to be written."""

    def of(self, input: int, file: InputFile, count_rows: bool) -> Scan | None:
        """The file's scan, if one is known that still holds."""
        place = _place(input, file)
        return _still_valid(self._known.get(place), file, count_rows) or _still_valid(
            self._unfinished.get(place), file, count_rows
        )

    def learn(self, scanned: ScannedFile) -> None:
        """`add`, for a scan that this same build will ask for again."""
        self._known |= _by_place([scanned])
        self.add([scanned])

    def add(self, scanned: Iterable[ScannedFile]) -> None:
        if self._saved_at is not None:
            self._unsaved += (new := list(scanned))
            self._unsaved_bytes += sum(each.file.stat.size for each in new if each.file)
            is_local = self._build.prepared.cache.root.is_local
            pause = _SAVE_EVERY_SECONDS if is_local else _SAVE_TO_A_STORE_EVERY_SECONDS
            if time.monotonic() - self._saved_at >= pause or self._unsaved_bytes >= _SAVE_EVERY_BYTES:
                self._save()

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Store new scans as they are made. The body stores a snapshot, which then takes their place."""
        self._saved_at = time.monotonic()
        try:
            yield
        except BaseException:
            with suppress(OSError):  # the first failure is the one to tell
                self._save()
            raise
        self._build.fetch_all(lambda place: place.unlink(), self._stored)

    def _save(self) -> None:
        if self._unsaved:
            # Named by the time, so that of two scans of one file the later is read last.
            place = self._build.prepared.cache.scans / f"{time.time_ns():016x}{os.urandom(8).hex()}"
            store.write_scans(place, self._unsaved)
            self._stored.append(place)
        self._unsaved, self._unsaved_bytes, self._saved_at = [], 0, time.monotonic()

    @cached_property
    def _unfinished(self) -> dict[tuple[int, str], ScannedFile]:
        folder = self._build.cache_as_seen.scans
        places = [folder / name for name in folder.children()]
        found = self._build.fetch_all(store.read_scans, places)
        self._stored += [place for place, files in zip(places, found, strict=True) if files]
        return _by_place(each for files in found for each in files)


def _by_place(files: Iterable[ScannedFile]) -> dict[tuple[int, str], ScannedFile]:
    return {_place(each.input, each.file): each for each in files if each.file}


def _place(input: int, file: InputFile) -> tuple[int, str]:
    """What a file's scan is looked up by: its input, and its URL without the Hub's commit."""
    return input, file.location.url.replace(file.location.commit, "", 1)


def _still_valid(earlier: ScannedFile | None, file: InputFile, count_rows: bool) -> Scan | None:
    if earlier is None or earlier.file is None:
        return None
    old, scan = earlier.file, earlier.scan
    companions: Mapping[str, str] = _stamps(old)
    if (then := old.location.commit) != (now := file.location.commit):
        # What the file's records are made of has to be the same in the new commit, too.
        companions, depends_on = (
            {url.replace(then, now, 1): stamp for url, stamp in each.items()} for each in (companions, scan.depends_on)
        )
        scan = replace(scan, depends_on=depends_on)
    same = (old.name, old.stat.stamp, companions) == (file.name, file.stat.stamp, _stamps(file))
    counted = not count_rows or all(part.rows is not None for part in scan.parts)
    same_source = type(old.source) is type(file.source) and old.source.__dict__ == file.source.__dict__
    same_source = same_source or source_key(old.source) == source_key(file.source)
    return scan if same and same_source and counted and stamps_hold(scan.depends_on) else None


def _stamps(file: InputFile) -> dict[str, str]:
    return {url: stat.stamp for url, stat in file.companions.items()}
