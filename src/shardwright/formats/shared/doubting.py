"""What is worth a warning about another writer's token files. They have no index, so only names say what they are."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

from shardwright.core.progress import listed
from shardwright.core.storage import Location
from shardwright.formats.shared import naming

_SIDECAR_WORD = re.compile(r"(?<![a-z])(lengths|lens|sizes|offsets|starts|indices|masks?|labels)(?![a-z])")


def warn(folder: Location, doubts: Iterable[str]) -> None:
    for doubt in doubts:
        warnings.warn(f"{folder}: {doubt}", stacklevel=1)


def about_token_files(shards: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    """`shards` are those of a folder's `names` that are read."""
    if shards and (unread := naming.strangers(names, shards)):
        yield (
            f"{listed(unread)} not read, since a shard's name ends in a number or a split, as {shards[0]} does: "
            "if they hold tokens, rename them so, or give the build a glob"
        )
    sidecars = [name for name in shards if _SIDECAR_WORD.search(name.lower())]
    if 0 < len(sidecars) < len(shards):
        yield (
            f"{listed(sidecars)} read as tokens too: if they hold something else, move them away, "
            "or give the build a glob"
        )
    train = [name for name in shards if naming.split_in(name) == "train"]
    unnamed = [name for name in train if not naming.split_words(name)]
    if 0 < len(unnamed) < len(train):
        yield (
            f"no split is known by the name of {listed(unnamed)}, so builds and `open` read that as `train`, and "
            "TokenLoader does not: put each split in a sub-folder of its name"
        )
    elif 0 < len(held_out := list(filter(_looks_held_out, unnamed))) < len(train):
        yield (
            f"{listed(held_out)} read as `train`, with the others: to keep them apart, put `val` or `test` in the "
            "names, as a word of its own"
        )


def _looks_held_out(name: str) -> bool:
    return bool(set(naming.split_words(name.lower(), naming.LIKE_SPLITS)) - {"training"})


def about_split_folder(folder: str, shards: Sequence[str]) -> Iterator[str]:
    """A sub-folder's name gives the split of its shards, unless their own names give several."""
    splits = {name: naming.split_in(name) for name in shards}
    if folder.lower() in naming.SPLITS and len(set(splits.values())) > 1:
        strays = [name for name, split in splits.items() if split != folder.lower()]
        yield (
            f"{listed(strays)} not in the split {folder!r}, since the files here are named for different splits: "
            "if they all belong to this one, rename them"
        )
