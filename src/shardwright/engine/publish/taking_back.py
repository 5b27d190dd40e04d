"""Mode `append`: taking listed records out of the published chunks, which their origins lead to."""

from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, count

import numpy as np
import orjson

from shardwright.core import manifest, origins
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.manifest import ChunkEntry, FileEntry, Manifest, TakeBack
from shardwright.core.progress import counted
from shardwright.core.records import arrays, schemas
from shardwright.core.records.offsets import Numbers
from shardwright.engine.chain import READ
from shardwright.engine.chunks.rewriting import ChunkRewriter, PublishedChunk, Rewritten
from shardwright.engine.chunks.writing import store
from shardwright.engine.exclusions import EXCLUDED, TAKEN_BACK
from shardwright.engine.inputs import append, published_rows
from shardwright.engine.inputs.numbering import Numbering
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.output.base import Release
from shardwright.engine.prepared import PreparedRecipe
from shardwright.engine.publish.describing import chunk_entry, file_entry, history_of, indexes_of
from shardwright.engine.stage import Build
from shardwright.executors import Task

_BESIDE_A_LISTED_ONE = "shared a row or a batch with a record that was taken back"


def take_back(build: Build, snapshot: Snapshot) -> int | None:
    """Apply a changed list to the appends whose inputs are there, and publish the result.

    Returns how many chunks were written again, or None if there was nothing to apply.
    """
    prepared, base = build.prepared, snapshot.base
    appends = {number for number, absent in published_rows.unchecked(prepared, snapshot).items() if not absent}
    if not (base and prepared.exclusions and appends):
        return None
    the_list = prepared.exclusions.describe()
    history = [
        each.model_copy(update={"exclude": the_list}) if number in appends else each
        for number, each in enumerate(history_of(prepared, base))
    ]
    recipe = base.recipe | {"exclude": the_list, "output": base.recipe["output"] | {"mode": "append"}}
    after, changes = base.model_copy(update={"history": history, "recipe": recipe}), {}
    if listed := published_rows.newly_listed(prepared.destination.path, snapshot, appends):
        changes = _rewrite(build, after, listed)
        after = _changed(prepared, after, listed, changes)
    prepared.destination.publish(Release(after, prepared.cache.chunks), snapshot.sequence_number)
    prepared.destination.memory.forget()
    if listed and after.taken_back:
        done = after.taken_back[-1]
        build.progress.note(
            f"exclude: took {counted(done.records, 'record')} back, with {counted(done.rows, 'row')} of "
            f"{counted(done.chunks, 'chunk')}; run gc to remove them from the cache"
        )
    return sum(each.receipt is not None for each in changes.values())


def _rewrite(build: Build, base: Manifest, listed: Mapping[int, Numbers]) -> dict[int, Rewritten]:
    """The chunks that held a listed record, by their places in the manifest."""
    prepared, folder = build.prepared, build.prepared.destination.path
    if any(chain.reads_whole_file() for chain in prepared.chains):
        raise RecipeError(
            f"exclude: a step may have copied {base.inputs[min(listed)].file}'s listed records into others, as "
            f"`few_shot` does, so they cannot be taken out of {folder}: build into a new output path"
        )
    appends, numbers, files = base.appends(), Numbering(prepared, base).of_chunks, _by_name(base)
    input_ends = list(accumulate(len(each.inputs) for each in appends))
    holders = set(np.searchsorted(input_ends, list(listed), "right").tolist())
    owners = [number for number, each in enumerate(appends) for _ in each.chunks]
    chunks = []
    for place in (place for place, owner in enumerate(owners) if owner in holders):
        if (own := files.get(origins.rows_name(place))) is None:
            raise DataError(
                f"{folder / base.chunks[place].file} has no origins, which `exclude` needs to find its records: "
                "build with --repair, or into a new output path"
            )
        chunks.append((place, PublishedChunk(numbers[place], base.chunks[place], own)))
    rewriter = ChunkRewriter(prepared.cache, folder, prepared.format, schemas.from_text(base.arrow_schema), listed)
    groups = build.in_groups(chunks, [chunk.entry.file_bytes for _, chunk in chunks])
    tasks = (Task(f"taking records out of {group[0][1].entry.file}", group, len(group)) for group in groups)
    done = build.run("exclude", _rewrite_group, rewriter, tasks, len(chunks), "chunks")
    return dict(sorted(each for group in done for each in group))


def _rewrite_group(rewriter: ChunkRewriter, chunks: list[tuple[int, PublishedChunk]]) -> list[tuple[int, Rewritten]]:
    return [(place, done) for place, chunk in chunks if (done := rewriter.rewrite(chunk))]


