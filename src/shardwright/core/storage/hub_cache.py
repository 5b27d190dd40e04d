"""Looking into the Hub client's cache by its documented layout.

The client's own look-up imports its HTTP library, which takes a fifth of a build that has nothing to do.
"""

import re

from huggingface_hub import constants

from shardwright.core.storage.local import LocalPath

COMMIT = re.compile("[0-9a-f]{40}")


def cached_model_file(model: str, revision: str | None, name: str) -> LocalPath | None:
    """None if the commit is known to lack the file. Raises `KeyError` where only the Hub can tell."""
    folder = LocalPath(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
    if COMMIT.fullmatch(revision or ""):
        if (file := folder / f"snapshots/{revision}/{name}").is_file():
            return file
        if (folder / f".no_exist/{revision}/{name}").is_file():
            return None
    raise KeyError(name)
