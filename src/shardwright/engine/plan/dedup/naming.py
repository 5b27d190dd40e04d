"""For `output.origins`: the file and row of the record that stayed in each duplicate's place."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import Numbers
from shardwright.engine.cache import Cache
from shardwright.engine.partitions import Workspace, sorting
from shardwright.engine.partitions.rows import (
    Joined,
    Loadable,
    Mapped,
    Partition,
    Rows,
    TaskStore,
    columns_of,
    rows_of,
)
from shardwright.engine.plan.dedup.earlier import EarlierRows
from shardwright.engine.plan.ledgers import Ledgers, Stretch, first_addresses

KEPT = np.dtype([("kept_file", "<i8"), ("kept_row", "<i8"), ("kept_span", "<i8")])
"""A record's place. The file is one of the manifest's `inputs`, or -1 in an append that was made without origins."""
_LABEL = "origins"


@frozen
class _Places:
    stretch: Stretch
    in_manifest: Numbers

    @property
    def rows(self) -> int:
        return self.stretch.rows

    def load(self, cache: Cache) -> Rows:
        address, file, row, span = self.stretch.columns(cache, "file", "row", "span").values()
        place = zip(KEPT.names or (), (self.in_manifest[file], row, span), strict=True)
        return rows_of(address=address, **{name: each.astype("<i8") for name, each in place})


def named_duplicates(
    space: Workspace, ledgers: Ledgers, stretches: Sequence[Stretch], earlier: Sequence[EarlierRows], first_address: int
) -> list[Partition]:
    """Each duplicate's `address` and `rule`, with the `KEPT` fields. `earlier` has those for published addresses."""
    if not stretches:
        return []
    links = [Mapped(own, partial(_with_rule, n)) for each in stretches for n, own in enumerate(each.removed)]
    parts = [part for each in earlier for part in each.divided(space.partition_rows)]
    tables: list[Loadable] = [*parts, *(_Places(each, ledgers.snapshot.places_in_manifest) for each in stretches)]
    starts = [first_address, *[*(each.first_address for each in parts), *first_addresses(stretches)][1:]]
    return sorting.look_up(space, _LABEL, links, "kept", tables, np.array(starts), ledgers.end, _with_places)


def places_to_store(
    space: Workspace, ledgers: Ledgers, stretches: Sequence[Stretch], named: Sequence[Partition], into: str
) -> list[Partition]:
    """For each of these records in order, its own place if it stays, or else that of the one that does."""
    routed = sorting.route(space, _LABEL, named, "address", first_addresses(stretches), ledgers.end)
    tasks = [
        (_Places(each, ledgers.snapshot.places_in_manifest), own) for each, own in zip(stretches, routed, strict=True)
    ]
    return space.map(_LABEL, _stored, tasks, [each.rows for each in stretches], into)


def _with_rule(number: int, links: Rows) -> Rows:
    return rows_of(**columns_of(links), rule=np.full(len(links), number, np.int16))


def _with_places(store: TaskStore, links: Rows, places: Rows) -> Partition:
    found = np.full(len(links), -1, places.dtype)
    known = np.isin(links["kept"], places["address"])
    found[known] = places[np.searchsorted(places["address"], links["kept"][known])]
    return store.save(rows_of(**columns_of(links, "kept"), **columns_of(found, "address")))


def _stored(store: TaskStore, task: tuple[_Places, list[Partition]]) -> Partition:
    places = task[0].load(store.cache)
    if task[1]:
        named = Joined(task[1]).load(store.cache)
        named = named.compress(np.isin(named["address"], places["address"]))
        places[np.searchsorted(places["address"], named["address"])] = rows_of(**columns_of(named, "rule"))
    return store.save(rows_of(**columns_of(places, "address")))
