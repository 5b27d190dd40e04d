"""From scanned files to keyed parts, and from parts to pieces."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from shardwright.core import digests, ids
from shardwright.core.manifest import Manifest
from shardwright.engine.chain import KeyedPart
from shardwright.engine.inputs.grouping import with_groups
from shardwright.engine.inputs.snapshot import DrawnRecords, Piece, ScannedFile, Snapshot, source_key
from shardwright.engine.prepared import PreparedRecipe


def divide(prepared: PreparedRecipe, sequence_number: int, files: list[ScannedFile], base: Manifest | None) -> Snapshot:
    published = {entry.identity for entry in base.inputs} if base else set()
    pieces, samples = [], {}
    for number, (given, chain) in enumerate(zip(prepared.recipe.inputs, prepared.chains, strict=True)):
        new = [(n, each) for n, each in enumerate(files) if each.input == number and each.identity not in published]
        parts = list(keyed_parts(chain.reading_key, new, given.limit))
        if given.sample:
            samples[number], parts = _sample(prepared, number, files, parts)
        else:
            parts = with_groups(parts, files)
        pieces += [Piece(chain.piece_key(parts[group]), tuple(parts[group])) for group in chain.groups(parts)]
    return Snapshot(prepared.fingerprint, sequence_number, files, pieces, samples, base)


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
        first_row = 0
        for place, part in enumerate(each.scan.parts):
            rows = min(part.rows or 0, limit - total) if limit else part.rows
            chosen = None if rows == part.rows else np.arange(first_row, first_row + (rows or 0))
            if rows != 0:
                cut = None if chosen is None else rows
                key = digests.of_json(reading_key, each.name, source, part.digest, part.where, first_row, cut)
                yield KeyedPart(key, each.input, number, place, first_row, rows, part.size, each.scan.digest, chosen)
            first_row += part.rows or 0
            total += rows or 0


def _sample(
    prepared: PreparedRecipe, number: int, files: list[ScannedFile], whole: list[KeyedPart]
) -> tuple[DrawnRecords, list[KeyedPart]]:
    """The records with the lowest draws, picked before any is read, and the parts that they make in that order."""
    from shardwright.sources.memory import part_rows

    wanted, chain = prepared.recipe.inputs[number].sample, prepared.chains[number]
    counts = [part.rows or 0 for part in whole]
    file = np.repeat(np.array([part.file for part in whole], np.int64), counts)
    starts = np.cumsum([0, *counts])
    row = np.arange(starts[-1]) + np.repeat(
        np.array([part.first_row for part in whole], np.int64) - starts[:-1], counts
    )
    file_ids = np.array([chain.file_id(each.name) for each in files], np.uint64)
    draws = ids.draw(ids.child(file_ids[file], row), "sample", prepared.recipe.seed)
    order = np.argsort(draws, kind="stable")[: wanted if isinstance(wanted, int) else None]

    picked = np.sort(order)
    holders = []
    for part, places in zip(whole, np.split(picked, np.searchsorted(picked, starts[1:-1])), strict=False):
        if len(places) == part.rows:
            holders.append(part)
        elif len(places):
            key = digests.of_json(part.key, digests.of_bytes(row[places]))
            size = part.size * len(places) // (part.rows or 1)
            holders.append(replace(part, key=key, rows=len(places), size=size, chosen=row[places]))

    size = sum(part.size for part in holders)
    length = part_rows(len(order), size, chain.batch_multiple)
    key = digests.of_json(prepared.recipe.seed, [part.key for part in holders], length)
    file_digest = digests.of_json([part.file_digest for part in holders])
    parts = []
    for start in range(0, len(order), length):
        rows = min(length, len(order) - start)
        own_key, own_size = digests.of_json(key, start), size * rows // len(order)
        parts.append(KeyedPart(own_key, number, None, 0, start, rows, own_size, file_digest))
    holders = with_groups(holders, files)
    groups = [tuple(holders[group]) for group in chain.groups(holders, 0)]
    return DrawnRecords(groups, np.searchsorted(picked, order), file[order], row[order]), parts
