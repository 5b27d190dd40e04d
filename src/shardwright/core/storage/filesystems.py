"""Any other URL that fsspec knows, such as gs:// and az://. Its library has the settings, and tries again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from shardwright.core import digests
from shardwright.core.errors import RecipeError, suggest
from shardwright.core.storage.base import BLOCK_BYTES, Stat
from shardwright.core.storage.memory import Span
from shardwright.core.storage.remote import RemotePath
from shardwright.core.storage.retries import Failure

# fsspec has no common name for a file's version. These are its libraries' names, the surest first.
_VERSIONS = ("generation", "etag", "ETag", "sha", "mtime", "last_modified", "modify", "modificationTime")


class FsspecPath(RemotePath):
    @contextmanager
    def _asking(self) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
        if (scheme := self._parts.scheme) not in fsspec.available_protocols() and scheme not in fsspec.registry:
            raise RecipeError(f"cannot use {scheme}:// URLs: {suggest(scheme, fsspec.available_protocols())}")
        try:
            files, path = fsspec.url_to_fs(self.url)
            files.invalidate_cache()  # its listings would hide what others have written since
            yield files, path.rstrip("/")
        except FileNotFoundError:
            raise
        except ImportError as error:
            raise RecipeError(f"{scheme}:// URLs need a package that is not installed: {error}") from None
        except Exception as error:  # the libraries' errors have no common base
            raise Failure(" ".join(str(error).split()) or type(error).__name__) from None

    def _stat(self) -> Stat | None:
        try:
            with self._asking() as (files, path):
                info = files.info(path)
                return _describe(files, info) if info["type"] == "file" else None
        except FileNotFoundError:
            return None

    def _list(self, recursive: bool) -> dict[str, Stat | None]:
        try:
            with self._asking() as (files, path):
                found = files.find(path, detail=True).values() if recursive else files.ls(path, detail=True)
                prefix = f"{path}/" if path else ""
                inside = {info["name"].removeprefix(prefix): info for info in found if info["name"].startswith(prefix)}
                # An empty object whose name ends in a slash is a console's mark for a folder.
                folders = {name for name, info in inside.items() if info["type"] == "directory" or name.endswith("/")}
                listing: dict[str, Stat | None] = {f"{name.rstrip('/')}/": None for name in folders}
                return listing | {n: _describe(files, info) for n, info in inside.items() if n and n not in folders}
        except FileNotFoundError:
            return {}

    def _fetch(self, start: int, stop: int | None) -> Span:
        with self._asking() as (files, path):
            if (info := files.info(path))["type"] != "file":
                raise FileNotFoundError
            stop = info["size"] if stop is None else min(stop, info["size"])
            return Span(
                files.cat_file(path, start=start, end=stop) if start < stop else b"", info["size"], _version(info)
            )


def _version(info: dict[str, Any]) -> str | None:
    return next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), None)


def _describe(files: fsspec.AbstractFileSystem, info: dict[str, Any]) -> Stat:
    if (version := _version(info)) is None:  # then only the content can tell that nothing changed
        with files.open(info["name"], "rb") as stream:
            version = digests.of_stream(iter(lambda: stream.read(BLOCK_BYTES), b""))
    return Stat(info["size"], f"{info['size']}-{version}", 0.0)
