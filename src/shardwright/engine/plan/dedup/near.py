"""Near-duplicates: clusters of records whose MinHash signatures are similar."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from shardwright.core.frozen import frozen
from shardwright.core.records import arrays
from shardwright.core.records.offsets import Numbers, offsets_of, ranges, runs_of
from shardwright.core.text.minhash import HASHES
from shardwright.engine.cache import Cache
from shardwright.engine.cache.blocks import BlockReader, StoredBlock
from shardwright.engine.cache.gathering import addresses_of
from shardwright.engine.partitions import sorting
from shardwright.engine.partitions.rows import Loadable, Mapped, Partition, Rows, TaskStore, rows_of
from shardwright.engine.plan.dedup import bands, clusters
from shardwright.engine.plan.dedup.base import Rule, in_stretches
from shardwright.engine.plan.dedup.earlier import EarlierRows
from shardwright.engine.plan.ledgers import Stretch, first_addresses
from shardwright.engine.stage import fetch_all

_LABEL = "near-dedup"


class Near(Rule):
    suffix = ".minhash"
    stored = np.dtype([("signature", "<u2", HASHES)])
    remembers_removed = True  # a later record may be like one of those, and not like the one that stayed

    def duplicates(self, stretches: Sequence[Stretch], published: Sequence[EarlierRows]) -> list[Partition]:
        space, banding = self.space, bands.Banding.of(self.options.near)
        with space.rows_of_size(banding.row_bytes), space.keeping_last():
            most = max(space.partition_rows // banding.bands, 1)
            signed: list[Loadable] = [part for each in published for part in each.divided(most)]
            signed += self._signed(stretches, most)
            banded = [bands.Banded(each, banding) for each in signed]
            spread = sorting.spread(space, _LABEL, banded, "bucket", sorting.ANY_HASH)
            parts = [part for each in spread for part in bands.divided(each, space.partition_rows)]
            links = space.each(_LABEL, banding.links, parts)
        first = min([0, *(each.first_address for each in published)])
        firsts = clusters.firsts_of_clusters(space, links, (first, self.ledgers.end))
        return in_stretches(space, [Mapped(each, _unpublished) for each in firsts], stretches, self.ledgers.end)

    def to_store(self, stretches: Sequence[Stretch], into: str) -> list[Partition]:
        with self.space.rows_of_size(self.stored.itemsize):
            signed = self._signed(stretches, self.space.partition_rows)
            return self.space.map(_LABEL, _stored, signed, [each.rows for each in signed], into)

    def _signed(self, stretches: Sequence[Stretch], most: int) -> list["_Signed"]:
        """The records that are left, about `most` at a time. The signatures of a whole stretch would not fit."""
        blocks = self.ledgers.signatures
        counts = [block.rows // HASHES for block in blocks]
        starts = addresses_of(self.ledgers.blocks, offsets_of(counts)[:-1])
        edges = np.searchsorted(starts, [*first_addresses(stretches), self.ledgers.end]).tolist()
        return [
            _Signed(self.options.field, blocks[first:end][run], starts[first:end][run], stretch.removed)
            for stretch, (first, end) in zip(stretches, pairwise(edges), strict=True)
            for run in runs_of(counts[first:end], most)
        ]


@frozen
class _Signed:
    field: str
    blocks: Sequence[StoredBlock]
    starts: Numbers
    """The address of each block's first record."""
    removed: Sequence[Partition]

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks) // HASHES

    def load(self, cache: Cache) -> Rows:
        columns = fetch_all(cache, lambda block: BlockReader(cache.root, 0).table(block)[self.field], self.blocks)
        signatures = np.concatenate([arrays.to_numpy(arrays.single(each)) for each in columns]).reshape(-1, HASHES)
        address = ranges(self.starts, np.array([block.rows // HASHES for block in self.blocks]))
        rows = rows_of(address=address, signature=signatures)
        for each in self.removed:
            rows = rows.compress(clusters.followed(rows["address"], each.load(cache)) == rows["address"])
        return rows


def _unpublished(links: Rows) -> Rows:
    """A new record may join two published clusters, and an append takes nothing back."""
    return links.compress(links["address"] >= 0)


def _stored(store: TaskStore, signed: _Signed) -> Partition:
    return store.save(rows_of(signature=signed.load(store.cache)["signature"].astype("<u2")))
