"""Globs, matched against the listing of their fixed prefix so that they mean the same in every store."""

import fnmatch
import re
from collections.abc import Callable, Iterable

import bracex

from shardwright.core.errors import RecipeError
from shardwright.core.storage import names

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_FOLDER_IN_BRACES = re.compile(r"[^/]*\{(?=[^{}]*,)[^{}]*/[^{}]*\}")
_MOST_CHOICES = 1_000_000


def split(path: str, is_folder: Callable[[str], bool]) -> tuple[str, "Glob"] | None:
    """A glob's fixed prefix and the rest, or None if the path is no glob. A folder that exists is fixed."""
    if path.startswith(("http://", "https://")):  # nothing there can be listed, and `?` starts a query
        return None
    segments, prefix = path.split("/"), ""
    for number, segment in enumerate(segments):
        if _FOLDER_IN_BRACES.match("/".join(segments[number:])) and not is_folder(prefix + segment):
            raise RecipeError(f"braces in a glob cannot hold a /, as in {path}: list the paths one by one")
        if (_WILDCARD.search(segment) or _BRACES.search(segment)) and not is_folder(prefix + segment):
            return prefix or ".", Glob([each for each in segments[number:] if each not in ("", ".")])
        prefix += f"{segment}/"
    return None


class _Segment:
    """What one name in a path must be."""

    def __init__(self, text: str) -> None:
        choices = _expanded(text)
        self.outright = {_folded(each): each for each in choices if each != text and not _WILDCARD.search(each)}
        """The names that braces spell out."""
        # The text itself is a choice too, since a file's name may hold braces.
        patterns = [fnmatch.translate(each) for each in map(_folded, [text, *choices]) if each not in self.outright]
        self._pattern = re.compile("|".join(dict.fromkeys(patterns)))
        self.asks_for_clutter = any(map(names.is_clutter, choices))

    def matches(self, folded: str) -> bool:
        return folded in self.outright or self._pattern.match(folded) is not None


def _expanded(text: str) -> list[str]:
    try:
        return bracex.expand(text, keep_escapes=True, limit=_MOST_CHOICES) if _BRACES.search(text) else [text]
    except bracex.ExpansionLimitException:
        raise RecipeError(f"the braces in {text} give more than {_MOST_CHOICES:,} names: use `*`") from None


class Glob:
    """`*`, `?`, `[...]`, `{a,b}` and `{00..15}` match within one name, and `**` matches any number of folders.

    A folder that matches brings all that it holds.
    """

    def __init__(self, segments: list[str]) -> None:
        self.text = "/".join(segments)
        if segments[-1].startswith("**") and segments[-1] != "**":  # `**.jsonl`, as other tools spell it
            segments = [*segments[:-1], "**", segments[-1][1:]]
        self._segments = [*segments, "*"] if segments[-1] == "**" else segments
        self._patterns = [_Segment(segment) for segment in self._segments]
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

    def missing(self, matches: Iterable[str]) -> list[str]:
        """The names that braces spell out and that are in none of these paths."""
        wanted = {folded: name for pattern in self._patterns for folded, name in pattern.outright.items()}
        found = {_folded(name) for path in matches for name in path.split("/")} if wanted else set()
        return [name for folded, name in wanted.items() if folded not in found]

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
            elif self._patterns[used].matches(folded) and (not clutter or self._patterns[used].asks_for_clutter):
                reached.add(used + 1)
        return self._with_empty_runs(reached)

    def _with_empty_runs(self, reached: set[int]) -> set[int]:
        for used, segment in enumerate(self._segments):
            if segment == "**" and used in reached:
                reached.add(used + 1)
        return reached


def _folded(name: str) -> str:
    """Suffixes match in any letter case."""
    stem, dot, suffixes = name.partition(".")
    return stem + dot + suffixes.lower()
