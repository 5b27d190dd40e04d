"""What `init` guesses about folders of images, sounds and videos: their classes, and the table that names them."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from shardwright.core.storage import names
from shardwright.sources.base import InputFile
from shardwright.sources.media import class_folder
from shardwright.sources.shared import hive


def classes_of(files: Sequence[InputFile]) -> set[str]:
    """The top folders, if every record is a lone media file in one. With sidecars, they more likely hold batches."""
    plain = all(file.source.name == "media" and not file.companions and not hive.columns(file.name) for file in files)
    folders = {class_folder(file.name) for file in files}
    return set(filter(None, folders)) if plain and None not in folders else set()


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


def attachment(records: Iterable[dict[str, Any]], media: list[str], folder: str) -> tuple[str, str] | None:
    """A field's name and a template for `attach`. The `media` are relative to `folder`, that of the records' file."""
    for record in records:
        naming = [(key, _as_name(value, folder)) for key, value in record.items() if key.isidentifier()]
        for whole_name in (True, False):
            for key, value in naming:
                for name in media if value else ():
                    known = name if whole_name else names.stem(name)
                    if f"/{known}".endswith(f"/{value}"):
                        start = known.removesuffix(value).replace("{", "{{").replace("}", "}}")
                        return names.suffix(name)[1:], f"{start}{{{key}}}{name[len(known) :]}"
    return None


def _as_name(value: Any, folder: str) -> str:
    value = value[0] if isinstance(value, list) and value else value
    if not isinstance(value, str | int):
        return ""
    return str(value).removeprefix(posixpath.join(os.path.abspath(folder), ""))
