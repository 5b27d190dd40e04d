"""A sample's key as the start of its members' names."""

import re
from collections import Counter

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.formats.shared import tars

# A dot would end the key and a slash start a folder; readers pass over names that start with `__`.
# `%` and `~` are the marks that we add ourselves.
_UNSAFE = re.compile(r"[./\\%~:\x00-\x1f\x7f]|^_(?=_)")
_DIGEST_DIGITS = 16
_REPEAT_BYTES = 11
_MAX_KEY_BYTES = tars.MAX_EXTENSION_BYTES // 2


def safe(key: str, room: int) -> bytes:
    """The key with unsafe characters percent-encoded; if that is over `room` bytes, its start and a digest."""
    name = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", key).encode()
    if 0 < len(name) <= room:
        return name
    if len(name) > _MAX_KEY_BYTES:
        raise DataError(f"the key {key[:40]!r}... takes over {_MAX_KEY_BYTES:,} bytes, the limit")
    start = name[: room - _DIGEST_DIGITS - 2].decode(errors="ignore")
    return f"{start}~~{digests.of_bytes(name)[:_DIGEST_DIGITS]}".encode()


class Stems:
    """Names for the samples of one shard, no two alike, which leave room for a suffix of `suffix_bytes`."""

    def __init__(self, suffix_bytes: int) -> None:
        self.room = tars.NAME_BYTES - suffix_bytes - 1
        self._seen: Counter[bytes] = Counter()

    def numbered(self, split: str, shard: int, rows: range) -> list[bytes]:
        start = b"%s-%05d-" % (safe(split, self.room - 2 * _REPEAT_BYTES), shard)
        return [start + b"%06d" % row for row in rows]

    def of_key(self, key: str) -> bytes:
        stem = safe(key, self.room)
        self._seen[stem] += 1
        if self._seen[stem] == 1:
            return stem
        short = safe(key, self.room - _REPEAT_BYTES)
        self._seen[short + b"~"] += 1
        return b"%s~%d" % (short, self._seen[short + b"~"] + 1)
