"""Tar archives, plain or compressed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse, islice
from typing import Any

from shardwright.formats.shared import tars
from shardwright.formats.shared.samples import Sample
from shardwright.sources.base import PART_BYTES, InputFile, Part
from shardwright.sources.shared import archive
from shardwright.sources.shared.compression import MAGIC_BYTES, codec_of, open_decompressed


class Tar(archive.Archive):
    name = "tar"
    suffixes = (".tar", ".tgz", ".tbz2", ".txz", ".tzst")

    @contextmanager
    def open(self, file: InputFile, *, any_order: bool) -> Iterator[tars.TarReader]:
        with open_decompressed(file) as stream:
            if stream.seekable() or not any_order:
                yield tars.TarReader(stream)
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy, 1 << 20)
                yield tars.TarReader(copy)

    def parts(self, file: InputFile, whole: list[Sample], apart: bool) -> Iterator[tuple[range, Any]]:
        compressed = codec_of(file, file.location.read(0, MAGIC_BYTES))
        if compressed and whole:
            yield range(len(whole)), {"row": 0} if apart else {"offset": 0}
        elif apart:
            yield from super().parts(file, whole, apart)
        else:
            yield from ((rows, {"offset": whole[rows.start].first.start}) for rows in archive.cut(whole, PART_BYTES))

    def part_samples(self, file: InputFile, part: Part) -> Iterator[Sample]:
        if "offset" not in part.where:
            yield from super().part_samples(file, part)
            return
        with open_decompressed(file) as stream:
            reader = tars.TarReader(stream, part.where["offset"])
            found = self.runs(reader.members(), partial(archive.load, reader))
            yield from islice(filterfalse(archive.is_aside, found), part.rows)
