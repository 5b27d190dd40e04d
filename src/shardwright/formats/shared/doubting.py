"""What is worth a warning where only names say what another writer's files and folders are."""

import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from shardwright.core.progress import listed
from shardwright.core.storage import Location
from shardwright.formats.base import Shard
from shardwright.formats.shared import naming

_SIDECAR_WORD = re.compile(r"(?<![a-z])(lengths|lens?|sizes|offsets|starts|idx|index|indices|masks?|labels?)(?![a-z])")
_HELD_OUT = tuple(word for word in (*naming.SPLITS, *naming.LIKE_SPLITS) if not naming.is_for_training(word))


def warn(folder: Location, doubts: Iterable[str]) -> None:
    for doubt in doubts:
        warnings.warn(f"{folder}: {doubt}", stacklevel=1)


def about_unread(shards: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    """`shards` are those of a folder's `names` that are read."""
    if unread := _passed_over(shards, names):
        yield (
            f"{listed(unread)} not read, since a shard's name ends in a number or a split, as {shards[0]} does: "
            "if they hold tokens, rename them so, or give the build a glob"
        )


def about_token_files(shards: Sequence[str]) -> Iterator[str]:
    """Those that are read, of one folder."""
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
    elif 0 < len(held_out := [name for name in unnamed if naming.split_words(name, _HELD_OUT)]) < len(train):
        yield (
            f"{listed(held_out)} read as `train`, with the others: to keep them apart, put `val` or `test` in the "
            "names, as a word of its own"
        )


def _passed_over(shards: Sequence[str], names: Sequence[str]) -> list[str]:
    """The other files with the shards' suffix, but for sidecars such as `train_lengths.npy`."""
    suffixes = tuple({posixpath.splitext(name)[1] for name in shards})
    starts = tuple({f"{posixpath.splitext(name)[0].partition('_')[0]}_" for name in (*shards, *naming.SPLITS)})
    others = (name for name in set(names) - set(shards) if name.endswith(suffixes) and not name.startswith("."))
    return sorted(name for name in others if not (name.startswith(starts) and _SIDECAR_WORD.search(name.lower())))


def about_split_folder(folder: Location, splits: Mapping[str, Sequence[Shard]]) -> Iterator[str]:
    """A sub-folder's name gives the split of the token files below it, unless their own names give several."""
    if (name := folder.name).lower() in naming.SPLITS and len(splits) > 1:
        others = (shard for split, own in splits.items() if split != name.lower() for shard in own)
        strays = [shard.location.url.removeprefix(f"{folder.url}/") for shard in others]
        yield (
            f"{listed(strays)} not in the split {name!r}, since the files here are named for different splits: "
            "if they all belong to this one, rename them"
        )


def about_joined_folders(names: Sequence[str]) -> Iterator[str]:
    """Each holds a dataset, and all are read as one."""
    if 0 < len(held_out := [name for name in names if name.lower() in _HELD_OUT]) < len(names):
        yield (
            f"{listed(held_out)} read as one with the other folders: to keep it apart, name it `val` or `test`, "
            "in small letters"
        )
