"""Modes `replace` and `append`: the files directly in the output folder."""

from dataclasses import dataclass

from shardwright.core import manifest
from shardwright.core.errors import BuildError, DataError, RecipeError
from shardwright.core.manifest import Manifest
from shardwright.core.progress import listed
from shardwright.core.storage import Location, lease
from shardwright.engine.cache import checksummed
from shardwright.engine.output import folders
from shardwright.engine.output.base import Destination, Release, is_version, name_of


@dataclass(frozen=True)
class InPlace(Destination):
    append: bool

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

    def check_ours(self) -> None:
        if self.path.is_file():
            raise RecipeError(f"output.path: {self.path} is a file")
        if is_version(self.path) or (self.path.name == "latest" and (self.path.parent / "versions").children()):
            raise RecipeError(f"output.path: {self.path} is a version, and versions never change: choose another path")
        if self._current() is not None or not (names := self.path.children()):
            return
        if {".work", "versions"} <= set(names):
            raise RecipeError(
                f"{self.path} was built in mode `versions`: keep that mode, or choose another output path"
            )
        if self.append and (spare := self.control / manifest.NAME).is_file():
            raise DataError(f"{self.path} has lost its {manifest.NAME}: copy {spare} there, and build again")
        # With no manifest, it is ours only if all it holds is what one of our builds set out to write.
        if (journal := self._journal()) and set(self.path.walk()) <= journal:
            return
        raise RecipeError(
            f"{self.path} holds files that Shardwright did not write there ({listed(names, 3)}), so it is left "
            "alone: choose another output path, or empty it yourself"
        )

    def publish(self, release: Release, sequence_number: int) -> Location:
        with lease.hold(self.lease("publish")):
            self.check_ours()
            current, present = self._current(), release.is_in(self.path)
            if self.append and current and not _extends(release.manifest, current):
                raise BuildError(f"another build has appended to {self.path} in the meantime: build again")
            if not self._claim(sequence_number) and not (present or self.append):
                raise BuildError(f"a newer build has published to {self.path}, so this older one was not published")
            entries = release.manifest.entries
            kept = set(map(_identity, current.entries)) if current and (present or self.append) else set()
            damaged = release.damaged(self.path, [entry for entry in entries if _identity(entry) in kept])
            fresh = [*damaged, *(entry for entry in entries if _identity(entry) not in kept)]
            if fresh or not present:
                self._write(release, fresh, current, withdraw=not (present or self.append))
        return self.path

    def confirm(self, name: str, sequence_number: int) -> bool:
        with lease.hold(self.lease("publish")):
            place = self.path / manifest.NAME
            if not (place.is_file() and name_of(place.read()) == name):
                return False
            self._claim(sequence_number)
            return True

    def _write(
        self, release: Release, fresh: list[manifest.FileEntry], current: Manifest | None, withdraw: bool
    ) -> None:
        names = {manifest.NAME, *(entry.file for entry in release.manifest.entries)}
        earlier = self._journal() | {entry.file for entry in (current.entries if current else [])}
        if theirs := sorted(self.path.walk().keys() & names - earlier - {manifest.NAME}):
            raise BuildError(f"{self.path} holds {listed(theirs)}, which Shardwright did not write: move it away")
        checksummed.write(self.control / "journal", sorted(names | earlier))
        outdated = sorted(earlier - names)
        if self.path.is_local:
            folders.swap_in(self.path, release, fresh, outdated, self.control / "staging", read_only=False)
        else:
            # No reader may find an index beside chunks that are half old and half new.
            if withdraw:
                for name in [manifest.NAME, *(entry.file for entry in (current.files if current else []))]:
                    (self.path / name).remove()
            folders.upload(self.path, release, fresh, outdated)
        checksummed.write(self.control / "journal", sorted(names))
        # An append's manifest is the only record of what went before, so it cannot be built again.
        (self.control / manifest.NAME).write(release.manifest_bytes)

    def _journal(self) -> set[str]:
        return set(checksummed.read_value(self.control / "journal") or [])

    def _current(self) -> Manifest | None:
        try:
            return manifest.read(self.path)
        except DataError as error:
            if isinstance(error, manifest.NewerFormat):
                raise
            if self.append:
                raise DataError(f"{error}; the last build left a copy at {self.control / manifest.NAME}") from None
            return None


def _identity(entry: manifest.FileEntry) -> tuple[str, str]:
    return entry.file, entry.sha256


def _extends(new: Manifest, old: Manifest) -> bool:
    return new.inputs[: len(old.inputs)] == old.inputs and new.chunks[: len(old.chunks)] == old.chunks
