"""From an input's path to its files, each with the source that reads it."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

from shardwright.core.errors import RecipeError, suggest
from shardwright.core.progress import listed
from shardwright.core.records import type_names
from shardwright.core.storage import LocalPath, Location, Stat, globs, locate, names, pinned
from shardwright.formats.shared.naming import in_natural_order
from shardwright.sources.base import InputFile
from shardwright.sources.discovery import choosing, repeats, walking
from shardwright.sources.discovery.listing import Discovery, Listing
from shardwright.sources.discovery.walking import Walk
from shardwright.sources.options import ReadOptions
from shardwright.sources.registry import SOURCES
from shardwright.sources.shared import attachments

_SHARD_SUFFIXES = (".npy", ".bin", ".idx", ".mds")


def discover(input: ReadOptions, folder: str, exclude: Sequence[Location] = ()) -> Discovery:
    """The files of an input given by path. Nothing under `exclude` is ever among them."""
    return list_files(input, folder, exclude).discover()


def list_files(
    input: ReadOptions, folder: str, exclude: Sequence[Location] = (), work: Location | None = None
) -> Listing:
    """The first half of `discover`.

    `work` is the one of `exclude` that `run.work` names, which may be a folder with files of the user's in it.
    """
    type_names.parse_schema(input.types or {})  # mistakes in these are told before any work
    attachments.templates(input.attach or {})
    input = input.model_copy(update={"path": pinned(input.path)})
    location = locate(input.path, folder).remembering()
    if any(each.real().contains(location.real()) for each in exclude):
        raise RecipeError(f"{location} is inside the build's own output or cache: choose another output")
    if any(each.parent.real() == location.real() for each in exclude if each.name == "latest"):
        raise RecipeError(
            f"{location} is also the output, so the next build would read this one: choose another output"
        )
    if not (location.is_local or input.format or names.suffix(location.name)):
        location.children()  # only a folder can be meant, and this listing answers most of the questions below
    if stat := location.stat():
        return Listing.of(_in_file(location, stat, input))
    if split := globs.split(input.path, lambda path: bool(locate(path, folder).children())):
        location, glob = locate(split[0], folder).remembering(), split[1]
        found = _in_glob(location, glob, input, exclude)
    else:
        glob, found = globs.Glob(["**"]), _in_folder(location, input, exclude)
    if work and location.real().contains(work.real()):
        found = Listing.of(found.discover())
        walking.refuse_hidden(location, work, glob, found.discover().files, input.format)
    return found


def _in_file(location: Location, stat: Stat, input: ReadOptions) -> Discovery:
    name = _file_name(location)
    if _may_be_shard(name, input) and (shards := _dataset(location, input)) is not None:
        return _found(location, shards, [])
    if name == location.name and (tokens := choosing.headerless_tokens(location.parent, {name: stat}, input)):
        return Discovery(tokens, [])
    source = choosing.for_file(name, input)
    return Discovery([InputFile(name, location, stat, source)], [])


def _in_folder(root: Location, input: ReadOptions, exclude: Sequence[Location]) -> Listing:
    if (shards := _dataset(root, input, exclude)) is not None:
        return Listing.of(_found(root, shards, []))
    walk = walking.walk(root, names.is_clutter, exclude)
    if not walk.files:
        raise RecipeError(_nothing_at(root))

    def choose() -> Discovery:
        return _checked(walk, *choosing.for_listing(root, walk.files, input, picked=False))

    return Listing.of_walk(walk, walk.files, input.format, choose)


def _in_glob(root: Location, glob: globs.Glob, input: ReadOptions, exclude: Sequence[Location]) -> Listing:
    matches: dict[str, list[str]] = {}
    walk = walking.walk(root, glob.skips, exclude)
    for name in walk.files:
        if match := glob.match(name):
            matches.setdefault(match, []).append(name)
    if not matches:
        raise RecipeError(f"no file matches {root / glob.text}")
    if missing := glob.missing(matches):
        raise RecipeError(f"{root / glob.text} names {listed(missing)}, and no such file or folder is there to read")
    groups: dict[str, list[InputFile]] = {}
    listing: dict[str, Stat] = {}
    for match, held in matches.items():
        is_file = match == held[0]
        shards = _dataset(root / match, input, exclude) if not is_file or _may_be_shard(match, input) else None
        if shards is None:
            listing.update((name, walk.files[name]) for name in held)
            continue
        prefix = match[: match.rfind("/") + 1] if is_file else f"{match}/"
        groups[match] = [replace(shard, name=prefix + shard.name) for shard in shards]
    listing |= _sidecars(root, listing)

    def choose() -> Discovery:
        files, passed_over = choosing.for_listing(root, listing, input, picked=True) if listing else ([], [])
        if groups:
            every = groups | {file.name: [file] for file in files}
            # Both halves of a .bin and .idx pair may match.
            files = list({file.name: file for name in in_natural_order(every) for file in every[name]}.values())
        return _checked(walk, files, passed_over, glob.text)

    return Listing.of(choose()) if groups else Listing.of_walk(walk, listing, input.format, choose)


def _sidecars(root: Location, listing: dict[str, Stat]) -> dict[str, Stat]:
    """A glob such as `*.jpg` picks records, and each brings the rest of itself."""
    media = [name for name in listing if names.suffix(name) in names.MEDIA_SUFFIXES]
    if not media:
        return {}
    wanted = {
        owner + suffix for name in media for owner in (name, names.stem(name)) for suffix in names.SIDECAR_SUFFIXES
    }
    for folder in {name.rpartition("/")[0] for name in media}:
        while folder:
            wanted.add(folder)
            folder = folder.rpartition("/")[0]

    def is_unwanted(name: str) -> bool:
        return name not in wanted and names.stem(name) + names.suffix(name) not in wanted

    return walking.walk(root, is_unwanted, ()).files


def _checked(walk: Walk, files: list[InputFile], passed_over: list[str], pattern: str = "") -> Discovery:
    walking.refuse_broken(files)
    files, warnings = repeats.without_copies(walk, files, pattern)
    return replace(_found(walk.root, files, passed_over), warnings=[*walk.warnings, *warnings])


def _found(root: Location, files: list[InputFile], passed_over: list[str]) -> Discovery:
    if not files and not passed_over:
        raise RecipeError(f"{root} holds nothing to read for this input: check its `path` and `split`")
    if not files:
        raise RecipeError(
            f"no file in {root} has a suffix that tells its format (such as {passed_over[0]}): "
            f"{choosing.how_to_read(passed_over[0])}"
        )
    for file in files:
        if not file.name.isascii() and re.search("[\ud800-\udfff]", file.name):
            raise RecipeError(f"the name of {file.name!a} in {root} is not valid UTF-8: rename the file")
    return Discovery(files, passed_over)


def _may_be_shard(name: str, input: ReadOptions) -> bool:
    if "dtype" in input.format_options:
        return False
    if input.format:
        return input.format not in SOURCES.builtin
    return names.suffix(name) in _SHARD_SUFFIXES


def _dataset(location: Location, input: ReadOptions, exclude: Sequence[Location] = ()) -> list[InputFile] | None:
    from shardwright.sources.dataset import dataset_files

    return dataset_files(location, input, exclude)


def _file_name(location: Location) -> str:
    if location.url.startswith(("http://", "https://")):
        return unquote(urlsplit(location.url).path.rpartition("/")[2]) or "index"
    return location.name


def _nothing_at(location: Location) -> str:
    if not location.is_local:
        return f"there is no file or folder at {location}"
    for place in (location, *map(LocalPath, map(str, PurePath(location.url).parents))):
        if os.path.islink(place.url) and not os.path.exists(place.url):
            return walking.broken_link(place)
    if os.path.isdir(location.url):
        return f"the folder {location} holds no files to read"
    if os.path.exists(location.url):
        return f"{location} is a pipe or a device, which can be read only once: save it to a file"
    if "\\" in location.name:
        return f"there is no file or folder at {location}: write / between folders, not a backslash"
    hint = suggest(location.name, location.parent.children())
    if not hint.endswith("?"):
        hint = "" if location.parent.children() else "for a dataset on the Hub, write hf://datasets/owner/name"
    return f"there is no file or folder at {location}" + (f": {hint}" if hint else "")
