"""Datasets as inputs: each shard is one input file, read through its format."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.manifest import TokenizerEntry, sidecar_name
from shardwright.core.options import Options, explained
from shardwright.core.records import schemas
from shardwright.core.storage import Location, Stat
from shardwright.formats import FORMATS
from shardwright.formats.base import Shard
from shardwright.formats.finding import Dataset, find_dataset
from shardwright.sources.base import PART_BYTES, Block, InputFile, Part, Scan, Source
from shardwright.sources.options import ReadOptions


class DatasetOptions(Options):
    allow_pickle: bool = Field(False, description="Unpickle values, which runs whatever code they hold.")


class DatasetShard(Source):
    """One shard, with what its index says of it."""

    name = "dataset"

    format: str
    rows: int | None
    details: dict[str, Any]
    arrow_schema: str | None
    checksums: tuple[str, ...]
    """From our manifest: the SHA-256 of the shard, then of its sidecars."""
    tokenizers: tuple[TokenizerEntry, ...] = ()
    """Those that our manifest names."""
    allow_pickle: bool

    def known_tokenizers(self) -> Sequence[TokenizerEntry]:
        return self.tokenizers

    def scan(self, file: InputFile) -> Scan:
        format = FORMATS.get(self.format)
        files = [file.location, *_sidecars(file.location, format.sidecars)]
        expected = dict(zip(files, self.checksums, strict=False))
        contents = [_checked_digest(each, expected.get(each)) for each in files]
        digest = digests.of_json(contents, self.format, self.details, self.arrow_schema)
        parts = [
            Part(digests.of_json(digest, start, stop), size, stop - start, [start, stop, hint])
            for start, stop, size, hint in format.divide(self._shard(file), PART_BYTES)
        ]
        return Scan(digest, parts)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        start, stop, hint = part.where
        rows = 0
        for table in FORMATS.get(self.format).read(self._shard(file, hint), start, stop):
            rows += table.num_rows
            yield table
        if rows != stop - start:
            raise DataError(f"{file.location} is damaged: it ends at row {start + rows}, before row {stop}")

    def _shard(self, file: InputFile, hint: dict[str, Any] | None = None) -> Shard:
        schema = schemas.from_text(self.arrow_schema) if self.arrow_schema else None
        return Shard(file.location, self.rows, self.details | (hint or {}), schema, self.allow_pickle)


def dataset_files(path: Location, input: ReadOptions, skip: Sequence[Location] = ()) -> list[InputFile] | None:
    """The shards of the dataset at `path`, in order; None if it holds raw files.

    `path` may be one shard, which gives no file if it is of another split or is another's sidecar.
    Sub-folders in `skip` are passed over.
    """
    if input.format is not None and input.format not in FORMATS.names():
        return None
    if path.name.endswith(".idx") and find_dataset(path.with_name(sidecar_name(path.name, "")), input.format):
        return []
    dataset = find_dataset(path, input.format, skip)
    if dataset is None:
        return None
    if input.split and input.split not in dataset.splits and path.is_file():
        return []
    with explained(f"input {path}, a dataset in the format {dataset.format.name}"):
        options = DatasetOptions.model_validate(input.format_options)
    return [_input_file(dataset, shard, input, options) for shard in dataset.shards(input.split)]


def _input_file(dataset: Dataset, shard: Shard, input: ReadOptions, options: DatasetOptions) -> InputFile:
    source = DatasetShard(
        **input.shared_options,
        format=dataset.format.name,
        rows=shard.rows,
        details=dict(shard.details),
        arrow_schema=None if shard.schema is None else schemas.to_text(shard.schema),
        checksums=tuple(entry.sha256 for entry in shard.files),
        tokenizers=tuple(dataset.manifest.tokenizers or ()) if dataset.manifest else (),
        allow_pickle=options.allow_pickle,
    )
    stat = _stat(shard.location, dataset)
    sidecars = _sidecars(shard.location, dataset.format.sidecars)
    companions = {sidecar.url: _stat(sidecar, dataset) for sidecar in sidecars}
    return InputFile(_name(shard, dataset), shard.location, stat, source, companions)


def _name(shard: Shard, dataset: Dataset) -> str:
    """The shard's path in the dataset. A version's id is left out, or a rebuild would change every record's id."""
    if not dataset.folder.contains(shard.location):
        return shard.location.name
    name = shard.location.url.removeprefix(dataset.folder.url).lstrip("/")
    if shard.files:
        inner = shard.files[0].file
        above = name.removesuffix(inner).split("/")[:-1]
        name = "/".join([*(above[:-2] if above[-2:-1] == ["versions"] else above), inner])
    return name


def _sidecars(shard: Location, suffixes: Sequence[str]) -> list[Location]:
    return [shard.with_name(sidecar_name(shard.name, suffix)) for suffix in suffixes]


def _stat(file: Location, dataset: Dataset) -> Stat:
    if (stat := file.stat()) is None:
        raise DataError(f"{file} is missing from the {dataset.format.name} dataset in {dataset.folder}")
    return stat


def _checked_digest(file: Location, sha256: str | None) -> str:
    if sha256 is None:
        return digests.of_stream(file.blocks())
    if digests.sha256(file.blocks()) != sha256:
        raise DataError(f"{file} is damaged: its checksum is not the one in its manifest")
    return sha256
