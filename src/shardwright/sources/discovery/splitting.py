"""The splits that an input has of itself: those of a saved dataset, or folders such as `train/` and `val/`."""

import posixpath
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardwright.core.storage import Location, locate, names
from shardwright.formats.shared import naming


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
    folders = [name for name in named_as_splits(children) if (root / name).children()]
    if len(folders) < 2:
        return OwnSplits({}, [])
    others = [name for name in children if name not in folders and root / name not in skip and naming.may_be_data(name)]
    beside = [name for name in others if not names.is_clutter(name) and not names.is_documentation(name)]
    return OwnSplits({name.lower(): {"path": posixpath.join(path, name)} for name in folders}, sorted(beside))


def named_as_splits(folders: Iterable[str]) -> list[str]:
    """Those that are, `train` first."""
    found = {name for name in folders if name.lower() in naming.SPLITS}
    return sorted(found, key=lambda name: (naming.SPLITS.index(name.lower()), name))
