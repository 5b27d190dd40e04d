"""Content digests: XXH3-128 names and guards inputs and the cache, SHA-256 what is published."""

import hashlib
from collections.abc import Iterable
from typing import Any

import orjson
import xxhash

Hasher = xxhash.xxh3_128


def of_bytes(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def of_stream(blocks: Iterable[Any]) -> str:
    hasher = Hasher()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


def of_json(*values: Any) -> str:
    """A digest of JSON values and dataclasses. The order of a mapping's keys counts."""
    return of_bytes(orjson.dumps(values))


def sha256(blocks: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()
