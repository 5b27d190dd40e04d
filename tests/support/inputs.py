"""Reading inputs as the engine does, with no build around it."""

import re

import pyarrow as pa
import yaml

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


def told(path, **keys):
    """Every warning that a build would give of this input."""
    found = discover(path, **keys)
    scanned = [(file, sources.scan(file)) for file in found.files]
    doubts = sources.doubts(Input.model_validate({"path": path, **keys}), ".", scanned)
    return [*found.warnings, *(doubt.message for doubt in doubts), *(w for _, scan in scanned for w in scan.warnings)]


def advised(message):
    """Each choice of options that a message offers, as a user would copy it into a recipe."""
    choices = ["\n".join(re.findall(r"`(\w+: [^`]+)`", clause)) for clause in re.split("; | or ", str(message))]
    return [yaml.safe_load(choice) for choice in choices if choice]
