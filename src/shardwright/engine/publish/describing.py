"""Naming the chunks, and writing down what a dataset holds."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain

import pyarrow as pa

from shardwright.core import manifest, origins
from shardwright.core.errors import RecipeError
from shardwright.core.manifest import (
    Append,
    ChunkEntry,
    Count,
    FileEntry,
    InputCounts,
    InputEntry,
    Manifest,
    TokenizerEntry,
)
from shardwright.core.records import schemas
from shardwright.engine.cache import Cache
from shardwright.engine.cache.receipts import Receipt, StoredFile
from shardwright.engine.chunks.writing import store
from shardwright.engine.inputs import append
from shardwright.engine.inputs.snapshot import ScannedFile, Snapshot
from shardwright.engine.partitions.rows import Partition
from shardwright.engine.plan.accounting import add_input_counts
from shardwright.engine.plan.counting import add_counts
from shardwright.engine.plan.model import Plan, PlannedChunk, rejected_lines
from shardwright.engine.plan.shapes import ChunkSchemas, published_schema
from shardwright.engine.prepared import PreparedRecipe

_DIGEST_LENGTH = 16


def make_manifest(
    prepared: PreparedRecipe,
    snapshot: Snapshot,
    plan: Plan,
    receipts: list[Receipt],
    shapes: ChunkSchemas | None,
    origin_files: dict[str, StoredFile],
) -> Manifest:
    """Also stores, beside the chunks, the indexes and other small files that it lists."""
    base = snapshot.base
    schema = shapes.stored if shapes else published_schema(base)
    assert schema is not None
    chunks = list(base.chunks) if base else []
    earlier = {entry.file: entry for entry in base.files} if base else {}
    files = [
        earlier[manifest.sidecar_name(chunk.file, suffix)] for chunk in chunks for suffix in prepared.format.sidecars
    ]
    for planned, receipt in zip(plan.chunks, receipts, strict=True):
        chunks.append(chunk := chunk_entry(prepared, planned, receipt))
        sidecars = (suffix for suffix in receipt.files if suffix)
        files += [file_entry(manifest.sidecar_name(chunk.file, suffix), receipt.files[suffix]) for suffix in sidecars]

    # An index would pass for that of the whole folder, and its readers would miss the other tool's shards.
    other_shards = base.other_shards if base else len(prepared.destination.other_shards()) or None
    indexes = {} if other_shards else indexes_of(prepared, chunks, schema)
    small: dict[str, Iterable[bytes]] = {name: [data] for name, data in indexes.items()}
    for name, blocks in ((manifest.REJECTED, plan.rejected), (manifest.DROPPED, plan.dropped)):
        if blocks or name in earlier:
            small[name] = chain(append.earlier_lines(prepared, base, name), rejected_lines(prepared.cache, blocks))
    history = _history(prepared, snapshot, len(plan.chunks))
    small |= {name: _bytes_of(rows, prepared.cache) for name, rows in plan.dedup_files.items()}
    files += [
        *append.dedup_entries(base),
        *(entry for name, entry in earlier.items() if origins.is_ours(name) and name not in origin_files),
        *(file_entry(name, file) for name, file in origin_files.items()),
        *(file_entry(name, store(prepared.cache, data)) for name, data in small.items()),
    ]
    files.sort(key=lambda entry: entry.file)
    _check_names_differ([manifest.NAME, *(entry.file for entry in (*chunks, *files))])

    counts = [Count(**count) for count in plan.counts]
    return Manifest(
        format=prepared.format.name,
        digest=manifest.digest_of(chunks, files),
        recipe=base.recipe if base and _only_mends(snapshot) else prepared.description,
        schema={field.name: schemas.describe(field.type) for field in schema},
        arrow_schema=schemas.to_text(schema),
        left_out=list(dict.fromkeys([*(base.left_out if base else []), *(shapes.left_out if shapes else [])])),
        encoders=prepared.encoders,
        tokenizers=base.tokenizers if base and _only_mends(snapshot) else _tokenizers(prepared, snapshot) or None,
        inputs=[*(base.inputs if base else []), *(_input_entry(prepared, each) for each in snapshot.new_files)],
        counts=add_counts(base.counts, counts) if base else counts,
        by_input=_by_input(base, plan),
        chunks=chunks,
        files=files,
        history=history,
        taken_back=base.taken_back if base else None,
        other_shards=other_shards,
    )


def indexes_of(prepared: PreparedRecipe, chunks: list[ChunkEntry], schema: pa.Schema) -> dict[str, bytes]:
    folders = defaultdict(list)
    for chunk in chunks:
        folders[posixpath.dirname(chunk.file)].append(chunk)
    return prepared.format.index(folders, schema)


def _tokenizers(prepared: PreparedRecipe, snapshot: Snapshot) -> list[TokenizerEntry]:
    """The steps' own, and those of the input datasets that no step tokenizes again.

    Without a step's own, none is listed unless all are known for sure: any step may have changed the ids.
    """
    inheriting = {each.input for each in prepared.chains if not any(step.operation.tokenizer for step in each.steps)}
    files = (each.file for each in snapshot.new_files if each.input in inheriting)
    named = [file.source.known_tokenizers() if file else [] for file in files]
    if snapshot.base:
        named.insert(0, snapshot.base.tokenizers or [])
    is_known = prepared.tokenizers or (all(named) and not any(each.steps for each in prepared.chains))
    return list(dict.fromkeys(chain(prepared.tokenizers, *named))) if is_known else []


def _by_input(base: Manifest | None, plan: Plan) -> list[InputCounts] | None:
    """What the first release appended was never counted by input, and figures without it would mislead."""
    if base is None:
        return plan.by_input
    return base.by_input and add_input_counts(base.by_input, plan.by_input)


def _bytes_of(rows: list[Partition], cache: Cache) -> Iterable[bytes]:
    return (each.load(cache).tobytes() for each in rows)


def _input_entry(prepared: PreparedRecipe, file: ScannedFile) -> InputEntry:
    if prepared.recipe.output.mode == "append" and append.has_no_records(file):
        return file.entry.model_copy(update={"empty": True})
    return file.entry


def chunk_entry(prepared: PreparedRecipe, planned: PlannedChunk, receipt: Receipt) -> ChunkEntry:
    file, layout = receipt.files[""], prepared.format.layout
    template = prepared.recipe.output.filename or prepared.format.filename
    name = template.format(index=planned.index, split=planned.split, digest=file.sha256[:_DIGEST_LENGTH])
    in_folder = layout == "always_folders" or (layout == "split_folders" and prepared.recipe.splits)
    return ChunkEntry(
        file=f"{planned.split}/{name}" if in_folder else name,
        file_bytes=file.size,
        sha256=file.sha256,
        split=planned.split,
        rows=planned.rows,
        tokens=receipt.tokens,
        details=receipt.details or None,
    )


def file_entry(name: str, file: StoredFile) -> FileEntry:
    return FileEntry(file=name, file_bytes=file.size, sha256=file.sha256)


def _only_mends(snapshot: Snapshot) -> bool:
    """A repair adds nothing, so the manifest stays as it is, whichever series' recipe it was run with."""
    return bool(snapshot.base and snapshot.base.history and not snapshot.new_files)


def _history(prepared: PreparedRecipe, snapshot: Snapshot, chunks: int) -> list[Append] | None:
    if prepared.recipe.output.mode != "append":
        return None
    base, history = snapshot.base, []
    if base and _only_mends(snapshot):
        return base.history
    for each, added in zip(history_of(prepared, base), base.appends(), strict=True) if base else ():
        start = None if added.start_index == prepared.recipe.output.start_index else added.start_index
        history.append(each.model_copy(update={"start_index": start}))
    if not snapshot.new_files:
        return history
    the_list = prepared.description.get("exclude")
    inputs, versions = len(snapshot.new_files), append.versions(prepared, snapshot.new_files) or None
    return [*history, Append(inputs=inputs, chunks=chunks, steps=prepared.code, versions=versions, exclude=the_list)]


def history_of(prepared: PreparedRecipe, base: Manifest) -> list[Append]:
    """What mode `replace` wrote becomes the first append."""
    first = Append(inputs=len(base.inputs), chunks=len(base.chunks), steps=prepared.code, exclude=base.lists[0])
    return base.history or [first]


def _check_names_differ(names: list[str]) -> None:
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise RecipeError(f"output.filename: {uses} files would be named {name}: put {{index}} before the suffix")
