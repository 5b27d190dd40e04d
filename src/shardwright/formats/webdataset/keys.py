"""A sample's key as the start of its members' names."""

import re
import string
from collections import Counter

from shardwright.core import digests
from shardwright.core.errors import DataError, RecipeError
from shardwright.formats.shared import tars

# A dot would end the key and a slash start a folder; readers pass over names that start with `__`.
# `%` and `~` are the marks that we add ourselves.
_UNSAFE = re.compile(r"[./\\%~:\x00-\x1f\x7f]|^_(?=_)")
DEFAULT_TEMPLATE = "{split}-{shard:05d}-{row:06d}"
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


def check_template(template: str) -> None:
    """Its keys must differ between all samples of a split, and be names as they are."""
    try:
        used = {name for _, name, _, _ in string.Formatter().parse(template) if name is not None}
        if unknown := used - {"split", "shard", "row"}:
            raise ValueError(
                f"{{{min(unknown)}}} is none of {{split}}, {{shard}} and {{row}}. For keys made of fields, give the "
                "records a field `__key__` in a step"
            )
        examples = [template.format(split="train", shard=shard, row=row) for shard in (1, 11) for row in (1, 11)]
        if len(set(examples)) < len(examples):
            raise ValueError("two samples would get one key: use both {shard} and {row}, as in {shard:05d}-{row:06d}")
        if unsafe := _UNSAFE.search(examples[0]):
            raise ValueError(f"readers would misread the key {examples[0]!r}, because of its {unsafe[0]!r}")
    except (ValueError, KeyError, IndexError) as error:
        raise RecipeError(f"output.key_template: {error}") from None


class Stems:
    """Names for the samples of one shard, no two alike, which leave room for a suffix of `suffix_bytes`."""

    def __init__(self, suffix_bytes: int) -> None:
        self.room = tars.NAME_BYTES - suffix_bytes - 1
        self._seen: Counter[bytes] = Counter()

    def numbered(self, template: str, split: str, shard: int, rows: range) -> list[bytes]:
        split = safe(split, self.room - 2 * _REPEAT_BYTES).decode()
        names = [template.format(split=split, shard=shard, row=row).encode() for row in rows]
        if len(longest := max(names, key=len)) > self.room:
            raise RecipeError(f"output.key_template: {longest.decode()} is too long: a key may take {self.room} bytes")
        return names

    def of_key(self, key: str) -> bytes:
        stem = safe(key, self.room)
        self._seen[stem] += 1
        if self._seen[stem] == 1:
            return stem
        short = safe(key, self.room - _REPEAT_BYTES)
        self._seen[short + b"~"] += 1
        return b"%s~%d" % (short, self._seen[short + b"~"] + 1)
