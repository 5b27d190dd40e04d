"""Noticing that the values by which records are split have changed, as after an edit of a cleaning step.

No recipe tells what a step does to a field, so each build leaves some records' hashes for the next to compare.
"""

from collections.abc import Iterator
from heapq import nsmallest
from itertools import groupby

from shardwright.core.progress import counted
from shardwright.engine.cache import checksummed
from shardwright.engine.cache.ledger import Ledger
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.stage import Build

_PIECES = 4
"""Of each input."""
_RECORDS = 1000
"""Of each piece."""


def about_changes(build: Build, snapshot: Snapshot) -> Iterator[str]:
    prepared = build.prepared
    if "splits" not in prepared.chains[0].key_fields or prepared.recipe.output.mode == "append":
        return
    (by,), place = prepared.chains[0].key_fields["splits"], prepared.cache.split_keys
    now, before = dict(_sample(build, snapshot, by)), checksummed.read_value(place) or {}
    checksummed.write(place, now)
    present, compared = set(now.values()), before.keys() & now.keys()
    changed = sum(before[record] not in present for record in compared)
    # Where a step gives new ids, the same id may now be another record's. Only a change of all values shows then.
    ids_hold = not any(step.operation.renumbers for chain in prepared.chains for step in chain.steps)
    if changed and (ids_hold or present.isdisjoint(before.values())):
        yield (
            f"records may move between splits in this build: `by` finds another value or type in {by!r} for "
            f"{changed:,} of {counted(len(compared), 'sampled record')}. To avoid it, split by a field that no step "
            "or `schema` changes"
        )


def _sample(build: Build, snapshot: Snapshot, by: str) -> Iterator[tuple[str, int]]:
    """Half of each hash, under a name that the record keeps as long as its file is unchanged."""
    for _, pieces in groupby(snapshot.pieces, lambda piece: piece.input):
        # The files' digests are as good as random, and few new files come before the lowest.
        for piece in nsmallest(_PIECES, pieces, lambda each: snapshot.files[snapshot.files_of(each)[0]].scan.digest):
            ledger = Ledger.load(build.prepared.cache, piece.key)
            if ledger and ledger.columns:
                places, ids, hashes = (ledger.columns[name][:_RECORDS] for name in ("file", "id", f"key:{by}"))
                files = ledger.files_among(snapshot.files_of(piece))[places]
                for file, id, half in zip(files.tolist(), ids.tolist(), hashes[:, 0].tolist(), strict=True):
                    yield f"{by} {snapshot.files[file].scan.digest[:8]} {id}", half
