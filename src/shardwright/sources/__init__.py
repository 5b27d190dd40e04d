"""Sources: from an input's path to its files, and from a file to its records."""

from collections.abc import Iterator
from dataclasses import replace

from shardwright.core.records import nesting
from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan, Source
from shardwright.sources.discovery import discover, list_files
from shardwright.sources.discovery.listing import Discovery, Listing
from shardwright.sources.discovery.splitting import own_splits
from shardwright.sources.doubting import doubts, is_one_row_of_tokens
from shardwright.sources.registry import SOURCES
from shardwright.sources.shared import attachments, hive
from shardwright.sources.shared.shaping import shape

__all__ = [
    "SOURCES",
    "BadRecord",
    "Block",
    "Discovery",
    "InputFile",
    "Listing",
    "Part",
    "Scan",
    "Source",
    "discover",
    "doubts",
    "is_one_row_of_tokens",
    "list_files",
    "own_splits",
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
    """A part's records, with the input's `attach`, `hive_partitioning`, `fields` and `schema` applied in that order."""
    source = file.source
    if source.fields and any("." in name for name in source.fields):  # a source reads top-level fields only
        wider = (*source.fields, *sorted(nesting.roots(source.fields).difference(source.fields)))
        file = replace(file, source=source.model_copy(update={"fields": wider}))
    blocks = attachments.read(file, part) if source.attach else file.source.read(file, part)
    if source.hive_partitioning and (columns := hive.columns(file.name)):
        blocks = hive.added(blocks, columns)
    return shape(blocks, source.fields, source.types)
