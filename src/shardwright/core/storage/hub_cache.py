"""Looking into the Hub client's cache by its documented layout.

The client's own look-up imports its HTTP library, which takes a fifth of a build that has nothing to do.
"""

import re

from huggingface_hub import constants

from shardwright.core.storage.local import LocalPath

COMMIT = re.compile("[0-9a-f]{40}")


def cached_model_file(model: str, revision: str | None, name: str) -> LocalPath | None:
    """None unless `revision` is a commit, and the cache has this file of it."""
    file = LocalPath(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}/snapshots/{revision}/{name}"
    return file if COMMIT.fullmatch(revision or "") and file.is_file() else None
