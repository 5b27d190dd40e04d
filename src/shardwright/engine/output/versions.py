"""Mode `versions`: a read-only folder for each version, and `latest`."""

import os

import orjson

from shardwright.core import manifest
from shardwright.core.errors import RecipeError
from shardwright.core.storage import Location, lease
from shardwright.core.storage.local import sync
from shardwright.engine.output import folders
from shardwright.engine.output.base import Destination, Release, is_version


class Versions(Destination):
    @property
    def control(self) -> Location:
        return self.path / ".work"

    @property
    def own_places(self) -> list[Location]:
        return [self.path / "versions", self.path / "latest", self.control]

    def folder_of(self, name: str) -> Location:
        return self.path / "versions" / name

    def versions(self) -> list[Location]:
        return list(filter(is_version, map(self.folder_of, (self.path / "versions").children())))

    def check_ours(self) -> None:
        if self.path.is_file():
            raise RecipeError(f"output.path: {self.path} is a file")
        if manifest.read(self.path):
            raise RecipeError(f"{self.path} holds a dataset directly: use mode `replace` or `append`, or another path")
        latest = self.path / "latest"
        if latest.is_local and os.path.exists(latest.url) and not os.path.islink(latest.url):
            raise RecipeError(f"{latest} should be a symbolic link: remove it, or choose another output path")

    def publish(self, release: Release, sequence_number: int) -> Location:
        folder = self.folder_of(release.name)
        entries = release.manifest.entries
        present = release.is_in(folder)
        fresh = release.damaged(folder, entries) if present else entries
        if fresh and folder.is_local:
            folders.swap_in(folder, release, fresh, [], self.control / "staging", read_only=True)
        elif fresh:
            folders.upload(folder, release, fresh)
        self.confirm(release.name, sequence_number)
        return folder

    def confirm(self, name: str, sequence_number: int) -> bool:
        latest = self.path / "latest"
        if latest.is_local:
            with lease.hold(self.lease("publish")), (self.control / "latest").scratch() as link:
                if self._claim(sequence_number):
                    os.symlink(f"versions/{name}", link)
                    os.replace(link, latest.url)
                    sync(self.path.url)
        else:
            # With the number in it, a later build always changes the pointer, so an earlier one's swap fails.
            pointer = orjson.dumps({"version": name, "ticket": sequence_number})
            latest.update(lambda _: pointer if self._claim(sequence_number) else None)
        return True
