"""Appending on an object store, where no lock can be trusted and no write covers two files.

A build commits an append by a compare-and-swap on one record, which says what to copy where. Only then do chunks
get their names, so no two builds ever write different bytes under one name. A committed append is finished by
whichever build finds it first: its own, a rival, or the next after a crash. No other can be committed until then.
"""

import os
from collections.abc import Callable

import orjson

from shardwright.core import manifest
from shardwright.core.errors import BuildError
from shardwright.core.frozen import frozen
from shardwright.core.manifest import ChunkEntry, Manifest
from shardwright.core.storage import Location
from shardwright.engine.output import folders
from shardwright.engine.output.base import Release, version_in
from shardwright.engine.output.folders import Change

_PENDING, _FINISHED = b"pending ", b"finished "


def extends(new: Manifest, old: Manifest) -> bool:
    if (later := len(new.taken_back or ()) - len(old.taken_back or ())) != 0:
        return later == 1 and new.inputs == old.inputs  # `new` is `old` after one more take-back
    return new.inputs[: len(old.inputs)] == old.inputs and new.chunks[: len(old.chunks)] == old.chunks


@frozen
class PendingAppend:
    folder: Location
    record: Location
    """A line with `pending` or `finished` and the append's name. The change of one that is pending follows, in JSON.

    It may be an old view of the record, which a commit then brings up to date.
    """
    staging: Location
    on_published: Callable[[Release], None]

    def add(self, change: Change, base: str | None) -> bool:
        """Commit and finish. False if another append is pending, or the folder no longer holds the version `base`."""
        name, control = os.urandom(8).hex(), self.record.parent
        if control.contains(change.release.store):
            # Indexes overwrite the published ones, and only the chunks have been checked since they were stored.
            sizes = {entry.sha256: entry.file_bytes for entry in change.fresh if not isinstance(entry, ChunkEntry)}
            folders.check_stored(change.release.store, sizes)
        else:  # the build that finishes the append may not reach this one's cache
            change = folders.stage(change, self.staging / name)
        release, fresh = change.release, [entry.file for entry in change.fresh]
        store = release.store.url.removeprefix(f"{control.url}/")
        details = orjson.dumps([base, store, release.manifest_bytes.decode(), fresh, change.outdated])
        mine = b"%s%s\n%s" % (_PENDING, name.encode(), details)

        def claim(current: bytes | None) -> bytes | None:
            is_free = not (current or b"").startswith(_PENDING)
            return mine if is_free and version_in(self.folder.remembering()) == base else None

        if self.record.update(claim) != mine:
            (self.staging / name).remove()
            return False
        is_written = self._write(self.folder, change, mine)
        self._close(mine, release, is_written)
        if not is_written:  # then a rival should have written it, and may have added more
            current = manifest.read(self.folder.remembering())
            if not (current and extends(current, release.manifest)):
                raise BuildError(f"{self.folder} or {control} was changed while this build published: build again")
        return True

    def finish(self) -> bool:
        """Put the pending append in its folder. False if there is none."""
        if not (found := self.record.read_if_any() or b"").startswith(_PENDING):
            return False
        try:
            base, store, manifest_text, fresh, outdated = orjson.loads(found.partition(b"\n")[2])
        except ValueError:  # the store kept only a part of it, so nobody can finish it
            self._mark_finished(found)
            return True
        release, names = Release(Manifest.model_validate_json(manifest_text), self.record.parent / store), set(fresh)
        change = Change(release, [entry for entry in release.manifest.entries if entry.file in names], outdated)
        # If `gc` or a user has removed any of its files, nobody can finish it, and its inputs are appended anew.
        sizes = {name: stat.size for name, stat in release.store.remembering().walk().items()}
        is_whole = all(sizes.get(entry.sha256) == entry.file_bytes for entry in change.fresh)
        folder = self.folder.remembering()
        self._close(found, release, is_whole and version_in(folder) == base and self._write(folder, change, found))
        return True

    def _write(self, folder: Location, change: Change, pending: bytes) -> bool:
        line = pending.partition(b"\n")[0]
        return folders.fill(folder, change, lambda: self.record.remembering().read(0, len(line)) == line)

    def _close(self, pending: bytes, release: Release, is_written: bool) -> None:
        if is_written or version_in(self.folder.remembering()) == release.name:
            self.on_published(release)
        self._mark_finished(pending)
        if self.staging.contains(release.store):
            release.store.remove()

    def _mark_finished(self, pending: bytes) -> None:
        """The name stays, so that the record never has the same content twice and an old swap cannot succeed."""
        finished = pending.partition(b"\n")[0].replace(_PENDING, _FINISHED)
        self.record.update(lambda current: finished if current == pending else None)
