"""Modes `replace` and `append`: the files directly in the output folder."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from shardwright.core import manifest
from shardwright.core.errors import AccessDenied, BuildError, DataError, RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.manifest import Manifest
from shardwright.core.progress import counted, listed
from shardwright.core.storage import Location, locks
from shardwright.core.storage.local import SCRATCH_PREFIX
from shardwright.engine.cache import checksummed
from shardwright.engine.output import folders, swapping
from shardwright.engine.output.base import Destination, Release, is_version, version_in
from shardwright.engine.output.folders import Change
from shardwright.engine.output.pending import PendingAppend, extends
from shardwright.formats import Format

_SCRATCH = re.compile(rf"{re.escape(SCRATCH_PREFIX)}[0-9a-f]{{16}}")
_LOCK = ".shardwright-lock"
_PUBLISH = "publish"


@frozen
class InPlace(Destination):
    append: bool
    writer: Format | None = None
    """Knows what another tool's files in its format are, and whether the recipe may add to them or replace them."""

    @property
    def control(self) -> Location:
        if self.path.parent.url.endswith(":/"):
            raise RecipeError(f"output.path: the cache goes beside {self.path}, so name a folder in the bucket")
        return self.path.with_name(f"{self.path.name}.work")

    @property
    def own_places(self) -> list[Location]:
        return [self.path, self.control]

    def folder_of(self, name: str) -> Location:
        return self.path

    def leftovers(self) -> list[Location]:
        return [*super().leftovers(), *(self.path / name for name in self.path.children() if _SCRATCH.fullmatch(name))]

    def check_ours(self, warn: Callable[[str], None] = lambda _: None) -> None:
        if not self.seen.children() and self.seen.is_file():
            raise RecipeError(f"output.path: {self.path} is a file")
        if is_version(self.path) or (self.path.name == "latest" and (self.path.parent / "versions").children()):
            raise RecipeError(f"output.path: {self.path} is a version, and versions never change: choose another path")
        self._check_control()
        names = [name for name in self.seen.children() if not _is_no_data(name)]
        if (current := self._current(self.seen, with_inputs=self.append)) and current.history and not self.append:
            warn(
                f"mode `replace` overwrites the {counted(current.rows, 'row')} that "
                f"{counted(len(current.history), 'append')} put in {self.path}: to add to them, use mode `append`"
            )
        if current or not names:
            return
        if {".work", "versions"} <= set(names):
            raise RecipeError(
                f"{self.path} was built in mode `versions`: keep that mode, or choose another output path"
            )
        if self.append and manifest.read(self.control):
            spare = self.control / manifest.NAME
            raise DataError(f"{self.path} has lost its {manifest.NAME}: copy {spare} there, and build again")
        # With no manifest, it is ours only if all it holds is what one of our builds set out to write.
        if (journal := self._journal()) and set(self.path.walk(_is_no_data)) <= journal:
            return
        if theirs := self.other_shards():
            warn(
                f"{self.path} holds {counted(len(theirs), 'shard')} of another tool's ({listed(theirs, 3)}). They are "
                "kept, but the manifest will not list them and no index is written: read the folder with a glob"
            )
            return
        advice = "choose another output path, or empty it yourself"
        if writer := self.writer:
            is_replaceable = any(writer.replaceable(self.path))
            # With a journal, one of our builds may have broken off after it had removed that dataset's indexes.
            if writer.output.overwrite and (is_replaceable or journal):
                return
            if is_replaceable:
                advice += ". To replace that dataset, use mode `replace` and `overwrite: true`"
            elif writer.loose_shards(names):
                advice += ". To add to its shards, use mode `append` and a start_index past them"
        raise RecipeError(
            f"{self.path} holds files that Shardwright did not write there ({listed(names, 3)}), so it is left "
            f"alone: {advice}"
        )

    def other_shards(self) -> list[str]:
        if not (self.append and self.writer and self.writer.output.start_index):
            return []
        return self.writer.loose_shards(self.path.walk(_is_no_data).keys() - self._journal())

    def _check_control(self) -> None:
        try:
            if self.seen.children() and self._head(as_seen=True)["issued"]:  # builds have been here before
                return
            names = set(self._seen_control.children())
        except AccessDenied as error:
            hint = (
                f"builds of {self.path} keep their own files beside it: name a folder inside it, or use mode `versions`"
            )
            raise RecipeError(*error.lines, hint) from None
        taken = sorted(names & {"head", "journal", "staging", manifest.NAME})
        if taken and not (names & {"leases", "running", "snapshots"} or self.last_sequence_number()):
            raise RecipeError(
                f"builds of {self.path} keep their own files in {self.control}, which already holds "
                f"{listed(taken)}: move that folder away, or choose another output path"
            )

    def next_sequence_number(self, cache: Location) -> int:
        number = super().next_sequence_number(cache)
        # Before this build looks at what it has to add. An earlier one may have appended since its first look.
        self._finish_pending(afresh=number > 1)
        return number

    def turn(self, snapshot_id: str, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[None]:
        """Each append builds on the one before it, so its whole turn is under the lease for publishing."""
        return super().turn(_PUBLISH if self.append else snapshot_id, on_wait)

    def _publishing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.append else self.turn(_PUBLISH)

    def publish(self, release: Release, sequence_number: int) -> Location:
        with self._publishing():
            while not self._publish_unless_overtaken(release, sequence_number):
                pass
        return self.path

    def confirm(self, name: str, sequence_number: int) -> bool:
        with self._publishing():
            return self._confirm(name, sequence_number)

    def _confirm(self, name: str, sequence_number: int) -> bool:
        with self._locked():
            self._forget_output()
            if version_in(self.seen) != name:
                return False
            self._claim(sequence_number)
            return True

    def _publish_unless_overtaken(self, release: Release, sequence_number: int) -> bool:
        """False if another build published while this one got ready, which the lease usually prevents."""
        # A store has no lock to keep the folder as it is seen, so older builds are stopped before the look.
        claimed_early = not self.path.is_local and self._claim(sequence_number)
        self._forget_output()
        self._finish_pending(afresh=bool(self.seen.children()))  # files here may be from an unfinished append
        base = version_in(self.seen)
        self.check_ours()
        current, present = self._current(self.seen), base == release.name
        if self.append and current and not extends(release.manifest, current):
            raise BuildError(f"another build has appended to {self.path} in the meantime: build again")
        entries = release.manifest.entries
        kept = set(map(_identity, current.entries)) if current and (present or self.append) else set()
        damaged = release.damaged(self.path, [entry for entry in entries if _identity(entry) in kept])
        fresh = [*damaged, *(entry for entry in entries if _identity(entry) not in kept)]
        if present and not fresh:
            return self._confirm(release.name, sequence_number)

        there = self.seen.walk(_is_no_data).keys()
        names = {manifest.NAME, *(entry.file for entry in entries)}
        journal = self._journal() if there else set()
        earlier = {manifest.NAME, *journal, *(entry.file for entry in (current.entries if current else []))}
        indexes = [manifest.NAME, *(entry.file for entry in (current.files if current else []))]
        if self.writer and self.writer.output.overwrite and not current:
            their_indexes, their_shards = self.writer.replaceable(self.path)
            earlier |= {*their_indexes, *their_shards}
            indexes += their_indexes
        withdrawn = indexes if there and not (present or self.append) else []
        change = Change(release, fresh, sorted(there & earlier - names), withdrawn)

        def begin() -> bool:
            # In these two cases the claim has not kept other builds out since the look.
            if (self.path.is_local or present) and version_in(self.path) != base:
                return False
            has_claim = self._claim(sequence_number) if self.path.is_local else claimed_early
            if not (has_claim or present or self.append):
                raise self._outranked()
            new = names - earlier
            taken = filter(lambda name: os.path.lexists((self.path / name).url), new) if self.path.is_local else there
            if (unknown := new.intersection(taken)) and (theirs := sorted(unknown - self._journal())):
                advice = "move it away" + (", or set a later output.start_index" if self.append else "")
                raise BuildError(f"{self.path} holds {listed(theirs)}, which Shardwright did not write: {advice}")
            checksummed.write(self._seen_control / "journal", sorted(names | earlier))
            return True

        if self.path.is_local:
            return self._write_to_disk(change, begin)
        if not begin():
            return False
        if self.append:
            return self._pending.add(change, base)
        is_written = folders.fill(self.seen, change, lambda: present or self._has_claim(sequence_number))
        if not is_written and version_in(self.path) != release.name:
            raise self._outranked()
        self._note_published(release)
        return True

    def _write_to_disk(self, change: Change, begin: Callable[[], bool]) -> bool:
        """The slow part comes first, so the lock covers little more than renames."""
        if swapping.can_swap(self.path, self._staging):
            new = swapping.NewFolder(self.path, change, self._staging)
            with new.prepared(), self._locked():
                if began := begin():
                    new.swap_in()
                    self._note_published(change.release)
                return began
        copies = self.path / f"{SCRATCH_PREFIX}{os.urandom(8).hex()}"
        try:
            change = folders.stage(change, copies)
            # Containers that mount the same output each have a control folder of their own.
            with self._locked(), locks.exclusive((self.path / _LOCK).url):
                if began := begin():
                    folders.fill(self.path, change)
                    swapping.remove_emptied(self.path, set(change.outdated))
                    self._note_published(change.release)
                return began
        finally:
            copies.remove()

    def _finish_pending(self, afresh: bool) -> None:
        """Finish a pending append. Only `afresh` asks the store again: our commit would fail on one we missed."""
        if self.append and not self.path.is_local:
            if afresh:
                self.memory.forget(str(self._pending.record))
            if self._pending.finish() or afresh:
                self._forget_output()

    def _forget_output(self) -> None:
        self.memory.forget(f"{self.path}/")

    def _note_published(self, release: Release) -> None:
        names = {manifest.NAME, *(entry.file for entry in release.manifest.entries)}
        if checksummed.read_value(journal := self._seen_control / "journal") != sorted(names):
            checksummed.write(journal, sorted(names))
        # An append's manifest is the only record of what went before, so it cannot be built again.
        spare = self._seen_control / manifest.NAME
        if not spare.is_file() or spare.read(0, len(manifest.OPENING)) == manifest.OPENING:
            spare.write(release.manifest_bytes)

    def _outranked(self) -> BuildError:
        return BuildError(f"a newer build has published to {self.path}, so this older one was not published")

    def _locked(self) -> AbstractContextManager[None]:
        return locks.exclusive((self.control / _LOCK).url) if self.path.is_local else nullcontext()

    @property
    def _staging(self) -> Location:
        return self.control / "staging"

    @property
    def _pending(self) -> PendingAppend:
        return PendingAppend(self.seen, self._seen_control / "append", self._staging, self._note_published)

    def _journal(self) -> set[str]:
        return set(checksummed.read_value(self.control / "journal") or [])

    def _current(self, folder: Location, with_inputs: bool = True) -> Manifest | None:
        try:
            return manifest.read(folder, with_inputs)
        except DataError as error:
            if isinstance(error, manifest.NewerFormat):
                raise
            if self.append:
                raise DataError(f"{error}; the last build left a copy at {self.control / manifest.NAME}") from None
            return None


def _is_no_data(path: str) -> bool:
    """What a new volume holds, and what a build puts in a mount point while it publishes."""
    name = path.rpartition("/")[2]
    return path == "lost+found" or name.startswith(_LOCK) or bool(_SCRATCH.fullmatch(name))


def _identity(entry: manifest.FileEntry) -> tuple[str, str]:
    return entry.file, entry.sha256
