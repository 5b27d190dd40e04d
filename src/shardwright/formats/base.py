"""The contract of a format: how a chunk is written, how chunks are indexed, and how one is read."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.manifest import ChunkEntry, FileEntry
from shardwright.core.storage import Location
from shardwright.core.storage.sink import Sink

if TYPE_CHECKING:
    from shardwright.recipe.sections import Output


@dataclass(frozen=True)
class ChunkSpec:
    """What the plan knows of a chunk before it is written."""

    split: str
    index: int
    """Its number, `start_index` included. Only a `positional` format may let it or `split` reach the bytes."""
    rows: int
    """How many rows the writer gets."""
    tokens: int | None
    """The total length of `input_ids`. Always known to a `tokens_only` format."""
    size: int | None
    """The records' uncompressed bytes."""


@dataclass(frozen=True)
class Encoded:
    """What a writer reports beside the bytes."""

    details: Mapping[str, Any] = field(default_factory=dict)
    """A little JSON that `index` or `read` needs. The manifest keeps it with the chunk."""
    sidecars: Mapping[str, bytes] = field(default_factory=dict)
    """Files that go beside the chunk, by the suffix that replaces the chunk's own."""


@dataclass(frozen=True)
class Shard:
    """A stored chunk, ours or another writer's, with all that reading it takes."""

    location: Location
    rows: int | None = None
    """How many rows `read` gives, if an index says."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """As JSON: `Encoded.details`, or what `find` took from an index."""
    schema: pa.Schema | None = None
    """The schema in our manifest. The tables that `read` gives then have exactly this one."""
    allow_pickle: bool = False
    files: tuple[FileEntry, ...] = ()
    """What our manifest says of the chunk, then of its sidecars."""


class Stretch(NamedTuple):
    """Consecutive rows of a shard that are cheap to read without the rest."""

    start: int
    stop: int
    size: int
    """About how many bytes they take."""
    hint: Mapping[str, Any] | None = None
    """As JSON. Added to `Shard.details`, it takes `read` straight to `start`."""


class Format(ABC):
    """An instance writes with one recipe's options; reading needs none.

    A chunk's bytes depend on its records, the options and the `encoders` alone.
    """

    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    """Which of `compression`, `dtype`, `key`, `key_template`, `members` and `arrays` it takes."""
    layout: ClassVar[Literal["split_folders", "always_folders", "flat"]] = "split_folders"
    """Sub-folders if the recipe has splits; `train/` even if not; or one folder, numbered throughout."""
    tokens_only: ClassVar[bool] = False
    """It stores `input_ids` alone."""
    token_stream: ClassVar[bool] = False
    """It keeps no document boundaries: `chunk: {tokens: n}` is exact, and a chunk reads back as one row."""
    keeps_objects: ClassVar[bool] = False
    """It stores each nested object as it is. A field whose objects differ in their keys reaches it as `any`."""
    stores_pixels: ClassVar[bool] = False
    """It decodes a field of Pillow images and stores their pixels, so they need not be compressed on the way."""
    batch_bytes: ClassVar[int | None] = None
    """Set this if batch boundaries reach the bytes. The writer then gets batches of about this size
    whose boundaries, padding and values under nulls depend on the records alone."""
    sidecars: ClassVar[tuple[str, ...]] = ()
    """The suffixes in `Encoded.sidecars`."""

    def __init__(self, output: "Output", largest_token: int | None = None) -> None:
        """Raises `RecipeError` for options that cannot work. `largest_token` is the tokenizer's, if any."""
        self.output = output
        self.largest_token = largest_token
        for option in ("compression", "dtype", "key", "key_template", "members", "arrays"):
            if getattr(output, option) is not None and option not in self.options:
                raise RecipeError(f"output.{option}: the format {self.name} has no such option")

    def choice(self, option: str, choices: Sequence[str]) -> str | None:
        """The option's value if it is given, which must be one of `choices`."""
        value = getattr(self.output, option)
        if value is not None and value not in choices:
            raise RecipeError(f"output.{option}: {self.name} takes {', '.join(choices)}, not {value!r}")
        return value

    @property
    @abstractmethod
    def filename(self) -> str:
        """The default template for a chunk's name, with `{index}` and perhaps `{split}` and `{digest}`."""

    @property
    def positional(self) -> bool:
        """Whether a chunk's split and number reach its bytes."""
        return False

    def encoders(self) -> dict[str, str]:
        """The versions of the libraries that decide the bytes."""
        return {}

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        """The fields that are written, in the types that read back. Refuses others by name, with `DataError`.

        Records are cast to it, with a check that no value changes, before `write` gets them.
        """
        return schema

    def warnings(self, schema: pa.Schema) -> list[str]:
        """What a user may not expect of how the fields in this stored schema are written."""
        return []

    def check(self, chunk: ChunkSpec, schema: pa.Schema) -> None:  # noqa: B027
        """Refuse at planning, with `RecipeError`, a chunk that is past the format's limits."""

    @abstractmethod
    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        """Write one chunk. Each table has the stored schema, at least one row, and unchunked columns."""

    def index(self, folders: Mapping[str, Sequence[ChunkEntry]], schema: pa.Schema) -> dict[str, bytes]:
        """The format's own index files, by path relative to the manifest.

        `folders` has the chunks in each sub-folder, in order; the top folder is `""`.
        """
        return {}

    @classmethod
    def find(cls, folder: Location, names: Sequence[str]) -> list[Shard] | None:
        """The shards that this format's own index in `folder` lists; None if `names`, its children, has none."""
        return None

    @classmethod
    def replaceable(cls, folder: Location) -> tuple[list[str], list[str]]:
        """What `output.overwrite` may delete: the indexes of another writer's dataset, and the shards they list."""
        return [], []

    @classmethod
    def loose_shards(cls, names: Iterable[str]) -> list[str]:
        """Those of these files that are shards to which chunks can be added, since readers need no index."""
        return []

    @classmethod
    @abstractmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        """Rows `start` to `stop`, in bounded memory. A damaged shard raises `DataError` with its name."""

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        """All the shard's rows, in stretches of about `size` bytes. The content alone decides them.

        This suits a format whose `read` starts cheaply at any row.
        """
        stat = shard.location.stat()
        if stat is None:
            raise DataError(f"{shard.location} is missing")
        rows = sum(table.num_rows for table in cls.read(shard)) if shard.rows is None else shard.rows
        count = min(rows, max(1, round(stat.size / size)))
        edges = [rows * number // max(count, 1) for number in range(count + 1)]
        return [Stretch(start, stop, stat.size // count) for start, stop in pairwise(edges)]
