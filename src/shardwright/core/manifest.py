"""`manifest.json`: what a dataset holds and how it was made. No clock, host, path or credential."""

import hashlib
import json
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from shardwright.core.errors import DataError, suggest
from shardwright.core.storage import Location

NAME = "manifest.json"
FORMAT_VERSION = 1
REJECTED = "rejected.jsonl"
DROPPED = "dropped.jsonl"
TAG_PREFIX = "tag-"
OPENING = b'{\n "format_version"'
"""How each of our manifests starts."""


class NewerFormat(DataError):
    """Written by a later release. No build may treat it as damage."""


def _inside(path: str) -> str:
    if path.startswith("/") or {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f"{path!r} is not a plain relative path")
    return path


class _Stored(BaseModel):
    # Unknown keys are ignored: a later release may add some without a new format version.
    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True)


class FileEntry(_Stored):
    file: Annotated[str, AfterValidator(_inside)]
    file_bytes: int
    sha256: str


class ChunkEntry(FileEntry):
    split: str
    rows: int
    tokens: int | None = None
    details: dict[str, Any] | None = None
    """What the format needs to index and read the chunk."""


class InputEntry(_Stored):
    input: int
    file: str
    size: int | None = None
    """Absent for data in memory."""
    xxh3: str
    empty: bool | None = None
    """Set in mode `append` for a file without records, which may be filled or removed later."""

    @property
    def identity(self) -> tuple[int, str, str]:
        return self.input, self.file, self.xxh3

    @property
    def is_empty(self) -> bool:
        return bool(self.empty) or self.size == 0


class TokenizerEntry(_Stored):
    name: str
    """As the recipe gives it. Of an absolute path or a URL, only the last name."""
    sha256: str
    """Of its `tokenizer.json`."""
    vocab_size: int
    """One more than its largest id, added tokens included."""
    revision: str | None = None

    def doubts_about(self, pad_id: int | None) -> list[str]:
        if pad_id is None or pad_id < self.vocab_size:
            return []
        largest = self.vocab_size - 1
        return [f"`pad_id` is {pad_id}, but the ids of {self.name} end at {largest}: check that your model has it"]


class Count(_Stored):
    """The records that went into and came out of one step of the work."""

    step: str
    """Its kind, such as `filter` or `dedup`."""
    name: str | None = None
    """Set where it has a name other than its kind."""
    input: int | None = None
    """Set where the step belongs to one input alone."""
    input_name: str | None = None
    rows_in: int
    rows_out: int
    rejected: int = 0
    figures: dict[str, Any] | None = None
    tokens_in: int | None = None
    tokens_out: int | None = None
    dropped: dict[str, int] | None = None
    """How many records it left out on purpose, by reason. These three are set only in `InputCounts`."""

    @property
    def label(self) -> str:
        owner = "" if self.input is None else f" ({self.input_name or f'inputs[{self.input}]'})"
        return (self.name or self.step) + owner


class InputCounts(_Stored):
    """What became of one input's records."""

    input: int
    name: str | None = None
    counts: list[Count]
    """Those before the mix and `pack`. Each `name` is one of `step_names`."""
    lengths: dict[str, Any]
    """A histogram of its records after the steps: `unit`, `edges` and `counts`."""


def step_names(counts: Sequence[Count]) -> list[str]:
    """Each one's name. Where one input's records go through several steps of a name, all of that name get numbers."""
    names = [count.name or count.step for count in counts]
    uses = Counter(zip(names, (count.input for count in counts), strict=True))
    repeated = {name for (name, input), own in uses.items() if own > 1 or (input is not None and uses[name, None])}
    return [f"{name}#{names[: n + 1].count(name)}" if name in repeated else name for n, name in enumerate(names)]


