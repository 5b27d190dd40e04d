"""Listing the inputs, and hashing the files that changed since the last snapshot."""

import time
from collections.abc import Iterator
from dataclasses import replace

from shardwright import sources
from shardwright.core.storage import locate
from shardwright.engine.inputs.doubting import input_doubts
from shardwright.engine.inputs.downloads import Downloads, may_copy
from shardwright.engine.inputs.known import KnownScans
from shardwright.engine.inputs.listings import Listings
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.inputs.stamps import failing_if_changed
from shardwright.engine.prepared import PreparedRecipe
from shardwright.engine.stage import Build
from shardwright.executors import Task
from shardwright.sources.base import InputFile, Scan, row_count

_MOST_WARNINGS = 20


def scan_inputs(build: Build, listings: Listings, known: KnownScans) -> list[ScannedFile]:
    """Every input's files in order."""
    prepared = build.prepared
    files: list[ScannedFile] = []
    for number, given in enumerate(prepared.recipe.inputs):
        if given.in_memory:
            files.append(_scan_memory(prepared, number))
            continue
        scanned = list(_scan_files(build, number, listings.discover(number).files, known, listings.read_only))
        files += scanned
        for doubt in input_doubts(prepared, number, scanned):
            listings.warn(doubt)
    warnings = [f"{each.shown}: {warning}" for each in files for warning in each.scan.warnings]
    for warning in warnings[:_MOST_WARNINGS]:
        listings.warn(warning)
    if len(warnings) > _MOST_WARNINGS:
        listings.warn(f"and {len(warnings) - _MOST_WARNINGS:,} more such warnings about the input files")
    return files


def _scan_memory(prepared: PreparedRecipe, number: int) -> ScannedFile:
    from shardwright.sources import memory

    given = prepared.recipe.inputs[number]
    scan = memory.scan(memory.select(given), prepared.chains[number].batch_multiple)
    scan = replace(scan, warnings=memory.warnings(given))
    # Data in memory has no name, so each append of some counts as a new file.
    return ScannedFile(number, scan.digest if prepared.recipe.output.mode == "append" else "", None, scan)


def _scan_files(
    build: Build, number: int, files: list[InputFile], known: KnownScans, read_only: bool
) -> Iterator[ScannedFile]:
    given = build.prepared.recipe.inputs[number]
    count_rows = bool(given.limit or given.sample)
    # Under a limit, files are taken in growing waves, so that those far past it are never read.
    start, wave, rows = 0, 1 if given.limit else len(files), 0
    while start < len(files):
        batch = files[start : start + wave]
        scans = [known.of(number, file, count_rows) for file in batch]
        stale = [(place, file) for place, file in enumerate(batch) if scans[place] is None]
        groups = build.in_groups(stale, [file.stat.size for _, file in stale])
        tasks = (Task(f"hashing {group[0][1].location}", group, len(group)) for group in groups)
        total = sum(stat.size for _, file in stale for stat in (file.stat, *file.companions.values()))
        downloads = Downloads.of(build.prepared.cache)
        if stale and may_copy(stale[0][1]) and not read_only:
            downloads = downloads.opened()
        for results in build.run("raw_inputs", _scan, (count_rows, total, downloads), tasks, len(stale), "files"):
            for place, fresh in results:
                scans[place] = fresh
            known.add(ScannedFile(number, batch[place].name, batch[place], fresh) for place, fresh in results)
        for file, scan in zip(batch, scans, strict=True):
            assert scan is not None
            yield ScannedFile(number, file.name, file, scan)
            rows += sum(part.rows or 0 for part in scan.parts)
            if given.limit and rows >= given.limit:
                return
        start, wave = start + wave, wave * 2


def _scan(shared: tuple[bool, int, Downloads], files: list[tuple[int, InputFile]]) -> list[tuple[int, Scan]]:
    return [(place, scan_file(file, *shared)) for place, file in files]


def scan_file(listed: InputFile, count_rows: bool, total: int, downloads: Downloads) -> Scan:
    """`total` is the size of all the files that are to be scanned."""
    _get_ready(listed, total)
    with failing_if_changed(downloads.through(listed), None, {}) as file:
        scan = sources.scan(file)
        if count_rows and scan.parts and (last := scan.parts[-1]).rows is None:
            rows = sum(map(row_count, sources.read(file, last)))
            scan = replace(scan, parts=[*scan.parts[:-1], replace(last, rows=rows)])
    return scan


def _get_ready(file: InputFile, total: int) -> None:
    _outwait_the_clock(file)
    file.location.fetch(file.stat, total)
    for url, stat in file.companions.items():
        locate(url).fetch(stat, total)


def _outwait_the_clock(file: InputFile) -> None:
    """Change times move in ticks. Once the file's tick is over, any further write shows in its stamp."""
    if file.location.is_local:
        changed = max(stat.modified for stat in (file.stat, *file.companions.values()))
        tick = 2.0 if changed.is_integer() else 0.02
        time.sleep(min(max(changed + tick - time.time(), 0), tick))
