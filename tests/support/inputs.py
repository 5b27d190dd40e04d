"""Reading inputs as the engine does, with no build around it."""

import pyarrow as pa

from shardwright import sources
from shardwright.core.records import values
from shardwright.recipe.inputs import Input
from shardwright.sources import BadRecord, base
from shardwright.sources.shared import lines


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def discover(path, exclude=(), **keys):
    return sources.discover(Input.model_validate({"path": path, **keys}), ".", exclude)


def scan(path, **keys):
    (file,) = discover(path, **keys).files
    return sources.scan(file)


def records_of(blocks):
    records = []
    for block in blocks:
        if isinstance(block, BadRecord):
            records.append(block)
        else:
            records += values.to_records(block) if isinstance(block, pa.Table) else block
    return records


def read(path, **keys):
    """Every record, bad ones included. Each part must hold as many as its scan said."""
    records = []
    for file in discover(path, **keys).files:
        for part in sources.scan(file).parts:
            found = records_of(sources.read(file, part))
            assert part.rows in (None, len(found))
            records += found
    return records


def with_bad_as_none(records):
    return [None if isinstance(record, BadRecord) else record for record in records]


def shrink(monkeypatch, run=64, part=256):
    """Make tiny files cross every boundary that huge ones do."""
    monkeypatch.setattr(lines, "RUN_BYTES", run)
    monkeypatch.setattr(base, "PART_BYTES", part)
    monkeypatch.setattr(base, "BLOCK_BYTES", part // 2)
    monkeypatch.setattr(base, "BLOCK_ROWS", 5)
