"""A dataset, shown to a person."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from shardwright.core.errors import escaped_lines
from shardwright.core.manifest import Count, Manifest
from shardwright.core.progress import counted, in_bytes
from shardwright.core.records import arrays, values
from shardwright.core.storage import Location
from shardwright.formats.finding import find_dataset
from shardwright.steps import STEPS

Decode = Callable[[list[int]], str | None]
_CHARACTERS, _ITEMS, _TOKENS = 200, 12, 64


def report(folder: Location, manifest: Manifest, samples: int, tokenizer: str | None) -> str:
    decode = STEPS.get("tokenize").model_validate({"tokenizer": tokenizer}).prepare(".").decode if tokenizer else None
    lines = [f"path    {folder}", f"format  {manifest.format}", f"digest  {manifest.digest}", "", "splits"]
    for split in manifest.splits:
        chunks = [chunk for chunk in manifest.chunks if chunk.split == split]
        tokens = sum(chunk.tokens or 0 for chunk in chunks)
        held = [counted(len(chunks), "chunk"), counted(sum(chunk.rows for chunk in chunks), "row")]
        if tokens:
            held.append(counted(tokens, "token"))
        lines.append(f"  {split}: {', '.join(held)}, {in_bytes(sum(chunk.file_bytes for chunk in chunks))}")
    lines += ["", "schema", *(f"  {name}: {kind}" for name, kind in manifest.fields.items())]
    if manifest.left_out:
        lines.append(f"  left out: {', '.join(manifest.left_out)}")
    lines += ["", f"records, from {counted(len(manifest.inputs), 'input')}", *map(_count_line, manifest.counts)]
    if records := list(sample_records(folder, samples, decode)):
        lines += ["", "samples", *(f"  {split}: {json.dumps(record, ensure_ascii=False)}" for split, record in records)]
    return escaped_lines(lines)


def sample_records(folder: Location, count: int, decode: Decode | None = None) -> Iterator[tuple[str, Any]]:
    """The first rows of each split, shortened and fit for JSON. Tokens come with their text if they can."""
    dataset = find_dataset(folder)
    assert dataset is not None
    for split, shards in dataset.splits.items():
        # A row of a token stream is a whole chunk, so it stays in Arrow until it has been cut short.
        tables = (table for shard in shards for table in dataset.format.read(shard, 0, min(count, shard.rows or count)))
        for row in islice((table.slice(place, 1) for table in tables for place in range(len(table))), count):
            shown = {name: _shortened(_head(arrays.single(row[name]))) for name in row.column_names}
            tokens = _head(arrays.single(row[arrays.TOKENS])) if decode and arrays.TOKENS in shown else None
            if decode and isinstance(tokens, list) and (text := decode(tokens)) is not None:
                shown["(decoded)"] = _shortened(text)
            yield split, shown.get(arrays.BARE, shown)


def _head(column: Any) -> Any:
    if arrays.is_list(column.type) and not column.null_count:
        return values.to_values(column.flatten().slice(0, _TOKENS))
    if kind := arrays.array_kind(column.type):  # no need for torch, just to show a tensor's shape
        return f"<{kind} array of shape {column.flatten()[1][0].as_py()}>"
    return values.to_values(column)[0]


def _shortened(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _shortened(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_shortened, value[:_ITEMS]), *["…"] * (len(value) > _ITEMS)]
    if isinstance(value, bytes):
        return f"<{counted(len(value), 'byte')}>"
    if kind := arrays.kind_of_value(value):
        return f"<{kind} array of shape {list(value.shape)}>"
    if value is None or isinstance(value, int | float):
        return value
    return str(value)[:_CHARACTERS] + "…" * (len(str(value)) > _CHARACTERS)


def _count_line(count: Count) -> str:
    notes = [f"{count.rejected:,} rejected"] if count.rejected else []
    notes += [f"{label}: {json.dumps(figure)}" for label, figure in (count.figures or {}).items()]
    return f"  {count.label}: {count.rows_in:,} -> {count.rows_out:,}" + (f" ({', '.join(notes)})" if notes else "")
