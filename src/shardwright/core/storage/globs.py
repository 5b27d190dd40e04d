"""Globs, matched against the listing of their fixed prefix so that they mean the same in every store."""

import fnmatch
import re
from collections.abc import Callable

from shardwright.core.storage import names

_MAGIC = re.compile(r"[*?]|\[.+\]")


def split(path: str, is_folder: Callable[[str], bool]) -> tuple[str, "Glob"] | None:
    """A glob's fixed prefix and the rest, or None if the path is no glob. A folder that exists is fixed."""
    if path.startswith(("http://", "https://")):  # nothing there can be listed, and `?` starts a query
        return None
    segments, prefix = path.split("/"), ""
    for number, segment in enumerate(segments):
        if _MAGIC.search(segment) and not is_folder(prefix + segment):
            return prefix or ".", Glob([each for each in segments[number:] if each not in ("", ".")])
        prefix += f"{segment}/"
    return None


class Glob:
    """`*`, `?` and `[...]` match within one name, and `**` matches any number of folders.

    A folder that matches brings all that it holds.
    """

    def __init__(self, segments: list[str]) -> None:
        self.text = "/".join(segments)
        if segments[-1].startswith("**") and segments[-1] != "**":  # `**.jsonl`, as other tools spell it
            segments = [*segments[:-1], "**", segments[-1][1:]]
        self._segments = [*segments, "*"] if segments[-1] == "**" else segments
        self._patterns = [re.compile(fnmatch.translate(_folded(segment))) for segment in self._segments]
        self._whole = len(self._segments)
        self._folders = {"": self._with_empty_runs({0})}

    def skips(self, path: str) -> bool:
        """Whether neither this path nor anything below it can match."""
        return not self._reached(path)

    def match(self, path: str) -> str | None:
        """The outermost folder of a file that matches, or else the file if it does."""
        if self._whole not in self._reached(path):
            return None
        while self._whole in self._in_folder(folder := path.rpartition("/")[0]):
            path = folder
        return path

    def _in_folder(self, folder: str) -> set[int]:
        if folder not in self._folders:
            self._folders[folder] = self._reached(folder)
        return self._folders[folder]

    def _reached(self, path: str) -> set[int]:
        """Each number of the glob's segments that the path can use up."""
        folder, _, name = path.rpartition("/")
        clutter, folded = names.is_clutter(name), _folded(name)
        reached = set()
        for used in self._in_folder(folder):
            if used == self._whole or self._segments[used] == "**":
                if not clutter:
                    reached.add(used)
            elif self._patterns[used].match(folded) and (not clutter or self._asks_for_clutter(used)):
                reached.add(used + 1)
        return self._with_empty_runs(reached)

    def _asks_for_clutter(self, used: int) -> bool:
        return names.is_clutter(self._segments[used])

    def _with_empty_runs(self, reached: set[int]) -> set[int]:
        for used, segment in enumerate(self._segments):
            if segment == "**" and used in reached:
                reached.add(used + 1)
        return reached


def _folded(name: str) -> str:
    """Suffixes match in any letter case."""
    stem, dot, suffixes = name.partition(".")
    return stem + dot + suffixes.lower()
