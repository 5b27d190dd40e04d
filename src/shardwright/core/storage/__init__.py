"""The one layer through which inputs, the cache and outputs are read and written."""

import os
import re

from shardwright.core.storage.base import Location, Stat
from shardwright.core.storage.local import LocalPath

__all__ = ["LocalPath", "Location", "Stat", "locate"]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")


def locate(path: "str | os.PathLike[str] | Location", folder: "str | os.PathLike[str]" = ".") -> Location:
    """The location of a URL, or of a path relative to `folder`."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path).removeprefix("file://")
    if _URL.match(text):
        from shardwright.core.storage.remote import RemotePath

        return RemotePath(text.rstrip("/"))
    return LocalPath(os.path.abspath(os.path.join(folder, os.path.expanduser(text))))
