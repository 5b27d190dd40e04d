"""What a build would redo, and why."""

from dataclasses import dataclass, field
from typing import Any

from shardwright.core.errors import escaped_lines
from shardwright.core.storage import locate
from shardwright.engine.cache import DamagedCache
from shardwright.engine.changes import changed_files, changed_keys
from shardwright.engine.chunks.freeing import freed_pieces
from shardwright.engine.inputs import look, published_rows, reruns, results, store
from shardwright.engine.inputs.listings import Listings
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.plan import compute_plan
from shardwright.engine.stage import Build


@dataclass(frozen=True)
class Forecast:
    reasons: list[str]
    pieces_to_build: int
    pieces_to_reuse: int
    chunks_to_build: int | None
    """None until the pieces are built."""
    chunks_to_reuse: int | None
    steps_to_run: list[reruns.Rerun] = field(default_factory=list)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))

    def __str__(self) -> str:
        chunks = "not known until the pieces are built, since the steps decide the records"
        if self.chunks_to_build is not None:
            chunks = f"{self.chunks_to_build:,} to build, {self.chunks_to_reuse:,} to reuse"
        pieces = f"{self.pieces_to_build:,} to build, {self.pieces_to_reuse:,} to reuse"
        return escaped_lines(
            [*self.reasons, *reruns.as_lines(self.steps_to_run), f"pieces: {pieces}", f"chunks: {chunks}"]
        )


def forecast(build: Build) -> Forecast:
    cache = build.prepared.cache
    earlier = store.nearest(cache)
    snapshot = look(build, earlier, Listings(build, read_only=True))
    reasons = _reasons(build, earlier, snapshot) if earlier.id else ["nothing is cached: this is a first build"]
    if earlier.id and earlier.output != build.prepared.destination.path.url:
        reasons.insert(0, f"compared with {locate(earlier.output)}, which was built last with this cache")
    if not all(published_rows.unchecked(build.prepared, snapshot).values()):
        reasons.append("the published chunks that hold a newly listed record will be written again")
    elif done := results.finished(build, snapshot):
        reasons = [*reasons, f"nothing to build: {done.folder} is up to date"]
        return Forecast(reasons, 0, len(snapshot.pieces), 0, len(done.manifest.chunks))
    reasons = reasons or ["the last build did not finish, or its output has lost files"]
    if missing := len(results.missing_pieces(build.prepared, dict(enumerate(snapshot.pieces)))):
        steps = reruns.reruns(build.prepared, snapshot, earlier.chains, set(earlier.checkpoints))
        return Forecast(reasons, missing, len(snapshot.pieces) - missing, None, None, steps)
    try:
        plan = compute_plan(build, snapshot)
    except DamagedCache:
        reasons = [*reasons, "some cached pieces are damaged, and will be built again"]
        return Forecast(reasons, 0, len(snapshot.pieces), None, None)
    written = set(cache.receipts.children())
    unwritten = [number for number, chunk in enumerate(plan.chunks) if chunk.key not in written]
    reusable = len(plan.chunks) - len(unwritten) + (len(snapshot.base.chunks) if snapshot.base else 0)
    freed, steps = freed_pieces(build, snapshot, plan, unwritten), []
    if freed:
        reasons.append("these chunks need pieces that were freed (run.keep_pieces)")
        steps = reruns.reruns(build.prepared, snapshot, earlier.chains, set(earlier.checkpoints), freed)
    kept = len(snapshot.pieces) - len(freed)
    return Forecast([*reasons, *plan.warnings], len(freed), kept, len(unwritten), reusable, steps)


def _reasons(build: Build, earlier: store.StoredSnapshot, snapshot: Snapshot) -> list[str]:
    prepared = build.prepared
    reasons = list(changed_keys("recipe", earlier.description, prepared.description))
    if not reasons and earlier.fingerprint != prepared.fingerprint:
        same_steps = earlier.chains == list(map(reruns.summary_of, prepared.chains))
        reasons.append(f"{'the version of an encoder' if same_steps else 'a step'} has changed")
    files = [{(each.input, each.name): each.scan.digest for each in own} for own in (earlier.files, snapshot.files)]
    return [*reasons, *changed_files(*files)]
