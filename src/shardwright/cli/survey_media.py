"""What `init` guesses about folders of images, sounds and videos: their classes, and the table that names them."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardwright.core.storage import names
from shardwright.sources.base import InputFile
from shardwright.sources.media import class_folder
from shardwright.sources.shared import hive

_OF_MEDIA = re.compile("image|img|photo|audio|video|clip|file|path", re.IGNORECASE)
_MOST_NAMESAKES = 100


def classes_of(files: Sequence[InputFile]) -> set[str]:
    """The top folders, if nearly every record is a lone media file in one. With sidecars, they likely hold batches."""
    plain = all(file.source.name == "media" and not file.companions and not hive.columns(file.name) for file in files)
    folders = [class_folder(file.name) for file in files]
    return set(filter(None, folders)) if plain and folders.count(None) <= len(files) // 10 else set()


def mixed_families(media: Iterable[str]) -> set[str]:
    """Those of `image`, `audio` and `video` that these files have several suffixes of."""
    counts = Counter(names.MEDIA_FAMILIES.get(suffix) for suffix in set(map(names.suffix, media)))
    return {family for family, count in counts.items() if family and count > 1}


def folder_of_classes(files: Sequence[InputFile]) -> str:
    """The one sub-folder that holds all the files, in folders of its own. Empty if there is no such."""
    if len(classes_of(files)) != 1:
        return ""
    folders = {posixpath.dirname(file.name) for file in files}
    return "" if (common := posixpath.commonpath(folders)) in folders else common


class Attachment(NamedTuple):
    """A way in which records name files: by a field's value, with text on both sides."""

    start: str
    field: str
    end: str
    suffix: str

    @property
    def template(self) -> str:
        return f"{self.start.replace('{', '{{').replace('}', '}}')}{{{self.field}}}{self.end}"


def attachments(records: Sequence[dict[str, Any]], media: list[str], table: str) -> list[Attachment]:
    """The ways in which these records may name their files, the likeliest first. `media` are relative to the table."""
    endings = defaultdict(list)
    for name in media:
        for known in {name, names.stem(name)}:
            endings[posixpath.basename(known)].append((name, known))
    named = defaultdict(set)
    for record in records:
        for field in filter(str.isidentifier, record):
            value = _as_name(record[field], posixpath.dirname(table))
            for name, known in endings.get(posixpath.basename(value), ())[:_MOST_NAMESAKES]:
                if f"/{known}".endswith(f"/{value}"):
                    named[known.removesuffix(value), field, name[len(known) :], names.suffix(name)[1:]].add(name)
    # Files of several suffixes are one way, if the records spell those out.
    ways: dict[tuple[str, str, str], Attachment] = {}
    found = Counter[Attachment]()
    for key, files in named.items():
        found[ways.setdefault(key[:3], Attachment(*key))] += len(files)

    def likelihood(way: Attachment) -> tuple[int, ...]:
        is_of_table = names.stem(posixpath.basename(table)) in way.start
        field_fits, folder_fits = (bool(_OF_MEDIA.search(each)) for each in (way.field, way.start))
        return found[way], not way.end, field_fits, is_of_table, folder_fits

    most = max(found.values(), default=0)
    return sorted((way for way in found if 2 * found[way] > most), key=likelihood, reverse=True)


def _as_name(value: Any, folder: str) -> str:
    value = value[0] if isinstance(value, list) and value else value
    if not isinstance(value, str | int):
        return ""
    return str(value).removeprefix(posixpath.join(os.path.abspath(folder), ""))
