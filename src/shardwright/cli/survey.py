"""A look at raw data, which finds the options that it needs in order to be read."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa

from shardwright import sources
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records import schemas, values
from shardwright.core.storage import locate, names
from shardwright.formats.finding import find_dataset
from shardwright.formats.shared.naming import in_natural_order
from shardwright.recipe.inputs import Input
from shardwright.sources.base import BadRecord, Block, InputFile, Unsettled
from shardwright.sources.registry import source_for
from shardwright.sources.shared import lines
from shardwright.sources.shared.json_arrays import Document

SAMPLE_BYTES = 64_000_000
_SAMPLE_FILES = 2000
_MANY_DOCUMENTS = 5
"""From this many text files on, each is taken for one document, unless they are huge."""


@dataclass
class Findings:
    keys: dict[str, Any]
    """An input, as a recipe spells it."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each key is there."""
    files: list[InputFile] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    rows: int = 0
    whole: bool = True
    bad_rows: int = 0
    first_bad: str | None = None

    def settle(self, key: str, value: Any, reason: str) -> None:
        self.keys[key], self.reasons[key] = value, reason

    def discover(self) -> None:
        found = sources.discover(Input.model_validate(self.keys), os.getcwd())
        self.files, self.passed_over = found.files, found.passed_over

    def files_of(self, source: str) -> list[InputFile]:
        return [file for file in self.files if file.source.name == source]


def survey(path: str) -> Findings:
    found = Findings({"path": path})
    dataset = find_dataset(locate(path)) if locate(path).children() else None
    if dataset is None:
        _settle_media(found)
    elif len(splits := list(dataset.splits)) > 1:
        found.settle("split", "train" if "train" in splits else splits[0], f"one of {', '.join(splits)}")
    while True:
        try:
            found.discover()
            if _settle_text(found) or _settle_json(found):
                continue
            blocks = list(_sample(found))
            if not (_settle_encoding(found, blocks) or _settle_types(found, blocks)):
                break
        except Unsettled as doubt:
            if not doubt.guess or any(key in found.keys for key in doubt.guess):
                raise
            for key, value in doubt.guess.items():
                found.settle(key, value, f"a guess, to check: {doubt}")
    if not found.rows:
        raise DataError(f"no record can be read in {found.first_bad or locate(path)}")
    return found


