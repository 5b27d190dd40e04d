"""The files that a step says it reads."""

from collections.abc import Sequence

from shardwright import digests
from shardwright.errors import RecipeError
from shardwright.sources import globs
from shardwright.storage import Location, locate


def digest_files(patterns: Sequence[str], folder: str) -> list[list[tuple[str, str]]]:
    """For each file, folder or glob, the relative names and the digests of its files."""
    found = []
    for pattern in patterns:
        files = _matching(pattern, folder)
        if not files:
            raise RecipeError(f"depends_on: {locate(pattern, folder)} matches no file")
        found.append([(ascii(name), digests.of_stream(files[name].blocks())) for name in sorted(files)])
    return found


def _matching(pattern: str, folder: str) -> dict[str, Location]:
    place = locate(pattern, folder)
    if place.is_file():
        return {"": place}
    if names := place.walk(_is_bytecode):
        return {name: place / name for name in names}
    if (split := globs.split(pattern, lambda path: bool(locate(path, folder).children()))) is None:
        return {}
    root, glob = locate(split[0], folder), split[1]
    names = root.walk(lambda name: _is_bytecode(name) or glob.skips(name))
    return {name: root / name for name in names if glob.match(name)}


def _is_bytecode(name: str) -> bool:
    return name.rpartition("/")[2] == "__pycache__"
