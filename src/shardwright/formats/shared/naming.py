"""What the names in another writer's folder say: which files are shards, in what order, of which split."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TypeVar

T = TypeVar("T")

SPLITS = ("train", "val", "valid", "validation", "dev", "eval", "test")
LIKE_SPLITS = ("training", "testing", "evaluation", "holdout", "heldout", "held_out", "held-out")
"""These get a warning only. To read them as splits would change what existing recipes and loaders read."""

_DIGITS = re.compile(r"([0-9]+)")
_OUR_NAME = re.compile(r"shard_([a-zA-Z][\w-]*)_\d{6,}\.\w+")
_SHARD_STEM = re.compile(rf".*(\d|(?<![a-z])({'|'.join(SPLITS)}))")
_NOT_DATA = re.compile(r"[._].*|(README|LICEN[CS]E|NOTICE)\b.*|.*\.(work|log|py|sh|ya?ml|toml|lock)")
_SIDECAR_SUFFIXES = {".json", ".txt", ".md", ".pkl", ".model", ".sha256", ".md5"}
_SIDECAR_SUFFIXES |= {".tmp", ".part", ".partial", ".incomplete", ".bak"}


def natural_key(name: str) -> tuple[str, str]:
    """Sorts `2` before `10`, and a folder's files together. `01` and `1` go by their spelling."""
    # As one string, since lists compare three times as slowly: each number follows its count of digits.
    return _DIGITS.sub(_sortable_number, name.replace("/", "\1")), name


def _sortable_number(digits: re.Match[str]) -> str:
    number = digits[0].lstrip("0")
    return f"\0{chr(len(number))}{number}"


def in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_key)


def may_be_data(name: str) -> bool:
    return not _NOT_DATA.fullmatch(name)


def may_be_sidecar(name: str) -> bool:
    return posixpath.splitext(name)[1] in _SIDECAR_SUFFIXES


def stays_inside(path: str) -> bool:
    """Whether a path in an index names something in the index's own folder."""
    return not {"", ".", ".."} & set(path.split("/"))


def split_in(name: str) -> str:
    """The split that a token file's name gives; `train` if it gives none."""
    if ours := _OUR_NAME.fullmatch(name):
        return ours[1]
    words = split_words(name.lower())
    return words[-1] if words else "train"


def by_split(named: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Token files, each given with its name."""
    splits: dict[str, list[T]] = {}
    for name, file in named:
        splits.setdefault(split_in(name), []).append(file)
    return splits


def split_words(name: str, words: tuple[str, ...] = SPLITS) -> list[str]:
    return _word_pattern(words).findall(name)


@cache
def _word_pattern(words: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])", re.IGNORECASE)


def named_as_splits(names: Iterable[str], words: tuple[str, ...] = SPLITS) -> list[str]:
    """The names that are one of the words, in any letter case, with those of training data first."""
    found = {name for name in names if name.lower() in words}
    return sorted(found, key=lambda name: (not is_for_training(name), words.index(name.lower()), name))


def is_for_training(split: str) -> bool:
    return split.lower() in ("train", "training")


def token_files(names: Sequence[str], suffix: str) -> list[str]:
    """The shards among a folder's names. Beside numbered ones, a `train_lengths.npy` is a sidecar."""
    files = [name for name in names if name.endswith(suffix) and not name.startswith(".")]
    return in_natural_order([name for name in files if _named_as_shard(name)] or files)


def only_sidecars_beside(shards: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a folder is these token files and their sidecars, and not raw data with a stray array."""
    suffixes = {posixpath.splitext(name)[1] for name in shards} | {".idx"}
    others = {posixpath.splitext(name)[1] for name in names if may_be_data(name)} - suffixes
    return not others or (others <= {"", *_SIDECAR_SUFFIXES} and all(map(_named_as_shard, shards)))


def _named_as_shard(name: str) -> bool:
    return bool(_SHARD_STEM.fullmatch(posixpath.splitext(name)[0].lower()))
