"""Feeding a sample's records to the steps, in the sample's order."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from shardwright.core.records import schemas
from shardwright.core.records.batch import Origins
from shardwright.engine.cache.gathering import Selection
from shardwright.engine.inputs.snapshot import Sample, Snapshot, Unit
from shardwright.engine.pieces.feeding import Feeder
from shardwright.engine.pieces.ledgers import Ledgers, Numbers
from shardwright.engine.pieces.readers import Feed, SampleFeed
from shardwright.engine.scattering import is_worth_scattering, scatter
from shardwright.engine.stage import Build


def sample_feeds(
    build: Build, snapshot: Snapshot, number: int, ledgers: Ledgers, feeder: Feeder
) -> Callable[[Unit], Feed]:
    """The maker of each stretch's feed. `catalog` has the chosen records of input `number`, staged raw."""
    prepared, sample = build.prepared, snapshot.samples[number]
    schema = schemas.unify(ledgers.placed_schemas())
    parsed, records = _find_records(ledgers, sample)
    sizes = ledgers.column("size")[records]
    blocks, (block, row) = ledgers.blocks, ledgers.addresses(records)
    if is_worth_scattering(build, int(sizes.sum())):
        starts = [unit.first_row for unit in snapshot.units if unit.input == number]
        stretch = np.searchsorted(starts, np.flatnonzero(parsed), side="right") - 1
        blocks, block, row = scatter(build, snapshot.id, blocks, block, row, stretch, schema)
    reasons = {
        (unit.file, bad_row): reason
        for unit, (reading,) in zip(ledgers.units, ledgers.tallies, strict=True)
        for _, bad_row, reason in reading.rejected
    }
    before = np.concatenate([[0], np.cumsum(parsed)])

    def feed(unit: Unit) -> Feed:
        drawn = slice(unit.first_row, unit.first_row + (unit.rows or 0))
        own = slice(before[drawn.start], before[drawn.stop])
        files, rows, good = sample.file[drawn], sample.row[drawn], parsed[drawn]
        record_ids = ledgers.column("id")[records[own]]
        return SampleFeed(
            **feeder.about(number, np.unique(files).tolist()),
            cache=prepared.cache.root,
            selection=Selection.of(blocks, block[own], row[own]),
            schema=schemas.to_text(schema),
            size=int(sizes[own].sum()),
            origins=Origins(record_ids, files[good], rows[good]),
            bad_records=[(*at, reasons[at]) for at in zip(files[~good].tolist(), rows[~good].tolist(), strict=True)],
        )

    return feed


def _find_records(ledgers: Ledgers, sample: Sample) -> tuple[npt.NDArray[np.bool_], Numbers]:
    """Which of the sample's records could be parsed, and the numbers of those in the catalog."""
    files = np.repeat(np.array([unit.file for unit in ledgers.units], np.int64), np.diff(ledgers.unit_starts))
    staged = np.append(files << 40 | ledgers.column("row"), np.iinfo(np.int64).max)
    drawn = sample.file << 40 | sample.row
    records = np.searchsorted(staged, drawn)
    parsed = staged[records] == drawn
    return parsed, records[parsed]
