"""Which records a split holds, and in what order: dedup, fractions and the shuffle."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardwright.core import ids
from shardwright.engine.plan.ledgers import Ledgers, Numbers
from shardwright.recipe.sections import Split


def first_occurrences(hashes: ids.Ids, published: ids.Ids) -> Numbers:
    """The places, in order, of the hashes that are neither earlier in the list nor `published`."""
    every = np.concatenate([published, hashes])
    order = np.lexsort((every[:, 1], every[:, 0]))  # stable, so the first of equals comes first
    ranked = every[order]
    is_first = np.ones(len(every), np.bool_)
    is_first[1:] = (ranked[1:] != ranked[:-1]).any(axis=1)
    kept = np.sort(order[is_first]) - len(published)
    return kept[kept >= 0]


def into_splits(
    ledgers: Ledgers, records: Numbers, splits: Mapping[str, Split], inputs: Sequence[str | None]
) -> dict[str, Numbers]:
    """The records of each split that is not counted. `inputs` are the inputs' names."""
    whole = {name: list(map(inputs.index, split.inputs)) for name, split in splits.items() if split.inputs}
    if not whole:
        return by_fraction(ledgers, records, splits)
    owners = ledgers.input_of(records)
    others = records[~np.isin(owners, [number for numbers in whole.values() for number in numbers])]
    shared = by_fraction(ledgers, others, splits) if len(whole) < len(splits) else {}
    return shared | {name: records[np.isin(owners, numbers)] for name, numbers in whole.items()}


def by_fraction(ledgers: Ledgers, records: Numbers, splits: Mapping[str, Split]) -> dict[str, Numbers]:
    """The records of each fraction and of the `rest`. No seed is involved, so no record ever moves."""
    fractions = {name: split for name, split in splits.items() if split.fraction}
    names = [*fractions, *(name for name, split in splits.items() if split.is_rest)]
    if not fractions:
        return {names[0]: records}
    by = next(iter(fractions.values())).by
    hashed = ledgers.column(f"key:{by}")[records, 0] if by else ledgers.column("id")[records]
    uniform = (ids.draw(hashed, "split") >> np.uint64(11)) * 2.0**-53
    ends = np.cumsum([split.fraction for split in fractions.values()])
    choice = np.minimum(np.searchsorted(ends, uniform, side="right"), len(names) - 1)
    return {name: records[choice == number] for number, name in enumerate(names)}


def share_of(name: str, splits: Mapping[str, Split]) -> float:
    if splits[name].inputs:
        return 0
    return splits[name].fraction or 1 - sum(split.fraction or 0 for split in splits.values())


def shuffled(record_ids: ids.Ids, seed: int) -> Numbers:
    """The order of the shuffle: ascending draws, and input order between equal ones."""
    draws = ids.draw(record_ids, "shuffle", seed)
    order = np.argsort(draws)
    ranked = draws[order]
    # The stable sort is several times slower, and differs only when two of the 64-bit draws are equal.
    return np.argsort(draws, kind="stable") if (ranked[1:] == ranked[:-1]).any() else order
