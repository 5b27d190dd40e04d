"""Parsing each new local file as soon as it is hashed, so that the disk gives it only once.

Files that together exceed the memory would have left the file cache by the time of the pieces stage. Only the
order of the work changes here: `raw_inputs` and `pieces` follow as always, and find these scans and pieces done.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter

from shardwright.core import gc_pause
from shardwright.engine import pieces
from shardwright.engine.chunks.guessing import Guesses, can_guess
from shardwright.engine.inputs import grouping, results, store
from shardwright.engine.inputs.dividing import keyed_parts, pieces_of
from shardwright.engine.inputs.doubting import input_doubts
from shardwright.engine.inputs.downloads import Downloads
from shardwright.engine.inputs.known import KnownScans
from shardwright.engine.inputs.listings import Listings
from shardwright.engine.inputs.scanning import scan_file
from shardwright.engine.inputs.snapshot import Piece, ScannedFile, Snapshot
from shardwright.engine.pieces import errands, staging
from shardwright.engine.pieces.errands import Errand
from shardwright.engine.stage import Build
from shardwright.executors import Task
from shardwright.executors.cores import usable_memory
from shardwright.sources.base import InputFile, Scan

Listed = tuple[int, InputFile]
"""A file with the number of its input."""

_FILES_FOR_A_WORKER = 8
"""Workers do not share an early piece, so no file may be a large part of one worker's work."""
_PIN_AT_GROWTH = 1.25
"""A pin lists all the pieces so far, so writing one for each file would take quadratic time."""


@contextmanager
def early_pieces(build: Build, earlier: store.StoredSnapshot, listings: Listings, known: KnownScans) -> Iterator[None]:
    """Hash files and build their pieces, while that is safe and saves a read. The body stores the whole snapshot."""
    prepared = build.prepared
    with gc_pause.paused():
        files = _listed(build, listings) if _needs_no_snapshot(build) else []
        # All the files first, since that needs no look at the stored scans.
        new = [each for each in files if not _scan_of(each, known)] if _exceed_memory(build, files) else []
    if not (_exceed_memory(build, new) and _spread_evenly(build, new)) or _may_have_news(build, earlier):
        yield
        return
    # These warnings need no hashes, and `raw_inputs` would give them only after most of the work.
    listings.warn_of_recipe(files)
    listings.warn_of_unread()
    pin = f"early pieces of {prepared.destination.path.url}"
    # The snapshot has no id yet, so the lease is named after the recipe.
    with build.turn(prepared.fingerprint), ExitStack() as stack:
        so_far = Snapshot(prepared.fingerprint, listings.sequence_number, [], [], {})
        may_guess = can_guess(prepared, total_is_known=False)
        guesses = stack.enter_context(Guesses(build, so_far, grows=True)) if may_guess else None
        _Pass(build, known, so_far, guesses, pin).run(files, len(new))
    yield
    store.unpin(prepared.cache, pin)


def _needs_no_snapshot(build: Build) -> bool:
    """Whether a file's pieces follow from that file alone, and are built on this machine with no check before."""
    recipe, chains = build.prepared.recipe, build.prepared.chains
    return recipe.run.executor == "local" and not (
        build.repair
        or recipe.exclude
        or recipe.output.mode == "append"
        or any(given.in_memory or given.limit or given.sample for given in recipe.inputs)
        or any(chain.gpu_steps() or chain.span() > 1 for chain in chains)
    )


def _listed(build: Build, listings: Listings) -> list[Listed]:
    return [(number, file) for number in range(len(build.prepared.chains)) for file in listings.discover(number).files]


def _scan_of(listed: Listed, known: KnownScans) -> Scan | None:
    return known.of(*listed, count_rows=False)


def _exceed_memory(build: Build, files: Sequence[Listed]) -> bool:
    room = build.prepared.recipe.run.memory or usable_memory() // 2
    return sum(file.stat.size for _, file in files) > room and all(file.location.is_local for _, file in files)


def _spread_evenly(build: Build, files: Sequence[Listed]) -> bool:
    """An input with steps of its own is also judged alone, since those may take most of the time."""
    inputs, least = build.prepared.recipe.inputs, _FILES_FOR_A_WORKER * build.executor.workers
    alone = [list(own) for number, own in groupby(files, itemgetter(0)) if inputs[number].steps]
    sizes = ([file.stat.size for _, file in group] for group in (files, *alone))
    return all(sum(each) >= least * max(each) for each in sizes)


