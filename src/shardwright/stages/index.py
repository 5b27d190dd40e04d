"""Stage 5: check the chunks against the plan, write the indexes and the manifest, and publish."""

from dataclasses import replace

import pyarrow as pa

from shardwright import digests
from shardwright.builder import Builder
from shardwright.cache.receipts import Receipt
from shardwright.chunking.reusing import fault
from shardwright.errors import BuildError, DataError
from shardwright.manifest import FileEntry, Manifest
from shardwright.planning.plan import Plan, PlannedChunk
from shardwright.planning.shapes import Shapes, published_schema
from shardwright.progress import listed
from shardwright.publishing.base import Release
from shardwright.records import schemas
from shardwright.snapshots.model import Snapshot
from shardwright.stages import results
from shardwright.stages.checking import faults
from shardwright.stages.chunk_plan import shapes_of, stored_plan
from shardwright.stages.chunks import check_chunks, ensure_chunks, name_chunk
from shardwright.stages.describing import make_manifest
from shardwright.stages.results import Published
from shardwright.stages.tally import Tally, name_missing
from shardwright.storage import Location


def index(builder: Builder, snapshot: Snapshot, chunk_tally: Tally | None = None) -> Published:
    """Refuses, naming them, while any chunks are missing."""
    job = builder.job
    if done := results.confirmed(builder, snapshot):
        return done
    manifest = assemble(builder, snapshot, chunk_tally or Tally())
    release = Release(manifest, job.cache.chunks, lambda folder, entries: _damaged(builder, folder, entries))
    results.remember(builder, snapshot, release.name)
    folder = job.destination.publish(release, snapshot.ticket)
    (job.cache.scattered / snapshot.id).remove()
    _remark(builder, manifest)
    return Published(folder, manifest, release.name)


def assemble(builder: Builder, snapshot: Snapshot, chunk_tally: Tally) -> Manifest:
    """The manifest, with every new file that it lists whole in the cache."""
    plan = stored_plan(builder, snapshot)
    receipts = _receipts(builder, plan.chunks)
    if not plan.chunks:  # an append that adds no record
        shapes = None
    elif snapshot.one_pass:
        schema, receipts = _settle_schema(builder, snapshot, plan, receipts, chunk_tally)
        shapes = Shapes.of(schema, builder.job.format, None, [], published_schema(snapshot.base))
    else:
        shapes = shapes_of(builder, snapshot, plan)
    return make_manifest(builder.job, snapshot, plan, receipts, shapes)


def _remark(builder: Builder, manifest: Manifest) -> None:
    if manifest.left_out:
        builder.progress.note(f"not stored in the output: {listed(manifest.left_out, 20)}")
    if empty := [name for name, kind in manifest.fields.items() if kind == "null"]:
        builder.progress.warn(f"no record has a value for {listed(empty)}: is a name in the recipe misspelled?")


def _receipts(builder: Builder, planned: list[PlannedChunk]) -> list[Receipt]:
    """A chunk that has been touched since it was last checked is checked again."""
    cache = builder.job.cache
    receipts = builder.fetch_all(lambda chunk: Receipt.load(cache, chunk.key), planned)
    stamps = {name: stat.stamp for name, stat in cache.chunks.walk().items()}
    doubtful = {
        number: planned[number]
        for number, receipt in enumerate(receipts)
        if receipt is None or any(stamps.get(file.sha256) != file.stamp for file in receipt.files.values())
    }
    whole = check_chunks(builder, list(doubtful.values()))
    if missing := [number for number, chunk in doubtful.items() if chunk.key not in whole or not receipts[number]]:
        raise BuildError(name_missing(missing, lambda number: name_chunk(planned[number]), "chunks"))
    return [receipt for receipt in receipts if receipt]


def _settle_schema(
    builder: Builder, snapshot: Snapshot, plan: Plan, receipts: list[Receipt], tally: Tally
) -> tuple[pa.Schema, list[Receipt]]:
    """Unify what the chunks of a one-pass build found, and write again those that found something else."""
    places: dict[str, str] = {}
    for chunk, receipt in sorted(zip(plan.chunks, receipts, strict=True), key=lambda pair: pair[0].start):
        unit = snapshot.units[plan.rows.block[chunk.start]]
        first = f"{snapshot.files[unit.file or 0].shown}, row {unit.first_row + plan.rows.row[chunk.start] + 1}"
        places.setdefault(receipt.schema or "", f"the chunk that starts at {first}")
    found = [(schemas.from_text(text), place) for text, place in places.items()]
    schema = schemas.unify(found)
    text = schemas.to_text(schema)
    again = {
        number: replace(chunk, key=digests.of_json(chunk.key, text))
        for number, (chunk, receipt) in enumerate(zip(plan.chunks, receipts, strict=True))
        if not receipt.files or receipt.schema != text
    }
    ensure_chunks(builder, snapshot, plan, again, tally, found)
    settled = dict(zip(again, _receipts(builder, list(again.values())), strict=True))
    return schema, [settled.get(number, receipt) for number, receipt in enumerate(receipts)]


def _damaged(builder: Builder, folder: Location, entries: list[FileEntry]) -> list[FileEntry]:
    """Which published files must be put back. Each append would otherwise read all earlier ones."""
    if builder.job.recipe.output.mode != "append" or builder.repair:
        broken = faults(builder.executor, builder.progress, folder, entries)
        damaged = [entry for entry in entries if entry.file in broken]
        store = builder.job.cache.chunks
        if lost := [entry.file for entry in damaged if fault(store / entry.sha256, entry.file_bytes, entry.sha256)]:
            raise DataError(f"{folder}: {listed(lost)} damaged, and the inputs given do not make the same bytes again")
        return damaged
    if wrong := results.wrong_sizes(folder, entries):
        raise DataError(f"{folder}: {listed([entry.file for entry in wrong])} missing or cut: build with --repair")
    return []
