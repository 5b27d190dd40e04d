"""Tags: names for versions, which `gc` spares. Each lies beside the versions, and points to one as `latest` does."""

import os
import re
from contextlib import suppress

import orjson

from shardwright.core import manifest
from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.manifest import TAG_PREFIX
from shardwright.core.storage import Location
from shardwright.core.storage.local import sync
from shardwright.engine.cache import announcing
from shardwright.engine.output.base import is_version
from shardwright.engine.output.versions import Versions

_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def tags_of(output: Location) -> dict[str, str]:
    """Each tag, with its version's id."""
    names = (each.removeprefix(TAG_PREFIX) for each in (output / "versions").children() if each.startswith(TAG_PREFIX))
    targets = {name: manifest.resolve(_place(output, name)) for name in names}
    return {name: target.name for name, target in targets.items() if is_version(target)}


def output_of(path: Location) -> Location:
    """The output that has this version, or whose newest version is meant."""
    if not is_version(version := manifest.find(path)[0]):
        raise RecipeError(f"{path} has no versions to tag: build with `output.mode: versions`")
    return version.parent.parent


def add(path: Location, name: str, note: announcing.Note) -> Location:
    """Returns the tag's place, which goes wherever a dataset's path does."""
    output = output_of(path)
    if not _NAME.fullmatch(name):
        raise RecipeError(f"{name!r} cannot be a tag: use up to 100 letters, digits, _, - and dots")
    place = _place(output, name)
    with announcing.building(Versions(output).control, note):  # so that `gc` does not remove the version meanwhile
        version = manifest.find(path)[0].name
        if place.is_local:
            with suppress(FileExistsError):
                os.symlink(version, place.url)
            sync(place.parent.url)
        else:
            place.update(lambda current: None if current else orjson.dumps({"version": version}))
    if (named := manifest.resolve(place).name) != version:
        raise DataError(f"the tag {name} names the version {named}: to move it, remove it first, with --remove")
    return place


def remove(path: Location, name: str) -> None:
    output = output_of(path)
    if name not in (tags := tags_of(output)):
        raise RecipeError(f"{output} has no tag {name!r}: {suggest(name, tags)}")
    _place(output, name).unlink()


def _place(output: Location, name: str) -> Location:
    return output / "versions" / f"{TAG_PREFIX}{name}"
