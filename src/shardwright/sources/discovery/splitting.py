"""The splits that an input has of itself: those of a saved dataset, or in names such as `train/` and `val.csv`."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardwright.core.storage import Location, locate, names
from shardwright.formats.shared import naming
from shardwright.sources.registry import source_for

_PLAIN_NAME = re.compile(r"[\w. -]+")
"""No character of it has a meaning in a glob."""


class OwnSplits(NamedTuple):
    inputs: dict[str, dict[str, Any]]
    """For each split, the keys of an input that reads it. Empty unless there are several."""
    beside: list[str]
    """What else the folder holds that may be data."""


def own_splits(path: str, skip: Sequence[Location] = ()) -> OwnSplits:
    """Sub-folders in `skip`, such as the build's own output, are passed over."""
    from shardwright.formats.finding import find_dataset

    root = locate(path)
    if not (children := root.children()):
        return OwnSplits({}, [])
    if dataset := find_dataset(root, None, skip):
        found = {name: {"path": path, "split": name} for name in dataset.splits}
        return OwnSplits(found if len(found) > 1 else {}, [])
    held = _data_among(children, root, skip)
    if len(folders := [name for name in naming.named_as_splits(children) if (root / name).children()]) > 1:
        inputs = {name.lower(): {"path": posixpath.join(path, name)} for name in folders}
        return OwnSplits(inputs, sorted(set(held) - set(folders)))
    if held == ["data"]:  # as on the Hugging Face Hub
        path, held = posixpath.join(path, "data"), _data_among((root / "data").children(), root / "data", skip)
    return OwnSplits({split: {"path": posixpath.join(path, glob)} for split, glob in _globs(held).items()}, [])


def _data_among(children: Iterable[str], folder: Location, skip: Sequence[Location]) -> list[str]:
    """All that a build of the folder might read, such as `_more.jsonl`. Scripts and logs are left out."""
    own = (name for name in children if folder / name not in skip)
    kept = (name for name in own if naming.may_be_data(name) or _is_readable(name) or not names.suffix(name))
    return [name for name in kept if not names.is_clutter(name) and not names.is_documentation(name)]


def _is_readable(name: str) -> bool:
    return source_for(names.suffix(name)) is not None


def _globs(files: Sequence[str]) -> dict[str, str]:
    """A glob for each split's files. Empty unless every name gives a split, and the globs tell them apart."""
    by_split: dict[str | None, list[str]] = {}
    for name in files:
        is_plain_file = _is_readable(name) and _PLAIN_NAME.fullmatch(name)
        by_split.setdefault(split_of(name) if is_plain_file else None, []).append(name)
    if None in by_split or len(by_split) < 2:
        return {}
    globs = {}
    for split in naming.named_as_splits(filter(None, by_split)):
        own = by_split[split]
        start = own[0][: own[0].index(split) + len(split)]
        if [name for name in files if name.startswith(start)] != own:
            return {}
        globs[split.lower()] = own[0] if len(own) == 1 else f"{start}*"
    return globs if len(globs) == len(by_split) else {}


def split_of(file: str, words: tuple[str, ...] = naming.SPLITS) -> str | None:
    """The split that a file's path names, as it is spelled there: as a folder's whole name, or else as a word."""
    found = [each for each in file.split("/")[:-1] if each.lower() in words] or naming.split_words(file, words)
    return found[0] if len(set(found)) == 1 else None
