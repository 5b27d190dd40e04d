"""What tar and zip archives share: members are samples grouped by key, or files of records."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from operator import itemgetter
from typing import Any, Literal, Protocol

from pydantic import Field, field_validator

from shardwright.core import digests
from shardwright.core.batching import batched
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.options import explained
from shardwright.core.storage import LocalPath, Stat, names
from shardwright.core.storage.temporary import temporary_path
from shardwright.formats.shared import samples
from shardwright.formats.shared.samples import Sample
from shardwright.formats.shared.shards import naming_damage
from shardwright.formats.shared.tars import Member
from shardwright.sources.base import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    MAX_FILE_BYTES,
    MAX_RECORD_BYTES,
    PART_BYTES,
    BadRecord,
    Block,
    InputFile,
    Part,
    Scan,
    Source,
    Unsettled,
)
from shardwright.sources.registry import SOURCES, source_for
from shardwright.sources.shared import json_records, lines

MAX_SUFFIXES = 256
"""Each suffix is a field. More than this means that dots in the names were taken for suffixes."""

_SAMPLES = "samples"
# A file in one of these formats is one value of a sample, unless `contents` says otherwise.
_VALUE_SOURCES = ("text", "json", "media", "tar", "zip", "warc", "wet")
_TEXT_SUFFIXES = (*samples.TEXT_SUFFIXES, *samples.JSON_SUFFIXES, *samples.INTEGER_SUFFIXES)
# Where each part has to list the whole archive again, there are only so many parts.
_LISTING_PARTS = 16


class Reader(Protocol):
    def members(self) -> Iterable[Member]: ...

    def pieces(self, member: Member) -> Iterator[bytes]: ...


class Archive(Source):
    contents: str | None = Field(
        None, description="`samples`, or the format in which to read each member. Default: by the members' suffixes."
    )
    options: dict[str, Any] = Field({}, description="The options of the members' own format.")
    include: str | None = Field(None, description="A pattern for the members to read; `*` also matches `/`.")
    key_ends: Literal["first_dot", "last_dot"] = Field("first_dot", description="Where a sample's key ends in a name.")
    decode: bool = Field(
        True, description="Turn text, JSON, class and numpy members into values; otherwise keep bytes."
    )
    allow_pickle: bool = Field(False, description="Unpickle members, which runs whatever code they hold.")

    @field_validator("contents")
    @classmethod
    def _known_contents(cls, contents: str | None) -> str | None:
        if contents not in (None, _SAMPLES) and issubclass(SOURCES.get(str(contents)), Archive):
            raise ValueError("archives within archives cannot be read: unpack the outer one")
        return contents

    @abstractmethod
    def open(self, file: InputFile, *, any_order: bool) -> AbstractContextManager[Reader]:
        """Unless `any_order`, the reader may give each member's data only before it lists the next."""

    def parts(self, file: InputFile, whole: list[Sample], apart: bool) -> Iterator[tuple[range, Any]]:
        """The rows of each part, and what `part_samples` needs to find them."""
        size = max(PART_BYTES, sum(sample.size for sample in whole) // _LISTING_PARTS)
        return ((rows, {"row": rows.start}) for rows in cut(whole, size))

    def part_samples(self, file: InputFile, part: Part) -> Iterator[Sample]:
        with self.open(file, any_order=True) as reader:
            whole, _ = samples.regrouped(self.runs(reader.members()))
            for sample in kept(whole)[part.where["row"] :][: part.rows]:
                data = {suffix: load(reader, each) for suffix, each in sample.members.items() if not each.fault}
                yield Sample(sample.key, sample.members, data)

    def runs(self, members: Iterable[Member], load: Callable[[Member], bytes] | None = None) -> Iterator[Sample]:
        return samples.runs(map(self._limited, self._chosen(members)), load, last_dot=self.key_ends == "last_dot")

    def scan(self, file: InputFile) -> Scan:
        digest = digests.of_stream(file.location.blocks())
        with naming_damage(file.location, self.name):
            members, starts_with_array = self._listing(file)
            whole, apart = samples.regrouped(self.runs(members)) if self.contents in (None, _SAMPLES) else ([], False)
            if self._holds_records(file, kept(whole), starts_with_array):
                warnings = _not_read([member for member in members if _is_aside(member.name)])
                for inner in self._unpacked(file):
                    with _by_name(inner):
                        warnings += [f"{inner.name}: {warning}" for warning in inner.source.scan(inner).warnings]
                return Scan(digest, [Part(digest, sum(member.size for member in members))], warnings=warnings)
            if self.options:
                raise RecipeError(
                    f"{file.name} is read as samples, which take no `options`: set `contents` to a format"
                )
            warnings = _not_read([sample.first for sample in whole if is_aside(sample)])
            whole = kept(whole)
        warnings += _unpaired(whole)
        suffixes = {suffix for sample in whole for suffix in sample.members}
        if len(suffixes) > MAX_SUFFIXES:
            raise Unsettled(
                f"{file.location}: its members have {len(suffixes):,} suffixes, such as {max(suffixes)!r}, and the "
                f"limit is {MAX_SUFFIXES}: if their names hold dots, set `key_ends: last_dot`",
                {"key_ends": "last_dot"},
            )
        parts = [
            Part(digests.of_json(digest, rows.start, rows.stop), sum(whole[row].size for row in rows), len(rows), where)
            for rows, where in self.parts(file, whole, apart)
        ]
        return Scan(digest, parts, warnings=warnings, shapes=[sorted(suffixes)])

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        with naming_damage(file.location, self.name):
            yield from self._records(file) if part.where is None else self._sample_records(file, part)

    def _chosen(self, members: Iterable[Member]) -> Iterator[Member]:
        return (each for each in samples.visible(members) if not self.include or fnmatchcase(each.name, self.include))

    def _limited(self, member: Member) -> Member:
        """A member that is too large gets a fault, so that its data is never loaded."""
        is_text = self.decode and member.name.rpartition(".")[2].lower() in _TEXT_SUFFIXES
        what, limit = ("text", MAX_RECORD_BYTES) if is_text else ("field", MAX_FILE_BYTES)
        if member.size <= limit:
            return member
        advice = ": divide it with `contents` and `options`, such as `contents: text` and `options: {by: line}`"
        fault = f"takes {member.size:,} bytes, and the limit for one {what} is {limit:,}"
        return member._replace(fault=fault + advice if is_text else fault)

    def _listing(self, file: InputFile) -> tuple[list[Member], bool]:
        """The members, and whether the first JSON one holds an array."""
        members, head = [], None
        with self.open(file, any_order=False) as reader:
            for member in self._chosen(reader.members()):
                members.append(member)
                if head is None and member.name.lower().endswith(".json") and not member.fault:
                    head = next(reader.pieces(member), b"")
        return members, (head or b"").lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")

    def _holds_records(self, file: InputFile, whole: list[Sample], starts_with_array: bool) -> bool:
        if self.contents is not None:
            return self.contents != _SAMPLES
        members = [member.name for sample in whole for member in sample.members.values()]
        tables = set(filter(_is_table, members))
        if len(tables) == len(members) or (starts_with_array and {names.suffix(each) for each in members} == {".json"}):
            return bool(members)
        if alone := [each.first.name for each in whole if all(one.name in tables for one in each.members.values())]:
            raise RecipeError(
                f"{file.name} holds records in {alone[0]}, and other files such as {min(set(members) - tables)}: "
                f'pick members with `include`, such as "*{names.suffix(alone[0])}", or set `contents: samples`'
            )
        return False

    def _sample_records(self, file: InputFile, part: Part) -> Iterator[Block]:
        decoders = samples.decoders(self.allow_pickle) | dict.fromkeys(samples.JSON_SUFFIXES, _json)

        def sized(sample: Sample) -> tuple[Any, int]:
            try:
                record = samples.record(sample, decoders if self.decode else {})
            except DataError as error:
                return BadRecord(str(error)), 0
            return record, _memory(record, sample)

        for run in batched(map(sized, self.part_samples(file, part)), itemgetter(1), BLOCK_BYTES, BLOCK_ROWS):
            yield from lines.in_blocks(record for record, _ in run)

    def _records(self, file: InputFile) -> Iterator[Block]:
        for inner in self._unpacked(file):
            with _by_name(inner):
                for part in inner.source.scan(inner).parts:
                    for block in inner.source.read(inner, part):
                        yield BadRecord(f"{inner.name}: {block.reason}") if isinstance(block, BadRecord) else block

    def _unpacked(self, file: InputFile) -> Iterator[InputFile]:
        """Each member that holds records, as a file that lasts until the next is asked for."""
        with self.open(file, any_order=False) as reader:
            for member in self._chosen(reader.members()):
                if member.fault:  # nobody can count the records that it stands for
                    raise DataError(f"member {member.name!r} {member.fault}")
                if _is_aside(member.name):
                    continue
                kind = SOURCES.get(self.contents) if self.contents else source_for(names.suffix(member.name))
                assert kind is not None
                with explained("options"):
                    source = kind.model_validate(self.options | {"fields": self.fields, "schema": self.types})
                # Under a name of our own: a member's name never reaches the file system.
                with temporary_path() as path, open(path, "wb") as copy:
                    copy.writelines(reader.pieces(member))
                    copy.flush()
                    yield InputFile(member.name, LocalPath(path), Stat(member.size, "", 0), source)


@contextmanager
def _by_name(inner: InputFile) -> Iterator[None]:
    """Errors name the member rather than its temporary copy."""
    try:
        yield
    except DataError as error:
        raise DataError(str(error).replace(str(inner.location), inner.name)) from None


def load(reader: Reader, member: Member) -> bytes:
    return b"".join(reader.pieces(member))


def cut(whole: list[Sample], size: int) -> Iterator[range]:
    """Runs of samples that hold about `size` bytes."""
    return (range(run[0], run[-1] + 1) for run in batched(range(len(whole)), lambda row: whole[row].size, size))


def is_aside(sample: Sample) -> bool:
    return len(sample.members) == 1 and not sample.first.fault and _is_aside(sample.first.name)


def kept(whole: list[Sample]) -> list[Sample]:
    return [sample for sample in whole if not is_aside(sample)]


def _is_aside(name: str) -> bool:
    """A README, a licence or an editor's leftover."""
    document = names.suffix(name) in ("", ".txt", ".md", ".rst") and names.is_documentation(names.stem(name))
    return document or names.is_clutter(name)


def _is_table(name: str) -> bool:
    kind = source_for(names.suffix(name))
    return kind is not None and kind.name not in _VALUE_SOURCES


def _memory(record: dict[str, Any], sample: Sample) -> int:
    """A compressed member takes what its arrays do."""
    mappings = (value for value in record.values() if isinstance(value, dict))
    return sample.size + sum(getattr(each, "nbytes", 0) for mapping in mappings for each in mapping.values())


def _json(data: bytes) -> Any:
    if isinstance(value := json_records.parse_value(data), BadRecord):
        raise ValueError(value.reason)
    return value


def _unpaired(whole: list[Sample]) -> list[str]:
    """`images/1.jpg` and `labels/1.txt` have different keys, so each is half a record."""
    lone = [sample.first.name for sample in whole if len(sample.members) == 1]
    media = {names.stem(name).rpartition("/")[2]: name for name in lone if names.suffix(name) in names.MEDIA_SUFFIXES}
    for name in lone:
        if names.suffix(name) not in names.MEDIA_SUFFIXES and (other := media.get(names.stem(name).rpartition("/")[2])):
            return [
                f"{other!r} and {name!r} are in different folders, so each is a record by itself: to pair them, "
                "unpack the archive and use `attach`; to read one kind, set `include`"
            ]
    return []


def _not_read(members: list[Member]) -> list[str]:
    more = f" and {len(members) - 1} more" if len(members) > 1 else ""
    return [f"not read: {members[0].name!r}{more}"] if members else []
