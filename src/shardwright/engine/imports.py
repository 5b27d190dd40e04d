"""Which files each step turned out to import while it ran, so that editing one runs the step again.

The cache holds a record for each such step: every file with the digest that it first had. Files that differ
from that now go into the step's key. So the first build's key stays good for as long as nothing is edited,
and a file that is found later needs no new key.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import orjson

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.usercode import ImportedFile, file_digest
from shardwright.engine.cache import Cache
from shardwright.engine.chain import BoundStep


def with_imports(step: BoundStep, cache: Cache, folder: str) -> BoundStep:
    """The step with its imported files as they are now."""
    if not step.operation.watch_imports:
        return step
    # The same code finds other files when it is run from somewhere else.
    places = [folder, os.getcwd()]
    if (data := (cache.imports / step.code_key).read_if_any()) is None:
        return replace(step, places=places)
    record = _parsed(data)
    now = {path: file_digest(path) for path in record["files"]}
    edited = {
        f"module {path}": now[path]
        for path, (first, direct) in sorted(record["files"].items())
        if now[path] != first and (direct or now[path])
    }
    # What libraries import from elsewhere, such as their own caches, is the same from any folder.
    inside = tuple(os.path.join(place, "") for place in record["places"])
    local = [path for path, (_, direct) in record["files"].items() if direct or path.startswith(inside)]
    if record["places"] != places and (local or not os.path.isabs(record["places"][0])):
        edited["the folder that it imports from"] = digests.of_json(places, record["places"])
    return replace(step, places=places, imported=now, edited=edited)


def record_imports(step: BoundStep, cache: Cache, files: Mapping[str, ImportedFile]) -> None:
    """From a worker, before it stores any result that these files had a share in."""

    def merged(data: bytes | None) -> bytes | None:
        record: dict[str, Any] = {"places": step.places, "files": {}} if data is None else _parsed(data)
        for path, (digest, direct) in files.items():
            first, was_direct = record["files"].get(path, (digest, direct))
            # The driver has no digest of a file that only workers have.
            if step.imported.get(path, first) not in (digest, None):
                raise DataError(f"{path} changed while the build was using it: build again")
            record["files"][path] = (first, direct or was_direct)
        new = orjson.dumps(record)
        return None if new == data else new

    (cache.imports / step.code_key).update(merged)


def _parsed(data: bytes) -> dict[str, Any]:
    try:
        record = orjson.loads(data)
        return {"places": record["places"], "files": {path: (a, b) for path, (a, b) in record["files"].items()}}
    except (ValueError, KeyError, TypeError, AttributeError):
        # The files in a damaged record are unknown, so the step must run again. Other `places` bring that about.
        return {"places": [digests.of_bytes(data)], "files": {}}
