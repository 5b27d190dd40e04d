"""From scanned files to units, and from units to pieces."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardwright.core import digests, ids
from shardwright.core.manifest import Manifest
from shardwright.engine.inputs.snapshot import Piece, Sample, ScannedFile, Snapshot, Unit, source_key
from shardwright.engine.prepared import PreparedRecipe
from shardwright.sources.base import PART_BYTES

_ENOUGH_PIECES, _MOST_UNITS = 256, 1024
_ONE_PASS_PART_BYTES = 64 << 20


def divide(
    prepared: PreparedRecipe,
    ticket: int,
    files: list[ScannedFile],
    runs: Sequence[Sequence[str]],
    base: Manifest | None,
) -> Snapshot:
    """`runs` are the unit keys of an earlier snapshot's pieces. Those that still exist stay together."""
    published = {(entry.input, entry.file) for entry in base.inputs} if base else set()
    units: list[Unit] = []
    samples = {}
    for number, given in enumerate(prepared.recipe.inputs):
        new = [n for n, each in enumerate(files) if each.input == number and (number, each.name) not in published]
        if given.sample:
            samples[number], stretches = _sample(
                prepared, number, files, list(_units(prepared, files, new, prepared.reading_key(number)))
            )
            units += stretches
        else:
            units += _units(prepared, files, new, prepared.step_keys[number])
    one_pass = _fits_one_pass(prepared, units)
    pieces = [] if one_pass else _pieces(units, runs)
    return Snapshot(prepared.fingerprint, ticket, files, units, pieces, samples, one_pass, base)


def _units(prepared: PreparedRecipe, files: list[ScannedFile], numbers: list[int], steps_key: str) -> Iterator[Unit]:
    source_keys: dict[int, str] = {}
    total = 0
    for number in numbers:
        each = files[number]
        limit = prepared.recipe.inputs[each.input].limit
        if each.file and id(each.file.source) not in source_keys:
            source_keys[id(each.file.source)] = source_key(each.file.source)
        source = source_keys[id(each.file.source)] if each.file else None
        reads_whole = any(operation.reads_whole_file for operation in prepared.operations(each.input))
        file_key = {"steps": steps_key, "name": each.name, "source": source, "whole": reads_whole and each.scan.digest}
        first_row = 0
        for place, part in enumerate(each.scan.parts):
            rows = min(part.rows or 0, limit - total) if limit else part.rows
            chosen = None if rows == part.rows else np.arange(first_row, first_row + (rows or 0))
            if rows != 0:
                rows_key = {"first": first_row, "limit": None if chosen is None else rows}
                key = digests.of_json(file_key, part.digest, part.where, rows_key)
                yield Unit(key, each.input, number, place, first_row, rows, part.size, chosen)
            first_row += part.rows or 0
            total += rows or 0


def _sample(
    prepared: PreparedRecipe, number: int, files: list[ScannedFile], whole: list[Unit]
) -> tuple[Sample, list[Unit]]:
    """The ascending order of a draw on each id picks the records, before any of them is read."""
    from shardwright.sources.memory import part_rows

    wanted = prepared.recipe.inputs[number].sample
    counts = [unit.rows or 0 for unit in whole]
    file = np.repeat(np.array([unit.file for unit in whole], np.int64), counts)
    starts = np.cumsum([0, *counts])
    row = np.arange(starts[-1]) + np.repeat(np.array([unit.first_row for unit in whole]) - starts[:-1], counts)
    file_ids = np.array([ids.of_file(each.input, each.name) for each in files], np.uint64)
    draws = ids.draw(ids.child(file_ids[file], row), "sample", prepared.recipe.seed)
    order = np.argsort(draws, kind="stable")[: wanted if isinstance(wanted, int) else None]

    picked = np.sort(order)
    raw = []
    for unit, places in zip(whole, np.split(picked, np.searchsorted(picked, starts[1:-1])), strict=False):
        if len(places) == unit.rows:
            raw.append(unit)
        elif len(places):
            key = digests.of_json(unit.key, digests.of_bytes(row[places]))
            size = unit.size * len(places) // (unit.rows or 1)
            raw.append(replace(unit, key=key, rows=len(places), size=size, chosen=row[places]))

    size = sum(unit.size for unit in raw)
    length = part_rows(len(order), size, prepared.batch_multiple(number))
    key = digests.of_json(prepared.step_keys[number], prepared.recipe.seed, [unit.key for unit in raw], length)
    stretches = []
    for start in range(0, len(order), length):
        rows = min(length, len(order) - start)
        stretches.append(Unit(digests.of_json(key, start), number, None, 0, start, rows, size * rows // len(order)))
    return Sample(_pieces(raw, []), raw, file[order], row[order].astype(np.int64)), stretches


def _pieces(units: list[Unit], runs: Sequence[Sequence[str]]) -> list[Piece]:
    """Each unit is a piece until there are very many; then runs of small ones share one."""
    loose = {unit.key: unit for unit in units}
    groups = [[loose.pop(key) for key in keys] for keys in runs if all(key in loose for key in keys)]
    longest = min(max(len(loose) // _ENOUGH_PIECES, 1), _MOST_UNITS)
    run: list[Unit] = []
    size = 0
    for unit in loose.values():
        if not run or size + unit.size > PART_BYTES or len(run) == longest:
            groups.append(run := [])
            size = 0
        run.append(unit)
        size += unit.size
    place = {unit.key: number for number, unit in enumerate(units)}
    return [Piece(tuple(group)) for group in sorted(groups, key=lambda group: place[group[0].key])]


def _fits_one_pass(prepared: PreparedRecipe, units: list[Unit]) -> bool:
    """Whether the plan needs only row counts that are known, and each chunk can read its own rows cheaply."""
    recipe = prepared.recipe
    rearranged = recipe.shuffle or recipe.mix or recipe.pack or any(each.sample for each in recipe.inputs)
    fractions = any(split.fraction for split in (recipe.splits or {}).values())
    operations = [operation for number in range(len(recipe.inputs)) for operation in prepared.operations(number)]
    return (
        bool(recipe.chunk.rows or recipe.chunk.count)
        and not (rearranged or fractions or recipe.on_bad_record == "skip" or prepared.format.tokens_only)
        and all(operation.one_to_one and operation.largest_token is None for operation in operations)
        and all(unit.rows is not None and unit.size <= _ONE_PASS_PART_BYTES for unit in units)
    )
