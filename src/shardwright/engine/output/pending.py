"""Appending on an object store, where no lock can be trusted and no write covers two files.

A build copies its new files aside, and commits them by a compare-and-swap on one small record. Only then do chunks
get their names, so no two builds ever write different bytes under one name. A committed append is finished by
whichever build finds it first: its own, a rival, or the next after a crash. No other can be committed until then.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from shardwright.core.manifest import Manifest
from shardwright.core.storage import Location
from shardwright.engine.cache import checksummed
from shardwright.engine.output import folders
from shardwright.engine.output.base import Release, version_in
from shardwright.engine.output.folders import Change

_PENDING, _FINISHED = b"pending ", b"finished "


@dataclass(frozen=True)
class PendingAppend:
    folder: Location
    record: Location
    """`pending` or `finished`, and the name of the append's folder in `staging`."""
    staging: Location
    on_published: Callable[[Release], None]

    def commit(self, change: Change, base: str | None) -> bool:
        """False if another append is pending, or the folder no longer holds the version `base`."""
        place = self.staging / os.urandom(8).hex()
        folders.stage(change, place)
        fresh = [entry.file for entry in change.fresh]
        checksummed.write(place / "change", [base, change.release.manifest_bytes.decode(), fresh, change.outdated])
        mine = _PENDING + place.name.encode()

        def claim(current: bytes | None) -> bytes | None:
            is_free = not (current or b"").startswith(_PENDING)
            return mine if is_free and version_in(self.folder) == base else None

        if self.record.update(claim) != mine:
            place.remove()
            return False
        return True

    def finish(self) -> None:
        """Put the pending append, if there is one, in its folder."""
        if not (found := self._read()).startswith(_PENDING):
            return
        name = found.removeprefix(_PENDING)
        place = self.staging / name.decode()
        with suppress(FileNotFoundError):  # `gc` has removed its files, so nobody can finish it
            if stored := checksummed.read_value(place / "change"):
                base, manifest_text, fresh, outdated = stored
                release, names = Release(Manifest.model_validate_json(manifest_text), place), set(fresh)
                change = Change(release, [entry for entry in release.manifest.entries if entry.file in names], outdated)
                if version_in(self.folder) == base:
                    folders.fill(self.folder, change, lambda: self._read() == found)
                if version_in(self.folder) == release.name:
                    self.on_published(release)
        self.record.update(lambda current: _FINISHED + name if current == found else None)
        place.remove()

    def _read(self) -> bytes:
        return self.record.read_if_any() or b""