class Append(_Stored):
    """One build in mode `append`: how many entries of each list it added."""

    inputs: int
    chunks: int
    steps: str
    """The steps' fingerprint, which later appends must share."""
    versions: dict[str, str] | None = None
    """Of the libraries that read and judged its records. A later append with others gets a warning."""
    start_index: int | None = None
    """Set where it is not that of the manifest's recipe, which is the last append's."""
    exclude: dict[str, str] | None = None
    """The list that was last applied to its records, as the recipe describes one."""
    emptied: dict[int, str] | None = None
    """The split of each chunk that `exclude` has left nothing of, by its place among all that the append wrote."""


class TakeBack(_Stored):
    """One build in mode `append` that took listed records out of the published chunks."""

    records: int
    rows: int
    """These include the rows that they shared with other records."""
    chunks: int


class Appended(NamedTuple):
    """What one append added."""

    start_index: int
    inputs: list[InputEntry]
    chunks: list[ChunkEntry]
    emptied: Mapping[int, str] = {}

    def slots(self) -> Iterator[tuple[str, ChunkEntry | None]]:
        """Each chunk that it wrote, with its split. An emptied one is None, and still takes up its number."""
        chunks = iter(self.chunks)
        for place in range(len(self.chunks) + len(self.emptied)):
            yield (self.emptied[place], None) if place in self.emptied else ((chunk := next(chunks)).split, chunk)


class Manifest(_Stored):
    format_version: int = FORMAT_VERSION
    format: str
    digest: str
    recipe: dict[str, Any]
    fields: dict[str, str] = Field(alias="schema")
    arrow_schema: str
    """The same schema exactly: Arrow's own encoding, in base64."""
    left_out: list[str] = []
    """Fields that the format does not store."""
    encoders: dict[str, str]
    tokenizers: list[TokenizerEntry] | None = None
    """Each one that a step uses, once. Absent if there is none, and in manifests of the first release."""
    inputs: list[InputEntry]
    counts: list[Count]
    by_input: list[InputCounts] | None = None
    """Absent from what the first release built, and from later appends to that."""
    chunks: list[ChunkEntry]
    files: list[FileEntry]
    history: list[Append] | None = None
    taken_back: list[TakeBack] | None = None
    other_shards: int | None = None
    """How many shards of another tool's the folder held before the first append. Nothing here lists them."""
    withheld: list[str] | None = None
    """Those of `files` that `push` left behind. They stay listed, so that the copy has the original's digest."""

    @field_validator("counts")
    @classmethod
    def _without_keys_step(cls, counts: list[Count], info: ValidationInfo) -> list[Count]:
        """The first release counted the records that lack the field of `dedup` or a split under `keys`."""
        recipe, steps = info.data.get("recipe", {}), [count.step for count in counts]
        if "keys" not in steps or any("keys" in step for step in recipe.get("steps", ())):
            return counts
        keys, *later = counts[(place := steps.index("keys")) :]
        if any("by" in split for split in recipe.get("splits", {}).values()):
            later.insert(0, keys.model_copy(update={"step": "splits"}))
        elif later:
            later[0] = later[0].model_copy(update={"rows_in": keys.rows_in, "rejected": keys.rejected})
        return counts[:place] + later

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    @property
    def rejected(self) -> int:
        return sum(count.rejected for count in self.counts)

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(chunk.split for chunk in self.chunks))

    @property
    def entries(self) -> list[FileEntry]:
        """The files that this copy holds."""
        return [*self.chunks, *(entry for entry in self.files if entry.file not in (self.withheld or ()))]

    @property
    def start_index(self) -> int:
        return self.recipe["output"].get("start_index", 0)

    @property
    def lists(self) -> list[dict[str, str] | None]:
        """For each of `appends`, the list of `exclude` that was last applied to it."""
        return [each.exclude for each in self.history] if self.history else [self.recipe.get("exclude")]

    def appends(self) -> list[Appended]:
        """Oldest first. Mode `replace` keeps no history: what it wrote counts as one append."""
        if not self.history:
            return [Appended(self.start_index, self.inputs, self.chunks)]
        inputs, chunks = iter(self.inputs), iter(self.chunks)
        return [
            Appended(
                self.start_index if each.start_index is None else each.start_index,
                list(islice(inputs, each.inputs)),
                list(islice(chunks, each.chunks)),
                each.emptied or {},
            )
            for each in self.history
        ]

    def to_bytes(self) -> bytes:
        keys = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return (json.dumps(keys, indent=1, ensure_ascii=False) + "\n").encode()


