"""Mode `append`: what it asks of a new snapshot, and the files that one append hands to the next."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardwright import sources
from shardwright.core import digests, origins
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.manifest import DROPPED, REJECTED, FileEntry, InputEntry, Manifest
from shardwright.core.progress import listed
from shardwright.core.storage import Location
from shardwright.engine.inputs.numbering import Numbering
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.prepared import PreparedRecipe
from shardwright.sources.base import row_count

_WAY_OUT = "or build into a new output path"
_READ_BYTES = 16 << 20
_TINY_BYTES = 128
_DEDUP = re.compile(r"dedup-(\d+)(-\d+)?\.(keys|minhash)")


def check_recipe(prepared: PreparedRecipe, base: Manifest) -> None:
    before = base.recipe | {"output": dict(base.recipe["output"])}
    if before["output"].get("mode") != "append" and before.get("dedup"):
        raise RecipeError(
            f"{prepared.destination.path} was built in mode `replace`, which keeps no hashes for `dedup` to compare "
            "new records with: to append, build all the inputs in mode `append` into a new output path"
        )
    before["output"]["mode"] = "append"
    if prepared.recipe.output.origins:  # they can be added to what is there
        before["output"]["origins"] = True
    if prepared.exclusions:  # a changed list is applied to what is there
        before["exclude"] = prepared.description["exclude"]
    if prepared.recipe.output.start_index != base.start_index:
        prepared = prepared.starting_at(base.start_index)
        # Another series brings its own inputs. Steps of an input's own have counts, which must go on adding up.
        if not any("steps" in each for each in (*before["inputs"], *prepared.description["inputs"])):
            prepared = _with_inputs(prepared, len(before["inputs"]))
            before["inputs"] = prepared.description["inputs"]
    now = prepared.description
    changed = [key for key in before | now if digests.of_json(before.get(key)) != digests.of_json(now.get(key))]
    if (
        not changed
        and base.history
        and (code := base.history[-1].steps) != prepared.code
        and code != prepared.previous_code()
    ):
        changed = ["the steps' code, files or tokenizer"]
    if not changed and base.tokenizers and not set(prepared.tokenizers) <= set(base.tokenizers):
        changed = ["the tokenizer"]  # what mode `replace` wrote has no fingerprint of its steps
    if changed:
        raise RecipeError(
            f"{prepared.destination.path} was built with another recipe ({listed(changed)} changed), and mode `append` "
            f"never rewrites it: restore the recipe, {_WAY_OUT}"
        )


def _with_inputs(prepared: PreparedRecipe, count: int) -> PreparedRecipe:
    """With its first input `count` times, since the fingerprint of the steps depends on the number of inputs."""
    recipe = prepared.recipe.model_copy(update={"inputs": prepared.recipe.inputs[:1] * count})
    return replace(prepared, recipe=recipe, chains=prepared.chains[:1] * count)


def about_imports(prepared: PreparedRecipe) -> Iterator[str]:
    """Only the cache knows of these modules, so the manifest cannot tell which version earlier appends had."""
    for name, edited in {step.name: step.edited for chain in prepared.chains for step in chain.steps}.items():
        if modules := [what for what in edited if what.startswith("module ")]:
            yield f"{listed(modules)} changed since step {name} first imported it: earlier appends may differ"


def versions(prepared: PreparedRecipe, new: list[ScannedFile]) -> dict[str, str]:
    """Those of the libraries that read and judge the records of these files."""
    kinds = {type(each.file.source) for each in new if each.file}
    readers = {name: version for kind in kinds for name, version in kind.library_versions().items()}
    return dict(sorted((readers | prepared.versions).items()))


def about_versions(prepared: PreparedRecipe, base: Manifest, new: list[ScannedFile]) -> Iterator[str]:
    last = {name: version for each in base.history or () for name, version in (each.versions or {}).items()}
    now = versions(prepared, new)
    if changed := [f"{name}: {last[name]} -> {now[name]}" for name in now if last.get(name, now[name]) != now[name]]:
        yield (
            f"earlier appends were made with other versions ({'; '.join(changed)}), so the new records may be treated "
            "differently. To treat all alike, build into a new output path"
        )


def check_inputs(prepared: PreparedRecipe, base: Manifest, files: list[ScannedFile]) -> None:
    """The files of this series must all be there. One that gave no records may go, since that takes none back."""
    path, start = prepared.destination.path, prepared.recipe.output.start_index
    own = [entry for each in base.appends() if each.start_index == start for entry in _with_records(each.inputs)]
    now = {(each.input, each.name): each.scan.digest for each in files}
    removed = [entry.file for entry in own if (entry.input, entry.file) not in now]
    changed = [entry.file for entry in own if now.get((entry.input, entry.file), entry.xxh3) != entry.xxh3]
    for names, what in ((changed, "changed"), (removed, "removed")):
        if names:
            later = max(Numbering(prepared, base).first_free, start + 1)
            raise DataError(
                f"{listed(names)}: {what} since being appended to {path}. Only `exclude` takes records back: "
                f"restore the input and put new records in a new file, {_WAY_OUT}. To add other inputs without the "
                f"earlier ones, set output.start_index to {later} or more"
            )
    published, present = {entry.identity for entry in base.inputs}, {each.identity for each in files}
    gone = {entry.xxh3: entry.file for entry in _with_records(base.inputs) if entry.identity not in present}
    for each in files:
        if each.identity not in published and each.scan.digest in gone:
            raise DataError(
                f"{each.shown} was appended to {path} before, as {gone[each.scan.digest]}, so its records would be "
                "there twice: leave it out of the inputs"
            )


def about_namesakes(base: Manifest, new: list[ScannedFile], earlier: Sequence[ScannedFile]) -> Iterator[str]:
    """A new file with the name of a published one may be that file, edited. Not if that one lay elsewhere."""
    names = {(entry.input, entry.file) for entry in _with_records(base.inputs)}
    places = {(each.input, each.name): each.shown for each in earlier}
    doubtful = [
        each.shown
        for each in new
        if (key := (each.input, each.name)) in names and places.get(key, each.shown) == each.shown
    ]
    if doubtful:
        yield (
            f"{listed(doubtful)}: appended before under the same name, with other content. All the records are "
            "added, so any that both versions hold will be there twice"
        )


def about_copies(prepared: PreparedRecipe, base: Manifest, new: list[ScannedFile]) -> Iterator[str]:
    names = {entry.xxh3: entry.file for entry in _with_records(base.inputs)}
    copies = [f"{each.name} of {names[each.scan.digest]}" for each in new if each.scan.digest in names]
    if copies and not prepared.recipe.dedup:
        yield f"new files are copies of appended ones ({listed(copies)}), so their records will be there twice"


def _with_records(inputs: list[InputEntry]) -> list[InputEntry]:
    return [entry for entry in inputs if entry.size is not None and not entry.is_empty]


def as_it_stood(published: Manifest, appends: int) -> Manifest:
    """The dataset after its first appends, as far as the next one's chunks and indexes depend on it."""
    past = published.appends()[:appends]
    later = {
        each.file for each in published.files if (found := _DEDUP.fullmatch(each.file)) and int(found[1]) >= appends
    }
    later |= set(map(origins.kept_name, later))
    return published.model_copy(
        update={
            "inputs": [entry for each in past for entry in each.inputs],
            "chunks": [chunk for each in past for chunk in each.chunks],
            "files": [entry for entry in published.files if entry.file not in {REJECTED, DROPPED, *later}],
            "history": (published.history or [])[:appends],
        }
    )


