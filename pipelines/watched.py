"""Which files a sensor watches: every file that a build could read, told by its name alone.

`sources.discover` chooses among all of a folder's files at once, so it cannot serve a listing that takes many ticks.
A file too many costs only a run with nothing to do.
"""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple

from shardwright import sources
from shardwright.core.storage import LocalPath, Location, Stat, globs, locate, names
from shardwright.recipe.inputs import Input
from shardwright.sources.registry import source_for
from shardwright.sources.shared.attachments import Template, below

_COMPANION_SUFFIXES = (*names.SIDECAR_SUFFIXES, ".idx")


class Role(Enum):
    READ = auto()
    READ_WITH_COMPANIONS = auto()
    """A picture, which may have a caption, or a shard, which may have an index."""
    COMPANION = auto()
    """Not matched by the glob, and read only beside a file of the role above."""
    NONE = auto()


Files = Iterator[tuple[str, Stat, Role]]


class Place(NamedTuple):
    root: Location
    files_after: Callable[[str | None], Files]
    """In a fixed order."""


def places_of(given: Input, folder: str, own: Sequence[Location]) -> list[Place]:
    """The input's own file or folder, then the other folders that it attaches files from. `own` is left out."""
    location = locate(given.path, folder)
    # Only the records can tell which files they attach, so all count that lie where those would.
    attached = [posixpath.normpath(Template(text).folder) for text in (given.attach or {}).values()]
    if location.is_file():
        first = Place(location, partial(_one_file, given, folder, own))
        return [first, *(_folder(below(location.parent, each), None, [], own) for each in attached)]
    split = globs.split(given.path, lambda path: bool(locate(path, folder).children()))
    root, glob = (locate(split[0], folder), split[1]) if split else (location, None)
    # The records may lie at any depth, so `../images` is either below the root or beside it.
    inside = ["/".join(name for name in each.split("/") if name not in (".", "..")) for each in attached]
    outside = [
        below(root, "../" * steps + tail)
        for each, tail in zip(attached, inside, strict=True)
        for steps in range(1, each.split("/").count("..") + 1)
    ]
    return [_folder(root, glob, inside, own), *(_folder(each, None, [], own) for each in outside)]


def _one_file(given: Input, folder: str, own: Sequence[Location], after: str | None) -> Files:
    files = sources.discover(given, folder, own).files
    stats = {str(file.location): file.stat for file in files}
    stats |= {str(locate(url)): stat for file in files for url, stat in file.companions.items()}
    return ((name, stats[name], Role.READ) for name in sorted(stats) if after is None or name > after)


def _folder(root: Location, glob: globs.Glob | None, attached: list[str], own: Sequence[Location]) -> Place:
    root, everything = root.real(), globs.Glob(["**"])
    glob = glob or everything
    own_files = {each.url.removeprefix(f"{root.url}/") for each in own}
    marks = [f"/{each}/" if each else "/" for each in attached]

    spelled = {name for each in attached for name in each.split("/")}

    def is_hidden(path: str) -> bool:
        """A folder that `attach` names is not."""
        return any(everything.skips(name) for name in path.split("/") if name not in spelled)

    @cache
    def skips(folder: str) -> bool:
        if folder and glob.skips(folder) and (not marks or is_hidden(folder)):
            return True
        return any(each.contains((root / folder).real()) for each in own)

    def role(name: str) -> Role:
        if skips(name.rpartition("/")[0]) or name in own_files:
            return Role.NONE
        if glob.match(name):
            return _role_by_suffix(names.suffix(name))
        if is_hidden(name):
            return Role.NONE
        if any(mark in f"/{name}" for mark in marks):
            return Role.READ
        return Role.COMPANION if names.suffix(name) in _COMPANION_SUFFIXES else Role.NONE

    # An object store lists all that is below the root in any case.
    walk = partial(root.walk_from, skip_folder=skips) if isinstance(root, LocalPath) else root.walk_from
    return Place(root, lambda after: ((name, stat, role(name)) for name, stat in walk(after)))


@cache
def _role_by_suffix(suffix: str) -> Role:
    return Role.READ_WITH_COMPANIONS if suffix in names.MEDIA_SUFFIXES or not source_for(suffix) else Role.READ
