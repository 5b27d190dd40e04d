"""The contract of a source: it divides a file into parts, and reads one part."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeAlias

import pyarrow as pa
from pydantic import BeforeValidator, Field

from shardwright.core.errors import DataError, version_of
from shardwright.core.manifest import TokenizerEntry
from shardwright.core.options import Names, Options, explained
from shardwright.core.storage import Location, Stat

PART_BYTES = 8 << 20
"""What a part aims for: enough to hide a task's overhead, little enough to lose to a crash."""

BLOCK_BYTES = 4 << 20
"""What a block aims for, so that a huge part is read in bounded memory."""

BLOCK_ROWS = 1 << 14
"""The most Python records in a block: tiny ones take many times their text's size."""

MAX_RECORD_BYTES = 256_000_000
"""The longest line, paragraph, JSON value or text file that can be one record."""

MAX_FILE_BYTES = 2_000_000_000
"""The largest file that can be one field: Arrow addresses a value with 32 bits."""

LARGE_RECORD_BYTES = 100_000
"""A file this large that gives only one record gets a warning: it may be many records in another layout."""


def check_field_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(f"{name} is larger than {MAX_FILE_BYTES / 1e9:g} GB, which is the limit for a field")


def spelt(options: Mapping[str, Any]) -> str:
    """Options as a message advises them, ready to be copied into a recipe."""
    return " and ".join(f"`{key}: {_as_yaml(value)}`" for key, value in options.items())


def _as_yaml(value: Any) -> str:
    import yaml

    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=1 << 30).strip()[1:-1]


class Unsettled(DataError):
    """Files that can be read in several ways. `guess` has the likeliest options, for `shardwright init`."""

    def __init__(self, message: str, guess: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.guess = dict(guess or {})


@dataclass(frozen=True)
class BadRecord:
    """A record that cannot be parsed. It takes up a row, so that later records keep their ids."""

    reason: str


Block: TypeAlias = pa.Table | list[Any] | BadRecord
"""Consecutive records. Python values are the better choice where a parser makes them anyway."""


def row_count(block: Block) -> int:
    return 1 if isinstance(block, BadRecord) else len(block)


@dataclass(frozen=True)
class Part:
    """A stretch of a file that can be read alone. The file's content and the options alone decide it."""

    digest: str
    """Changes whenever the part's records may."""
    size: int
    """About how many bytes its records take once read."""
    rows: int | None = None
    """Bad records included. Only a file's last part may leave it unknown."""
    where: Any = None
    """The source's own address of the part, as JSON: a byte range, a row group."""


@dataclass(frozen=True)
class Scan:
    digest: str
    """Of the content of the file and of whatever else its records are made of; shown in the manifest."""
    parts: list[Part]
    depends_on: Mapping[str, str] = field(default_factory=dict)
    """Files that only the scan could discover, such as attachments: each URL with its `Stat.stamp`,
    which is empty for a file that was looked for and is missing."""
    warnings: Sequence[str] = ()
    """What was left out or might have been read another way. Every build shows each after the file's name."""
    shapes: Sequence[Sequence[str]] = ()
    """The names of the fields, for each kind of record that the scan saw. A build warns of unrelated kinds."""


@dataclass(frozen=True)
class InputFile:
    name: str
    """Relative to the input's folder or to a glob's fixed prefix. Part of each record's id."""
    location: Location
    stat: Stat
    source: "Source"
    companions: Mapping[str, Stat] = field(default_factory=dict)
    """Other files that its records are made of, such as sidecars, by URL."""


class Attachment(Options):
    path: str = Field(description="A template such as `images/{file_name}`.")
    optional: bool = Field(False, description="A record that names no file, or a missing one, gets null.")


def _attachment(given: Any) -> Any:
    """Apart from the union, whose messages would tell of both its members."""
    if isinstance(given, str):
        return given
    with explained():
        return Attachment.model_validate(given)


Attachments = dict[str, Annotated[str | Attachment, BeforeValidator(_attachment)]]


class Source(Options, ABC):
    """A source's fields are the options of its format. They are JSON, and part of the cache's keys.

    A fault that hides an unknown number of records, such as a cut-off stream, raises `DataError`
    with the file's name. A fault within one record yields a `BadRecord`.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    """Lower case, with the dot, and without a compression suffix."""
    libraries: ClassVar[Mapping[str, str]] = {}
    """The optional packages that decide its records, each with what to install. A new version reads files again."""

    fields: Names | None = None
    types: dict[str, Any] | None = Field(None, alias="schema")
    """`sources.read` applies these two to every block; a source may use them to do less or better."""
    attach: Attachments | None = None
    hive_partitioning: bool | None = None
    """`sources.scan` and `sources.read` see to these two as well."""

    @classmethod
    def library_versions(cls) -> dict[str, str]:
        """The versions of `libraries`. Raises `RecipeError` if one is missing."""
        return {name: version_of(name, f"the format `{cls.name}`", install) for name, install in cls.libraries.items()}

    def claim(self, listed: Sequence[str]) -> dict[str, list[str]]:
        """Of the files offered, those that it reads, each with the names of its companions."""
        return {name: [] for name in listed}

    def known_tokenizers(self) -> Sequence[TokenizerEntry]:
        """Those that made the token ids in its records, where the input names them."""
        return ()

    @abstractmethod
    def scan(self, file: InputFile) -> Scan:
        """Hash and divide the file. The result is cached until the file changes."""

    @abstractmethod
    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        """The part's records in order."""
