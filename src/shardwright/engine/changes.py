"""Why two datasets, or two snapshots, differ."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.core.manifest import Manifest
from shardwright.core.progress import counted, listed

FileDigests = Mapping[tuple[int, str], str]

_NOT_SET = object()


def explain(one: Manifest, other: Manifest) -> list[str]:
    inputs = [{(entry.input, entry.file): entry.xxh3 for entry in each.inputs} for each in (one, other)]
    hashes = [[entry.sha256 for entry in each.tokenizers or ()] for each in (one, other)]
    causes = [
        *changed_keys("recipe", one.recipe, other.recipe),
        *changed_files(*inputs),
        *changed_keys("encoders", one.encoders, other.encoders),
        *(changed_keys("tokenizers", *hashes) if all(hashes) else ()),
    ]
    if one.digest == other.digest:
        return [f"identical files, digest {one.digest}", *causes]
    if not causes:
        causes = ["same recipe, inputs and encoders: a function, a file that it reads or the tokenizer has changed"]
    rows = [
        {split: sum(c.rows for c in each.chunks if c.split == split) for split in each.splits} for each in (one, other)
    ]
    earlier = {chunk.sha256 for chunk in one.chunks}
    new = [chunk.file for chunk in other.chunks if chunk.sha256 not in earlier]
    return [
        f"different: digests {one.digest[:12]} and {other.digest[:12]}",
        *causes,
        *changed_keys("schema", one.fields, other.fields),
        *changed_keys("rows", *rows),
        *changed_keys("rejected", one.rejected, other.rejected),
        f"chunks: {len(one.chunks):,} -> {len(other.chunks):,}, of which {len(new):,} new"
        + (f": {listed(new)}" if new else ""),
    ]


def changed_keys(path: str, old: Any, new: Any) -> Iterator[str]:
    """One line for each value that differs, however deep it lies."""
    if old is _NOT_SET and isinstance(new, dict) and new:
        old = {}
    if new is _NOT_SET and isinstance(old, dict) and old:
        new = {}
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changed_keys(f"{path}.{key}", old.get(key, _NOT_SET), new.get(key, _NOT_SET))
        if old == new and list(old) != list(new):
            yield f"{path}: in another order"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from changed_keys(f"{path}[{place}]", *pair)
    elif old != new:
        yield f"{path}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    return "not set" if value is _NOT_SET else json.dumps(value, ensure_ascii=False)


def changed_files(old: FileDigests, new: FileDigests) -> Iterator[str]:
    changes = {
        "added": [key for key in new if key not in old],
        "removed": [key for key in old if key not in new],
        "changed": [key for key in new if old.get(key, new[key]) != new[key]],
    }
    for what, keys in changes.items():
        if keys:
            yield f"{counted(len(keys), 'input')} {what}: {listed([name or f'inputs[{n}]' for n, name in keys])}"
