"""The local files that items in memory name, so that `optimize(fn, paths)` notices an edited one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardwright.core import digests
from shardwright.core.records import arrays, content, media, objects
from shardwright.core.storage import LocalPath

_LONGEST_PATH = 4096
_FOLDED = str.casefold  # some file systems ignore case


class NamedFiles:
    """Any string may be a path, and few are, so each folder is listed once to rule the others out."""

    def __init__(self) -> None:
        self._listings: dict[str, set[str]] = {}
        self._stamps: dict[str, str] = {}

    def in_items(self, items: list[Any]) -> str:
        """A digest of the stamps of files named at any depth, and of folders if all the items are paths."""
        texts = dict.fromkeys(_texts(items))
        folders = all(isinstance(item, str | os.PathLike) and os.path.exists(item) for item in items)
        return self._digest(texts, folders)

    def in_table(self, table: pa.Table) -> str:
        """A column counts as paths if its first value is one. So do the files of a dataset that it does not hold."""
        columns = [each for column in table.columns for each in content.strings(arrays.single(column))]
        paths = [each for each in columns if len(each) and any(map(os.path.isfile, self._listed([each[0].as_py()])))]
        # datasets names a file in an archive as zip://a.jpg::images.zip.
        links = [path.rpartition("::")[2] for column in table.columns for path in media.links_in(column)]
        return self._digest([*(path for each in paths for path in each.to_pylist()), *links], folders=False)

    def _digest(self, texts: Iterable[str], folders: bool) -> str:
        paths = [text.rstrip("/") for text in texts] if folders else texts
        return digests.of_json([self._stamp(path) for path in self._listed(paths) if folders or os.path.isfile(path)])

    def _listed(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            if len(text) < _LONGEST_PATH and "://" not in text:
                folder, slash, name = text.rpartition("/")
                if _FOLDED(name) in self._listing(folder + slash):
                    yield text

    def _listing(self, folder: str) -> set[str]:
        if folder not in self._listings:
            names: set[str] = set()
            with suppress(OSError, ValueError):  # most strings with a slash are no paths
                names = set(map(_FOLDED, os.listdir(folder or ".")))
            if not names:
                return names
            self._listings[folder] = names
        return self._listings[folder]

    def _stamp(self, path: str) -> str:
        if path not in self._stamps:
            place = LocalPath(os.path.abspath(path))
            files = {"": stat} if (stat := place.stat()) else place.walk()
            stamps = sorted((name, each.stamp) for name, each in files.items())
            self._stamps[path] = digests.of_bytes(ascii((path, stamps)).encode())
        return self._stamps[path]


def _texts(items: list[Any], depth: int = 0) -> Iterator[str]:
    for level, classes in objects.levels(items):
        yield from objects.only({str}, level, classes)
        if classes <= objects.ATOMS | {dict, list, tuple} or depth > 2:
            continue
        inner: list[Any] = []
        for each in level:
            if type(each) in objects.ATOMS or type(each) in (dict, list, tuple) or isinstance(each, type):
                continue
            if isinstance(each, str | os.PathLike):
                yield os.fsdecode(each)
            elif isinstance(each, dict | list | tuple):  # such as a named tuple
                inner.append(list(each.values() if isinstance(each, dict) else each))
            elif hasattr(each, "__dataclass_fields__"):
                inner.append([getattr(each, name, None) for name in each.__dataclass_fields__])
            else:
                inner.append(getattr(each, "__dict__", None))
        yield from _texts(inner, depth + 1)
