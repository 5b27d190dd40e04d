"""A look at raw data, which finds the options that it needs in order to be read."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import pyarrow as pa

from shardwright import sources
from shardwright.cli import survey_media
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.progress import listed
from shardwright.core.records import arrays, class_labels, schemas, values, varying
from shardwright.core.storage import Stat, locate, names
from shardwright.formats.finding import find_dataset
from shardwright.formats.shared.naming import in_natural_order
from shardwright.recipe.inputs import Input
from shardwright.sources.base import BadRecord, Block, InputFile, Scan, Unsettled
from shardwright.sources.doubting import HUGE_RECORD_BYTES, MANY_FILES
from shardwright.sources.registry import CRAWLS, source_for
from shardwright.sources.shared import hive, json_layouts, json_records, lines

SAMPLE_BYTES = 64_000_000
GUESS = "a guess, to check"
_SAMPLE_FILES = 2000
_JSON_FILES = 20
_NAMING_RECORDS = 100
_BY = "what one record is: a file, line or paragraph"
_BY_KIND = "one field for images, sounds or videos, whatever their suffixes"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass
class Findings:
    keys: dict[str, Any]
    """An input, as a recipe spells it."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each key is there."""
    files: list[InputFile] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    scanned: list[tuple[InputFile, Scan]] = field(default_factory=list)
    """The files that were sampled."""
    warnings: list[str] = field(default_factory=list)
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    rows: int = 0
    whole: bool = True
    bad_rows: int = 0
    first_bad: str | None = None

    def settle(self, key: str, value: Any, reason: str) -> None:
        self.keys[key], self.reasons[key] = value, reason

    def guess(self, options: dict[str, Any], doubt: str) -> None:
        for number, (key, value) in enumerate(options.items()):
            self.settle(key, value, "" if number else f"{GUESS}: {doubt}")

    def discover(self) -> None:
        found = sources.discover(Input.model_validate(self.keys), os.getcwd())
        self.files, self.passed_over, self.warnings = found.files, found.passed_over, list(found.warnings)

    def files_of(self, source: str) -> list[InputFile]:
        return [file for file in self.files if file.source.name == source]


def survey(path: str) -> dict[str | None, Findings]:
    """What each of the data's own splits needs, the one to train on first. Data without splits is under None."""
    splits, beside = sources.own_splits(path)
    found: dict[str | None, Findings] = {
        name: _survey(splits[name]) for name in sorted(splits, key=lambda name: name != "train")
    } or {None: _survey({"path": path})}
    if not splits and (inner := survey_media.folder_of_classes(found[None].files)) and locate(path).children():
        return survey(posixpath.join(path, inner))
    _settle_classes(list(found.values()))
    if beside:
        first = next(iter(found.values()))
        first.passed_over += beside
        first.warnings.insert(0, f"not read, beside the splits' folders: {listed(beside)}")
    return found


def _survey(keys: dict[str, Any]) -> Findings:
    found, root = Findings(keys), locate(keys["path"])
    if root.children() and find_dataset(root) is None:
        listing = root.walk(names.is_clutter)
        if not (_settle_crawl(found, listing) or _settle_code(found, listing)):
            _settle_media(found, listing)
    return _settled(found)


def _settled(found: Findings) -> Findings:
    while True:
        try:
            found.discover()
            if _settle_text(found) or _settle_json(found):
                continue
            blocks = list(_sample(found))
            settled = (
                _settle_kinds(found)
                or _settle_doubts(found)
                or _settle_encoding(found, blocks)
                or _settle_values(found)
            )
            if not (settled or _settle_types(found, blocks)):
                break
        except Unsettled as doubt:
            if not doubt.guess or any(key in found.keys for key in doubt.guess):
                raise
            found.guess(doubt.guess, str(doubt))
    if not found.rows:
        raise DataError(f"no record can be read in {found.first_bad or locate(found.keys['path'])}")
    found.warnings += [f"{file.name}: {warning}" for file, scan in found.scanned for warning in scan.warnings]
    return found


