"""Feeding a sample's records to the steps, in the sample's order."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from shardwright.builder import Builder
from shardwright.cache.gathering import Selection
from shardwright.planning.catalog import Catalog, Numbers
from shardwright.processing.feeds import Feed, SampleFeed
from shardwright.records import schemas
from shardwright.records.batch import Origins
from shardwright.snapshots.feeding import Feeder
from shardwright.snapshots.model import Sample, Snapshot, Unit
from shardwright.stages.scattering import is_worth_scattering, scatter


def sample_feeds(
    builder: Builder, snapshot: Snapshot, number: int, catalog: Catalog, feeder: Feeder
) -> Callable[[Unit], Feed]:
    """The maker of each stretch's feed. `catalog` has the chosen records of input `number`, staged raw."""
    job, sample = builder.job, snapshot.samples[number]
    schema = schemas.unify(catalog.placed_schemas())
    parsed, records = _find_records(catalog, sample)
    sizes = catalog.column("size")[records]
    blocks, (block, row) = catalog.blocks, catalog.addresses(records)
    if is_worth_scattering(builder, int(sizes.sum())):
        starts = [unit.first_row for unit in snapshot.units if unit.input == number]
        stretch = np.searchsorted(starts, np.flatnonzero(parsed), side="right") - 1
        blocks, block, row = scatter(builder, snapshot.id, blocks, block, row, stretch, schema)
    reasons = {
        (unit.file, bad_row): reason
        for unit, (reading,) in zip(catalog.units, catalog.tallies, strict=True)
        for _, bad_row, reason in reading.rejected
    }
    before = np.concatenate([[0], np.cumsum(parsed)])

    def feed(unit: Unit) -> Feed:
        drawn = slice(unit.first_row, unit.first_row + (unit.rows or 0))
        own = slice(before[drawn.start], before[drawn.stop])
        files, rows, good = sample.file[drawn], sample.row[drawn], parsed[drawn]
        record_ids = catalog.column("id")[records[own]]
        return SampleFeed(
            **feeder.about(number, np.unique(files).tolist()),
            cache=job.cache.root,
            selection=Selection.of(blocks, block[own], row[own]),
            schema=schemas.to_text(schema),
            size=int(sizes[own].sum()),
            origins=Origins(record_ids, files[good], rows[good]),
            bad_records=[(*at, reasons[at]) for at in zip(files[~good].tolist(), rows[~good].tolist(), strict=True)],
        )

    return feed


def _find_records(catalog: Catalog, sample: Sample) -> tuple[npt.NDArray[np.bool_], Numbers]:
    """Which of the sample's records could be parsed, and the numbers of those in the catalog."""
    files = np.repeat(np.array([unit.file for unit in catalog.units], np.int64), np.diff(catalog.unit_starts))
    staged = np.append(files << 40 | catalog.column("row"), np.iinfo(np.int64).max)
    drawn = sample.file << 40 | sample.row
    records = np.searchsorted(staged, drawn)
    parsed = staged[records] == drawn
    return parsed, records[parsed]
