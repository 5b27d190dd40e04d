"""Files that hold the same records as others of their input."""

import os
import re
from collections.abc import Collection, Iterable, Iterator

from shardwright.core import manifest
from shardwright.core.progress import listed
from shardwright.core.storage import Location
from shardwright.sources.base import InputFile
from shardwright.sources.discovery.walking import Walk

_IN_VERSION = re.compile(r"(.*/versions/[0-9a-f]{20})/")
_TABLE_LOG = re.compile(r"(.*/)?(_delta_log|\.hoodie|metadata/[^/]*\.metadata\.json)")


def without_copies(walk: Walk, files: list[InputFile], pattern: str) -> tuple[list[InputFile], list[str]]:
    """The files less the second copies that an earlier output holds, and warnings of what may still come twice."""
    outputs = _outputs(walk, (file.name for file in files))
    asks_for_versions = "versions" in (walk.root.name, *pattern.split("/"))
    kept = files if asks_for_versions else _in_newest_version(files)
    lists = {(walk.root / folder / name).url for folder in outputs for name in (manifest.REJECTED, manifest.DROPPED)}
    kept = [file for file in kept if file.location.url not in lists] or kept
    warnings = [*_same_files(kept), *_table_logs(walk, kept)]
    inside = [file for file in kept if any(file.name.startswith(f"{folder}/") for folder in outputs)]
    if inside and len(inside) < len(kept):
        warnings.append(
            f"{inside[0].location} is from an earlier build, and is read beside the raw files: "
            "unless you mean that, move that output away, or narrow the input's `path`"
        )
    return kept, warnings


def meets_outputs(walk: Walk, names: Collection[str]) -> bool:
    """Whether any of these files may be in one of our own datasets."""
    folders = {name.rpartition("/")[0] for name in names}
    in_version = any(_IN_VERSION.match(f"{(walk.root / folder).real().url}/") for folder in folders)
    return in_version or bool(_outputs(walk, names))


def _outputs(walk: Walk, names: Iterable[str]) -> list[str]:
    """The folders of our own datasets that some of these files are in."""
    holders = {name.rpartition("/")[0] for name in walk.seen if name.rpartition("/")[2] == manifest.NAME}
    folders = {name.rpartition("/")[0] for name in names} if holders else set()
    folders |= {folder.rpartition("/")[0] for folder in folders}  # chunks lie at most one folder down
    return [folder for folder in sorted(holders & folders) if manifest.read(walk.root / folder)]


def _in_newest_version(files: list[InputFile]) -> list[InputFile]:
    """An output holds its records once in each version, and once more through `latest`."""
    folders = {folder: folder.real() for folder in {file.location.parent for file in files}}
    versions = {
        folder: type(place)(match[1])
        for folder, place in folders.items()
        if (match := _IN_VERSION.match(f"{place.url}/"))
    }
    if not versions:
        return files
    present = set(versions.values())
    newest = {version: manifest.resolve(version.parent.parent) for version in present}
    kept: dict[Location | int, InputFile] = {}
    for number, file in enumerate(files):
        version = versions.get(file.location.parent)
        if version is None:
            kept[number] = file
        elif newest[version] == version or newest[version] not in present:
            kept.setdefault(folders[file.location.parent] / file.location.name, file)
    return list(kept.values())


def _same_files(files: list[InputFile]) -> Iterator[str]:
    """Links give one file several names. A local file's stamp holds its inode."""
    first: dict[str, InputFile] = {}
    twice = [
        (other.name, file.name)
        for file in files
        if file.location.is_local
        and file.stat.size
        and (other := first.setdefault(file.stat.stamp, file)) is not file
        and os.path.samefile(other.location.url, file.location.url)
    ]
    if twice:
        pairs = listed([f"{one} is {other}" for one, other in twice], 3)
        yield f"files are read twice through links ({pairs}): unless you mean that, narrow the input's `path`"


def _table_logs(walk: Walk, files: list[InputFile]) -> Iterator[str]:
    has_parquet = any(file.source.name == "parquet" for file in files)
    if has_parquet and (log := min(filter(_TABLE_LOG.fullmatch, walk.seen), default=None)):
        yield (
            f"{walk.root / log} is the log of a Delta, Hudi or Iceberg table, which is not followed: rows that were "
            "deleted or rewritten may be read too. Export the table as plain Parquet"
        )
