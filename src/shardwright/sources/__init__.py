"""Sources: from an input's path to its files, and from a file to its records."""

from collections.abc import Iterator

from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan, Source
from shardwright.sources.discovery import Discovery, discover
from shardwright.sources.registry import SOURCES
from shardwright.sources.shared import attachments
from shardwright.sources.shared.shaping import shape

__all__ = [
    "SOURCES",
    "BadRecord",
    "Block",
    "Discovery",
    "InputFile",
    "Part",
    "Scan",
    "Source",
    "discover",
    "read",
    "scan",
    "shape",
]


def scan(file: InputFile) -> Scan:
    """Hash a file, with all that it attaches, and divide it into parts."""
    if file.source.attach:
        return attachments.scan(file)
    return file.source.scan(file)


def read(file: InputFile, part: Part) -> Iterator[Block]:
    """A part's records, with the input's `attach`, `fields` and `schema` applied in that order."""
    source = file.source
    if source.attach:
        return shape(attachments.read(file, part), source.fields, source.types)
    return shape(source.read(file, part), source.fields, source.types)
