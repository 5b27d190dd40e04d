"""The files of ours that one append carries over to the next."""

import re

import numpy as np

from shardwright import digests, ids
from shardwright.errors import DataError
from shardwright.job import Job
from shardwright.manifest import REJECTED, FileEntry, Manifest

_DEDUP_KEYS = re.compile(r"dedup-\d+\.keys")


def dedup_keys_name(append: int) -> str:
    return f"dedup-{append:05d}.keys"


def dedup_keys_entries(base: Manifest | None) -> list[FileEntry]:
    return [entry for entry in (base.files if base else []) if _DEDUP_KEYS.fullmatch(entry.file)]


def dedup_keys(job: Job, base: Manifest | None) -> ids.Ids:
    """The hashes of every record that earlier appends kept: pairs of little-endian 64-bit numbers."""
    data = b"".join(_read(job, entry) for entry in dedup_keys_entries(base))
    return np.frombuffer(data, "<u8").reshape(-1, 2)


def rejected_lines(job: Job, base: Manifest | None) -> bytes:
    return b"".join(_read(job, entry) for entry in (base.files if base else []) if entry.file == REJECTED)


def _read(job: Job, entry: FileEntry) -> bytes:
    published = job.destination.path / entry.file
    for place in (published, job.cache.chunks / entry.sha256):
        # An append that died on an object store may have added lines already.
        if place.is_file() and digests.sha256([data := place.read(0, entry.file_bytes)]) == entry.sha256:
            return data
    raise DataError(f"{published} is missing or damaged: build with --repair")
