"""Stage 2: read each piece, run the steps, and stage the results."""

from collections.abc import Callable, Sequence

from shardwright.builder import Builder
from shardwright.cache import Cache, DamagedCache
from shardwright.cache.ledger import Ledger
from shardwright.executors import Task
from shardwright.planning.catalog import Catalog
from shardwright.processing import staging
from shardwright.processing.feeds import Feed
from shardwright.processing.pipeline import Pipeline
from shardwright.snapshots.feeding import Feeder
from shardwright.snapshots.model import Piece, Snapshot, Unit
from shardwright.stages import results
from shardwright.stages.sampling import sample_feeds
from shardwright.stages.tally import Partitions, Tally, name_missing


def pieces(
    builder: Builder, snapshot: Snapshot, partitions: Partitions = None, tally: Tally | None = None, audit: bool = False
) -> Tally:
    """Build the pieces that the cache lacks. With `audit`, those it has are checked by content first."""
    tally = tally or Tally()
    wanted = {number: snapshot.pieces[number] for number in tally.start(len(snapshot.pieces), partitions)}
    missing = (
        {} if not audit and results.finished(builder, snapshot) else _missing(builder, wanted, audit or builder.repair)
    )
    tally.reuse(wanted.keys() - missing.keys())
    feeder = Feeder(builder.job, snapshot)
    sampled = {unit.input for piece in missing.values() for unit in piece.units if unit.file is None}
    samples = {number: _stage_sample(builder, snapshot, number, feeder) for number in sorted(sampled)}

    def feed(unit: Unit) -> Feed:
        return samples[unit.input](unit) if unit.file is None else feeder.feed(unit)

    _build(builder, snapshot, builder.job.pipeline, missing, feed, tally)
    return tally


def missing_pieces(cache: Cache, wanted: dict[int, Piece]) -> dict[int, Piece]:
    present = set(cache.pieces.children())
    return {n: piece for n, piece in wanted.items() if not {f"{piece.key}.ledger", f"{piece.key}.blocks"} <= present}


def read_catalog(builder: Builder, snapshot: Snapshot, staged: Sequence[Piece], units: Sequence[Unit]) -> Catalog:
    ledgers = builder.fetch_all(lambda piece: Ledger.load(builder.job.cache, piece.key), staged)
    if lost := [number for number, ledger in enumerate(ledgers) if ledger is None]:
        raise DamagedCache(name_missing(lost, lambda number: name_piece(snapshot, number, staged[number]), "pieces"))
    return Catalog.of_ledgers(units, snapshot.files, [ledger for ledger in ledgers if ledger])


def name_piece(snapshot: Snapshot, number: int, piece: Piece) -> str:
    unit = piece.units[0]
    start = f"the sample of inputs[{unit.input}]" if unit.file is None else snapshot.files[unit.file].shown
    more = f" and {len(piece.units) - 1} more" if len(piece.units) > 1 else ""
    return f"piece {number} ({start}{f' from row {unit.first_row + 1}' if unit.first_row else ''}{more})"


def _missing(builder: Builder, wanted: dict[int, Piece], audit: bool) -> dict[int, Piece]:
    if not audit:
        return missing_pieces(builder.job.cache, wanted)
    tasks = (Task(f"checking piece {number}", (number, piece.key)) for number, piece in wanted.items())
    whole = dict(builder.run("checking", _check_piece, builder.job.cache, tasks, len(wanted), "pieces"))
    return {number: piece for number, piece in wanted.items() if not whole[number]}


def _build(
    builder: Builder,
    snapshot: Snapshot,
    pipeline: Pipeline,
    missing: dict[int, Piece],
    feed: Callable[[Unit], Feed],
    tally: Tally,
) -> None:
    sizes = {number: sum(unit.expected_rows for unit in piece.units) for number, piece in missing.items()}
    tasks = (
        Task(name_piece(snapshot, n, piece), (n, piece.key, [(unit.key, feed(unit)) for unit in piece.units]), sizes[n])
        for n, piece in missing.items()
    )
    known = all(unit.rows is not None for piece in missing.values() for unit in piece.units)
    unit = "records" if known else "records (estimated)"
    for number in builder.run("pieces", _build_piece, (pipeline, builder.job.cache), tasks, sum(sizes.values()), unit):
        tally.build([number])


def _stage_sample(builder: Builder, snapshot: Snapshot, number: int, feeder: Feeder) -> Callable[[Unit], Feed]:
    """Stage an input's chosen records raw. Returns the maker of the feeds that gather them in order."""
    job, sample = builder.job, snapshot.samples[number]
    no_steps = Pipeline([[] for _ in job.recipe.inputs], job.recipe.seed, job.pipeline.skip_bad_records)
    raw = _missing(builder, dict(enumerate(sample.pieces)), audit=True)
    _build(builder, snapshot, no_steps, raw, feeder.feed, Tally())
    catalog = read_catalog(builder, snapshot, sample.pieces, sample.units)
    return sample_feeds(builder, snapshot, number, catalog, feeder)


def _build_piece(shared: tuple[Pipeline, Cache], task: tuple[int, str, list[tuple[str, Feed]]]) -> int:
    number, key, feeds = task
    staging.build_piece(*shared, key, feeds)
    return number


def _check_piece(cache: Cache, task: tuple[int, str]) -> tuple[int, bool]:
    number, key = task
    return number, staging.is_whole(cache, key)