def digest_of(chunks: Sequence[ChunkEntry], files: Sequence[FileEntry]) -> str:
    """SHA-256 of one line for each chunk, then each other file: split, name and checksum, tab-separated."""
    lines = (f"{getattr(entry, 'split', '')}\t{entry.file}\t{entry.sha256}\n" for entry in (*chunks, *files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def sidecar_name(chunk_file: str, suffix: str) -> str:
    return posixpath.splitext(chunk_file)[0] + suffix


def read(folder: Location, with_inputs: bool = True) -> Manifest | None:
    """The manifest in this very folder; None if there is none, or it is some other tool's.

    A million `inputs` take a gigabyte to parse, so a caller that does not need them can have them left out.
    """
    place = folder / NAME
    try:
        data = place.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        keys = json.loads(data if with_inputs else _without_inputs(data))
    except ValueError as error:
        if data.startswith(OPENING):
            raise DataError(f"{place} is damaged: {error}") from None
        return None
    if not isinstance(keys, dict) or not isinstance(keys.get("format_version"), int) or "chunks" not in keys:
        return None
    if keys["format_version"] > FORMAT_VERSION:
        raise NewerFormat(
            f"{place} has format_version {keys['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade Shardwright"
        )
    try:
        return Manifest.model_validate(keys)
    except ValidationError as error:
        problem = error.errors()[0]
        raise DataError(f"{place} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def _without_inputs(data: bytes) -> bytes:
    """Empty the list `inputs` without parsing it. Only top-level lines are indented by exactly one space."""
    opening = b'\n "inputs": [\n'
    if (start := data.find(opening)) < 0 or (end := data.find(b"\n ]", start)) < 0:
        return data
    return data[: start + len(opening)] + data[end:]


def is_pointer(path: Location) -> bool:
    """Whether it is named as `latest` or a tag is. Each is a symbolic link on a disk, and a small file elsewhere."""
    return path.name == "latest" or (path.name.startswith(TAG_PREFIX) and path.parent.name == "versions")


def resolve(path: Location) -> Location:
    """The real folder behind an output path, its `latest`, a tag or one version. `latest` is read once."""
    pointer = path if is_pointer(path) else path / "latest"
    if path.is_local:
        return (pointer if (pointer / NAME).is_file() else path).real()
    if (data := pointer.read_if_any()) is not None:
        try:
            versions = pointer.parent / "versions" if pointer.name == "latest" else pointer.parent
            return versions / _inside(json.loads(data)["version"])
        except (ValueError, KeyError, TypeError):
            raise DataError(f"{pointer} is damaged: build again to restore it") from None
    return path


def find(path: Location) -> tuple[Location, Manifest]:
    """The newest whole dataset at an output path, or the one version given."""
    folder = resolve(path)
    if (manifest := read(folder)) is None:
        cause = why_absent(path) or f"there is no {NAME} of Shardwright's in it"
        raise DataError(f"{path} holds no finished dataset: {cause}")
    return folder, manifest


def why_absent(path: Location) -> str | None:
    """For a message about a place where no dataset was found. None if something else is there."""
    if path.is_file() or path.children():
        return None
    if path.parent.name == "versions" and (others := set(path.parent.children()) - {path.name}):
        tags = [name for name in others if name.startswith(TAG_PREFIX)]
        return f"there is no such version or tag: {suggest(path.name, tags or others)}"
    return "it is empty or does not exist"
