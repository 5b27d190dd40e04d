"""The one layer through which inputs, the cache and outputs are read and written."""

import os
import re

from shardwright.core.storage.base import Location, Stat
from shardwright.core.storage.local import LocalPath

__all__ = ["LocalPath", "Location", "Stat", "locate", "pinned"]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")


def locate(path: "str | os.PathLike[str] | Location", folder: "str | os.PathLike[str]" = ".") -> Location:
    """The location of a URL, or of a path relative to `folder`."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path).removeprefix("file://")
    if text.startswith("hf://"):
        from shardwright.core.storage.hub import HubPath

        return HubPath(text.rstrip("/"))
    if _URL.match(text):
        from shardwright.core.storage.remote import RemotePath

        return RemotePath(text.rstrip("/"))
    return LocalPath(os.path.abspath(os.path.join(folder, os.path.expanduser(text))))


def pinned(path: str, commits: dict[str, str] | None = None) -> str:
    """A path or a glob, with a branch on the Hub replaced by its newest commit. Calls that share `commits` agree."""
    if not path.startswith("hf://"):
        return path
    from shardwright.core.storage import hub

    return hub.pinned(path, {} if commits is None else commits).to_uri()
