"""What a build does to the appends that are published already: add origins, take records back, and repair."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shardwright.core import origins
from shardwright.core.errors import DataError
from shardwright.core.manifest import DROPPED, REJECTED, FileEntry, Manifest, digest_of
from shardwright.core.progress import listed
from shardwright.engine.chunks import chunks
from shardwright.engine.inputs import append, published_rows, raw_inputs
from shardwright.engine.inputs.dividing import divide
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.output.base import Release
from shardwright.engine.pieces import pieces
from shardwright.engine.plan import chunk_plan
from shardwright.engine.publish import assemble
from shardwright.engine.publish.taking_back import take_back
from shardwright.engine.stage import Build, StageProgress


def update_appends(opened: Build, snapshot: Snapshot, pin: str | None = None) -> tuple[Snapshot, int]:
    """Apply `output.origins` and `exclude` to what is published already, and in a repair replace its lost reports.

    Returns the snapshot to go on with, and how many chunks were written again.
    """
    for publishes in (_replace_lost_reports, _add_origins):
        if publishes(opened, snapshot):
            snapshot = raw_inputs(opened, pin)
    if (written := take_back(opened, snapshot)) is not None:
        snapshot = raw_inputs(opened, pin)
    return snapshot, written or 0


def replay_appends(opened: Build, snapshot: Snapshot) -> tuple[int, int]:
    """Go through each published append again, to put what it has lost back in the cache.

    Returns how many pieces and chunks that took.
    """
    done = [(len(own_pieces.built), len(own_chunks.built)) for _, own_pieces, own_chunks in _replayed(opened, snapshot)]
    return sum(each[0] for each in done), sum(each[1] for each in done)


def _replace_lost_reports(opened: Build, snapshot: Snapshot) -> bool:
    """Publish a new `rejected.jsonl` or `dropped.jsonl` where the lost one's bytes cannot be made again.

    A reason may quote an exception, or be worded by another release, and no append could follow without the file.
    Returns whether that published.
    """
    base, prepared = snapshot.base, opened.prepared
    if base is None or not opened.repair:
        return False

    def lost() -> list[str]:
        reports = (entry for entry in base.files if entry.file in (REJECTED, DROPPED))
        return [entry.file for entry in reports if not append.find_copy(prepared, entry)]

    if not lost():
        return False
    replays = [replayed for replayed, _, _ in _replayed(opened, snapshot)]
    if not (names := lost()):
        return False
    # After a take-back, the new reasons could quote the records that were removed.
    is_same = len(replays) == len(base.appends()) and replays[-1].chunks == base.chunks and not base.taken_back
    new = [entry for entry in replays[-1].files if entry.file in names] if is_same else []
    if len(new) < len(names):
        raise DataError(
            f"{prepared.destination.path}: {listed(names)} missing or damaged, and the inputs given do not make it "
            "again: restore it from a copy, or build into a new output path"
        )
    _publish_again(opened, snapshot, [*new, *(entry for entry in base.files if entry.file not in names)])
    opened.progress.warn(f"the new {listed(names)} words its reasons differently, so the dataset has a new digest")
    return True


def _add_origins(opened: Build, snapshot: Snapshot) -> bool:
    """Give the published appends their origins, if the recipe now asks for them. Returns whether that published."""
    base, prepared = snapshot.base, opened.prepared
    if base is None or not prepared.recipe.output.origins:
        return False
    files = {entry.file: entry for entry in base.files}
    is_lacking = any(origins.rows_name(number) not in files for number in range(len(base.chunks)))
    if base.recipe["output"].get("origins") and not (opened.repair and is_lacking):
        return False
    for replayed, _, _ in _replayed(opened, snapshot):
        if replayed.chunks != base.chunks[: len(replayed.chunks)]:
            opened.progress.warn("some appends get no origins, since their inputs no longer give the same chunks")
            break
        files = {entry.file: entry for entry in replayed.files if origins.is_ours(entry.file)} | files
    recipe = base.recipe | {"output": base.recipe["output"] | {"origins": True}}
    _publish_again(opened, snapshot, files.values(), recipe=recipe, encoders=prepared.encoders | base.encoders)
    return True


def _publish_again(opened: Build, snapshot: Snapshot, files: Iterable[FileEntry], **changes: Any) -> None:
    """Publish the same chunks under a changed manifest. `files` are all that are not chunks."""
    base, prepared, entries = snapshot.base, opened.prepared, sorted(files, key=lambda entry: entry.file)
    assert base is not None
    changed = base.model_copy(update=changes | {"files": entries, "digest": digest_of(base.chunks, entries)})
    prepared.destination.publish(Release(changed, prepared.cache.chunks), snapshot.sequence_number)
    prepared.destination.memory.forget()


def _replayed(opened: Build, snapshot: Snapshot) -> Iterator[tuple[Manifest, StageProgress, StageProgress]]:
    """For each append whose inputs are there: the dataset as it then stood, and the pieces and chunks that it took."""
    if (published := snapshot.base) is None:
        return
    base, then_files = None, published_rows.as_appended(opened.prepared.destination.path, snapshot)
    for count, added in enumerate(published.appends(), 1):
        wanted = {entry.identity for entry in added.inputs if not entry.is_empty}
        files = [each for each in then_files if each.identity in wanted]
        if len(files) < len(wanted):  # data in memory, or the files of another series
            base = append.as_it_stood(published, count)
            continue
        then = replace(opened, prepared=opened.prepared.starting_at(added.start_index))
        earlier = divide(then.prepared, snapshot.sequence_number, files, base)
        earlier = replace(earlier, published_inputs=published.inputs)
        piece_progress, chunk_progress = pieces(then, earlier), StageProgress()
        chunk_plan(then, earlier, piece_progress)
        chunks(then, earlier, None, chunk_progress, piece_progress)
        base = assemble(then, earlier)
        yield base, piece_progress, chunk_progress
