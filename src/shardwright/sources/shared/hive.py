"""Hive partitioning: columns whose values are in the names of folders, as in `lang=en/part-0.parquet`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

import pyarrow as pa

from shardwright.sources.base import BadRecord, Block

_FOLDER = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/=]*)/")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def columns(name: str) -> dict[str, str | None]:
    """What the folders in a file's name say."""
    if "=" not in name:
        return {}
    return {_unescaped(key): None if value == _NULL else _unescaped(value) for key, value in _FOLDER.findall(name)}


def added(blocks: Iterable[Block], columns: Mapping[str, str | None]) -> Iterator[Block]:
    """The records with these columns at their end. A field of their own of the same name stays as it is."""
    for block in blocks:
        if isinstance(block, BadRecord):
            yield block
        elif isinstance(block, list):
            yield [record | {key: value for key, value in columns.items() if key not in record} for record in block]
        else:
            for key, value in columns.items():
                if key not in block.column_names:
                    block = block.append_column(key, pa.repeat(pa.scalar(value, pa.string()), block.num_rows))
            yield block


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # then the percent sign is no escape
        return text
