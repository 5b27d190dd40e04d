"""Mode `versions`: a read-only folder for each version, and `latest`."""

import os
from collections.abc import Callable
from typing import Any

import orjson

from shardwright.core import manifest
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.storage import Location, locks
from shardwright.core.storage.local import sync
from shardwright.engine.output import folders, swapping
from shardwright.engine.output.base import Destination, Release, is_version, version_in


class Versions(Destination):
    @property
    def control(self) -> Location:
        return self.path / ".work"

    @property
    def own_places(self) -> list[Location]:
        return [self.path / "versions", self._latest, self._order, self.control]

    @property
    def _latest(self) -> Location:
        return self.seen / "latest"

    @property
    def _order(self) -> Location:
        """The ids of the versions that have been `latest`, newest first. It outlives the cache."""
        return self.seen / ".latest-history"

    def folder_of(self, name: str) -> Location:
        return self.path / "versions" / name

    def versions(self) -> list[Location]:
        return self._ranked(self._order.read_if_any())

    def _ranked(self, order: bytes | None) -> list[Location]:
        places = {name: place for place, name in enumerate((order or b"").decode(errors="replace").split())}
        latest = self._latest_name()  # a user may have moved it back by hand

        def rank(folder: Location) -> tuple[bool, int, float]:
            if folder.name in places:
                return folder.name != latest, places[folder.name], 0
            # It was never `latest`, or the first release built it. That kept no order, so its age has to do.
            return folder.name != latest, len(places), -_written(folder / manifest.NAME)

        return sorted(filter(is_version, map(self.folder_of, (self.path / "versions").children())), key=rank)

    def _latest_name(self) -> str | None:
        """None unless `latest` names one of this output's versions, which may be gone."""
        try:
            target = self._latest.real() if self.path.is_local else manifest.resolve(self._latest)
        except DataError:
            return None
        is_ours = is_version(self.folder_of(target.name)) and target == self.folder_of(target.name).real()
        return target.name if is_ours else None

    def check_ours(self, warn: Callable[[str], None] = lambda _: None) -> None:
        if not self.seen.children() and self.seen.is_file():
            raise RecipeError(f"output.path: {self.path} is a file")
        if manifest.read(self.seen):
            raise RecipeError(f"{self.path} holds a dataset directly: use mode `replace` or `append`, or another path")
        self._check_latest()

    def _check_latest(self) -> None:
        latest = self._latest
        if latest.is_local:
            is_users = os.path.lexists(latest.url) and not self._latest_name()
        else:  # beside versions, it is our pointer and damaged
            is_users = latest.is_file() and not self._latest_name() and not self.versions()
        if is_users:
            raise RecipeError(
                f"{latest} is not Shardwright's symbolic link or pointer to a version, so it is left alone: "
                "remove it, or choose another output path"
            )

    def publish(self, release: Release, sequence_number: int) -> Location:
        folder = self.folder_of(release.name)
        entries = release.manifest.entries
        present = version_in(self.seen / "versions" / release.name) == release.name
        change = folders.Change(release, release.damaged(folder, entries) if present else entries)
        if change.fresh and folder.is_local:
            new = swapping.NewFolder(folder, change, self.control / "staging")
            with new.prepared():
                new.swap_in_read_only()
        elif change.fresh:
            folders.fill(folder, change)
        self.confirm(release.name, sequence_number)
        return folder

    def confirm(self, name: str, sequence_number: int) -> bool:
        if self._latest.is_local:
            with locks.exclusive((self.control / ".latest.lock").url), (self.control / "latest").scratch() as link:
                self._check_latest()
                if newest := self._newest(name, sequence_number):
                    os.symlink(f"versions/{newest['version']}", link)
                    os.replace(link, self._latest.url)
                    sync(self.path.url)
        else:
            # With the number in it, a later build always changes the pointer, so an earlier one's swap fails.
            self._latest.update(lambda _: orjson.dumps(to) if (to := self._newest(name, sequence_number)) else None)
        return True

    def _newest(self, name: str, sequence_number: int) -> dict[str, Any] | None:
        """What `latest` is to point to. A later build may have died between its claim and moving `latest`."""
        number, newest = self._newest_claim(sequence_number, name)
        if newest is None or (newest != name and version_in(self.folder_of(newest)) != newest):
            return None
        if self._latest_name() != newest or not self._order.is_file():
            self._order.update(lambda order: self._with_first(newest, order))
        return {"version": newest, "ticket": number}

    def _with_first(self, name: str, order: bytes | None) -> bytes:
        earlier = self._ranked(order) if order or self._latest_name() else []
        names = dict.fromkeys([name, *(folder.name for folder in earlier)])
        return "".join(f"{each}\n" for each in names).encode()


def _written(place: Location) -> float:
    """On a disk `Stat.modified` is the change time, which `chmod` moves."""
    if (stat := place.stat()) is None:
        return 0
    return os.path.getmtime(place.url) if place.is_local else stat.modified
