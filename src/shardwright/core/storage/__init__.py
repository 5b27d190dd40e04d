"""The one layer through which inputs, the cache and outputs are read and written."""

import importlib
import os
import re

from shardwright.core.storage.base import Location, Stat
from shardwright.core.storage.local import LocalPath

__all__ = ["LocalPath", "Location", "Stat", "locate", "pinned"]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
# By name, since each kind's client is slow to import.
_KINDS = {"s3": "s3.S3Path", "s3a": "s3.S3Path", "http": "web.WebPath", "https": "web.WebPath", "hf": "hub.HubPath"}


def locate(path: "str | os.PathLike[str] | Location", folder: "str | os.PathLike[str]" = ".") -> Location:
    """The location of a URL, or of a path relative to `folder`."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path).removeprefix("file://")
    if url := _URL.match(text):
        module, name = _KINDS.get(url[1].lower(), "filesystems.FsspecPath").split(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)(text.rstrip("/"))
    return LocalPath(os.path.abspath(os.path.join(folder, os.path.expanduser(text))))


def pinned(path: str, commits: dict[str, str] | None = None) -> str:
    """A path or a glob, with a branch on the Hub replaced by its newest commit. Calls that share `commits` agree."""
    if not path.startswith("hf://"):
        return path
    from shardwright.core.storage import hub

    return hub.pinned(path, {} if commits is None else commits).to_uri()
