"""`attach`: fields filled with the bytes of the files that each record names."""

import os
import re
import string
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.progress import listed
from shardwright.core.records import nesting, values
from shardwright.core.storage import Location, Stat, names
from shardwright.sources import base
from shardwright.sources.base import Attachment, Attachments, BadRecord, Block, InputFile, Part, Scan
from shardwright.sources.shared import lines

_REREADING = 4
"""Each slice of a part parses the part again, so it attaches at least this many times the part's bytes."""

File = tuple[Location, Stat]
Found = dict[str, File | list[File | None] | None]
"""One record's files by field. None stands for an optional file that is not there."""


class Template:
    """A path with `{field}` in it. What records put there cannot leave the fixed folder before it."""

    def __init__(self, given: str | Attachment) -> None:
        text, self.optional = (given, False) if isinstance(given, str) else (given.path, given.optional)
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

    def paths(self, record: Any, folder: Location) -> str | list[str | None] | None:
        """Relative to the folder; several if a field holds a list. Raises `ValueError` if the record names none."""
        named = {field: _value(record, field, self.optional) for field in self.fields}
        lists = {field: value for field, value in named.items() if isinstance(value, list)}
        if not lists:
            return self._path(named, folder)
        if len(set(map(len, lists.values()))) > 1:
            raise ValueError(f"the lists in the fields {listed(list(lists))} differ in length")
        rows = zip(*lists.values(), strict=True)
        return [self._path(named | dict(zip(lists, row, strict=True)), folder) for row in rows]

    def _path(self, named: Mapping[str, Any], folder: Location) -> str | None:
        path = ""
        for fixed, field, spec, _ in self._pieces:
            if field and named[field] in (None, "") and self.optional:
                return None
            if field and (named[field] == "" or not isinstance(named[field], str | int)):
                kind = f": it is the float {named[field]}" if isinstance(named[field], float) else ""
                raise ValueError(f"field {field!r} holds no file name{kind}")
            path += fixed + (format(named[field], spec or "") if field else "")
        path = _relative(path, folder)
        segments = path.replace("\\", "/").split("/")
        if ".." in segments or not segments[0] or "\0" in path or re.match("[a-zA-Z]+:/", "/".join(segments)):
            raise ValueError(f"the path {path!r} leaves its folder")
        return "/".join(segment for segment in segments if segment not in ("", "."))


def _relative(path: str, folder: Location) -> str:
    """An absolute path or a URL, from the folder on if it lies in that. Either may be spelt through a link."""
    spellings = [(path, folder.url)]
    if folder.is_local and os.path.isabs(path) and "\0" not in path:
        spellings.append((os.path.realpath(path), folder.real().url))
    starts = ((each, start.rstrip("/") + "/") for each, start in spellings)
    return next((each.removeprefix(start) for each, start in starts if each.startswith(start)), path)


def _value(record: Any, field: str, optional: bool) -> Any:
    (record,) = nesting.lifted([record], [field])
    value = record.get(field) if isinstance(record, Mapping) else None
    if isinstance(record, Mapping) and field not in record and not optional:
        raise ValueError(f"the record has no field {field!r}: {suggest(field, record)}")
    return value


def _each(change: Callable[[Any], Any], held: Any) -> Any:
    """`change` of a field's one file or of each in its list."""
    if isinstance(held, list):
        return [_each(change, each) for each in held]
    return None if held is None else change(held)


def _files(held: Any) -> list[File]:
    return list(filter(None, held if isinstance(held, list) else [held]))


def _size(found: Found) -> int:
    return sum(stat.size for held in found.values() for _, stat in _files(held))


def templates(attach: Attachments) -> dict[str, Template]:
    return {field: Template(text) for field, text in attach.items()}


def without_attachments(listing: list[str], attach: Attachments) -> list[str]:
    """A listing less the files that are there to be attached."""
    pattern = re.compile("|".join(each.pattern for each in templates(attach).values()), re.DOTALL)
    if pattern.fullmatch("?"):  # a bare `{file_name}` matches the records' own files too
        return [name for name in listing if names.suffix(name) not in names.MEDIA_SUFFIXES]
    return [name for name in listing if not pattern.fullmatch(name)]


class _Finder:
    def __init__(self, file: InputFile) -> None:
        self._templates = templates(file.source.attach or {})
        self._folders = {field: below(file.location.parent, each.folder) for field, each in self._templates.items()}
        self.stamps: dict[str, str] = {}
        self.unfilled = {field for field, each in self._templates.items() if each.optional}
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
                yield {
                    field: _each(partial(self._file, field), template.paths(record, self._folders[field]))
                    for field, template in self._templates.items()
                }
            except DataError:
                raise
            except ValueError as error:
                yield BadRecord(f"attach: {error}")

    def _file(self, field: str, path: str) -> File | None:
        folder = self._folders[field]
        shown = "/".join(filter(None, [self._templates[field].folder, path]))
        if any(len(segment.encode()) > 255 for segment in path.split("/")) or len(path) > 1024:
            raise ValueError(f"{shown[:40]!r}... is too long for a file's name")
        location = folder / path
        stat = location.stat()
        self.stamps[location.url] = stat.stamp if stat else ""
        if location.is_local and not folder.real().contains(location.real()):
            raise ValueError(f"the path {shown!r} is a link that leaves its folder")
        if stat is None and self._templates[field].optional:
            return None
        if stat is None:
            raise ValueError(f"there is no file {shown!r}, relative to the folder of the records' file")
        base.check_field_size(stat.size, shown)
        self.unfilled.discard(field)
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
                contents = [_each(lambda file: digests.of_stream(file[0].blocks()), held) for held in found.values()]
                hasher.update(digests.of_json(contents).encode())
                size += _size(found)
            rows += 1
    digest = digests.of_json(own.digest, [part.digest for part in parts])
    warnings = [
        *own.warnings,
        *(f"attach: no record has a file for {each!r}: check its `path`" for each in sorted(finder.unfilled)),
    ]
    return replace(own, digest=digest, parts=parts, depends_on={**own.depends_on, **finder.stamps}, warnings=warnings)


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
    held: list[dict[str, Any]] = []
    start = size = 0
    for row, found in enumerate(lines.then_none(finder.find(block))):
        if held and (not isinstance(found, dict) or size >= base.BLOCK_BYTES):
            yield _joined(block[start:row], held)
            held, size = [], 0
        if isinstance(found, BadRecord):
            yield found
        elif found:
            start = start if held else row
            held.append({field: _each(lambda file: file[0].read(), each) for field, each in found.items()})
            size += _size(found)


def _joined(records: pa.Table | list[Any], contents: list[dict[str, Any]]) -> Block:
    if isinstance(records, list):
        return [{**record, **content} for record, content in zip(records, contents, strict=True)]
    for field in contents[0]:
        column = values.to_array([content[field] for content in contents], field)
        if field in records.column_names:
            records = records.set_column(records.column_names.index(field), field, column)
        else:
            records = records.append_column(field, column)
    return records
