"""Stage 5: check the chunks against the plan, write the indexes and the manifest, and publish."""

from functools import partial

from shardwright.core.errors import DataError, StageTooEarly
from shardwright.core.faults import fault
from shardwright.core.manifest import FileEntry, Manifest
from shardwright.core.progress import listed
from shardwright.core.records.arrays import LABELS
from shardwright.core.storage import Location
from shardwright.core.storage.base import check_size
from shardwright.engine.cache import checksummed
from shardwright.engine.cache.receipts import Receipt
from shardwright.engine.cache.untouched import Stamps, relinking
from shardwright.engine.chunks.freeing import StagedPieces
from shardwright.engine.chunks.reusing import check_chunks
from shardwright.engine.chunks.tasks import name_chunk
from shardwright.engine.inputs import results
from shardwright.engine.inputs.downloads import Downloads
from shardwright.engine.inputs.results import Published
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.output.base import Release
from shardwright.engine.plan import mending, replan, shapes_of, stored_plan
from shardwright.engine.plan.model import PlannedChunk
from shardwright.engine.publish import split_keys
from shardwright.engine.publish.checking import faults
from shardwright.engine.publish.describing import make_manifest
from shardwright.engine.publish.origins import store_origins
from shardwright.engine.stage import Build, name_missing

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
"""The names that TRL, transformers and Megatron have for them."""


def index(build: Build, snapshot: Snapshot) -> Published:
    """Refuses, naming them, while any chunks are missing."""
    prepared = build.prepared
    Downloads.of(prepared.cache).remove()
    if done := results.confirmed(build, snapshot):
        return done
    manifest = mending(build, snapshot, None, partial(assemble, build, snapshot))
    release = Release(manifest, prepared.cache.chunks, lambda folder, entries: _damaged(build, folder, entries))
    results.remember(build, snapshot, release.name)
    earlier = {entry.sha256 for entry in snapshot.base.entries} if snapshot.base else set()
    with relinking(prepared.cache, {entry.sha256 for entry in manifest.entries} - earlier):
        folder = prepared.destination.publish(release, snapshot.sequence_number)
    if snapshot.base:  # each append writes the indexes anew, and the cache would keep every one
        for checksum in {entry.sha256 for entry in snapshot.base.files} - {entry.sha256 for entry in manifest.entries}:
            (prepared.cache.chunks / checksum).remove()
    _remark(build, manifest)
    for warning in split_keys.about_changes(build, snapshot):
        build.progress.warn(warning)
    return Published(folder, manifest, release.name)


def assemble(build: Build, snapshot: Snapshot, healed: bool = False) -> Manifest:
    """The manifest, with every new file that it lists whole in the cache."""
    plan = replan(build, snapshot, afresh=True) if healed else stored_plan(build, snapshot)
    receipts = _receipts(build, plan.chunks)
    if plan.scatters or snapshot.samples or any(chain.pool_by_parts() for chain in build.prepared.chains):
        (build.prepared.cache.root / build.prepared.cache.scattered_for(snapshot.id)).remove()
    if not build.prepared.recipe.run.keep_pieces:
        StagedPieces(build, snapshot).free(range(len(snapshot.pieces)))
    shapes = shapes_of(build, snapshot, plan) if plan.chunks else None  # an append may add no record
    if plan.examples:
        checksummed.write(build.prepared.cache.examples / snapshot.id, plan.examples)
    return make_manifest(build.prepared, snapshot, plan, receipts, shapes, store_origins(build, snapshot, plan))


def _remark(build: Build, manifest: Manifest) -> None:
    loses_labels = LABELS in manifest.left_out and build.prepared.format.tokens_only
    masks = [name for name in manifest.left_out if name in _LOSS_MASKS]
    warned_of = [LABELS, *masks] if loses_labels else masks
    if others := [name for name in manifest.left_out if name not in warned_of]:
        build.progress.note(f"not stored in the output: {listed(others, 20)}")
    if loses_labels:
        masked = "the prompts" if build.prepared.writes_labels else "any tokens that they mask"
        build.progress.warn(
            f"the format {manifest.format} does not store `labels`, so a model would be trained on {masked} too: "
            "to keep them, use a format such as parquet or hf"
        )
    if masks:
        build.progress.warn(
            f"{listed(masks)} is not stored, so a model would be trained on what it masks too: to keep it, give "
            "every record one as long as its tokens, and use a format such as parquet or hf"
        )
    files = {each.sha256: each.name for each in manifest.tokenizers or ()}
    # One record may well get ids from two tokenizers, in fields of their own.
    most = max(sum(bool(step.operation.tokenizer) for step in chain.steps) for chain in build.prepared.chains)
    if len(files) > max(most, 1):
        build.progress.warn(
            f"the inputs were tokenized with different files ({listed(list(files.values()))}), so an id may not mean "
            "the same in all the records: unless their vocabularies agree, tokenize all the inputs with one"
        )
    if empty := [name for name, kind in manifest.fields.items() if kind == "null"]:
        build.progress.warn(f"no record has a value for {listed(empty)}: is it empty in the input, or misspelled?")


def _receipts(build: Build, planned: list[PlannedChunk]) -> list[Receipt]:
    cache, stamps = build.prepared.cache, Stamps(build.prepared.cache)
    receipts, whole = check_chunks(build, planned, stamps)
    if missing := [number for number, chunk in enumerate(planned) if chunk.key not in whole]:
        # A store may keep less than it accepts.
        if not cache.root.is_local and (receipt := receipts.get(planned[missing[0]].key)):
            for file in receipt.files.values():
                if stat := stamps.stats.get(file.sha256):
                    check_size(cache.chunks / file.sha256, file.size, stat)
        raise StageTooEarly(name_missing(missing, lambda number: name_chunk(planned[number]), "chunks"))
    return [receipts[chunk.key] for chunk in planned]


def _damaged(build: Build, folder: Location, entries: list[FileEntry]) -> list[FileEntry]:
    """Which published files must be put back. Each append would otherwise read all earlier ones."""
    if build.prepared.recipe.output.mode != "append" or build.repair:
        broken = faults(build.executor, build.progress, folder, entries)
        damaged = [entry for entry in entries if entry.file in broken]
        store = build.prepared.cache.chunks
        if lost := [entry.file for entry in damaged if fault(store / entry.sha256, entry.file_bytes, entry.sha256)]:
            raise DataError(f"{folder}: {listed(lost)} damaged, and the inputs given do not make the same bytes again")
        return damaged
    if wrong := results.wrong_sizes(folder, entries):
        raise DataError(f"{folder}: {listed([entry.file for entry in wrong])} missing or cut: build with --repair")
    return []
