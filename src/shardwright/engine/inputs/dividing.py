"""From scanned files to keyed parts, and from parts to pieces."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

import numpy as np

from shardwright.core import digests
from shardwright.core.manifest import Manifest
from shardwright.engine.chain import Chain, KeyedPart
from shardwright.engine.inputs import drawing
from shardwright.engine.inputs.grouping import with_groups
from shardwright.engine.inputs.snapshot import Piece, ScannedFile, Snapshot, source_key
from shardwright.engine.prepared import PreparedRecipe


def divide(prepared: PreparedRecipe, sequence_number: int, files: list[ScannedFile], base: Manifest | None) -> Snapshot:
    published = {entry.identity for entry in base.inputs} if base else set()
    pieces, samples = [], {}
    for number, (given, chain) in enumerate(zip(prepared.recipe.inputs, prepared.chains, strict=True)):
        new = [(n, each) for n, each in enumerate(files) if each.input == number and each.identity not in published]
        parts = list(keyed_parts(chain.reading_key, new, given.limit))
        if given.sample:
            samples[number], parts = drawing.sample(prepared, number, files, parts)
        else:
            parts = with_groups(parts, files)
        pieces += pieces_of(chain, parts)
    return Snapshot(prepared.fingerprint, sequence_number, files, pieces, samples, base)


def pieces_of(chain: Chain, parts: list[KeyedPart]) -> list[Piece]:
    return [Piece(chain.piece_key(parts[group]), tuple(parts[group])) for group in chain.groups(parts)]


def keyed_parts(
    reading_key: str, files: Iterable[tuple[int, ScannedFile]], limit: int | None = None
) -> Iterator[KeyedPart]:
    """The parts of these numbered files that hold any of the first `limit` records."""
    source_keys: dict[int, str] = {}
    total = 0
    for number, each in files:
        if each.file and id(each.file.source) not in source_keys:
            source_keys[id(each.file.source)] = source_key(each.file.source)
        source = source_keys[id(each.file.source)] if each.file else None
        first_row, listed = 0, each.excluded
        whole = digests.of_json(each.scan.digest, listed) if listed else each.scan.digest
        for place, part in enumerate(each.scan.parts):
            rows = min(part.rows or 0, limit - total) if limit else part.rows
            chosen = None if rows == part.rows else np.arange(first_row, first_row + (rows or 0))
            if rows != 0:
                cut = None if chosen is None else rows
                key = digests.of_json(reading_key, each.name, source, part.digest, part.where, first_row, cut)
                stop = None if rows is None else bisect_left(listed, first_row + rows)
                if own := listed[bisect_left(listed, first_row) : stop]:
                    key = digests.of_json(key, own)
                yield KeyedPart(key, each.input, number, place, first_row, rows, part.size, whole, chosen, excluded=own)
            first_row += part.rows or 0
            total += rows or 0
