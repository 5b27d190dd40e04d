"""Parsing each new local file as soon as it is hashed, so that the disk gives it only once.

Files that together exceed the memory would have left the file cache by the time of the pieces stage. Only the
order of the work changes here: `raw_inputs` and `pieces` follow as always, and find these scans and pieces done.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from shardwright import sources
from shardwright.core.progress import in_bytes
from shardwright.engine import pieces
from shardwright.engine.chunks.guessing import Guesses, can_guess
from shardwright.engine.inputs import grouping, results
from shardwright.engine.inputs.dividing import keyed_parts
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
from shardwright.sources.base import InputFile

_FILES_FOR_A_WORKER = 8
"""Workers idle while the last early pieces end, so no file may be a large share of one worker's work."""


def build_early_pieces(build: Build, listings: Listings, known: KnownScans) -> None:
    """Hash files and build their pieces, for as long as that is safe and saves a read."""
    prepared = build.prepared
    if not _needs_no_snapshot(build):
        return
    found = [listings.discover(number) for number in range(len(prepared.chains))]
    files = [(number, file) for number, each in enumerate(found) for file in each.files]
    if not _would_be_read_twice(build, [file for _, file in files]):  # first, since it needs no look at the scans
        return
    if not _would_be_read_twice(build, new := [file for n, file in files if not known.of(n, file, False)]):
        return
    for warning in (*(warning for each in found for warning in each.warnings), *prepared.warnings):
        listings.warn(warning)
    size = in_bytes(sum(file.stat.size for file in new))
    build.progress.note(f"{size} of new files exceed the memory, so each is parsed as soon as it is hashed")
    with build.turn(prepared.fingerprint), ExitStack() as stack:
        so_far = Snapshot(prepared.fingerprint, listings.sequence_number, [], [], {})
        guesses = stack.enter_context(Guesses(build, so_far, grows=True)) if can_guess(prepared) else None
        _Pass(build, known, so_far, guesses).run(files, len(new))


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


def _would_be_read_twice(build: Build, files: Sequence[InputFile]) -> bool:
    sizes = [file.stat.size for file in files]
    return (
        sum(sizes) > (build.prepared.recipe.run.memory or usable_memory() // 2)
        and sum(sizes) >= _FILES_FOR_A_WORKER * build.executor.workers * max(sizes)
        and all(file.location.is_local for file in files)
    )


class _Pass:
    """Goes through the files in order, and adds them and their pieces to a snapshot that starts empty."""

    def __init__(self, build: Build, known: KnownScans, so_far: Snapshot, guesses: Guesses | None) -> None:
        self._build, self._known, self._so_far, self._guesses = build, known, so_far, guesses
        self._stored = results.stored_pieces(build.prepared)
        self._first_of_input: dict[int, ScannedFile] = {}
        self._divided = 0
        """How many of the snapshot's files have their pieces. A small one waits, since the next might join it."""

    def run(self, files: Sequence[tuple[int, InputFile]], unhashed: int) -> None:
        build, work = self._build, partial(errands.run_either, staging.build_piece)
        for outcome in build.run("pieces", work, pieces.runners_of(build), self._tasks(files), unhashed, "files"):
            if isinstance(outcome, staging.Built):
                pieces.take_in(build, outcome)
                build.early_pieces.add(self._so_far.pieces[outcome.number].key)
                if self._guesses:
                    self._guesses.on_built(outcome.number, outcome.size)
            elif isinstance(outcome.result, ScannedFile):
                self._known.add([outcome.result])
            elif self._guesses:
                self._guesses.on_done(outcome.result)

    def _tasks(self, files: Sequence[tuple[int, InputFile]]) -> Iterator[Task]:
        """A file is hashed only when no piece is ready, so the hashing stays just a few files ahead."""
        downloads, added = Downloads.of(self._build.prepared.cache), self._so_far.files
        for number, file in files:
            if not self._hashed(number, file):
                yield Task(f"hashing {file.location}", Errand(partial(_scanned, number, file, downloads)))
            while len(added) < len(files) and (scanned := self._hashed(*files[len(added)])):
                stands_alone = grouping.stands_alone(scanned.scan)
                may_be_grouped = not stands_alone and self._divided < len(added)
                if may_be_grouped or self._raises_doubts(scanned):
                    return
                added.append(scanned)
                if stands_alone:
                    yield from self._tasks_for(self._divide())

    def _hashed(self, input: int, file: InputFile) -> ScannedFile | None:
        scan = self._known.of(input, file, False)
        return ScannedFile(input, file.name, file, scan) if scan else None

    def _raises_doubts(self, scanned: ScannedFile) -> bool:
        """A warning may lead to another recipe, so users should see it before hours of work and not after."""
        recipe, first = self._build.prepared.recipe, self._first_of_input.setdefault(scanned.input, scanned)
        pair = [(each.file, each.scan) for each in (first, scanned) if each.file]
        return bool(scanned.scan.warnings or sources.doubts(recipe.inputs[scanned.input], recipe.folder, pair))

    def _divide(self) -> dict[int, Piece]:
        """Give the last files their pieces. Returns those that the cache lacks."""
        files, own, first = self._so_far.files, self._so_far.pieces, len(self._so_far.pieces)
        for number, each in enumerate(files[self._divided :], self._divided):
            chain = self._build.prepared.chains[each.input]
            parts = keyed_parts(chain.reading_key, [(number, each)])
            own += (Piece(chain.piece_key([part]), (part,)) for part in parts)
        self._divided = len(files)
        return {number: piece for number, piece in enumerate(own[first:], first) if piece.key not in self._stored}

    def _tasks_for(self, missing: dict[int, Piece]) -> Iterator[Task]:
        # Progress is counted in files, by the tasks that hash them.
        tasks = (replace(task, size=0) for task in pieces.tasks_for(self._build, self._so_far, missing))
        if not self._guesses:
            return tasks
        self._guesses.expect(missing)
        return self._guesses.among(tasks)


def _scanned(input: int, file: InputFile, downloads: Downloads) -> ScannedFile:
    return ScannedFile(input, file.name, file, scan_file(file, False, 0, downloads))
