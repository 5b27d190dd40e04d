"""Connected components of a graph that no process can hold.

A link says that the record at `address` belongs with an earlier one, `kept`. Each round rewrites the links
without changing the components, until every record but the first of its cluster has one link, to that first.
"""

from collections.abc import Sequence

import numpy as np

from shardwright.core.records.offsets import Numbers
from shardwright.engine.partitions import Workspace, sorting
from shardwright.engine.partitions.rows import Loadable, Partition, Rows, TaskStore, rows_of

_LABEL = "clustering"


def firsts_of_clusters(space: Workspace, links: Sequence[Loadable], bounds: tuple[int, int]) -> Sequence[Loadable]:
    """The last round's links, in no order. Every address lies within `bounds`."""
    while ranges := sorting.spread(space, _LABEL, links, "address", bounds):
        own, others, starts = zip(*space.each(_LABEL, _contract, ranges), strict=True)
        found = jumped(space, [*own, *others], own, [bounds[0], *starts[1:]], bounds[1])
        links = [partition for partition, _ in found]
        if not any(each.rows for each in others) and not any(moved for _, moved in found):
            break
    return links


def jumped(
    space: Workspace, links: Sequence[Loadable], onward: Sequence[Loadable], starts: Sequence[int], end: int
) -> list[tuple[Partition, bool]]:
    """Each link led on by that of its `kept`, and whether any was. `onward` has those in order, from `starts`."""
    return sorting.look_up(space, _LABEL, links, "kept", onward, np.array(starts), end, _jump)


def unite(firsts: Numbers, ones: Numbers, others: Numbers) -> None:
    """Join these pairs' clusters. `firsts` has, before and after, the least member of each member's cluster."""
    while len(apart := np.flatnonzero((ones := firsts[ones]) != (others := firsts[others]))):
        ones, others = ones[apart], others[apart]
        np.minimum.at(firsts, np.maximum(ones, others), np.minimum(ones, others))
        while not np.array_equal(further := firsts[firsts], firsts):
            firsts[:] = further


def _contract(store: TaskStore, source: Loadable) -> tuple[Partition, Partition, int]:
    """Link all records that one range of links names to the first that it connects them with.

    Returns the links of the range's own records in order, those of earlier records, and where the range starts.
    """
    links = source.load(store.cache)
    nodes, ends = np.unique(np.concatenate([links["address"], links["kept"]]), return_inverse=True)
    unite(firsts := np.arange(len(nodes)), ends[: len(links)], ends[len(links) :])
    links, start = rows_of(address=nodes, kept=nodes[firsts]).compress(nodes != nodes[firsts]), links["address"].min()
    earlier = np.searchsorted(links["address"], start)
    return store.save(links[earlier:]), store.save(links[:earlier]), int(start)


def _jump(store: TaskStore, links: Rows, onward: Rows) -> tuple[Partition, bool]:
    kept = followed(links["kept"], onward)
    return store.save(rows_of(address=links["address"], kept=kept)), bool((kept != links["kept"]).any())


def followed(addresses: Numbers, links: Rows) -> Numbers:
    """Where these links, which are in order, lead from each address. One that has no link stays."""
    if len(links) == 0:
        return addresses
    found = links.take(np.searchsorted(links["address"], addresses), mode="clip")
    return np.where(found["address"] == addresses, found["kept"], addresses)
