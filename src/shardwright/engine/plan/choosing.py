"""Which records a split holds, and the shuffle of their order."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwright.core import ids
from shardwright.core.frozen import frozen
from shardwright.engine.partitions import Workspace, sorting
from shardwright.engine.partitions.rows import Loadable, Mapped, Partition, Rows, TaskStore, columns_of, rows_of
from shardwright.engine.plan.ledgers import Columns, Stretch
from shardwright.recipe.sections import Split

ByInput = list[list[Partition]]


@frozen
class Fields:
    """Those that a record's row carries through the plan, beside its `address`."""

    id: bool
    tokens: bool
    origin: bool
    """`file` and `file_row`."""
    span: bool
    token_bytes: int | None
    """What a token takes in the output, if that decides a record's `size`."""
    count_type: Any
    """The integer type of `size` and `tokens`."""

    @property
    def needed(self) -> list[str]:
        return ["id", "size", "tokens", *(("file", "row") if self.origin else ()), *(("span",) if self.span else ())]

    def rows(self, ledger: Columns) -> Rows:
        size = ledger["size"] if self.token_bytes is None else ledger["tokens"] * self.token_bytes
        columns = {"address": ledger["address"], "size": size.astype(self.count_type)}
        if self.tokens:
            columns["tokens"] = ledger["tokens"].astype(self.count_type)
        if self.id:
            columns["id"] = ledger["id"]
        if self.origin:
            columns |= {"file": ledger["file"], "file_row": ledger["row"].astype(np.int64)}
        if self.span:
            columns["span"] = ledger["span"].astype(np.int64)
        return rows_of(**columns)


def into_splits(
    space: Workspace, stretches: Sequence[Stretch], splits: Mapping[str, Split], fields: Fields
) -> dict[str, ByInput]:
    """The records of each split that is not counted, in input order."""
    inputs = [each.name for each in space.build.prepared.recipe.inputs]
    whole = {name: list(map(inputs.index, split.inputs)) for name, split in splits.items() if split.inputs}
    found: dict[str, ByInput] = {name: [[] for _ in inputs] for name in (*_drawn(splits), *whole)}
    chosen = space.each("splits", partial(_choose, splits, whole, fields), stretches)
    for stretch, own in zip(stretches, chosen, strict=True):
        for name, partition in own.items():
            found[name][stretch.input].append(partition)
    return found


def _drawn(splits: Mapping[str, Split]) -> list[str]:
    """The fractions, and then the `rest`."""
    fractions = [name for name, split in splits.items() if split.fraction]
    return [*fractions, *(name for name, split in splits.items() if split.is_rest)]


def _choose(
    splits: Mapping[str, Split], whole: Mapping[str, list[int]], fields: Fields, store: TaskStore, stretch: Stretch
) -> dict[str, Partition]:
    """No seed is involved, so no record ever moves."""
    fractions = [split for split in splits.values() if split.fraction]
    by = [f"key:{fractions[0].by}"] if fractions and fractions[0].by else []
    ledger = stretch.columns(store.cache, *fields.needed, *by)
    rows, names = fields.rows(ledger), _drawn(splits)
    owners = [name for name, inputs in whole.items() if stretch.input in inputs]
    if owners or not fractions:
        return dict.fromkeys(owners or names, store.save(rows))
    uniform = (ids.draw(ledger[by[0]][:, 0] if by else ledger["id"], "split") >> np.uint64(11)) * 2.0**-53
    ends = np.cumsum([split.fraction for split in fractions])
    choice = np.minimum(np.searchsorted(ends, uniform, side="right"), len(names) - 1)
    return {name: store.save(rows.compress(choice == number)) for number, name in enumerate(names)}


def share_of(name: str, splits: Mapping[str, Split]) -> float:
    if splits[name].inputs:
        return 0
    return splits[name].fraction or 1 - sum(split.fraction or 0 for split in splits.values())


def shuffled(space: Workspace, records: Sequence[Loadable], seed: int) -> list[Partition]:
    """By ascending draws, and in the given order between equal ones."""
    drawn = [Mapped(each, partial(_with_draws, seed)) for each in records]
    return sorting.sort(space, "shuffle", drawn, "draw", sorting.ANY_HASH)


def _with_draws(seed: int, rows: Rows) -> Rows:
    return rows_of(**columns_of(rows, "id"), draw=ids.draw(rows["id"], "shuffle", seed))
