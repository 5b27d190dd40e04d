"""For `output.origins`: the files that list every record that a step, `dedup`, the mix or `pack` left out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.core import origins
from shardwright.core.manifest import Count
from shardwright.core.records import arrays
from shardwright.core.records.offsets import Numbers
from shardwright.engine.cache import Cache
from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.partitions import Workspace, sorting
from shardwright.engine.partitions.rows import Joined, Loadable, Mapped, Partition, Rows, TaskStore, rows_of
from shardwright.engine.plan.accounting import name_of, named_counts
from shardwright.engine.plan.dedup import reason_of
from shardwright.engine.plan.ledgers import Columns, Ledgers, Stretch, first_addresses
from shardwright.recipe import Recipe
from shardwright.recipe.sections import Dedup, Pack

_RECORDS_IN_A_FILE = 1 << 18
"""A file covers the pieces that have about so many. It decides published bytes, so no memory budget has a say."""
_PLACE = ("file", "row", "span")
_KEPT = tuple(f"kept_{name}" for name in _PLACE)


class _Listing(NamedTuple):
    stretch: Stretch
    named: list[Count]
    duplicates: list[Partition]
    """Their `address`, their `rule`, and the place of the record that stayed, whose file is -1 if it is unknown."""
    mixed: list[Partition] | None
    """The addresses that are left after the mix, if there is one."""


class _Lost(NamedTuple):
    step: str
    reason: str
    columns: Columns


def drop_files(
    space: Workspace,
    ledgers: Ledgers,
    counts: Sequence[Count],
    duplicates: Sequence[Partition],
    ordered: Sequence[Loadable],
    into: str,
) -> dict[str, Partition]:
    """Each file's bytes, by its name. `ordered` are all the records on their way to `pack`."""
    prepared, recipe = space.build.prepared, space.build.prepared.recipe
    stretches = ledgers.stretches_with_drops(_RECORDS_IN_A_FILE)

    def routed(sources: Sequence[Loadable], key: str) -> list[list[Partition]]:
        return sorting.route(space, "origins", sources, key, first_addresses(stretches), ledgers.end)

    mixed = routed([Mapped(each, _addresses) for each in ordered], "address") if recipe.mix else None
    tasks = [
        _Listing(stretch, named_counts(counts, prepared.chains[stretch.input]), own, mixed[number] if mixed else None)
        for number, (stretch, own) in enumerate(zip(stretches, routed(duplicates, "address"), strict=True))
        if stretch.dropped or own or _may_lose_in_planning(recipe, counts)
    ]
    listing = partial(_list, recipe.dedup_rules, recipe.pack, ledgers.snapshot.places_in_manifest)
    sizes = [task.stretch.staged + task.stretch.dropped for task in tasks]
    files, repeats = {}, Counter[tuple[int, int]]()
    for covered, content in filter(None, space.map("origins", listing, tasks, sizes, into)):
        files[origins.drops_name(*covered, repeats[covered])] = content
        repeats[covered] += 1
    return files


def _may_lose_in_planning(recipe: Recipe, counts: Sequence[Count]) -> bool:
    figures = (counts[-1].figures or {}) if recipe.pack else {}
    return bool(recipe.mix or figures.get("dropped_tokens") or figures.get("empty_documents"))


def _addresses(records: Rows) -> Rows:
    return rows_of(address=np.unique(records["address"]))


def _list(
    rules: Sequence[Dedup], pack: Pack | None, in_manifest: Numbers, store: TaskStore, task: _Listing
) -> tuple[tuple[int, int], Partition] | None:
    """The first and the last input file that it covers, and its bytes."""
    found = [*_lost_in_steps(store.cache, task), *_lost_in_planning(store.cache, task, rules, pack)]
    if not (found := sorted((each for each in found if len(each.columns["row"])), key=lambda each: each[:2])):
        return None
    lengths = [len(each.columns["row"]) for each in found]

    def joined(name: str) -> Numbers:
        own = (each.columns.get(name, np.full(length, -1)) for each, length in zip(found, lengths, strict=True))
        return np.concatenate(list(own), dtype=np.int64)

    file, row = in_manifest[joined("file")], joined("row")
    order = np.lexsort((row, file))
    columns = {"file": file[order], "row": row[order], "span": joined("span")[order]}
    for name, texts in (("step", [each.step for each in found]), ("reason", [each.reason for each in found])):
        distinct, codes = np.unique(texts, return_inverse=True)
        indices = arrays.from_numpy(np.repeat(codes.astype(np.int32), lengths)[order])
        names = arrays.from_texts(distinct.tolist())
        columns[name] = pa.DictionaryArray.from_arrays(indices, names)
    kept_file, kept_row, kept_span = (joined(name)[order] for name in _KEPT)
    if len(known := np.flatnonzero(kept_file >= 0)):
        for name, own in zip(_KEPT, (kept_file, kept_row, kept_span), strict=True):
            columns[name] = arrays.spread(arrays.from_numpy(arrays.narrowed(own[known])), known, len(order))
    content = rows_of(byte=np.frombuffer(origins.encode(columns), np.uint8))
    return (int(file.min()), int(file.max())), store.save(content)


def _lost_in_steps(cache: Cache, task: _Listing) -> Iterator[_Lost]:
    if not task.stretch.dropped:
        return
    reader = BlockReader(cache.root, 0)
    for ledger, possible in zip(task.stretch.loaded(cache), task.stretch.files or (), strict=True):
        for table in map(reader.table, ledger.drops):
            reasons = arrays.single(table["reason"])
            columns = {name: origins.numbers(table, name) for name in _PLACE}
            columns["file"] = ledger.files_among(possible).astype(np.int64)[columns["file"]]
            causes = origins.numbers(table, "step") << 32 | arrays.to_numpy(reasons.indices)
            for cause in np.unique(causes).tolist():
                step, reason = task.named[cause >> 32], reasons.dictionary[cause & 0xFFFFFFFF].as_py()
                yield _Lost(step.name or step.step, reason, _where(columns, causes == cause))


def _lost_in_planning(cache: Cache, task: _Listing, rules: Sequence[Dedup], pack: Pack | None) -> Iterator[_Lost]:
    if not task.stretch.staged:
        return
    staged = task.stretch.columns(cache, *_PLACE, "tokens")
    left = np.ones(task.stretch.staged, np.bool_)
    if task.duplicates:
        links = Joined(task.duplicates).load(cache)
        places = np.searchsorted(staged["address"], links["address"])
        left[places] = False
        columns = _where(staged, places) | {name: links[name] for name in _KEPT}
        for number, rule in enumerate(rules):
            yield _Lost(name_of("dedup", task.named), reason_of(rule), _where(columns, links["rule"] == number))
    if task.mixed is not None:
        taken = np.isin(staged["address"], Joined(task.mixed).load(cache)["address"] if task.mixed else [])
        yield _Lost(name_of("mix", task.named), "not taken", _where(staged, left & ~taken))
        left &= taken
    if pack:
        step, tokens = name_of("pack", task.named), staged["tokens"]
        yield _Lost(step, "no tokens", _where(staged, left & (tokens == 0)))
        if pack.overlong == "drop":
            yield _Lost(step, "longer than a packed row", _where(staged, left & (tokens > pack.length)))


def _where(columns: Columns, chosen: Rows) -> Columns:
    return {name: column[chosen] for name, column in columns.items()}
