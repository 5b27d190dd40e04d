"""What became of an input file's records: their places in the output, or why they have none."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from shardwright.core import origins
from shardwright.core.errors import RecipeError, suggest
from shardwright.core.manifest import REJECTED, Manifest
from shardwright.core.origins import Origin
from shardwright.core.records.offsets import Numbers
from shardwright.loaders.origins import DatasetOrigins, SplitOrigins


def files_called(manifest: Manifest, name: str, input: str | None) -> list[int]:
    """Places in the manifest's `inputs`. Names there are relative, so a longer path that ends in one counts too."""
    called = {number: each.get("name") for number, each in enumerate(manifest.recipe["inputs"])}
    files = {
        number: entry.file
        for number, entry in enumerate(manifest.inputs)
        if input in (None, str(entry.input), called.get(entry.input))
    }
    if not files:
        known = [each or str(number) for number, each in called.items()]
        raise RecipeError(f"there is no input {input!r}: {suggest(input or '', known)}")
    endings = [own for own in files.values() if f"/{name}".endswith(f"/{own}")]
    if not endings:
        nearest = suggest(name, set(list(files.values())[:20]) | {own for own in files.values() if name in own})
        raise RecipeError(f"the dataset was not built from a file {name!r}: {nearest}")
    longest = max(endings, key=len)
    return [number for number, own in files.items() if own == longest]


def fates(dataset: DatasetOrigins, file: int, row: int | None, split: str | None) -> Iterator[Origin]:
    """Of one record, whose row counts from 0, or of all. Each has either a `step` and `reason`, or a `split`."""
    splits = dataset.manifest.splits if split is None else [split]
    left_out = chain(_rejected(dataset, file, row), dropped(dataset, file, row))
    found = chain(left_out, *(_placed(dataset, SplitOrigins(dataset, name), file, row) for name in splits))
    if row is None or any(count.step == "flat_map" for count in dataset.manifest.counts):
        return found
    # A record that was left out before a batch function lies in a batch's range, and still was not in the batch.
    listed = list(found)
    alone = [each for each in listed if "batch" not in each]
    return iter(alone if any("step" in each for each in alone) else listed)


def dropped(dataset: DatasetOrigins, file: int, row: int | None) -> Iterator[Origin]:
    for files, entry in origins.drops_entries(dataset.manifest):
        if file in files:
            table = origins.read_table(dataset.folder, entry)
            yield from described_drops(dataset, table.take(_among(*_places(table), file, row)))


def described_drops(dataset: DatasetOrigins, table: pa.Table) -> Iterator[Origin]:
    for each in chain.from_iterable(batch.to_pylist() for batch in table.to_batches(10_000)):
        fate = dataset.named(each["file"], each["row"], each["span"]) | {"step": each["step"], "reason": each["reason"]}
        if each.get("kept_file") is not None:
            fate["kept"] = dataset.named(each["kept_file"], each["kept_row"], each["kept_span"])
        yield fate


def _places(table: pa.Table) -> tuple[Numbers, Numbers, Numbers]:
    return origins.numbers(table, "file"), origins.numbers(table, "row"), origins.numbers(table, "span")


def _among(files: Numbers, rows: Numbers, spans: Numbers, file: int, row: int | None) -> Numbers:
    return np.flatnonzero((files == file) & (row is None or (rows <= row) & (row < rows + spans.clip(1))))


def _rejected(dataset: DatasetOrigins, file: int, row: int | None) -> Iterator[Origin]:
    entry = dataset.manifest.inputs[file]
    if not dataset.manifest.rejected or REJECTED in (dataset.manifest.withheld or ()):
        return
    with (dataset.folder / REJECTED).open() as lines:
        for each in map(orjson.loads, lines):
            if (each["input"], each["file"]) == (entry.input, entry.file) and row in (None, each["row"] - 1):
                why = {"step": each["step"], "reason": each["reason"], "rejected": True}
                yield dataset.named(file, each["row"] - 1) | why


def _placed(dataset: DatasetOrigins, split: SplitOrigins, file: int, row: int | None) -> Iterator[Origin]:
    source = dataset.manifest.inputs[file]
    # Only the append that read the file can hold its records.
    possible = {chunk.file for each in dataset.manifest.appends() if source in each.inputs for chunk in each.chunks}
    for number, entry in enumerate(split.chunks):
        if entry.file not in possible:
            continue
        chunk = split.of_chunk(number)
        segments = _among(chunk.file, chunk.row, chunk.span, file, row)
        segments = segments[chunk.chunk_row[segments] >= chunk.rows_before]
        rows = chunk.chunk_row[segments] - chunk.rows_before + split.rows_before[number]
        found = split.described(number, segments, -split.tokens_before[number])
        for origin, output_row in zip(found, rows.tolist(), strict=True):
            place: dict[str, Any] = {"split": entry.split, "chunk": entry.file, "output_row": output_row}
            if "offset" in origin:
                place["output_token"] = origin.pop("offset")
            yield origin | place
