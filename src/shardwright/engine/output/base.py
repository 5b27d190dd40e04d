"""What every output mode shares: the order of builds, and knowing which are running."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import orjson

from shardwright.core import digests, manifest
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.manifest import FileEntry, Manifest
from shardwright.core.storage import Location, lease, locate
from shardwright.core.storage.memory import Memory
from shardwright.engine.cache import announcing


@frozen
class Release:
    """A dataset to publish."""

    manifest: Manifest
    store: Location
    """Holds each new file under its SHA-256."""
    damaged: Callable[[Location, list[FileEntry]], list[FileEntry]] = lambda folder, entries: []
    """Which of these files, already in a folder, cannot be kept."""

    @cached_property
    def manifest_bytes(self) -> bytes:
        return self.manifest.to_bytes()

    @cached_property
    def name(self) -> str:
        return name_of(self.manifest_bytes)


def name_of(manifest_bytes: bytes) -> str:
    """A version's id."""
    return digests.sha256([manifest_bytes])[:20]


def version_in(folder: Location) -> str | None:
    """The id of the manifest in a folder, if it has one."""
    data = (folder / manifest.NAME).read_if_any()
    return None if data is None else name_of(data)


def is_version(folder: Location) -> bool:
    return folder.parent.name == "versions" and bool(re.fullmatch("[0-9a-f]{20}", folder.name))


@frozen
class Destination(ABC):
    path: Location

    @cached_property
    def memory(self) -> Memory:
        return Memory()

    @property
    def seen(self) -> Location:
        """The output, with the store's earlier answers reused. Those suffice for checks, and to start a swap."""
        return self.path.remembering(self.memory)

    @property
    def _seen_control(self) -> Location:
        return self.control.remembering(self.memory)

    @property
    @abstractmethod
    def control(self) -> Location:
        """Where builds of this output coordinate. The cache is there too, unless `run.work` moves it."""

    @property
    @abstractmethod
    def own_places(self) -> list[Location]:
        """What must never be taken for an input."""

    @abstractmethod
    def folder_of(self, name: str) -> Location:
        """Where the dataset with this version id is, if it is anywhere."""

    @abstractmethod
    def check_ours(self, warn: Callable[[str], None] = lambda _: None) -> None:
        """Before anything is written, refuse an output that holds something else, and warn of what will be lost."""

    @abstractmethod
    def publish(self, release: Release, sequence_number: int) -> Location:
        """Put the release in its folder, which is returned, and make it the newest unless a later one is."""

    @abstractmethod
    def confirm(self, name: str, sequence_number: int) -> bool:
        """Make a dataset that was whole in its folder the newest, unless a later one is. False if it has gone."""

    def published(self, as_seen: bool = False) -> tuple[Location, Manifest] | None:
        """The newest dataset, if it can be read."""
        try:
            return manifest.find(self.seen if as_seen else self.path)
        except DataError:
            return None

    def other_shards(self) -> list[str]:
        """Another tool's shards, which a first append leaves where they are and adds to."""
        return []

    def check_cache(self, work: Location) -> None:
        if work != self.control and any(place.contains(work) or work.contains(place) for place in self.own_places):
            raise RecipeError(f"run.work: {work} overlaps the output {self.path}: give the cache a folder of its own")

    def next_sequence_number(self, cache: Location) -> int:
        """A number above those of all builds that listed their inputs earlier. Notes the cache, for `gc`."""
        mine = 0

        def advance(head: dict[str, Any]) -> dict[str, Any]:
            nonlocal mine
            mine = head["issued"] + 1
            return head | {"issued": mine, "cache": [self.path.url, cache.url]}

        self._update_head(advance)
        return mine

    def last_cache(self) -> Location:
        """The cache of the last build, unless the output has been moved or copied since."""
        built_at, cache = self._head()["cache"] or ("", "")
        return locate(cache) if built_at == self.path.url else self.control

    def last_sequence_number(self) -> int:
        return self._head()["issued"]

    def _head(self, as_seen: bool = False) -> dict[str, Any]:
        return _parse_head(((self._seen_control if as_seen else self.control) / "head").read_if_any())

    def is_building(self) -> bool:
        return announcing.is_building(self.control)

    def turn(self, snapshot_id: str, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[None]:
        """The lease of the process that builds this snapshot."""
        return lease.hold(self._seen_control / "leases" / snapshot_id, on_wait)

    def leftovers(self) -> list[Location]:
        """What builds that are over may have left. Only for `gc`, which holds its own lease."""
        leases = [self.control / "leases" / name for name in (self.control / "leases").children() if name != "gc"]
        return [self.control / "staging", self.control / "running", *leases]

    def versions(self) -> list[Location]:
        """The folders of all versions, whole or not, in the order in which they were last `latest`, newest first."""
        return []

    def _claim(self, sequence_number: int) -> bool:
        """Take the right to publish, unless a later snapshot has had it."""
        return self._newest_claim(sequence_number, None)[0] == sequence_number

    def _newest_claim(self, sequence_number: int, version: str | None) -> tuple[int, str | None]:
        """Like `_claim`, for this version. Returns the number and the version of whoever has the right then."""
        mine = {"published": sequence_number, "version": version}
        head = self._update_head(lambda head: head | mine if head["published"] <= sequence_number else head)
        return head["published"], head["version"]

    def _has_claim(self, sequence_number: int) -> bool:
        return self._head()["published"] <= sequence_number

    def _update_head(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        head = self._seen_control / "head"
        return _parse_head(head.update(lambda data: orjson.dumps(change(_parse_head(data)))))


def _parse_head(data: bytes | None) -> dict[str, Any]:
    try:
        head = orjson.loads(data or b"")
        published = int(head["published"])
        issued = max(int(head["issued"]), published)
        return {"issued": issued, "published": published, "version": head.get("version"), "cache": head["cache"]}
    except (ValueError, KeyError, TypeError):
        return {"issued": 0, "published": 0, "version": None, "cache": None}
