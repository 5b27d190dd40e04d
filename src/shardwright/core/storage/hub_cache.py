"""Looking into the Hub client's cache by its documented layout.

The client's own look-up imports its HTTP library, which takes a fifth of a build that has nothing to do.
"""

import re
from contextlib import suppress

from huggingface_hub import constants

from shardwright.core.storage.local import LocalPath

COMMIT = re.compile("[0-9a-f]{40}")


def cached_model_file(model: str, revision: str | None, name: str) -> LocalPath | None:
    """None if the commit is known to lack the file. Raises `KeyError` where only the Hub can tell."""
    if COMMIT.fullmatch(revision or ""):
        if (file := _folder(model) / f"snapshots/{revision}/{name}").is_file():
            return file
        if (_folder(model) / f".no_exist/{revision}/{name}").is_file():
            return None
    raise KeyError(name)


def note_absent(model: str, commit: str, name: str) -> None:
    """As the client does when the Hub says so."""
    with suppress(OSError):  # the cache may be read-only
        (_folder(model) / f".no_exist/{commit}/{name}").write(b"", durable=False)


def _folder(model: str) -> LocalPath:
    return LocalPath(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
