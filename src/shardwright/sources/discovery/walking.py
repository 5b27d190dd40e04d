"""The files below an input's folder, with those that a plain walk would lose in silence."""

import os
import re
from collections.abc import Callable, Collection, Sequence

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.progress import listed
from shardwright.core.storage import LocalPath, Location, Stat, globs, names
from shardwright.formats.shared.naming import in_natural_order
from shardwright.sources.base import InputFile
from shardwright.sources.registry import source_for

BROKEN = Stat(0, "broken link", 0.0)
"""Stands in for a file that a link no longer leads to, until it is known whether the input reads it."""

_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,6}")
_CACHED = re.compile(r"(.*/)?[0-9a-f]{32}[^/]*|newest(-[0-9a-f]+)?|head|leases|running|staging|stamps|manifest\.json")
"""What a build itself puts in its cache."""


@frozen
class Walk:
    root: Location
    files: dict[str, Stat]
    seen: Collection[str]
    """The names of all the files and folders that the walk met, even those that it skipped."""
    warnings: list[str]


def walk(root: Location, skip: Callable[[str], bool], exclude: Sequence[Location]) -> Walk:
    """Nothing under `exclude` is listed, whatever link leads there."""
    below = {
        inner.url[len(outer.url) :].lstrip("/")
        for each in exclude
        for outer, inner in ((root, each), (root.real(), each.real()))
        if outer.contains(inner)
    }
    skipped: dict[str, bool] = {}
    files = root.walk(lambda name: name in below or skipped.setdefault(name, skip(name)))
    excluded = [each.real() for each in exclude]

    def is_excluded(name: str) -> bool:
        place = (root / name).real()
        return any(each.contains(place) for each in excluded)

    folders = {name.rpartition("/")[0] for name in files}
    # A walk passes over a link that leads to no file, so such a link is among the names that gave nothing.
    barren = [name for name, is_skipped in skipped.items() if not (is_skipped or name in files or name in folders)]
    links = [name for name in barren if _is_link(root / name) and not is_excluded(name)]
    broken, warnings = _dead_ends(root, in_natural_order(links))
    if linked := set(filter(is_excluded, folders)):
        files = {name: stat for name, stat in files.items() if name.rpartition("/")[0] not in linked}
    files |= dict.fromkeys(broken, BROKEN)
    return Walk(root, files, skipped.keys(), warnings)


def _is_link(place: Location) -> bool:
    return place.is_local and os.path.islink(place.url)


def _dead_ends(root: Location, links: list[str]) -> tuple[list[str], list[str]]:
    """The links whose files are gone, and warnings. Raises for one that may have led to a folder."""
    broken = [name for name in links if not os.path.exists((root / name).url)]
    for name in broken:
        if not (_FILE_SUFFIX.fullmatch(names.suffix(name)) or names.is_documentation(name)):
            raise DataError(broken_link(root / name))
    empty = [name for name in links if os.path.isdir((root / name).url) and not (root / name).children()]
    faults = {"nothing": broken, "an empty folder": empty}
    warnings = [
        f"in {root}, a link leads to {what}, as if a disk were not mounted: {listed(found)}"
        for what, found in faults.items()
        if found
    ]
    return broken, warnings


def broken_link(link: Location) -> str:
    return f"{link} is a link to {os.readlink(link.url)}, which is not there: mount or restore that, or remove the link"


def refuse_broken(files: list[InputFile]) -> None:
    for file in files:
        for url, stat in ((file.location.url, file.stat), *file.companions.items()):
            if stat is BROKEN:
                raise DataError(broken_link(LocalPath(url)))


def refuse_hidden(
    root: Location, work: Location, glob: globs.Glob, read: Sequence[InputFile], format: str | None
) -> None:
    """The cache is never read, so inside `root` it must not be a folder that holds some of the input."""
    prefix = work.real().url[len(root.real().url) :].lstrip("/")
    suffixes = {names.suffix(file.name) for file in read}
    for name in in_natural_order(work.walk(lambda name: names.is_clutter(name) or bool(_CACHED.fullmatch(name)))):
        is_data = names.suffix(name) in suffixes or (not format and source_for(names.suffix(name)))
        if is_data and not names.is_documentation(name) and glob.match(f"{prefix}/{name}"):
            raise RecipeError(
                f"run.work: {work} holds {name}, which is part of the input {root} and would not be read: "
                "give the cache a folder of its own"
            )
