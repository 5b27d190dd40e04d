"""Warnings that a rebuild can move records between splits, so that a model is tested on what it was trained on."""

from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from operator import eq
from typing import Any

from shardwright.core.manifest import Manifest
from shardwright.core.progress import listed
from shardwright.engine.chain import BoundStep
from shardwright.engine.inputs.reruns import Summary
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.prepared import PreparedRecipe
from shardwright.recipe import Recipe
from shardwright.sources.base import InputFile

Files = dict[tuple[str, str], str]
"""Each file's digest, by its input and its name, in the order of reading."""

_BY_A_FIELD = "split `by` a field that names the record, such as its id, URL or text"
_REMEDY = f". To avoid it, {_BY_A_FIELD}"
_ARRANGING = ("seed", "inputs", "steps", "dedup", "mix", "shuffle", "pack")


def in_recipe(prepared: PreparedRecipe, files: Iterable[tuple[int, InputFile]]) -> Iterator[str]:
    """Ways in which a later build may move records. Each file comes with the number of its input."""
    if not _by_id(prepared.description) or prepared.recipe.output.mode == "append":
        return
    inputs = prepared.recipe.inputs
    if len(inputs) > 1 and (unnamed := [str(number) for number, each in enumerate(inputs) if each.name is None]):
        yield (
            "adding, dropping or reordering inputs can move records between splits: give each input a `name`. To "
            f"keep the splits that you have, name each by its number in the list today: {listed(unnamed)}"
        )
    repacked = {number for number, file in files if file.source.name == "dataset"}
    for number in sorted(repacked):
        yield (
            f"{prepared.chains[number].label} is a dataset, and building that anew changes its records' files and "
            f"rows, which moves them between splits: {_BY_A_FIELD}"
        )
    for name in dict.fromkeys(
        step.name for chain in prepared.chains for step in chain.steps if step.operation.renumbers
    ):
        yield (
            f"step {name} gives its results new ids, so another `batch_size` or an earlier filter moves records "
            f"between splits: add `aligned: true` if its row i comes from row i, or {_BY_A_FIELD}"
        )


def since(prepared: PreparedRecipe, snapshot: Snapshot, published: Manifest, chains: list[Summary]) -> Iterator[str]:
    """Ways in which this build may move records that the published dataset has in other splits.

    `chains` are those of the last build, if the cache has them. They tell of edited code, as no manifest does.
    """
    old, new = published.recipe, prepared.description
    if len(old.get("splits", ())) < 2 or len(new.get("splits", ())) < 2 or prepared.recipe.output.mode == "append":
        return
    before = {(_identity(old, entry.input), entry.file): entry.xxh3 for entry in published.inputs}
    now = {(_identity(new, each.input), each.name): each.scan.digest for each in snapshot.files}
    edited = list(_edited_steps(prepared, chains))
    start = "records may move between splits in this build"
    if list(old["splits"].items()) != list(new["splits"].items()):
        yield f"{start}, since `splits` has changed"
        return
    if counted := [name for name, split in new["splits"].items() if "rows" in split or "chunks" in split]:
        in_place = list(now.items())[: len(before)] == list(before.items())
        rearranged = before != now and (new["shuffle"] or "mix" in new or not in_place)
        recut = old["chunk"] != new["chunk"] and any("chunks" in new["splits"][name] for name in counted)
        if rearranged or recut or edited or any(old.get(key) != new.get(key) for key in _ARRANGING):
            yield (
                f"{start}: {listed(counted)} takes the records that come first, and those may be others now. "
                "To keep each record in its split, use a `fraction`"
            )
    # An id comes from a record's input, file and row. Only a file that is gone or changed can have lost one.
    arrived = [name or "data in memory" for (input, name), digest in now.items() if before.get((input, name)) != digest]
    if _by_id(new) and arrived and before.items() - now.items():
        yield (
            f"{start}: {listed(arrived)} may hold records that had another input, file name or row before. Leave "
            f"published files as they are and give each input a `name`, or {_BY_A_FIELD}"
        )
    elif "dedup" in new and (remedy := _about_copies(prepared.recipe, _reordered(before, now))):
        yield f"{start}: `dedup` may keep another copy of a record. To avoid it, {remedy}"
    renumbers = any(step.kind == "flat_map" or step.operation.renumbers for step in edited)
    if _by_id(new) and (renumbers or _renumbering(old) != _renumbering(new)):
        yield f"{start}, since a `flat_map` or batch step, which gives ids, may give others{_REMEDY}"


def _reordered(before: Files, now: Files) -> set[str]:
    """The inputs of all files from the first that differs. Empty if files were only added at the end."""
    same = len(list(takewhile(bool, map(eq, before.items(), now.items()))))
    return {input for files in (before, now) for input, _ in islice(files, same, None)} if same < len(before) else set()


def _about_copies(recipe: Recipe, inputs: set[str]) -> str | None:
    """How to keep two copies of a record in these inputs from falling into two splits. None if they cannot."""
    splits = recipe.splits or {}
    owners = {input: name for name, split in splits.items() for input in split.inputs or ()}
    if len(found := set(map(owners.get, inputs))) > 1:
        return "list the held-out inputs first, and leave them as they are"
    first, *others = recipe.dedup_rules
    exact = None if first.near or others else first.field
    if found != {None} or not any(split.fraction and (exact is None or split.by != exact) for split in splits.values()):
        return None
    return f"split `by: {exact}`" if exact else "leave published files as they are, and let new ones sort last"


def _edited_steps(prepared: PreparedRecipe, chains: list[Summary]) -> Iterator[BoundStep]:
    """The steps that have changed, or follow one that has."""
    for chain in prepared.chains:
        for earlier in (each["steps"] for each in chains if each["identity"] == chain.identity):
            same = takewhile(
                bool, (step.own_key == old["key"] for step, old in zip(chain.steps, earlier, strict=False))
            )
            yield from chain.steps[len(list(same)) :]


def _by_id(recipe: dict[str, Any]) -> bool:
    splits = recipe.get("splits", {})
    return len(splits) > 1 and any("fraction" in split and "by" not in split for split in splits.values())


def _identity(recipe: dict[str, Any], number: int) -> str:
    return recipe["inputs"][number].get("name", str(number))


def _renumbering(recipe: dict[str, Any]) -> list[Any]:
    """The steps that give new ids, each with its input and with what decides those ids."""
    owners = [(_identity(recipe, number), each) for number, each in enumerate(recipe["inputs"])]
    return sorted(
        (owner, kind, repr(options))
        for owner, section in [*owners, ("", recipe)]
        for step in section.get("steps", ())
        for kind, options in step.items()
        if not options.get("aligned") and (kind == "flat_map" or (kind == "map" and "batch" in options))
    )
