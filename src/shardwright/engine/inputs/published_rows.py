"""Mode `append`: which published records the list of `exclude` has yet to take back."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from shardwright.core import origins
from shardwright.core.errors import DataError
from shardwright.core.manifest import Manifest
from shardwright.core.progress import listed
from shardwright.core.records import arrays
from shardwright.core.records.offsets import Numbers
from shardwright.core.storage import Location
from shardwright.engine.chain import READ
from shardwright.engine.exclusions import EXCLUDED, TAKEN_BACK
from shardwright.engine.inputs.snapshot import Matches, ScannedFile, Snapshot
from shardwright.engine.prepared import PreparedRecipe


def unchecked(prepared: PreparedRecipe, snapshot: Snapshot) -> dict[int, list[str]]:
    """The appends, by number, to which this list has not been applied. Each comes with the inputs that are absent."""
    if not (snapshot.base and prepared.exclusions):
        return {}
    present = {each.identity for each in snapshot.files}
    return {
        number: [
            "data in memory" if entry.size is None else entry.file
            for entry in added.inputs
            if not (entry.is_empty or entry.identity in present)
        ]
        for number, (added, applied) in enumerate(zip(snapshot.base.appends(), snapshot.base.lists, strict=True))
        if applied != prepared.exclusions.describe()
    }


def about_unchecked(prepared: PreparedRecipe, snapshot: Snapshot) -> Iterator[str]:
    if absent := [name for names in unchecked(prepared, snapshot).values() for name in names]:
        yield (
            f"`exclude` takes nothing back from the appends of {listed(list(dict.fromkeys(absent)))}, which this "
            "recipe does not read: build once with those inputs, their start_index and this list"
        )


def newly_listed(folder: Location, snapshot: Snapshot, appends: Collection[int]) -> dict[int, Numbers]:
    """The rows of these appends that are listed and not yet gone, by their file's place in the manifest."""
    assert snapshot.base is not None
    rows = {each.identity: each.excluded for each in snapshot.files}
    owners = [number for number, added in enumerate(snapshot.base.appends()) for _ in added.inputs]
    found = {
        place: own
        for place, (entry, owner) in enumerate(zip(snapshot.base.inputs, owners, strict=True))
        if owner in appends and (own := rows.get(entry.identity))
    }
    gone = _dropped_rows(folder, snapshot.base, found, [EXCLUDED, TAKEN_BACK])
    return {place: new for place, own in found.items() if len(new := np.setdiff1d(own, gone[place]).astype(np.int64))}


def as_appended(folder: Location, snapshot: Snapshot) -> list[ScannedFile]:
    """The snapshot's files with the rows that were excluded when each was appended, so that a replay is exact."""
    base = snapshot.base
    assert base is not None
    if not any(base.lists):
        return [replace(each, matches=None) for each in snapshot.files]
    if base.recipe["output"].get("origins"):
        with suppress(DataError):  # the replay is what mends them
            gone = _dropped_rows(folder, base, range(len(base.inputs)), [EXCLUDED])
            rows = {entry.identity: sorted(gone[place]) for place, entry in enumerate(base.inputs)}
            return [replace(each, matches=Matches("", [], rows.get(each.identity, []))) for each in snapshot.files]
    return snapshot.files


def _dropped_rows(folder: Location, base: Manifest, files: Collection[int], reasons: list[str]) -> dict[int, list[int]]:
    import pyarrow.compute as pc  # slow to import, and most builds never come here

    found: dict[int, list[int]] = defaultdict(list)
    for covered, entry in origins.drops_entries(base):
        if any(file in files for file in covered):
            table = origins.read_table(folder, entry)
            is_read = pc.is_in(table["step"], arrays.from_texts([READ]))
            own = table.filter(pc.and_(is_read, pc.is_in(table["reason"], arrays.from_texts(reasons))))
            for file, row in zip(own["file"].to_pylist(), own["row"].to_pylist(), strict=True):
                found[file].append(row)
    return found
