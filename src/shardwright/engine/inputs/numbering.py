"""The numbers of chunks. The appends that share a `start_index` are a series, and count on from it."""

from collections import Counter
from collections.abc import Iterator

from shardwright.core.errors import RecipeError
from shardwright.core.manifest import Manifest
from shardwright.engine.prepared import PreparedRecipe


class Numbering:
    """Gives a build's chunks their numbers, and refuses one that a published chunk has."""

    def __init__(self, prepared: PreparedRecipe, base: Manifest | None) -> None:
        self._prepared = prepared
        self._used: Counter[tuple[int, str]] = Counter()
        """How many chunks there are, by `start_index` and folder."""
        slots = [
            (self._advance(append.start_index, split), chunk)
            for append in (base.appends() if base else [])
            for split, chunk in append.slots()
        ]
        self._published = {place for place, _ in slots}
        self.of_chunks = [number for (_, number), chunk in slots if chunk]
        """The number of each published chunk."""

    @property
    def first_free(self) -> int:
        """The lowest `start_index` that is past all published chunks."""
        return max((number + 1 for _, number in self._published), default=0)

    def next_in(self, split: str) -> int:
        folder, number = self._advance(self._prepared.recipe.output.start_index, split)
        if (folder, number) in self._published:
            raise RecipeError(
                f"output.start_index: {self._prepared.destination.path} has a chunk number {number} already: "
                f"start at {self.first_free} or later"
            )
        return number

    def _advance(self, start: int, split: str) -> tuple[str, int]:
        folder = "" if self._prepared.format.layout == "flat" else split
        self._used[start, folder] += 1
        return folder, start + self._used[start, folder] - 1


def about_replacing(prepared: PreparedRecipe) -> Iterator[str]:
    """Whoever runs a script again with another start number most likely means to add to the folder."""
    output = prepared.recipe.output
    if output.mode == "replace" and output.start_index and (published := prepared.destination.published()):
        folder, old = published
        if old.start_index != output.start_index and not old.history:  # of appends, `check_ours` has warned
            yield (
                f"mode `replace` deletes the chunks in {folder}, which are numbered from {old.start_index}: "
                f"to keep them and add these from {output.start_index}, use mode `append`"
            )
