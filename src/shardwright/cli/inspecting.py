"""A dataset, shown to a person."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import pyarrow as pa

from shardwright.cli import accounts
from shardwright.core.errors import escaped_lines
from shardwright.core.manifest import Manifest
from shardwright.core.progress import counted, in_bytes
from shardwright.core.records import arrays, values
from shardwright.core.storage import Location
from shardwright.formats.finding import find_dataset
from shardwright.steps import STEPS

Decode = Callable[[list[int]], str | None]
_CHARACTERS, _ITEMS, _TOKENS = 200, 12, 64


def decoder_of(tokenizer: str | None) -> Decode | None:
    return STEPS.get("tokenize").model_validate({"tokenizer": tokenizer}).prepare(".").decode if tokenizer else None


def report(folder: Location, manifest: Manifest, samples: int, decode: Decode | None) -> str:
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
    lines += accounts.as_lines(manifest)
    if done := manifest.taken_back:
        records_gone, rows_gone = sum(each.records for each in done), sum(each.rows for each in done)
        lines += ["", f"later, `exclude` took {counted(records_gone, 'record')} back, with {counted(rows_gone, 'row')}"]
    if records := list(sample_records(folder, samples, decode)):
        lines += ["", "samples", *(f"  {split}: {as_line(record)}" for split, record in records)]
    return escaped_lines(lines)


def sample_records(folder: Location, count: int, decode: Decode | None = None) -> Iterator[tuple[str, Any]]:
    """The first rows of each split, shortened and fit for JSON. Tokens come with their text if they can."""
    dataset = find_dataset(folder)
    assert dataset is not None
    for split, shards in dataset.splits.items():
        # A row of a token stream is a whole chunk, so it stays in Arrow until it has been cut short.
        tables = (table for shard in shards for table in dataset.format.read(shard, 0, min(count, shard.rows or count)))
        for row in islice((table.slice(place, 1) for table in tables for place in range(len(table))), count):
            yield split, shown_row(row, decode)


def shown_row(row: pa.Table, decode: Decode | None, first_token: int = 0) -> Any:
    heads = {
        name: _head(arrays.single(row[name]), first_token if name == arrays.TOKENS else 0) for name in row.column_names
    }
    shown, tokens = shortened(heads), heads.get(arrays.TOKENS)
    if decode and isinstance(tokens, list) and (text := decode(tokens)) is not None:
        shown["(decoded)"] = shortened(text)
    return shown.get(arrays.BARE, shown)


def as_line(shown: Any) -> str:
    return json.dumps(shown, ensure_ascii=False)


def _head(column: Any, start: int) -> Any:
    if arrays.is_list(column.type) and not column.null_count:
        return values.to_values(column.flatten().slice(start, _TOKENS))
    if kind := arrays.array_kind(column.type):  # no need for torch, just to show a tensor's shape
        return f"<{kind} array of shape {column.flatten()[1][0].as_py()}>"
    return values.to_values(column)[0]


def shortened(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): shortened(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(shortened, value[:_ITEMS]), *(["…"] if len(value) > _ITEMS else [])]
    if isinstance(value, bytes):
        return f"<{counted(len(value), 'byte')}>"
    if kind := arrays.kind_of_value(value):
        return f"<{kind} array of shape {list(value.shape)}>"
    if value is None or isinstance(value, int | float):
        return value
    return str(value)[:_CHARACTERS] + ("…" if len(str(value)) > _CHARACTERS else "")
