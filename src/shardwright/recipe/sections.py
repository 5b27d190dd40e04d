"""The sections of a recipe that say how records are arranged, written and computed."""

import concurrent.futures
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationError, field_validator, model_validator

from shardwright.core.options import Names, Options, PathText, Quantity


def _given(options: Options, *names: str) -> list[str]:
    return [name for name in names if getattr(options, name) is not None]


class Dedup(Options):
    field: str = Field(description="Records with the same value here are duplicates; the first is kept.")
    near: bool | float = Field(
        False, description="Similar texts are duplicates too: `true` for FineWeb's MinHash, or a Jaccard threshold."
    )

    @field_validator("near", mode="wrap")
    @classmethod
    def _threshold(cls, given: Any, validate: Any) -> bool | float:
        with suppress(ValidationError):
            if isinstance(near := validate(given), bool) or 0.3 <= near <= 1:
                return near
        raise ValueError("expected `true`, or a Jaccard threshold from 0.3 to 1")


class Exclude(Options):
    field: str = Field(description="The field to look up in the list, as the record is read.")
    values: PathText = Field(description="A text file with one value on each line.")

    @field_validator("values", mode="before")
    @classmethod
    def _is_a_file(cls, given: Any) -> Any:
        if isinstance(given, list | tuple | set):
            raise ValueError("expected a file's path, not a list: put the values in a text file, one on each line")
        return given


class Mix(Options):
    by: Literal["rows", "tokens"] = Field("rows", description="What the inputs' weights are shares of.")
    total: Quantity | None = Field(None, description="How many rows or tokens to take.")
    exhausted: Literal["stop", "repeat"] = Field("stop", description="What to do when an input runs out.")
    splits: Names | None = Field(None, min_length=1, description="The splits to mix. Default: all.")

    def covers(self, split: str) -> bool:
        return self.splits is None or split in self.splits


class Pack(Options):
    length: Quantity = Field(description="Tokens in each packed row.")
    strategy: Literal["concat", "best_fit"] = Field("concat", description="How documents are put in rows.")
    overlong: Literal["fail", "drop", "truncate", "split"] | None = Field(
        None, description="For documents longer than a row. Default: split with concat, fail with best_fit."
    )
    pad_id: int | None = Field(None, ge=0, description="Fills short rows. Without it they stay short.")
    seq_lengths: Literal["without_padding", "with_padding", "omit"] | None = Field(
        None, description="Whether that field counts the padding, as TRL needs, or is left out. Default: without."
    )


class Split(Options):
    """One of `fraction`, `rows`, `chunks` and `inputs`; none of them is `rest`."""

    fraction: float | None = Field(None, gt=0, le=1, description="A share of the records, picked by hash.")
    rows: Quantity | None = Field(None, description="This many rows from the front of the final order.")
    chunks: Quantity | None = Field(None, description="This many chunks from the front of the final order.")
    inputs: Names | None = Field(None, min_length=1, description="All the records of the inputs with these names.")
    by: str | None = Field(None, description="The field that a fraction hashes, instead of the record's id.")

    @model_validator(mode="before")
    @classmethod
    def _rest(cls, given: Any) -> Any:
        if isinstance(given, str) and given != "rest":
            raise ValueError("a split is `rest`, {fraction: f}, {rows: n}, {chunks: n} or {inputs: names}")
        return {} if given == "rest" else given

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if len(_given(self, "fraction", "rows", "chunks", "inputs")) > 1:
            raise ValueError("give only one of fraction, rows, chunks and inputs")
        if self.by is not None and self.fraction is None:
            raise ValueError("`by` goes with `fraction`")
        return self

    @property
    def counted(self) -> bool:
        return bool(self.rows or self.chunks)

    @property
    def is_rest(self) -> bool:
        return not (self.counted or self.fraction or self.inputs)


class Chunk(Options):
    rows: Quantity | None = Field(None, description="Exactly this many rows in each chunk.")
    tokens: Quantity | None = Field(None, description="Exact in npy and llmc, a ceiling in other formats.")
    bytes: Quantity | None = Field(None, description="A ceiling on the records' uncompressed size.")
    count: Quantity | None = Field(None, description="This many chunks in each split, as even as possible.")
    _doubts: tuple[str, ...] = PrivateAttr(())

    @model_validator(mode="wrap")
    @classmethod
    def _note_counts_in_bytes(cls, given: Any, validate: Any) -> Self:
        chunk = validate(given)
        for key, size in given.items() if isinstance(given, Mapping) else ():
            if key != "bytes" and isinstance(size, str) and size.strip().lower().endswith("b"):
                chunk._doubts = (f"`chunk.{key}` is a number, not a size: for chunks of {size}, write `bytes: {size}`",)
        return chunk

    @property
    def doubts(self) -> tuple[str, ...]:
        return self._doubts

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if len(_given(self, "rows", "tokens", "bytes", "count")) != 1:
            raise ValueError("give exactly one of rows, tokens, bytes and count")
        return self


class Output(Options):
    path: PathText = Field(description="A folder or URL.")
    format: str = Field("parquet", description="The format of the chunks.")
    mode: Literal["versions", "replace", "append"] = Field("versions", description="How a rebuild is published.")
    filename: str | None = Field(None, description="A template with {index}, {split} and {digest}.")
    start_index: int = Field(0, ge=0, description="The number of the first chunk.")
    compression: str | None = Field(None, description="One of the format's own codecs.")
    dtype: str | None = Field(None, description="The integer type of tokens.")
    key: str | None = Field(None, description="WebDataset: the field that holds each sample's key.")
    key_template: str | None = Field(None, description="WebDataset: keys made from {split}, {shard} and {row}.")
    members: dict[str, Any] | None = Field(None, description="WebDataset: member names and their fields.")
    arrays: Literal["structs", "lists"] | None = Field(
        None, description="Parquet: `lists` stores vectors and other arrays as plain lists. Default: `structs`."
    )
    overwrite: bool = Field(False, description="Mode `replace` may delete a dataset that `save_to_disk` wrote there.")
    origins: bool = Field(False, description="Publish where each row came from, beside the shards.")

    @model_validator(mode="after")
    def _overwrites_by_replacing(self) -> Self:
        if self.overwrite and self.mode != "replace":
            raise ValueError("`overwrite` goes with `mode: replace`")
        return self


class Run(Options):
    """Nothing here can change a byte of the output."""

    workers: int | None = Field(None, gt=0, description="Worker processes. Default: one for each core.")
    executor: Any = Field("local", description="local, dask or ray; in Python also any Executor.")
    address: str | None = Field(None, description="The Dask scheduler or the Ray cluster.")
    memory: Quantity | None = Field(
        None, description="The budget that the plan and a shuffle keep to, over all workers."
    )
    retries: int = Field(2, ge=0, description="How often a task is tried again after its worker died.")
    timeout: float | None = Field(None, gt=0, description="Seconds after which a task counts as hung.")
    work: PathText | None = Field(None, description="The cache's folder or URL.")
    keep_pieces: bool = Field(True, description="With `false`, staged records are freed once they are in chunks.")
    schedule: str | None = Field(None, description="A cron schedule for Dagster.")

    @model_validator(mode="after")
    def _known_executor(self) -> Self:
        named = self.executor in ("local", "dask", "ray")
        if not named and not isinstance(self.executor, concurrent.futures.Executor):
            raise ValueError("`executor` is local, dask, ray or a concurrent.futures.Executor")
        if self.address and self.executor not in ("dask", "ray"):
            raise ValueError("`address` goes with `executor: dask` or `executor: ray`")
        return self
