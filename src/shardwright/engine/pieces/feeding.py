"""Making the feed that carries a unit to a worker."""

from typing import Any

import numpy as np
import numpy.typing as npt

from shardwright.engine.inputs.snapshot import Snapshot, Unit
from shardwright.engine.pieces.readers import Feed, FileFeed, FileLabel, MemoryFeed, WholeFile
from shardwright.engine.prepared import PreparedRecipe


class Feeder:
    def __init__(self, prepared: PreparedRecipe, snapshot: Snapshot) -> None:
        self._job, self._files = prepared, snapshot.files
        self._data: dict[int, Any] = {}
        self._last_whole: dict[int, WholeFile] = {}

    def feed(self, unit: Unit, chosen: npt.NDArray[np.int64] | None = None) -> Feed:
        """A unit of a file, or only the `chosen` rows of it."""
        assert unit.file is not None
        chosen = unit.chosen if chosen is None else chosen
        return self._part(unit.file, unit.part, unit.first_row, chosen, self.about(unit.input, [unit.file]))

    def about(self, input_number: int, files: list[int], whole: bool = True) -> dict[str, Any]:
        """The fields that every kind of feed has."""
        labels = {number: FileLabel(self._files[number].name, self._files[number].shown) for number in files}
        if whole and any(operation.reads_whole_file for operation in self._job.operations(input_number)):
            self._last_whole = {number: self._last_whole.get(number) or self._whole(number) for number in files}
            return {"input": input_number, "labels": labels, "whole_files": self._last_whole}
        return {"input": input_number, "labels": labels}

    def _whole(self, number: int) -> WholeFile:
        each = self._files[number]
        starts = np.cumsum([0, *(part.rows or 0 for part in each.scan.parts)]).tolist()
        about = self.about(each.input, [number], whole=False)
        feeds = [self._part(number, part, starts[part], None, about) for part in range(len(each.scan.parts))]
        return WholeFile(each.scan.digest, feeds)

    def _part(
        self, number: int, place: int, first_row: int, chosen: npt.NDArray[np.int64] | None, about: dict[str, Any]
    ) -> Feed:
        each = self._files[number]
        scan, part = each.scan, each.scan.parts[place]
        about = about | {"number": number, "chosen": chosen}
        if each.file:
            return FileFeed(
                **about, first_row=first_row, file=each.file, part=part, digest=scan.digest, depends_on=scan.depends_on
            )
        from shardwright.sources import memory

        given = self._job.recipe.inputs[each.input]
        if each.input not in self._data:
            self._data[each.input] = memory.select(given)
        start, stop = part.where if chosen is None else (int(chosen[0]), int(chosen[-1]) + 1)
        payload = memory.pack(self._data[each.input], start, stop)
        return MemoryFeed(**about, first_row=start, payload=payload, fields=given.fields, types=given.types)
