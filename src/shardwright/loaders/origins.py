"""From a row or a token of a dataset to the records that it was made of."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from shardwright.core import manifest as manifests
from shardwright.core import origins
from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.manifest import Manifest
from shardwright.core.origins import ChunkOrigins, Origin
from shardwright.core.progress import counted
from shardwright.core.records.offsets import Numbers
from shardwright.core.storage import Location
from shardwright.loaders.split import PinnedSplit

_HOW_TO_ADD = "add `origins: true` to the recipe's `output` and build again, which rewrites no chunk"


class DatasetOrigins:
    """Reads the folder `origins/`. It needs nothing but the dataset."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._entries = {entry.file: entry for entry in manifest.files if origins.is_ours(entry.file)}
        if not self._entries:
            raise DataError(f"{folder} was built without origins: {_HOW_TO_ADD}")
        # The recipe is the last append's, so it does not name the inputs of another series.
        self._is_named = [each.start_index == manifest.start_index for each in manifest.appends() for _ in each.inputs]

    def of_chunk(self, number: int) -> ChunkOrigins:
        """`number` is a place in the manifest's `chunks`."""
        if (entry := self._entries.get(origins.rows_name(number))) is None:
            chunk = self.folder / self.manifest.chunks[number].file
            raise DataError(f"{chunk} was appended without origins: with its inputs in the recipe, {_HOW_TO_ADD}")
        return ChunkOrigins.read(self.folder, entry)

    def named(self, file: int, row: int, span: int = 1) -> Origin:
        entry = self.manifest.inputs[file]
        name = self.manifest.recipe["inputs"][entry.input].get("name") if self._is_named[file] else None
        return origins.named(entry.input, name, entry.file, row, span)


class Place(NamedTuple):
    """Where a row or a token is stored."""

    chunk: int
    """Among the split's."""
    row: int
    token_in_chunk: int
    token_in_row: int


class SplitOrigins:
    """Rows and tokens count from 0 through the split, as the manifest counts them."""

    def __init__(self, dataset: DatasetOrigins, split: str) -> None:
        manifest = dataset.manifest
        if split not in manifest.splits:
            raise RecipeError(f"{dataset.folder} has no split {split!r}: {suggest(split, manifest.splits)}")
        self._dataset, self._name = dataset, f"split {split!r} of {dataset.folder}"
        self._numbers = [number for number, chunk in enumerate(manifest.chunks) if chunk.split == split]
        self.chunks = [manifest.chunks[number] for number in self._numbers]
        self.rows_before = [0, *accumulate(chunk.rows for chunk in self.chunks)]
        self.tokens_before = [0, *accumulate(chunk.tokens or 0 for chunk in self.chunks)]
        self._has_tokens = all(chunk.tokens is not None for chunk in self.chunks)
        self._last: tuple[int, ChunkOrigins] | None = None

    @classmethod
    def of(cls, split: PinnedSplit) -> Self:
        if (manifest := manifests.read(split.folder)) is None:
            raise DataError(f"{split.folder} has no origins: it has no {manifests.NAME} of Shardwright's")
        found = cls(DatasetOrigins(split.folder, manifest), split.name)
        pinned = [chunk.files[0].sha256 for chunk in split.chunks]
        if pinned != [chunk.sha256 for chunk in found.chunks[: len(pinned)]]:
            raise DataError(f"{split} was replaced after it was opened: open it again")
        return found

    def of_chunk(self, number: int) -> ChunkOrigins:
        """The last one is kept, since the next question is often about it too."""
        if (last := self._last) is None or last[0] != number:
            last = self._last = number, self._dataset.of_chunk(self._numbers[number])
        return last[1]

    def of_row(self, row: int) -> list[Origin]:
        place = self.place_of_row(row)
        chunk = self.of_chunk(place.chunk)
        segments = np.arange(*np.searchsorted(chunk.chunk_row, [place.row, place.row + 1]))
        return list(self.described(place.chunk, segments, place.token_in_chunk))

    def of_tokens(self, start: int, stop: int) -> list[Origin]:
        """Padding comes from no record, and so has no origin."""
        if start == stop:
            return []
        found: list[Origin] = []
        first, last = self._chunk_of_token(start), self._chunk_of_token(stop - 1)
        for number in range(first, last + 1):
            chunk, before = self.of_chunk(number), self.tokens_before[number]
            if number == first:
                earliest = np.searchsorted(chunk.starts, start - before, "right") - 1
            else:  # a row that began in the chunk before came whole from there
                earliest = np.searchsorted(chunk.chunk_row, chunk.rows_before)
            segments = np.arange(earliest, np.searchsorted(chunk.starts, stop - before))
            for origin in self.described(number, segments, start - before):
                cut = max(-origin["offset"], 0)
                origin["first_token"] += cut
                origin["offset"] += cut
                origin["tokens"] = min(origin["tokens"] - cut, stop - start - origin["offset"])
                found.append(origin)
        return [origin for origin in found if origin["tokens"] > 0]

    def place_of_row(self, row: int) -> Place:
        if not 0 <= row < self.rows_before[-1]:
            raise RecipeError(f"there is no row {row}: {self._name} has {counted(self.rows_before[-1], 'row')}, from 0")
        number = bisect_right(self.rows_before, row) - 1
        chunk = self.of_chunk(number)
        own = row - self.rows_before[number] + chunk.rows_before
        return Place(number, own, int(chunk.starts[np.searchsorted(chunk.chunk_row, own)]), 0)

    def place_of_token(self, token: int) -> Place:
        number = self._chunk_of_token(token)
        chunk, own = self.of_chunk(number), token - self.tokens_before[number]
        starts = chunk.starts
        row = int(chunk.chunk_row[np.searchsorted(starts, own, "right") - 1])
        return Place(number, row, own, own - int(starts[np.searchsorted(chunk.chunk_row, row)]))

    def _chunk_of_token(self, token: int) -> int:
        if not self._has_tokens:
            raise RecipeError(f"not every row in {self._name} has tokens in `input_ids`: trace a row instead")
        if not 0 <= token < (total := self.tokens_before[-1]):
            raise RecipeError(f"there is no token {token}: {self._name} has {counted(total, 'token')}, from 0")
        return bisect_right(self.tokens_before, token) - 1

    def described(self, number: int, segments: Numbers, start: int) -> Iterator[Origin]:
        """Offsets count from the chunk's token `start`."""
        chunk = self.of_chunk(number)
        columns = chunk.file, chunk.row, chunk.span, chunk.first_token, chunk.tokens, chunk.starts - start
        for file, row, span, first, tokens, offset in zip(*(each[segments].tolist() for each in columns), strict=True):
            origin = self._dataset.named(file, row, span)
            if self._has_tokens:
                origin |= {"first_token": first, "tokens": tokens, "offset": offset}
            yield origin
