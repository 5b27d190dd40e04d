"""Seeing from the listings alone that a build of very many files has nothing to do.

A finished build leaves a summary: a digest of its recipe and listings, and what it published and said. While that
digest holds, the next build would take the same snapshot, so it reads neither that nor the manifest's entries.
"""

from typing import Any

from shardwright import __version__
from shardwright.core import digests, gc_pause
from shardwright.core.frozen import frozen
from shardwright.core.storage import Location
from shardwright.engine.cache import checksummed
from shardwright.engine.inputs import store
from shardwright.engine.inputs.listings import Listings
from shardwright.engine.inputs.results import Published
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.inputs.stamps import stamps_hold
from shardwright.engine.output.base import version_in
from shardwright.engine.stage import Build

MANY_FILES = 1000
"""With fewer, taking the snapshot again costs too little to be worth a summary."""


@frozen
class _Summary:
    digest: str
    depends_on: dict[str, str]
    """The stamps of the files that only a scan finds, such as attachments."""
    version: str
    sizes: dict[str, int]
    said: list[tuple[bool, str]]
    report: Any


class Unchanged:
    def __init__(self, build: Build, listings: Listings) -> None:
        self._build, self._listings = build, listings
        self._digest = _digest(build, listings)

    def confirmed(self) -> tuple[Location, Any] | None:
        """The last build's folder and report, if nothing has changed since. Its dataset is then made the newest."""
        build, sequence_number = self._build, self._listings.sequence_number
        cache, destination = build.cache_as_seen, build.prepared.destination
        if self._digest is None or build.repair or not (name := store.newest_name(cache)[0]):
            return None
        if (stored := checksummed.read_value(cache.summaries / name)) is None:
            return None
        summary = _Summary(**stored)
        if summary.digest != self._digest or not stamps_hold(summary.depends_on):
            return None
        folder = destination.folder_of(summary.version)
        if not (cache.snapshots / name).is_file() or version_in(folder) != summary.version:
            return None
        if not summary.sizes.items() <= {(file, stat.size) for file, stat in folder.walk().items()}:
            return None
        store.make_newest(build.prepared, cache.newest, name, sequence_number)
        if not destination.confirm(summary.version, sequence_number):
            return None
        for is_warning, message in summary.said:
            (build.progress.warn if is_warning else build.progress.note)(message)
        return folder, summary.report

    def remember(self, snapshot: Snapshot, published: Published, report: Any) -> None:
        """`report` is what `confirmed` is to give back, as JSON."""
        if self._digest is None:
            return
        name, sequence_number = store.newest_name(self._build.cache_as_seen)
        if sequence_number == self._listings.sequence_number:  # or else the name is that of another build's snapshot
            depends_on = {url: stamp for each in snapshot.files for url, stamp in each.scan.depends_on.items()}
            sizes = {entry.file: entry.file_bytes for entry in published.manifest.entries}
            summary = _Summary(self._digest, depends_on, published.name, sizes, self._listings.said, report)
            checksummed.write(self._build.prepared.cache.summaries / name, summary)


@gc_pause.paused()
def _digest(build: Build, listings: Listings) -> str | None:
    """Of all that decides the snapshot, but for `Scan.depends_on`. None for a build that keeps no summary."""
    prepared, inputs = build.prepared, build.prepared.recipe.inputs
    if prepared.recipe.output.mode == "append" or any(given.in_memory for given in inputs):
        return None
    if sum(each.count for each in listings.by_input.values()) < MANY_FILES:
        return None
    own = [(inputs[number].path, each.digest()) for number, each in listings.by_input.items()]
    places = [prepared.destination.path.url, prepared.cache.root.url]
    if excluded := prepared.exclusions:  # messages name its file and its lines, which the fingerprint leaves out
        places += [excluded.place.url, digests.of_bytes(excluded.lines.tobytes())]
    return digests.of_json(__version__, prepared.fingerprint, prepared.warnings, places, own)
