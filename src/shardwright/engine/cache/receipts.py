"""Receipts: the proof that a chunk was written whole."""

from typing import Any, Self

from shardwright.core.frozen import frozen
from shardwright.engine.cache import Cache, checksummed


@frozen
class StoredFile:
    """A file in `Cache.chunks`."""

    sha256: str
    size: int
    stamp: str
    """Its `Stat.stamp` when its content was last known to be right."""


@frozen
class Receipt:
    files: dict[str, StoredFile]
    """The chunk itself under `""`, and its sidecars by suffix."""
    tokens: int | None
    details: dict[str, Any]

    def save(self, cache: Cache, key: str) -> None:
        checksummed.write(cache.receipts / key, self)

    @classmethod
    def load(cls, cache: Cache, key: str) -> Self | None:
        if (value := checksummed.read_value(cache.receipts / key)) is None:
            return None
        files = {suffix: StoredFile(**file) for suffix, file in value["files"].items()}
        return cls(files, value["tokens"], value["details"])  # `gc` also meets older receipts, which have more keys
