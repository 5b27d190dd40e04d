"""Mode `append`: what it asks of a new snapshot, and the files that one append hands to the next."""

import re
from collections.abc import Iterator

import numpy as np

from shardwright import sources
from shardwright.core import digests, ids
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.manifest import REJECTED, FileEntry, Manifest
from shardwright.core.progress import listed
from shardwright.core.storage import Location
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.prepared import PreparedRecipe
from shardwright.sources.base import row_count

_WAY_OUT = "or build into a new output path"
_READ_BYTES = 16 << 20
_TINY_BYTES = 128
_DEDUP_KEYS = re.compile(r"dedup-\d+\.keys")


def check_recipe(prepared: PreparedRecipe, base: Manifest) -> None:
    # What mode `replace` wrote can be appended to, unless its dedup keys are needed: it keeps none.
    before = (
        base.recipe if prepared.recipe.dedup else base.recipe | {"output": base.recipe["output"] | {"mode": "append"}}
    )
    changed = [
        key
        for key in before | prepared.description
        if digests.of_json(before.get(key)) != digests.of_json(prepared.description.get(key))
    ]
    if (
        not changed
        and base.history
        and (code := base.history[-1].steps) != prepared.code
        and code != prepared.previous_code()
    ):
        changed = ["the steps' code, files or tokenizer"]
    if changed:
        raise RecipeError(
            f"{prepared.destination.path} was built with another recipe ({listed(changed)} changed), and mode `append` "
            f"never rewrites it: restore the recipe, {_WAY_OUT}"
        )


def about_imports(prepared: PreparedRecipe) -> Iterator[str]:
    """Only the cache knows of these modules, so the manifest cannot tell which version earlier appends had."""
    for name, edited in {step.name: step.edited for chain in prepared.chains for step in chain.steps}.items():
        if modules := [what for what in edited if what.startswith("module ")]:
            yield f"{listed(modules)} changed since step {name} first imported it: earlier appends may differ"


def check_inputs(prepared: PreparedRecipe, base: Manifest, files: list[ScannedFile]) -> None:
    """A file that gave no records may change or go, since that takes none back."""
    now = {(each.input, each.name): each.scan.digest for each in files}
    published = [entry for entry in base.inputs if entry.size is not None and not entry.is_empty]
    removed = [entry.file for entry in published if (entry.input, entry.file) not in now]
    changed = [entry.file for entry in published if now.get((entry.input, entry.file), entry.xxh3) != entry.xxh3]
    for names, what in ((changed, "changed"), (removed, "removed")):
        if names:
            raise DataError(
                f"{listed(names)}: {what} since being appended to {prepared.destination.path}. Mode `append` "
                f"never takes records back: restore the input and put new records in a new file, {_WAY_OUT}"
            )


def has_no_records(each: ScannedFile) -> bool:
    """Where the scan did not count them, as in a compressed file, a tiny file is read to find out."""
    parts = [part for part in each.scan.parts if part.rows != 0]
    if parts and each.file and each.file.stat.size <= _TINY_BYTES and parts[0].rows is None:
        return not any(map(row_count, sources.read(each.file, parts[0])))
    return not parts


def dedup_keys_name(append: int) -> str:
    return f"dedup-{append:05d}.keys"


def dedup_keys_entries(base: Manifest | None) -> list[FileEntry]:
    return [entry for entry in (base.files if base else []) if _DEDUP_KEYS.fullmatch(entry.file)]


def dedup_keys(prepared: PreparedRecipe, base: Manifest | None) -> ids.Ids:
    """The hashes of every record that earlier appends kept: pairs of little-endian 64-bit numbers."""
    data = b"".join(block for entry in dedup_keys_entries(base) for block in _read(prepared, entry))
    return np.frombuffer(data, "<u8").reshape(-1, 2)


def rejected_lines(prepared: PreparedRecipe, base: Manifest | None) -> Iterator[bytes]:
    entries = (entry for entry in (base.files if base else []) if entry.file == REJECTED)
    return (block for entry in entries for block in _read(prepared, entry))


def _read(prepared: PreparedRecipe, entry: FileEntry) -> Iterator[bytes]:
    def blocks(place: Location) -> Iterator[bytes]:
        # An append that died on an object store may have added lines already.
        starts = range(0, entry.file_bytes, _READ_BYTES)
        return (place.read(start, min(start + _READ_BYTES, entry.file_bytes)) for start in starts)

    published = prepared.destination.path / entry.file
    for place in (published, prepared.cache.chunks / entry.sha256):
        if place.is_file() and digests.sha256(blocks(place)) == entry.sha256:
            return blocks(place)
    raise DataError(f"{published} is missing or damaged: build with --repair")