def _may_have_news(build: Build, earlier: store.StoredSnapshot) -> bool:
    """Whether taking the snapshot may give a warning that users should see before the work starts."""
    prepared = build.prepared
    if earlier.fingerprint not in ("", prepared.fingerprint):
        return True
    published = prepared.destination.published(as_seen=True)
    return published is not None and (published[1].recipe != prepared.description or bool(prepared.recipe.splits))


class _Pass:
    """Goes through the files in order, and adds them and their pieces to a snapshot that starts empty.

    The last few files are still being hashed when it runs out of tasks. The pieces stage takes care of those.
    """

    def __init__(self, build: Build, known: KnownScans, so_far: Snapshot, guesses: Guesses | None, pin: str) -> None:
        self._build, self._known, self._so_far, self._guesses, self._pin = build, known, so_far, guesses, pin
        self._stored = results.stored_pieces(build.prepared)
        self._first_of_input: dict[int, ScannedFile] = {}
        self._pinned = 0

    def run(self, files: Sequence[Listed], unhashed: int) -> None:
        build, work = self._build, partial(errands.run_either, staging.build_piece)
        outcomes: Iterator[staging.Built | errands.ErrandDone]
        outcomes = build.run("pieces", work, pieces.runners_of(build), self._tasks(files), unhashed, "files")
        for outcome in outcomes:
            if isinstance(outcome, staging.Built):
                self._on_built(outcome)
            elif isinstance(outcome.result, ScannedFile):
                self._known.learn(outcome.result)
            elif self._guesses:
                self._guesses.on_done(outcome.result)

    def _on_built(self, built: staging.Built) -> None:
        build, so_far = self._build, self._so_far
        if not build.early_pieces:
            build.progress.note("the new files exceed the memory, so they are parsed while they are being hashed")
        pieces.take_in(build, built)
        build.early_pieces.add(so_far.pieces[built.number].key)
        if self._guesses:
            self._guesses.on_built(built.number, built.size)
        if len(so_far.pieces) >= _PIN_AT_GROWTH * self._pinned:  # so that `gc` spares them if this build dies
            store.save_pinned(build.prepared, replace(so_far), self._pin)  # a copy, since a snapshot keeps its id
            self._pinned = len(so_far.pieces)

    def _tasks(self, files: Sequence[Listed]) -> Iterator[Task]:
        """A file is hashed only when no piece is ready, so the hashing stays just a few files ahead."""
        downloads, taken = Downloads.of(self._build.prepared.cache), 0
        waiting: list[ScannedFile] = []  # a small file, until the next shows whether the two might share a piece
        for listed in files:
            if not _scan_of(listed, self._known):
                yield Task(f"hashing {listed[1].location}", Errand(partial(_scanned, *listed, downloads)))
            while taken < len(files) and (scan := _scan_of(files[taken], self._known)):
                (number, file), is_small = files[taken], not grouping.stands_alone(scan)
                scanned, taken = ScannedFile(number, file.name, file, scan), taken + 1
                first = self._first_of_input.setdefault(number, scanned)
                if (is_small and waiting) or self._is_doubtful(scanned, beside=first):
                    return
                waiting.append(scanned)
                if not is_small:
                    yield from self._tasks_for(self._add(waiting))
                    waiting.clear()

    def _is_doubtful(self, scanned: ScannedFile, beside: ScannedFile) -> bool:
        """A warning may lead to another recipe, so users should see it before hours of work and not after."""
        return bool(scanned.scan.warnings or input_doubts(self._build.prepared, scanned.input, [beside, scanned]))

    def _add(self, files: Sequence[ScannedFile]) -> dict[int, Piece]:
        """Add files and their pieces to the snapshot. Returns those pieces that the cache lacks, by number."""
        so_far, first = self._so_far, len(self._so_far.pieces)
        for each in files:
            chain = self._build.prepared.chains[each.input]
            parts = keyed_parts(chain.reading_key, [(len(so_far.files), each)])
            so_far.files.append(each)
            so_far.pieces.extend(pieces_of(chain, list(parts)))
        added = enumerate(so_far.pieces[first:], first)
        return {number: piece for number, piece in added if piece.key not in self._stored}

    def _tasks_for(self, missing: dict[int, Piece]) -> Iterator[Task]:
        # Progress is counted in files, by the tasks that hash them.
        tasks = (replace(task, size=0) for task in pieces.tasks_for(self._build, self._so_far, missing))
        if not self._guesses:
            return tasks
        self._guesses.expect(missing)
        return self._guesses.among(tasks)


def _scanned(input: int, file: InputFile, downloads: Downloads) -> ScannedFile:
    return ScannedFile(input, file.name, file, scan_file(file, count_rows=False, total=0, downloads=downloads))
