"""Checking files against their sizes and checksums.

This is all that a worker of `verify` imports, so it starts without numpy, Arrow or the engine.
"""

from shardwright.core import digests
from shardwright.core.storage import Location


def fault(place: Location, size: int, sha256: str) -> str | None:
    """What is wrong with a file, if anything."""
    stat = place.stat()
    if stat is None:
        return "is missing"
    if stat.size != size:
        return f"has {stat.size:,} bytes instead of {size:,}"
    return None if digests.sha256(place.blocks()) == sha256 else "fails its checksum"


def faults_in(folder: Location, files: list[tuple[str, int, str]]) -> list[tuple[str, str]]:
    return [(name, what) for name, size, sha256 in files if (what := fault(folder / name, size, sha256))]
