"""Which files hold a split's tokens, ours or another writer's."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from shardwright.core import manifest
from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.storage import Location
from shardwright.formats.base import Shard
from shardwright.formats.finding import Dataset, find_dataset

_ENDINGS = {"npy": ".npy", "megatron": ".idx", "llmc": ".bin"}
_INDEXES = {manifest.NAME, "latest", "index.json"}
_NUMBERED = re.compile(r"(?P<series>.*?)(?P<number>[0-9]+)(?:[-_]of[-_](?P<total>[0-9]+))?(?P<ending>[^0-9]*)")


def find_token_shards(place: Location, split: str) -> tuple[Dataset, list[Shard]]:
    dataset = next(filter(None, (find_dataset(place, format) for format in _formats_to_try(place))), None)
    if dataset is None:
        cause = manifest.why_absent(place) or "it holds no .npy, llm.c or Megatron tokens"
        raise DataError(f"{place} has no shards for the split {split!r}: {cause}")
    if not dataset.format.tokens_only:
        raise RecipeError(
            f"{place} is in the format {dataset.format.name}, and TokenLoader reads npy, llmc and megatron: "
            "use shardwright.open, or `shardwright convert` it"
        )
    listed = any(shard.files for shards in dataset.splits.values() for shard in shards)
    shards = dataset.splits.get(split, []) if listed else _named(dataset, split)
    if not shards:
        raise DataError(f"{dataset.folder} has no shards for the split {split!r}: {suggest(split, dataset.splits)}")
    if not listed:
        _refuse_gaps(shards, _all_shards(dataset), split)
    return dataset, shards


def _formats_to_try(place: Location) -> list[str | None]:
    """Once a format is named, its shards are found among any other files, and no other format is imported."""
    names = place.children()
    stems = {format: [name[: -len(end)] for name in names if name.endswith(end)] for format, end in _ENDINGS.items()}
    others = [format for format in stems if stems[format]]
    numbered = [format for format in others if any(stem[-1:].isdecimal() for stem in stems[format])]
    return [None, *numbered, *others] if _INDEXES & set(names) else [*numbered, None, *others]


def _all_shards(dataset: Dataset) -> list[Shard]:
    return [shard for shards in dataset.splits.values() for shard in shards]


def _named(dataset: Dataset, split: str) -> list[Shard]:
    """Where some names have the split's own as a word, the others belong to splits of unusual names."""
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    candidates = dataset.splits.get(split) or _all_shards(dataset)
    by_folder: dict[Location, list[Shard]] = defaultdict(list)
    for shard in candidates:
        by_folder[shard.location.parent].append(shard)
    picked = []
    for shards in by_folder.values():
        named = [shard for shard in shards if word.search(shard.location.name)]
        picked += named or (shards if split in dataset.splits else [])
    return picked


def _refuse_gaps(shards: Sequence[Shard], of_all_splits: Sequence[Shard], split: str) -> None:
    own = {shard.location for shard in shards}
    series: dict[tuple[Location, str, str, str | None], dict[int, str]] = defaultdict(dict)
    others: dict[Location, dict[int, str]] = defaultdict(dict)
    for place in (shard.location for shard in of_all_splits):
        if parts := _NUMBERED.fullmatch(place.name):
            key = (place.parent, parts["series"], parts["ending"], parts["total"])
            (series[key] if place in own else others[place.parent])[int(parts["number"])] = place.name
    for (folder, _, _, total), names in series.items():
        if total is not None and len(names) < int(total):
            raise DataError(
                f"{folder} has a gap in its shards: {len(names)} of the {int(total)} like {names[min(names)]}"
            )
        # Splits that share no number are numbered throughout, with a validation shard first or in between.
        throughout = names | others[folder] if names.keys().isdisjoint(others[folder]) else names
        for before, after in pairwise(sorted(throughout)):
            leading = after == min(names)
            if after > before + 1 and min(names) <= after <= max(names) and (split == "train" or not leading):
                raise DataError(
                    f"{folder} has a gap in its shards' numbers: {before + 1} is missing, between "
                    f"{throughout[before]} and {throughout[after]}"
                )
