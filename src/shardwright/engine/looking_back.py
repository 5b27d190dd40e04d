"""Showing a dataset's records as its inputs hold them. Only the cache knows where those are."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardwright import sources
from shardwright.core import manifest as manifests
from shardwright.core.errors import ShardwrightError
from shardwright.core.manifest import Manifest
from shardwright.core.records import values
from shardwright.core.storage import Location
from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.inputs import store
from shardwright.engine.inputs.dividing import keyed_parts
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.inputs.stamps import failing_if_changed
from shardwright.engine.output import destination_of
from shardwright.engine.output.base import is_version, name_of
from shardwright.sources.base import BadRecord, row_count

_MOST_PASSED_OVER = 200_000
"""A compressed file is read from its start, which is not worth it for a look at a record far into it."""


class LastBuild:
    """What the cache still knows of a dataset. On a copy, that is nothing."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.files: list[ScannedFile] = []
        """Those of the dataset's input files that were last seen unchanged."""
        self.examples: list[dict[str, Any]] = []
        """See `Plan.examples`."""
        path = folder.parent.parent if is_version(folder) else folder
        if not path.is_writable:  # nothing was built there
            return
        with suppress(ShardwrightError, OSError):
            cache = Cache(destination_of(path, manifest.recipe["output"].get("mode", "versions")).last_cache())
            version, wanted = name_of((folder / manifests.NAME).read()), {each.identity for each in manifest.inputs}
            for stored in filter(None, (store.read(cache, pointer) for pointer in store.newest_pointers(cache))):
                made_it = checksummed.read_value(cache.results / stored.id) == version
                if made_it or stored.output == path.url:
                    self.files = [each for each in stored.files if each.identity in wanted]
                if made_it:
                    self.examples = checksummed.read_value(cache.examples / stored.id) or []


def raw_records(files: Sequence[ScannedFile], origins: Iterable[Mapping[str, Any]]) -> dict[tuple[int, str, int], Any]:
    """By `input`, `file` and `row`, the records of these origins that can still be read as they were."""
    rows = defaultdict(set)
    for origin in origins:
        rows[origin["input"], origin["file"]].add(origin["row"] - 1)
    found: dict[tuple[int, str, int], Any] = {}
    for each in files:
        # Dagster would keep an excluded record's text in its own database, where `gc` does not reach.
        if own := rows.get((each.input, each.name), set()).difference(each.excluded):
            with suppress(ShardwrightError, OSError):  # the file has changed or gone
                found |= {(each.input, each.name, row + 1): record for row, record in _read(each, own)}
    return found


def _read(scanned: ScannedFile, rows: set[int]) -> Iterator[tuple[int, Any]]:
    if scanned.file is None:
        return
    with failing_if_changed(scanned.file, scanned.scan.digest, scanned.scan.depends_on) as file:
        for part in keyed_parts("", [(0, scanned)]):
            start = part.first_row
            wanted = {row for row in rows if start <= row < start + (part.rows or _MOST_PASSED_OVER)}
            for block in sources.read(file, scanned.scan.parts[part.number]) if wanted else ():
                stop = start + row_count(block)
                for row in wanted:
                    if start <= row < stop and not isinstance(block, BadRecord):
                        one = block[row - start : row - start + 1]
                        yield row, (one if isinstance(one, list) else values.to_records(one))[0]
                if (start := stop) > max(wanted):
                    break