def _sample(found: Findings) -> Iterator[Block]:
    """The start of files from all over the input; everything, if there is little."""
    files = found.files[:: -(-len(found.files) // _SAMPLE_FILES)]
    total = sum(file.stat.size for file in files)
    if total > 16 * SAMPLE_BYTES:  # a scan reads its whole file
        files = files[:: -(-total // (16 * SAMPLE_BYTES))]
    found.whole, found.rows, found.bad_rows, found.first_bad = len(files) == len(found.files), 0, 0, None
    left = SAMPLE_BYTES
    for number, file in enumerate(files):
        floor = left - left // (len(files) - number) if total > SAMPLE_BYTES else 0
        for block in (block for part in sources.scan(file).parts for block in sources.read(file, part)):
            if isinstance(block, BadRecord):
                found.bad_rows += 1
                found.first_bad = found.first_bad or f"{file.name}: {block.reason}"
            else:
                found.rows += len(block)
            yield block
            left -= block.nbytes if isinstance(block, pa.Table) else _rough_size(block)
            if left < floor:
                found.whole = False
                break


def _rough_size(block: list[Any] | BadRecord) -> int:
    return len(block.reason) if isinstance(block, BadRecord) else len(repr(block[0])) * len(block)


def _settle_text(found: Findings) -> bool:
    texts = found.files_of("text")
    if not texts or "by" in found.keys:
        return False
    source = texts[0].source
    assert isinstance(source, lines.TextSource)
    rows = [line.strip() for line in source.head(texts[0]).splitlines()]
    gaps = sum(bool(one) and not other for one, other in pairwise(rows))
    if len(texts) >= _MANY_DOCUMENTS and max(file.stat.size for file in texts) < 10_000_000:
        by = "file"
    else:
        by = "paragraph" if gaps and 50 * gaps >= len(rows) else "line"
    found.settle("by", by, "what one record is: a file, line or paragraph")
    return True


def _settle_json(found: Findings) -> bool:
    """One object around a long array of objects is a wrapper, not a record."""
    documents = found.files_of("json")
    if not documents or "records" in found.keys or len(documents) >= _MANY_DOCUMENTS:
        return False
    keys = set()
    for file in documents:
        assert isinstance(file.source, lines.TextSource)
        with suppress(DataError):  # JSON Lines whose first is broken
            keys.add(Document(file.source.content(file), file.name).wrapped_key())
    if len(keys) != 1 or not (key := keys.pop()) or "." in key:
        return False
    found.settle("records", key, "the key whose array holds the records")
    return True


def _settle_encoding(found: Findings, blocks: list[Block]) -> bool:
    """Text with bad bytes, and no good character outside ASCII, is likely from Windows."""
    if "encoding" in found.keys or not any(
        isinstance(block, BadRecord) and lines.NOT_TEXT in block.reason for block in blocks
    ):
        return False
    texts = (
        file.source.head(file)
        for file in found.files[:_SAMPLE_FILES]
        if isinstance(file.source, lines.TextSource) and file.source.name != "media"
    )
    if not all(text.decode(errors="ignore").isascii() for text in texts):
        return False
    found.settle("encoding", "cp1252", "a guess, to check: the text is not UTF-8")
    return True


def _settle_types(found: Findings, blocks: list[Block]) -> bool:
    """Declare the fields whose values clash, or else note the schema."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for block in blocks:
        if isinstance(block, pa.Table):
            for name in block.column_names:
                columns[name].append(block.select([name]))
        elif isinstance(block, list):
            for name in {name: None for record in block for name in record}:
                columns[name].append([record.get(name) for record in block])
    fields, declared = [], {}
    for name, pieces in columns.items():
        try:
            tables = [
                pa.table({name: values.to_array(each, name)}) if isinstance(each, list) else each for each in pieces
            ]
            fields.append(schemas.concat(tables, "").schema.field(0))
            if "struct<>" in schemas.describe(fields[-1].type):  # Parquet cannot store an empty mapping
                declared[name] = "json"
        except DataError:
            if "schema" in found.keys:
                raise
            declared[name] = "json" if any(map(_is_nested, pieces)) else "string"
    found.schema = pa.schema(fields)
    if not declared or "schema" in found.keys:
        return False
    found.settle("schema", declared, "no one type holds these fields' values, so they are kept as text")
    return True


def _is_nested(piece: pa.Table | list[Any]) -> bool:
    if isinstance(piece, list):
        return any(isinstance(value, list | dict) for value in piece)
    return bool(pa.types.is_nested(piece.schema.types[0]))


def _settle_media(found: Findings) -> None:
    """Join a folder's one table to the media files that it names."""
    path = found.keys["path"]
    kinds = (
        {name: source_for(names.suffix(name)) for name in locate(path).walk(names.is_clutter)}
        if locate(path).children()
        else {}
    )
    media = [name for name, kind in kinds.items() if kind and kind.name == "media"]
    stems = set(map(names.stem, media)) | set(media)
    tables = [
        name
        for name, kind in kinds.items()
        if kind and kind.name not in ("media", "text") and names.stem(name) not in stems
    ]
    if not media or len(tables) != 1:
        return
    table = Findings({"path": posixpath.join(path, tables[0])})
    try:
        table.discover()
        block: Any = next((block for block in _sample(table) if not isinstance(block, BadRecord)), [])
    except (DataError, RecipeError):
        return
    records = block if isinstance(block, list) else values.to_records(block[:10])
    nearby = [posixpath.relpath(name, posixpath.dirname(tables[0]) or ".") for name in in_natural_order(media)]
    if attach := next(filter(None, (_template(record, nearby) for record in islice(records, 10))), None):
        found.keys = table.keys
        found.settle("attach", attach, "adds the bytes of the file that each record names")


def _template(record: dict[str, Any], media: list[str]) -> dict[str, str] | None:
    naming = [(key, str(value)) for key, value in record.items() if isinstance(value, str | int) and key.isidentifier()]
    for whole_name in (True, False):
        for key, value in naming:
            for name in media:
                known = name if whole_name else names.stem(name)
                if value and f"/{known}".endswith(f"/{value}"):
                    folder = known.removesuffix(value).replace("{", "{{").replace("}", "}}")
                    return {names.suffix(name)[1:]: f"{folder}{{{key}}}{name[len(known) :]}"}
    return None
