"""`attach`: fields filled with the bytes of the files that each record names."""

import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.records import nesting, values
from shardwright.core.storage import Location, Stat, names
from shardwright.sources import base
from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan
from shardwright.sources.shared import lines

_REREADING = 4
"""Each slice of a part parses the part again, so it attaches at least this many times the part's bytes."""

Found = dict[str, tuple[Location, Stat]]


class Template:
    """A path with `{field}` in it. What records put there cannot leave the fixed folder before it."""

    def __init__(self, text: str) -> None:
        try:
            pieces = list(string.Formatter().parse(text))
        except ValueError as error:
            raise RecipeError(f"attach: {text!r} is not a template: {error}") from None
        self.fields = [field for _, field, _, _ in pieces if field is not None]
        if not self.fields or not all(self.fields):
            raise RecipeError(f"attach: {text!r} must name a field in braces, such as images/{{file_name}}")
        if text.startswith(("/", "~")) or "://" in text:
            raise RecipeError("attach: a path must be relative to the file that holds the records")
        self.folder, _, start = pieces[0][0].rpartition("/")
        self._pieces = [(start, *pieces[0][1:]), *pieces[1:]]
        self.pattern = "(.*/)?" + "".join(re.escape(fixed) + (".+" if field else "") for fixed, field, _, _ in pieces)

    def path(self, record: Any) -> str:
        """Relative to the folder. Raises `ValueError` with the reason if the record names no such path."""
        path = ""
        for fixed, field, spec, _ in self._pieces:
            path += fixed + (format(_value(record, field), spec or "") if field else "")
        segments = path.replace("\\", "/").split("/")
        if ".." in segments or not segments[0] or "\0" in path or re.match("[a-zA-Z]+:/", "/".join(segments)):
            raise ValueError(f"the path {path!r} leaves its folder")
        return "/".join(segment for segment in segments if segment not in ("", "."))


def _value(record: Any, field: str) -> str | int:
    (record,) = nesting.lifted([record], [field])
    value = record.get(field) if isinstance(record, Mapping) else None
    if value is None and isinstance(record, Mapping) and field not in record:
        raise ValueError(f"the record has no field {field!r}: {suggest(field, record)}")
    if not isinstance(value, str | int) or value == "":
        raise ValueError(f"field {field!r} holds no file name")
    return value


def templates(attach: Mapping[str, str]) -> dict[str, Template]:
    return {field: Template(text) for field, text in attach.items()}


def without_attachments(listed: list[str], attach: Mapping[str, str]) -> list[str]:
    """A listing less the files that are there to be attached."""
    pattern = re.compile("|".join(each.pattern for each in templates(attach).values()), re.DOTALL)
    if pattern.fullmatch("?"):  # a bare `{file_name}` matches the records' own files too
        return [name for name in listed if names.suffix(name) not in names.MEDIA_SUFFIXES]
    return [name for name in listed if not pattern.fullmatch(name)]


class _Finder:
    def __init__(self, file: InputFile) -> None:
        self._templates = templates(file.source.attach or {})
        self._folders = {field: below(file.location.parent, each.folder) for field, each in self._templates.items()}
        self.stamps: dict[str, str] = {}
        # The source may read only `fields`, and the templates need theirs too.
        needed = tuple(sorted(nesting.roots(name for each in self._templates.values() for name in each.fields)))
        fields = file.source.fields and tuple(name for name in file.source.fields if name not in self._templates)
        changes = {"fields": None if fields is None else tuple(dict.fromkeys(fields + needed)), "attach": None}
        self.file = replace(file, source=file.source.model_copy(update=changes))
        self._needed = needed

    def blocks(self, part: Part) -> Iterator[Block]:
        return self.file.source.read(self.file, part)

    def find(self, block: Block) -> Iterator[Found | BadRecord]:
        """Each record's files."""
        if isinstance(block, BadRecord):
            yield block
            return
        if isinstance(block, pa.Table):
            present = [name for name in block.column_names if name in self._needed]
            block = values.to_records(block.select(present) if set(self._needed) <= set(present) else block)
        for record in block:
            try:
                yield {field: self._file(field, record) for field in self._templates}
            except DataError:
                raise
            except ValueError as error:
                yield BadRecord(f"attach: {error}")

    def _file(self, field: str, record: Any) -> tuple[Location, Stat]:
        folder, path = self._folders[field], self._templates[field].path(record)
        shown = "/".join(filter(None, [self._templates[field].folder, path]))
        if any(len(segment.encode()) > 255 for segment in path.split("/")) or len(path) > 1024:
            raise ValueError(f"{shown[:40]!r}... is too long for a file's name")
        location = folder / path
        stat = location.stat()
        self.stamps[location.url] = stat.stamp if stat else ""
        if location.is_local and not folder.real().contains(location.real()):
            raise ValueError(f"the path {shown!r} is a link that leaves its folder")
        if stat is None:
            raise ValueError(f"there is no file {shown!r}, relative to the folder of the records' file")
        base.check_field_size(stat.size, shown)
        return location, stat


