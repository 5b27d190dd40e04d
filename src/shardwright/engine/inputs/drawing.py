"""A `sample`: the records with the lowest draws, counted for each part before any is read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardwright.core import digests, ids
from shardwright.core.records.offsets import Numbers, offsets_of, runs_of
from shardwright.engine.chain import KeyedPart
from shardwright.engine.inputs.grouping import with_groups
from shardwright.engine.inputs.snapshot import DrawnRecords, ScannedFile
from shardwright.engine.prepared import PreparedRecipe

AT_ONCE = 1 << 20
"""Draws that are held at a time."""
_BIN_BITS = 16


def sample(
    prepared: PreparedRecipe, number: int, files: list[ScannedFile], whole: list[KeyedPart]
) -> tuple[DrawnRecords, list[KeyedPart]]:
    """What input `number` draws from these parts, and the parts that those records make in the order of their draws."""
    from shardwright.sources.memory import part_rows

    wanted, seed, chain = prepared.recipe.inputs[number].sample, prepared.recipe.seed, prepared.chains[number]
    counts = np.array([part.rows or 0 for part in whole], np.int64)
    if isinstance(wanted, int) and wanted < counts.sum():
        file_ids = np.array([chain.file_id(files[part.file or 0].name) for part in whole], np.uint64)
        counts = _lowest(whole, file_ids, wanted, seed)
    holders, among = [], {}
    for part, rows in zip(whole, counts.tolist(), strict=True):
        if rows == part.rows:
            holders.append(part)
        elif rows:
            # The chosen rows are the part's lowest draws, so the seed and their count identify them in the key.
            key, size = digests.of_json(part.key, seed, rows), part.size * rows // (part.rows or 1)
            holders.append(replace(part, key=key, rows=rows, size=size))
            among[key] = part.rows or 0

    total, size = int(counts.sum()), sum(part.size for part in holders)
    length = part_rows(total, size, chain.batch_multiple)
    key = digests.of_json(seed, [part.key for part in holders], length)
    file_digest = digests.of_json([part.file_digest for part in holders])
    parts = []
    for start in range(0, total, length):
        rows = min(length, total - start)
        own_key, own_size = digests.of_json(key, start), size * rows // total
        parts.append(KeyedPart(own_key, number, None, 0, start, rows, own_size, file_digest))
    holders = with_groups(holders, files)
    return DrawnRecords([tuple(holders[group]) for group in chain.groups(holders, 0)], among, length), parts


def with_chosen_rows(part: KeyedPart, drawn: DrawnRecords, file_id: np.uint64, seed: int) -> KeyedPart:
    """A part of `drawn.groups`, ready to be read."""
    if part.key not in drawn.among:
        return part
    draws = draws_of(ids.child(file_id, part.first_row + np.arange(drawn.among[part.key])), seed)
    # The rows of one file never have equal draws.
    return replace(part, chosen=part.first_row + np.sort(np.argpartition(draws, part.expected_rows)[: part.rows]))


def draws_of(record_ids: ids.Ids, seed: int) -> ids.Ids:
    return ids.draw(record_ids, "sample", seed)


def _lowest(parts: Sequence[KeyedPart], file_ids: ids.Ids, wanted: int, seed: int) -> Numbers:
    """How many of the lowest draws each part has. A histogram leaves only the draws of one bin to sort."""
    sizes = np.array([part.rows or 0 for part in parts], np.int64)
    first_rows = np.array([part.first_row for part in parts], np.int64)

    def all_draws() -> Iterator[tuple[Numbers, ids.Ids, Numbers]]:
        """Each draw with its part and its bin."""
        for run in runs_of(sizes.tolist(), AT_ONCE):
            owners = np.repeat(np.arange(run.start, run.stop), sizes[run])
            rows = np.arange(len(owners)) + np.repeat(first_rows[run] - offsets_of(sizes[run])[:-1], sizes[run])
            draws = draws_of(ids.child(file_ids[owners], rows), seed)
            yield owners, draws, (draws >> np.uint64(64 - _BIN_BITS)).astype(np.int64)

    histogram = sum(np.bincount(bins, minlength=1 << _BIN_BITS) for _, _, bins in all_draws())
    last_bin = np.searchsorted(np.cumsum(histogram), wanted)
    counts, near_owners, near_draws = np.zeros(len(parts), np.int64), [], []
    for owners, draws, bins in all_draws():
        np.add.at(counts, owners[bins < last_bin], 1)
        near_owners.append(owners[bins == last_bin])
        near_draws.append(draws[bins == last_bin])
    order = np.argsort(np.concatenate(near_draws), kind="stable")[: wanted - counts.sum()]
    np.add.at(counts, np.concatenate(near_owners)[order], 1)
    return counts
