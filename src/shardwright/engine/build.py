"""A whole build: the five stages in order."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from shardwright.core.errors import storage_errors
from shardwright.core.manifest import Manifest
from shardwright.core.options import explained
from shardwright.core.progress import Progress, counted, for_standard_error, in_bytes
from shardwright.core.storage import temporary
from shardwright.engine.cache import announcing
from shardwright.engine.chunks import chunks, pieces_and_first_chunks
from shardwright.engine.earlier_appends import replay_appends, update_appends
from shardwright.engine.early_pieces import early_pieces
from shardwright.engine.inputs import raw_inputs, results
from shardwright.engine.inputs.downloads import Downloads
from shardwright.engine.inputs.listings import Listings
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.inputs.unchanged import Unchanged
from shardwright.engine.pieces import count_present
from shardwright.engine.plan import chunk_plan
from shardwright.engine.prepared import PreparedRecipe, format_of
from shardwright.engine.publish import index
from shardwright.engine.stage import Build, StageProgress
from shardwright.executors import Executor, open_executor
from shardwright.recipe import Recipe
from shardwright.recipe.sections import Run


@dataclass(frozen=True)
class BuildResult:
    path: str
    """The real folder that holds the manifest."""
    digest: str
    rows: int
    """Over all splits."""
    rejected: int
    pieces_built: int
    pieces_reused: int
    chunks_built: int
    chunks_reused: int

    def __fspath__(self) -> str:
        """So that the result goes wherever a path does, as in `sw.open(result)`."""
        return self.path


def build(recipe: Recipe | str | os.PathLike[str], *, workers: int | None = None, repair: bool = False) -> BuildResult:
    """Build a recipe, or the recipe in a YAML file, redoing only what has changed.

    The output's bytes do not depend on `workers`. With `repair`, every file that is kept is checked by
    content, and what is damaged is built again.

    Raises `RecipeError` for a wrong call or recipe, and another `ShardwrightError` for bad data or a
    failed build. Nothing is then published, and all finished work is kept for the next try.
    """
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.from_file(recipe)
    with open_build(with_workers(recipe, workers), repair=repair) as opened:
        return run_stages(opened)


@contextmanager
def open_build(
    recipe: Recipe | str | os.PathLike[str],
    *,
    executor: Executor | None = None,
    progress: Progress | None = None,
    repair: bool = False,
    read_only: bool = False,
) -> Iterator[Build]:
    """Prepare a recipe for running stages. Unless `read_only`, `gc` keeps away until the block ends."""
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.from_file(recipe)
    with storage_errors(), ExitStack() as stack:
        stack.callback(temporary.remove_abandoned)  # last, since an interrupted build kills its workers
        format_of(recipe)  # imported once here, and not in each worker that is forked below
        # Early, since a recipe's modules and an object store's client may start threads, which rule out a fork.
        executor = executor or stack.enter_context(open_executor(recipe.run))
        prepared = PreparedRecipe.prepare(recipe)
        progress = progress or for_standard_error()
        prepared.destination.check_ours(progress.warn)
        for folder in () if read_only else {prepared.destination.control, prepared.cache.root}:
            stack.enter_context(announcing.building(folder, progress.note))
        yield Build(prepared.with_imports(), executor, progress, repair)


def with_workers(recipe: Recipe, workers: int | None) -> Recipe:
    if workers is None:
        return recipe
    with explained():
        return recipe.model_copy(update={"run": Run.model_validate(dict(recipe.run) | {"workers": workers})})


def run_stages(opened: Build) -> BuildResult:
    piece_progress, chunk_progress = StageProgress(), StageProgress()
    with ExitStack() as turn:
        if opened.prepared.recipe.output.mode == "append":  # each append builds on the one before it
            turn.enter_context(opened.turn(""))
        listings = Listings(opened)
        if found := (unchanged := Unchanged(opened, listings)).confirmed():
            folder, (figures, held) = found
            return _told(opened, BuildResult(**figures | {"path": str(folder)}), held)
        snapshot, rewritten = update_appends(opened, raw_inputs(opened, listings=listings, head_start=early_pieces))
        published = _finished_in_turn(opened, snapshot, turn)
        mended_pieces, mended_chunks = replay_appends(opened, snapshot) if opened.repair else (0, 0)
        mended_chunks += rewritten
        if published:
            count_present(opened, snapshot, range(len(snapshot.pieces)), piece_progress)
        else:
            pieces_and_first_chunks(opened, snapshot, None, piece_progress)
        Downloads.of(opened.prepared.cache).remove()  # the later stages need the room
        if not published:
            chunk_plan(opened, snapshot, piece_progress)
            chunks(opened, snapshot, None, chunk_progress, piece_progress)
            published = index(opened, snapshot)
    manifest = published.manifest
    result = BuildResult(
        path=str(published.folder),
        digest=manifest.digest,
        rows=manifest.rows,
        rejected=manifest.rejected,
        pieces_built=len(piece_progress.built) + mended_pieces,
        pieces_reused=len(piece_progress.reused),
        chunks_built=len(chunk_progress.built) + mended_chunks,
        chunks_reused=len(manifest.chunks) - len(chunk_progress.built) - mended_chunks,
    )
    if snapshot.base and not snapshot.new_files:
        opened.progress.note("nothing new to append")
    again = replace(
        result, pieces_built=0, pieces_reused=len(snapshot.pieces), chunks_built=0, chunks_reused=len(manifest.chunks)
    )
    unchanged.remember(snapshot, published, [again, held := _held(manifest)])
    return _told(opened, result, held)


def _finished_in_turn(opened: Build, snapshot: Snapshot, turn: ExitStack) -> results.Published | None:
    """The snapshot's dataset, if it is finished. Otherwise this build has the turn to make it."""
    if opened.prepared.recipe.output.mode != "append":
        if published := results.confirmed(opened, snapshot):  # with nothing to do, no turn is needed
            return published
        turn.enter_context(opened.turn(snapshot.id))
    return results.confirmed(opened, snapshot)


def _held(manifest: Manifest) -> str:
    tokens = sum(chunk.tokens or 0 for chunk in manifest.chunks)
    size = in_bytes(sum(entry.file_bytes for entry in manifest.entries))
    held = [counted(manifest.rows, "row"), *([counted(tokens, "token")] if tokens else []), size]
    read = counted(manifest.counts[0].rows_in, "record")
    rejected = f"; {counted(manifest.rejected, 'record')} rejected, see rejected.jsonl" if manifest.rejected else ""
    return f"{counted(len(manifest.chunks), 'chunk')} ({', '.join(held)}) from {read}{rejected}"


def _told(opened: Build, result: BuildResult, held: str) -> BuildResult:
    opened.progress.note(
        held,
        f"pieces: {result.pieces_built:,} built, {result.pieces_reused:,} reused; "
        f"chunks: {result.chunks_built:,} built, {result.chunks_reused:,} reused",
    )
    return result
