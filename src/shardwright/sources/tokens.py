"""Token files without a header, as `ndarray.tofile` and `numpy.memmap` write them for nanoGPT and OLMo."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from posixpath import basename, dirname
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardwright.core import digests
from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.options import explained
from shardwright.core.records import arrays
from shardwright.core.storage import Location, Stat, names
from shardwright.formats import FORMATS
from shardwright.formats.shared import doubting, naming
from shardwright.formats.shared.tokens import TokenFormat
from shardwright.sources.base import Block, InputFile, Part, Scan, Source, Unsettled
from shardwright.sources.options import ReadOptions

ROW_TOKENS = 1 << 20
"""Such a file has no rows of its own, and may be far too large for one."""

_LARGEST_ID = 1 << 21
"""Far above any vocabulary. Two 16-bit ids, read as one of 32 bits, nearly always pass it."""


class HeaderlessTokens(Source):
    """No suffix tells this format, so it is not in the registry: an input's `dtype` chooses it."""

    name = "tokens"

    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = Field(
        description="The type of the ids in token files that have no header, little-endian."
    )

    def scan(self, file: InputFile) -> Scan:
        if _has_header(file.location):
            raise DataError(f"{file.name} has a header, which `dtype` would read as tokens: leave `dtype` out for it")
        width = np.dtype(self.dtype).itemsize
        count, left = divmod(file.stat.size, width)
        if left:
            raise DataError(
                f"{file.name} is cut off, or not {self.dtype}: it ends within an id, at byte {file.stat.size:,}"
            )
        digest = digests.of_stream(file.location.blocks())
        spans = [(start, min(start + ROW_TOKENS, count)) for start in range(0, count, ROW_TOKENS)]
        parts = [
            Part(digests.of_json(digest, start), (stop - start) * width, 1, [start, stop]) for start, stop in spans
        ]
        likely = _likely_dtype(file.location, file.stat)
        is_doubtful = count and width > 1 and np.dtype(likely).itemsize != width
        warnings = [f"it is read as {self.dtype}, and looks like `dtype: {likely}`"] if is_doubtful else []
        return Scan(digest, parts or [Part(digest, 0, 0)], warnings=warnings)

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        if part.rows:
            stored = np.dtype(self.dtype).newbyteorder("<")
            start, stop = (place * stored.itemsize for place in part.where)
            tokens = np.frombuffer(file.location.read(start, stop), stored).astype(self.dtype, copy=False)
            yield pa.Table.from_arrays([arrays.list_array(arrays.from_numpy(tokens), [len(tokens)])], [arrays.TOKENS])


def token_files(root: Location, listing: Mapping[str, Stat], input: ReadOptions) -> list[InputFile]:
    """The files of an input with a `dtype`. Their names tell their splits, as those of other token files do."""
    with explained():
        source = HeaderlessTokens.model_validate(input.format_options | input.shared_options)
    shards = _shards(list(listing))
    for folder, own in _by_folder(shards).items():
        doubting.warn(root / folder if folder else root, doubting.about_token_files(own))
    splits = naming.by_split((basename(name), InputFile(name, root / name, listing[name], source)) for name in shards)
    if input.split is None and len(splits) > 1:
        first = "train" if "train" in splits else min(splits)
        raise Unsettled(f"{root} has the splits {', '.join(splits)}: pick one with `split`", {"split": first})
    if input.split is not None and input.split not in splits:
        raise RecipeError(f"{root} has no split {input.split!r}: {suggest(input.split, splits)}")
    return splits[input.split or next(iter(splits))]


def refuse_headerless(root: Location, listing: Mapping[str, Stat], others: Sequence[str]) -> None:
    """Raises if token files without a header are all the data there is. `others` would be read instead."""
    shards = [name for name in _shards(list(listing)) if listing[name].size]
    # Beside each, OLMo keeps a table of where its documents start.
    sidecars = {f"{names.stem(name)}.csv.gz" for name in shards}
    is_all = all(name in sidecars or names.is_documentation(name) for name in others)
    if shards and is_all and not _has_header(root / shards[0]):
        dtype = _likely_dtype(root / shards[0], listing[shards[0]])
        raise Unsettled(
            f"{shards[0]} has no header that says what it holds: if it is bare token ids, set their type, "
            f"which looks like `dtype: {dtype}`",
            {"dtype": dtype},
        )


def _shards(listed: list[str]) -> list[str]:
    return naming.in_natural_order(
        name for suffix in names.TOKEN_SUFFIXES for name in naming.token_files(listed, suffix)
    )


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(dirname(path), []).append(basename(path))
    return folders


def _has_header(file: Location) -> bool:
    is_array = file.read(0, len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX  # of any shape or type
    formats = map(FORMATS.get, FORMATS.names())
    return is_array or any(issubclass(each, TokenFormat) and each.recognises(file) for each in formats)


def _likely_dtype(file: Location, stat: Stat) -> str:
    """The widest type in which the first ids are small enough to be ids."""
    head = file.read(0, 1 << 16)
    for dtype, width in (("int64", 8), ("uint32", 4)):
        if stat.size % width == 0 and np.frombuffer(head, f"<u{width}").max(initial=0) < _LARGEST_ID:
            return dtype
    return "uint16"
