"""Finding the rows that `exclude` lists. They enter their parts' keys, so only those parts are made again.

The hashes of the field are kept for each part, so a changed list is matched without reading an input.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwright.core import digests
from shardwright.core.errors import RecipeError
from shardwright.core.progress import counted, listed
from shardwright.core.records.batch import column_of
from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.chain import KeyedPart
from shardwright.engine.exclusions import ExclusionList, Hashes, hashes_of
from shardwright.engine.inputs import reading
from shardwright.engine.inputs.dividing import keyed_parts
from shardwright.engine.inputs.downloads import Downloads
from shardwright.engine.inputs.listings import Listings
from shardwright.engine.inputs.snapshot import Matches, ScannedFile
from shardwright.engine.stage import Build
from shardwright.executors import Task
from shardwright.sources.base import BadRecord


class _Part(NamedTuple):
    file: int
    key: str
    """That of its hashes."""
    first_row: int
    read: reading.Read


def with_matches(
    build: Build,
    listings: Listings,
    files: list[ScannedFile],
    earlier: Sequence[ScannedFile],
    keeps_hashes: bool,
) -> list[ScannedFile]:
    """The files, each with its `matches`. Those of `earlier` serve where neither the file nor the list has changed."""
    if (exclusions := build.prepared.exclusions) is None:
        return files
    known = {tuple(each.matches.keys): each.matches for each in earlier if each.matches}
    found: dict[int, Matches] = {}
    unmatched: list[tuple[str, KeyedPart]] = []
    for number, each in enumerate(files):
        parts = list(keyed_parts(build.prepared.chains[each.input].reading_key, [(number, each)]))
        keys = [digests.of_json("hashes", part.key, exclusions.field) for part in parts]
        if (matches := known.get(tuple(keys))) and matches.list_digest == exclusions.digest:
            found[number] = matches
        else:
            found[number] = Matches(exclusions.digest, keys)
            unmatched += zip(keys, parts, strict=True)

    downloads, in_memory = Downloads.of(build.prepared.cache), reading.FromMemory(build.prepared.recipe.inputs)

    def reader_of(key: str, part: KeyedPart) -> _Part:
        assert part.file is not None
        if (scanned := files[part.file]).file:
            return _Part(part.file, key, part.first_row, reading.from_file(scanned, part.number, downloads))
        return _Part(part.file, key, part.first_row, in_memory.rows(part.input, *scanned.scan.parts[part.number].where))

    groups = build.in_groups(unmatched, [part.size for _, part in unmatched])
    tasks = (
        Task(f"matching {files[group[0][1].file or 0].shown}", [reader_of(*each) for each in group], len(group))
        for group in groups
    )
    shared, by_file = (exclusions, build.prepared.cache, keeps_hashes), defaultdict(list)
    for results in build.run("exclude", _match, shared, tasks, len(unmatched), "parts") if unmatched else ():
        for number, own in results:
            by_file[number].append(own)
    for number, owns in by_file.items():
        found[number] = found[number].with_parts(owns)
    files = [replace(each, matches=found[number]) for number, each in enumerate(files)]
    _report(build, listings, exclusions, files)
    return files


def _match(shared: tuple[ExclusionList, Cache, bool], parts: list[_Part]) -> list[tuple[int, Matches]]:
    exclusions, cache, keeps_hashes = shared
    results = []
    for part in parts:
        if (stored := checksummed.read(cache.field_hashes / part.key)) is None:
            stored = _hashed(part, exclusions.field)
            if keeps_hashes:
                checksummed.write(cache.field_hashes / part.key, *stored)
        hashes: Hashes = stored.arrays["hashes"].view("S16")
        rows, places = exclusions.find(hashes)
        usable = int(np.count_nonzero(hashes))
        own = (rows + part.first_row).tolist(), np.unique(places).tolist(), usable, stored.value - usable
        results.append((part.file, Matches(exclusions.digest, [part.key], *own)))
    return results


def _hashed(part: _Part, field: str) -> checksummed.Contents:
    """The number of good records, and a hash for every row."""
    hashes, good = [hashes_of([])], 0
    with part.read() as blocks:
        for block in blocks:
            is_bad = isinstance(block, BadRecord)
            hashes.append(hashes_of([None] if is_bad else column_of(block, field)))
            good += 0 if is_bad else len(hashes[-1])
    return checksummed.Contents(good, {"hashes": np.concatenate(hashes).view(np.uint8)})


def _report(build: Build, listings: Listings, exclusions: ExclusionList, files: list[ScannedFile]) -> None:
    """A misspelled field or value would otherwise leave its record in the dataset in silence."""
    matches = [(each.input, each.matches) for each in files if each.matches]
    lacking: Counter[int] = Counter()
    for number, own in matches:
        lacking[number] += own.lacking
    what = f"text or a whole number in the field {exclusions.field!r}"
    if lacking.total() and not any(own.usable for _, own in matches):
        raise RecipeError(
            f"exclude.field: no record has {what}, as it is read: check its name, and the input's `fields`"
        )
    for number, amount in (+lacking).items():
        label = build.prepared.chains[number].label
        listings.warn(f"`exclude` cannot match {counted(amount, 'record')} of {label}, for lack of {what}")
    unused = np.sort(np.delete(exclusions.lines, [place for _, own in matches for place in own.values]))
    line = f"exclude: {exclusions.place} lists {counted(sum(len(own.rows) for _, own in matches), 'record')}"
    if len(unused):
        line += f"; lines that match none: {listed(unused.astype(str).tolist())}"
    listings.note(line)
