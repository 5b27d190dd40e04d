"""The one layer through which inputs, the cache and outputs are read and written."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from shardwright.core.storage.base import Location, Stat
from shardwright.core.storage.local import LocalPath

__all__ = ["LocalPath", "Location", "Stat", "locate", "pinned", "pinning_to"]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
# By name, since each kind's client is slow to import.
_KINDS = {"s3": "s3.S3Path", "s3a": "s3.S3Path", "http": "web.WebPath", "https": "web.WebPath", "hf": "hub.HubPath"}
_commits: ContextVar[dict[str, str]] = ContextVar("commits")


def locate(path: "str | os.PathLike[str] | Location", folder: "str | os.PathLike[str]" = ".") -> Location:
    """The location of a URL, or of a path relative to `folder`."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path).removeprefix("file://")
    if url := _URL.match(text):
        module, name = _KINDS.get(url[1].lower(), "filesystems.FsspecPath").split(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)(text.rstrip("/"))
    return LocalPath(os.path.abspath(os.path.join(folder, os.path.expanduser(text))))


@contextmanager
def pinning_to(commits: dict[str, str]) -> Iterator[None]:
    """In all blocks that are given the same `commits`, `pinned` finds a branch's commit only once."""
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


def pinned(path: str) -> str:
    """A path or a glob, with a branch on the Hub replaced by its newest commit."""
    if not path.startswith("hf://"):
        return path
    from shardwright.core.storage import hub

    return hub.pinned(path, _commits.get({})).to_uri()
