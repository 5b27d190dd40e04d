"""Reading one part of an input in a worker, from a file or from data in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from shardwright import sources
from shardwright.core.errors import DataError
from shardwright.engine.inputs.downloads import Downloads
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.inputs.stamps import failing_if_changed
from shardwright.recipe.inputs import Input
from shardwright.sources.base import Block, InputFile, Part, Scan, row_count

Read = Callable[[], AbstractContextManager[Iterator[Block]]]
"""Travels to a worker, and gives a part's records there. Leaving the block fails if the file has changed."""


def from_file(scanned: ScannedFile, number: int, downloads: Downloads) -> Read:
    """`number` is a place in the file's parts."""
    assert scanned.file is not None
    # A task would otherwise carry the list of all its file's parts.
    return partial(_read_file, scanned.file, replace(scanned.scan, parts=[scanned.scan.parts[number]]), downloads)


class FromMemory:
    """Packs stretches of the inputs that are data in memory."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        self._selected: dict[int, Any] = {}

    def rows(self, number: int, start: int, stop: int) -> Read:
        from shardwright.sources import memory

        given = self._inputs[number]
        if number not in self._selected:
            self._selected[number] = memory.select(given)
        return partial(_unpack, memory.pack(self._selected[number], start, stop), given.fields, given.types)


@contextmanager
def _read_file(file: InputFile, scan: Scan, downloads: Downloads) -> Iterator[Iterator[Block]]:
    with failing_if_changed(downloads.through(file), scan.digest, scan.depends_on) as watched:
        yield _counted(watched, scan.parts[0])


def _counted(file: InputFile, part: Part) -> Iterator[Block]:
    rows = 0
    for block in sources.read(file, part):
        rows += row_count(block)
        yield block
    if part.rows not in (None, rows):
        raise DataError(f"{file.location} gave {rows:,} records where {part.rows:,} were counted")


@contextmanager
def _unpack(payload: bytes, fields: Any, types: Any) -> Iterator[Iterator[Block]]:
    from shardwright.sources import memory

    yield sources.shape(memory.unpack(payload), fields, types)