def has_no_records(each: ScannedFile) -> bool:
    """Where the scan did not count them, as in a compressed file, a tiny file is read to find out."""
    parts = [part for part in each.scan.parts if part.rows != 0]
    if parts and each.file and each.file.stat.size <= _TINY_BYTES and parts[0].rows is None:
        return not any(map(row_count, sources.read(each.file, parts[0])))
    return not parts


def dedup_name(append: int, ending: str) -> str:
    return f"dedup-{append:05d}{ending}"


def dedup_entries(base: Manifest | None) -> list[FileEntry]:
    """The files that hold what later appends must not repeat. Each rule of `dedup` has an ending of its own."""
    return [entry for entry in (base.files if base else []) if _DEDUP.fullmatch(entry.file)]


def earlier_lines(prepared: PreparedRecipe, base: Manifest | None, name: str) -> Iterator[bytes]:
    entries = (entry for entry in (base.entries if base else []) if entry.file == name)
    return (block for entry in entries for block in _blocks(whole_copy(prepared, entry), entry))


def _blocks(place: Location, entry: FileEntry) -> Iterator[bytes]:
    # An append that died on an object store may have added lines already.
    starts = range(0, entry.file_bytes, _READ_BYTES)
    return (place.read(start, min(start + _READ_BYTES, entry.file_bytes)) for start in starts)


def whole_copy(prepared: PreparedRecipe, entry: FileEntry) -> Location:
    if (place := find_copy(prepared, entry)) is None:
        raise DataError(f"{prepared.destination.path / entry.file} is missing or damaged: build with --repair")
    return place


def find_copy(prepared: PreparedRecipe, entry: FileEntry) -> Location | None:
    """The published file, or else the cache's, if it is whole."""
    for place in (prepared.destination.path / entry.file, prepared.cache.chunks / entry.sha256):
        if place.is_file() and digests.sha256(_blocks(place, entry)) == entry.sha256:
            return place
    return None