def below(folder: Location, path: str) -> Location:
    """A relative path from a folder, with `..` resolved, which no object store does."""
    for segment in path.split("/"):
        folder = folder.parent if segment == ".." else folder if segment == "." else folder / segment
    return folder


def scan(file: InputFile) -> Scan:
    """The file's own parts, sliced by the size of what they attach, with its content in their digests."""
    finder = _Finder(file)
    own = finder.file.source.scan(finder.file)
    parts = []
    for part in own.parts:
        where = {"part": [part.digest, part.size, part.rows, part.where]}
        hasher, start, rows, size = digests.Hasher(), 0, 0, 0
        for found in lines.then_none(each for block in finder.blocks(part) for each in finder.find(block)):
            if found is None or size >= max(base.PART_BYTES, _REREADING * part.size):
                digest = digests.of_json(part.digest, start, hasher.hexdigest())
                parts.append(Part(digest, size or part.size, rows, where | {"start": start}))
                hasher, start, rows, size = digests.Hasher(), start + rows, 0, 0
            if isinstance(found, BadRecord):
                hasher.update(digests.of_json(found.reason).encode())
            elif found:
                hasher.update(
                    digests.of_json([digests.of_stream(each.blocks()) for each, _ in found.values()]).encode()
                )
                size += sum(stat.size for _, stat in found.values())
            rows += 1
    digest = digests.of_json(own.digest, [part.digest for part in parts])
    return replace(own, digest=digest, parts=parts, depends_on={**own.depends_on, **finder.stamps})


def read(file: InputFile, part: Part) -> Iterator[Block]:
    finder = _Finder(file)
    start = part.where["start"]
    stop = start + part.rows
    for block in finder.blocks(Part(*part.where["part"])):
        length = 1 if isinstance(block, BadRecord) else len(block)
        if start < length and stop > 0:
            yield from [block] if isinstance(block, BadRecord) else _attached(block[max(start, 0) : stop], finder)
        start, stop = start - length, stop - length
        if stop <= 0:
            return


def _attached(block: pa.Table | list[Any], finder: _Finder) -> Iterator[Block]:
    held: list[dict[str, bytes]] = []
    start = size = 0
    for row, found in enumerate(lines.then_none(finder.find(block))):
        if held and (not isinstance(found, dict) or size >= base.BLOCK_BYTES):
            yield _joined(block[start:row], held)
            held, size = [], 0
        if isinstance(found, BadRecord):
            yield found
        elif found:
            start = start if held else row
            held.append({field: location.read() for field, (location, _) in found.items()})
            size += sum(stat.size for _, stat in found.values())


def _joined(records: pa.Table | list[Any], contents: list[dict[str, bytes]]) -> Block:
    if isinstance(records, list):
        return [{**record, **content} for record, content in zip(records, contents, strict=True)]
    for field in contents[0]:
        column = pa.array([content[field] for content in contents], pa.binary())
        if field in records.column_names:
            records = records.set_column(records.column_names.index(field), field, column)
        else:
            records = records.append_column(field, column)
    return records
