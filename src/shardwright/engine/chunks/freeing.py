"""Which pieces a chunk is made of, and removing their records for `run.keep_pieces: false`.

A freed piece keeps its ledger. So it can still be planned, and is built again only for a chunk that is missing.
"""

from collections.abc import Iterable

import numpy as np

from shardwright.engine.cache.ledger import records_file
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.plan.model import Plan, PlannedChunk
from shardwright.engine.stage import Build


class StagedPieces:
    """The snapshot's pieces whose records are in the cache, by number."""

    def __init__(self, build: Build, snapshot: Snapshot) -> None:
        self._build, self._files = build, [records_file(piece.key) for piece in snapshot.pieces]
        folder = build.prepared.cache.pieces
        names = {f"{folder.name}/{name}" for name in folder.children()}
        self.present = {number for number, file in enumerate(self._files) if file in names}

    @property
    def absent(self) -> set[int]:
        return set(range(len(self._files))) - self.present

    def needs(self, plan: Plan, chunks: Iterable[int]) -> dict[int, set[int]]:
        """The pieces of each of these chunks. The plan must not scatter."""
        numbers = {file.encode(): number for number, file in enumerate(self._files)}
        files, places = np.unique(plan.blocks.array["file"], return_inverse=True)
        piece_of_block = np.array([numbers[file] for file in files.tolist()], np.int64)[places]

        def pieces_of(chunk: PlannedChunk) -> set[int]:
            # Small chunks share a window, of whose blocks each needs only some.
            blocks = np.concatenate([plan.windows[window].blocks for window in chunk.windows])
            return set(piece_of_block[blocks[(chunk.blocks.start <= blocks) & (blocks < chunk.blocks.stop)]].tolist())

        return {number: pieces_of(plan.chunks[number]) for number in chunks}

    def free(self, pieces: Iterable[int]) -> None:
        if not self._build.prepared.recipe.run.keep_pieces:
            going, root = self.present.intersection(pieces), self._build.prepared.cache.root
            self._build.fetch_all(lambda number: (root / self._files[number]).unlink(), going)
            self.present -= going


def freed_pieces(build: Build, snapshot: Snapshot, plan: Plan, chunks: list[int]) -> list[int]:
    """Those that these chunks need."""
    recipe = build.prepared.recipe
    if recipe.run.keep_pieces or not chunks:
        return []
    staged = StagedPieces(build, snapshot)
    freed = staged.absent
    return sorted(freed if recipe.shuffle else freed & set().union(*staged.needs(plan, chunks).values()))