def _sample(found: Findings) -> Iterator[Block]:
    """The start of files from all over the input; everything, if there is little."""
    files = found.files[:: -(-len(found.files) // _SAMPLE_FILES)]
    total = sum(file.stat.size for file in files)
    if total > 16 * SAMPLE_BYTES:  # a scan reads its whole file
        files = files[:: -(-total // (16 * SAMPLE_BYTES))]
    # Files of several formats often alternate, so even steps could miss a format.
    picked = {file.name for file in (*files, *{file.source.name: file for file in reversed(found.files)}.values())}
    files = [file for file in found.files if file.name in picked]
    found.scanned = [(file, sources.scan(file)) for file in files]
    found.whole, found.rows, found.bad_rows, found.first_bad = len(files) == len(found.files), 0, 0, None
    left = SAMPLE_BYTES
    for number, (file, scan) in enumerate(found.scanned):
        floor = left - left // (len(files) - number) if total > SAMPLE_BYTES else 0
        for block in (block for part in scan.parts for block in sources.read(file, part)):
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
    if len(texts) >= MANY_FILES and max(file.stat.size for file in texts) < HUGE_RECORD_BYTES:
        by = "file"
    else:
        by = "paragraph" if gaps and 50 * gaps >= len(rows) else "line"
    found.settle("by", by, _BY)
    return True


def _settle_json(found: Findings) -> bool:
    """Files that are each one JSON object may be tables, or pages of records."""
    documents = found.files_of("json")
    if not documents or {"records", "orient"} & found.keys.keys():
        return False
    seen = []
    for file in documents[:_JSON_FILES]:
        assert isinstance(file.source, lines.TextSource)
        start = json_layouts.look(file.source.content(file), (), SAMPLE_BYTES // min(len(documents), _JSON_FILES))
        seen.append(start.layout)
    if not (guesses := [layout for layout in seen if layout]):
        return False
    agree = all(layout.options == guesses[0].options for layout in guesses)
    is_typical = 2 * len(guesses) > len(seen) and any(layout.typical for layout in guesses)
    if agree and (is_typical or len(guesses) == len(documents) < MANY_FILES):
        found.guess(guesses[0].options, "each file is one object that holds many records")
    elif len(documents) >= MANY_FILES and not any(layout.typical for layout in guesses):
        found.guess({"orient": "records"}, "each file is one record")
    else:
        return False
    return True


def _settle_doubts(found: Findings) -> bool:
    doubts = sources.doubts(Input.model_validate(found.keys), os.getcwd(), found.scanned)
    for doubt in doubts:
        if doubt.guess and not doubt.guess.keys() & found.reasons.keys() & found.keys.keys():
            if doubt.guess.keys() & {"path", "format"}:  # some options may have been for the files that now go
                found.keys = {key: value for key, value in found.keys.items() if key in ("path", "format", "attach")}
            found.guess(doubt.guess, doubt.message)
            return True
    found.warnings += [doubt.message for doubt in doubts]
    return False


def _settle_kinds(found: Findings) -> bool:
    """Mixed suffixes fill one field. Files that are not what their suffixes say can still be read as bytes."""
    if "fields_by" not in found.keys and survey_media.mixed_families(file.name for file in found.files_of("media")):
        found.settle("fields_by", "kind", _BY_KIND)
    elif found.keys.get("fields_by") == "kind" and not found.rows:
        found.settle("fields_by", "suffix", "the files' contents are of no known kind")
    else:
        return False
    return True


def _settle_classes(splits: list[Findings]) -> None:
    """Folders of media files are classes, which have the same numbers in every split."""
    folders = [survey_media.classes_of(each.files) for each in splits]
    if len(folders[0]) < 2:
        return
    labelled = [(each, own) for each, own in zip(splits, folders, strict=True) if own & folders[0]]
    # In the order that datasets and torchvision give them.
    classes = sorted({name for _, own in labelled for name in own})
    for found, _ in labelled:
        found.settle("label_field", "label", f"{GUESS}: each folder is a class")
        schema = found.keys.get("schema", {}) | {"label": {class_labels.KEY: classes}}
        found.settle("schema", schema, "a class's number is its place here: add new ones at the end")
    for found in splits:
        if found.files_of("media") and "fields_by" not in found.keys:
            found.settle("fields_by", "kind", _BY_KIND)
        _settled(found)
        if "label_field" not in found.keys:
            found.warnings.append(
                f"the records of {found.keys['path']} get no label, since it does not hold just media files in folders "
                f"of the classes {listed(classes)}: to label them, copy `label_field` and `schema` to its input"
            )


def _settle_values(found: Findings) -> bool:
    """JSON values of which none is an object need names."""
    if found.rows or json_records.NO_OBJECT not in (found.first_bad or "") or "value_field" in found.keys:
        return False
    trial = Findings(found.keys | {"value_field": "value"})
    trial.discover()
    seen = [record["value"] for record in next((each for each in _sample(trial) if isinstance(each, list)), [])]
    kinds = set(map(type, seen))
    cells = {type(cell) for row in seen if isinstance(row, list) for cell in row}
    if kinds == {list} and cells == {int}:
        options: dict[str, Any] = {"value_field": arrays.TOKENS}
    elif kinds == {list} and not cells & {dict} and len(set(map(len, seen))) == 1 and "columns" not in found.keys:
        options = {"columns": [f"column_{number}" for number in range(1, len(seen[0]) + 1)]}
    else:
        options = {"value_field": "text" if str in kinds else "value"}
    found.guess(options, "the values are not objects, so they have no names of their own")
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
    found.settle("encoding", "cp1252", f"{GUESS}: the text is not UTF-8")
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
    fields, earlier = [], found.keys.get("schema", {})
    declared = _numbered_folders(found)
    for name, pieces in columns.items():
        try:
            if varying.keys_vary([value for each in pieces if isinstance(each, list) for value in each]):
                declared[name] = "any"
                continue
            tables = [
                pa.table({name: values.to_array(each, name)}) if isinstance(each, list) else each for each in pieces
            ]
            fields.append(schemas.concat(tables, "").schema.field(0))
            if "struct<>" in schemas.describe(fields[-1].type):  # Parquet cannot store an empty mapping
                declared[name] = "json"
        except DataError:
            if name in earlier:
                raise
            declared[name] = _common_type(pieces)
    found.schema = pa.schema(fields)
    if declared.keys() <= earlier.keys():
        return False
    found.settle("schema", declared | earlier, "types that hold all the values of these fields")
    return True


def _numbered_folders(found: Findings) -> dict[str, str]:
    """A folder's name is text, but `year=2024` was a number before it was written."""
    if not found.keys.get("hive_partitioning"):
        return {}
    is_number = {name: False for _, scan in found.scanned for shape in scan.shapes for name in shape}
    for file in found.files:
        for name, value in hive.columns(file.name).items():
            is_number[name] = is_number.get(name, True) and (value is None or bool(_WHOLE_NUMBER.fullmatch(value)))
    return {name: "int64" for name in is_number if is_number[name]}


def _common_type(pieces: list[Any]) -> str:
    kinds = {piece.schema.types[0] if isinstance(piece, pa.Table) else None for piece in pieces}
    if kinds == {pa.timestamp("ns"), pa.timestamp("us")}:
        return "timestamp[us]"
    return "json" if any(map(_is_nested, pieces)) else "string"


def _is_nested(piece: pa.Table | list[Any]) -> bool:
    if isinstance(piece, list):
        return any(isinstance(value, list | dict) for value in piece)
    return bool(pa.types.is_nested(piece.schema.types[0]))


def _settle_crawl(found: Findings, listing: dict[str, Stat]) -> bool:
    """A build passes over a crawl that lies beside other data, even if that is only a list of its URLs."""
    sizes = Counter[str]()
    for name, stat in listing.items():
        if kind := source_for(names.suffix(name)):
            sizes[kind.name] += stat.size
    if len(sizes) < 2 or (largest := sizes.most_common(1)[0][0]) not in CRAWLS:
        return False
    found.settle("format", largest, f"{GUESS}: most of it is a crawl")
    return True


def _settle_code(found: Findings, listing: dict[str, Stat]) -> bool:
    """In a folder of source code the code is the data, and not the README or the odd table beside it."""
    code = {name: stat.size for name, stat in listing.items() if name.lower().endswith(names.CODE_SUFFIXES)}
    readable = {name: kind.name for name in listing if (kind := source_for(names.suffix(name)))}
    readable |= {name: "tokens" for name in listing if name.endswith(names.TOKEN_SUFFIXES)}
    others = [name for name in readable if not names.is_documentation(name) and not names.is_project_file(name)]
    tables = [name for name in others if readable[name] not in ("text", "json", "media")]
    outweighs = sum(code.values()) > sum(listing[name].size for name in others) or len(code) > 10 * len(others)
    outnumbers = len(code) > max(len(others), 5 * len(tables), (len(listing) - len(readable)) / 4)
    if not (outnumbers and outweighs):
        return False
    endings = [suffix[1:] for suffix, _ in Counter(map(names.suffix, sorted(code))).most_common()]
    pattern = f"**/*.{{{','.join(endings)}}}" if len(endings) > 1 else f"**/*.{endings[0]}"
    found.settle("path", posixpath.join(found.keys["path"], pattern), f"{GUESS}: most of it is source code")
    found.settle("format", "text", "the suffixes of source code do not tell a format")
    found.settle("by", "file", _BY)
    return True


def _settle_media(found: Findings, listing: dict[str, Stat]) -> None:
    """Join a folder's one table to the media files that it names."""
    path = found.keys["path"]
    kinds = {name: source_for(names.suffix(name)) for name in listing}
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
    records = block if isinstance(block, list) else values.to_records(block[:_NAMING_RECORDS])
    nearby = [posixpath.relpath(name, posixpath.dirname(tables[0]) or ".") for name in in_natural_order(media)]
    if not (ways := survey_media.attachments(records[:_NAMING_RECORDS], nearby, table.keys["path"])):
        return
    found.keys, (best, *others) = table.keys, ways
    family = names.MEDIA_FAMILIES[f".{best.suffix}"]
    attach = {family if family in survey_media.mixed_families(media) else best.suffix: best.template}
    if others:
        found.guess({"attach": attach}, f"the records also fit {listed([each.template for each in others])}")
    else:
        found.settle("attach", attach, "adds the bytes of the file that each record names")
