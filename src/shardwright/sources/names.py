"""What a file's name says: its suffix, its place in the order, and whether it is data at all."""

import re
from collections.abc import Iterable

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}

_DIGITS = re.compile(r"([0-9]+)")
_CLUTTER = re.compile(
    r"\..*|.*~|#.*#|~\$.*|.*\.(bak|orig|sw[a-p])|__macosx|__pycache__|thumbs\.db|desktop\.ini|_success",
    re.IGNORECASE | re.DOTALL,
)
_DOCUMENTATION = re.compile(
    r"(.*/)?(readme|licen[cs]e|copying|changelog)(\.txt)?|.*\.(md|markdown|rst)", re.IGNORECASE | re.DOTALL
)


def _split(name: str) -> tuple[str, str]:
    stem, dot, ending = name.rpartition(".")
    return (stem, dot + ending.lower()) if dot and "/" not in ending else (name, "")


def stem(name: str) -> str:
    """The path without its last suffix."""
    return _split(name)[0]


def suffix(name: str) -> str:
    """In lower case, and looking through a compression: `a.JSONL.gz` has `.jsonl`."""
    rest, last = _split(name)
    return _split(rest)[1] if last in COMPRESSIONS else last


def compression(name: str) -> str | None:
    return COMPRESSIONS.get(_split(name)[1])


def is_clutter(name: str) -> bool:
    """Whether a path ends in a hidden file or folder, or in one that an editor or a system left behind."""
    return _CLUTTER.fullmatch(name.rpartition("/")[2]) is not None


def is_documentation(name: str) -> bool:
    return _DOCUMENTATION.fullmatch(name) is not None


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts `2` before `10`, and a folder's files together. `01` and `1` go by their spelling."""
    runs = _DIGITS.split(name.replace("/", "\0"))
    runs[1::2] = map(int, runs[1::2])
    return runs, name


def in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_key)
