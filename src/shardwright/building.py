"""A whole build: the five stages in order."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate

from shardwright import stages
from shardwright.builder import Builder, open_builder
from shardwright.manifest import Manifest
from shardwright.options import explained
from shardwright.progress import counted, in_bytes
from shardwright.recipe import Recipe
from shardwright.recipe.sections import Run
from shardwright.snapshots.dividing import divide
from shardwright.snapshots.model import Snapshot
from shardwright.stages import results
from shardwright.stages.index import assemble
from shardwright.stages.tally import Tally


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


def build(recipe: Recipe | str | os.PathLike[str], *, workers: int | None = None, repair: bool = False) -> BuildResult:
    """Build a recipe, or the recipe in a YAML file, redoing only what has changed.

    The output's bytes do not depend on `workers`. With `repair`, every file that is kept is checked by
    content, and what is damaged is built again.

    Raises `RecipeError` for a wrong call or recipe, and another `ShardwrightError` for bad data or a
    failed build. Nothing is then published, and all finished work is kept for the next try.
    """
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.from_file(recipe)
    with open_builder(with_workers(recipe, workers), repair=repair) as builder:
        return run_stages(builder)


def with_workers(recipe: Recipe, workers: int | None) -> Recipe:
    if workers is None:
        return recipe
    with explained():
        return recipe.model_copy(update={"run": Run.model_validate(dict(recipe.run) | {"workers": workers})})


def run_stages(builder: Builder) -> BuildResult:
    pieces, chunks = Tally(), Tally()
    with ExitStack() as turn:
        snapshot = _snapshot_in_turn(builder, turn)
        mended_pieces, mended_chunks = _replay_appends(builder, snapshot) if builder.repair else (0, 0)
        if published := results.confirmed(builder, snapshot):
            pieces.reuse(range(len(snapshot.pieces)))
        else:
            stages.pieces(builder, snapshot, None, pieces)
            stages.chunk_plan(builder, snapshot, pieces)
            stages.chunks(builder, snapshot, None, chunks, pieces)
            published = stages.index(builder, snapshot, chunks)
    manifest = published.manifest
    result = BuildResult(
        path=str(published.folder),
        digest=manifest.digest,
        rows=manifest.rows,
        rejected=manifest.rejected,
        pieces_built=len(pieces.built) + mended_pieces,
        pieces_reused=len(pieces.reused),
        chunks_built=len(chunks.built) + mended_chunks,
        chunks_reused=len(manifest.chunks) - len(chunks.built) - mended_chunks,
    )
    if snapshot.base and not snapshot.new_files:
        builder.progress.note("nothing new to append")
    builder.progress.note(_totals(result, manifest))
    return result


def _snapshot_in_turn(builder: Builder, turn: ExitStack) -> Snapshot:
    if builder.job.recipe.output.mode == "append":  # each append builds on the one before it
        turn.enter_context(builder.turn(None))
        return stages.raw_inputs(builder)
    snapshot = stages.raw_inputs(builder)
    turn.enter_context(builder.turn(snapshot))
    return snapshot


def _replay_appends(builder: Builder, snapshot: Snapshot) -> tuple[int, int]:
    """Go through each published append again, to put what it has lost back in the cache.

    Returns how many pieces and chunks that took.
    """
    if (published := snapshot.base) is None:
        return 0, 0
    base, pieces_built, chunks_built = None, 0, 0
    for count in accumulate([append.inputs for append in published.history or []] or [len(published.inputs)]):
        names = {(entry.input, entry.file) for entry in published.inputs[:count]}
        files = [each for each in snapshot.files if (each.input, each.name) in names]
        if len(files) < count:  # data in memory, which is gone
            break
        earlier = divide(builder.job, snapshot.ticket, files, [], base)
        pieces, chunks = stages.pieces(builder, earlier), Tally()
        stages.chunk_plan(builder, earlier, pieces)
        stages.chunks(builder, earlier, None, chunks, pieces)
        base = assemble(builder, earlier, chunks)
        pieces_built, chunks_built = pieces_built + len(pieces.built), chunks_built + len(chunks.built)
    return pieces_built, chunks_built


def _totals(result: BuildResult, manifest: Manifest) -> str:
    tokens = sum(chunk.tokens or 0 for chunk in manifest.chunks)
    size = in_bytes(sum(entry.file_bytes for entry in manifest.entries))
    held = [counted(result.rows, "row"), *([counted(tokens, "token")] if tokens else []), size]
    read = counted(manifest.counts[0].rows_in, "record")
    rejected = f"; {counted(result.rejected, 'record')} rejected, see rejected.jsonl" if result.rejected else ""
    return (
        f"{counted(len(manifest.chunks), 'chunk')} ({', '.join(held)}) from {read}{rejected}\n"
        f"pieces: {result.pieces_built:,} built, {result.pieces_reused:,} reused; "
        f"chunks: {result.chunks_built:,} built, {result.chunks_reused:,} reused"
    )