def _changed(
    prepared: PreparedRecipe, base: Manifest, listed: Mapping[int, Numbers], changes: Mapping[int, Rewritten]
) -> Manifest:
    """Also stores, beside the new chunks, every other file that changes."""
    files, chunks, cache = _by_name(base), list[ChunkEntry](), prepared.cache
    for place, chunk in enumerate(base.chunks):
        own_origins, name = files.pop(origins.rows_name(place), None), origins.rows_name(len(chunks))
        if (change := changes.get(place)) is None:
            if own_origins and own_origins.file != name:  # an emptied chunk has gone from before it
                (cache.chunks / own_origins.sha256).copy_from(append.whole_copy(prepared, own_origins))
            files |= {name: own_origins.model_copy(update={"file": name})} if own_origins else {}
            chunks.append(chunk)
            continue
        for suffix in prepared.format.sidecars:
            del files[manifest.sidecar_name(chunk.file, suffix)]
        if change.planned and change.receipt and change.origins:
            chunks.append(new := chunk_entry(prepared, change.planned, change.receipt))
            stored = {manifest.sidecar_name(new.file, end): each for end, each in change.receipt.files.items() if end}
            files |= {each: file_entry(each, file) for each, file in (stored | {name: change.origins}).items()}
    if not chunks:
        raise DataError(f"`exclude` would leave nothing of {prepared.destination.path}: delete it instead")

    small = _drops(listed, changes, files)
    if not base.other_shards:
        schema = schemas.from_text(base.arrow_schema)
        for name in indexes_of(prepared, base.chunks, schema):
            del files[name]
        small |= indexes_of(prepared, chunks, schema)
    files |= {name: file_entry(name, store(cache, [data])) for name, data in small.items()}
    for name in files.keys() & {manifest.REJECTED, manifest.DROPPED}:
        files[name] = file_entry(name, store(cache, _without_reasons(prepared, base, name, listed)))
    entries = sorted(files.values(), key=lambda entry: entry.file)
    records, rows = sum(map(len, listed.values())), base.rows - sum(chunk.rows for chunk in chunks)
    emptied = {place for place, change in changes.items() if change.receipt is None}
    return base.model_copy(
        update={
            "chunks": chunks,
            "files": entries,
            "digest": manifest.digest_of(chunks, entries),
            "history": list(_history_without(base, emptied)),
            "taken_back": [*(base.taken_back or ()), TakeBack(records=records, rows=rows, chunks=len(changes))],
            "withheld": None,
        }
    )


def _by_name(base: Manifest) -> dict[str, FileEntry]:
    return {entry.file: entry for entry in base.files}


def _history_without(base: Manifest, emptied: Collection[int]) -> Iterator[manifest.Append]:
    places = iter(range(len(base.chunks)))
    for each, added in zip(base.history or (), base.appends(), strict=True):
        gone = {n: split for n, (split, chunk) in enumerate(added.slots()) if chunk is None or next(places) in emptied}
        left = each.chunks + len(added.emptied) - len(gone)
        yield each.model_copy(update={"chunks": left, "emptied": gone or None})


def _without_reasons(
    prepared: PreparedRecipe, base: Manifest, name: str, listed: Mapping[int, Numbers]
) -> Iterator[bytes]:
    """The lines of `rejected.jsonl` or `dropped.jsonl`, less what those of listed records may quote of them."""
    places = {(*base.inputs[file].identity[:2], row + 1) for file, rows in listed.items() for row in rows.tolist()}
    rest = b""
    for block in append.earlier_lines(prepared, base, name):
        *lines, rest = (rest + block).split(b"\n")
        for line, each in zip(lines, map(orjson.loads, lines), strict=True):
            is_listed = (each["input"], each["file"], each["row"]) in places
            yield (orjson.dumps(each | {"reason": EXCLUDED}) if is_listed else line) + b"\n"


def _drops(listed: Mapping[int, Numbers], changes: Mapping[int, Rewritten], taken: Collection[str]) -> dict[str, bytes]:
    """A file of origins, so that `trace` tells what became of the records. Its name is none of `taken`."""
    own = {(file, row, 1) for file, rows in listed.items() for row in rows.tolist()}
    places = sorted(own | {tuple(place) for each in changes.values() for place in each.lost.tolist()})
    reasons = [TAKEN_BACK if place in own else _BESIDE_A_LISTED_ONE for place in places]
    columns = dict(zip(("file", "row", "span"), np.array(places, np.int64).T, strict=True))
    for name, texts in (("step", [READ] * len(places)), ("reason", reasons)):
        columns[name] = arrays.from_texts(texts).dictionary_encode()
    names = (origins.drops_name(places[0][0], places[-1][0], number) for number in count())
    return {next(name for name in names if name not in taken): origins.encode(columns)}
