"""What the formats of bare tokens share: the tokens' width, and one run of them after a header."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.errors import BuildError, DataError, RecipeError
from shardwright.core.records import arrays, schemas
from shardwright.core.records.arrays import TOKENS
from shardwright.core.storage import Location
from shardwright.core.storage.locks import Descriptor
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard
from shardwright.formats.shared import naming
from shardwright.formats.shared.fields import item_type
from shardwright.formats.shared.shards import naming_damage, read_range, size_of

if TYPE_CHECKING:
    from shardwright.recipe.sections import Output


class TokenSpan(NamedTuple):
    """Where a shard's tokens lie in its file."""

    byte_offset: int
    count: int  # type: ignore[assignment]
    dtype: np.dtype[Any]


class DocumentIndex(Protocol):
    def starts(self, start: int, stop: int) -> Sequence[int]:
        """Where documents begin in this range of a shard's tokens, at a cost that hardly grows with the shard."""


class TokenFormat(Format):
    options = ("dtype",)
    tokens_only = True

    suffix: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]]
    wide: ClassVar[str] = "uint32"
    """For ids that uint16 may not hold."""

    def __init__(self, output: "Output", largest_token: int | None = None) -> None:
        super().__init__(output, largest_token)
        self.dtype = self.choice("dtype", self.dtypes)
        if largest_token is not None:
            fitting = "uint16" if largest_token < 2**16 else self.wide
            self.dtype = self.dtype or fitting
            if largest_token > np.iinfo(self.dtype).max:
                raise RecipeError(
                    f"output.dtype: the tokenizer's largest id, {largest_token}, does not fit in "
                    f"{self.dtype}: use {fitting}, or leave `dtype` out"
                )

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        if TOKENS not in schema.names:
            raise DataError(
                f"the format {self.name} stores the field {TOKENS!r}, and the records have only "
                f"{', '.join(map(repr, schema.names)) or 'no fields'}: add a `tokenize` or `rename` step"
            )
        given = schema.field(TOKENS).type
        ids = item_type(given)
        if ids is None or not (pa.types.is_integer(ids) or pa.types.is_null(ids)):
            raise DataError(f"field {TOKENS!r} is {schemas.describe(given)}, and {self.name} stores lists of integers")
        return pa.schema([(TOKENS, pa.list_(pa.type_for_alias(self.dtype or self._dtype_for(ids))))])

    def _dtype_for(self, ids: pa.DataType) -> str:
        if pa.types.is_null(ids) or ids.bit_width <= 16:
            return "uint16"
        return str(ids) if ids.bit_width == 32 and str(ids) in self.dtypes else self.wide

    @classmethod
    @abstractmethod
    def recognises(cls, file: Location) -> bool:
        """Whether the file begins as a shard of this format does. It may still be cut off."""

    @classmethod
    @abstractmethod
    def _declared_span(cls, file: Location) -> TokenSpan:
        """What the header says. Raises `ValueError` if it is not this format's."""

    @classmethod
    def token_span(cls, shard: Shard) -> TokenSpan:
        """Read from headers alone. Raises `DataError` unless the file has exactly that size."""
        size = size_of(shard.location)
        with naming_damage(shard.location, cls.name):
            span = cls._declared_span(shard.location)
        if size != (expected := span.byte_offset + span.count * span.dtype.itemsize):
            fault = "cut off" if size < expected else "damaged"
            raise DataError(
                f"{shard.location} is {fault}: it has {size} bytes, and its {span.count} tokens need {expected}"
            )
        return span

    @classmethod
    def document_index(cls, shard: Shard, descriptor: Descriptor) -> DocumentIndex:
        """For a format that is no `token_stream`. The shard is local, and `descriptor` is its open sidecar."""
        raise RecipeError(f"the format {cls.name} has no index of its documents")

    @classmethod
    def _read_tokens(cls, shard: Shard, span: TokenSpan, start: int, stop: int) -> pa.Array:
        first, last = (span.byte_offset + place * span.dtype.itemsize for place in (start, stop))
        tokens = np.frombuffer(read_range(shard.location, first, last), span.dtype)
        return arrays.from_numpy(tokens.astype(span.dtype.newbyteorder("="), copy=False))


class TokenStream(TokenFormat):
    """A header, then the tokens of all documents run together."""

    layout = "flat"
    token_stream = True

    @property
    def filename(self) -> str:
        return "shard_{split}_{index:06d}" + self.suffix

    @abstractmethod
    def _header(self, count: int, dtype: np.dtype[Any]) -> bytes: ...

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        assert chunk.tokens is not None
        sink.write(self._header(chunk.tokens, stored_dtype(schema)))
        write_tokens(sink, tables, chunk)
        return Encoded()

    @classmethod
    def find(cls, folder: Location, names: Sequence[str]) -> list[Shard] | None:
        files = naming.token_files(names, cls.suffix)
        # More than one is tried, so that a damaged first shard is reported and not overlooked.
        if not any(cls.recognises(folder / name) for name in files[:3]):
            return None
        return [Shard(folder / name, rows=1) for name in files]

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        span = cls.token_span(shard)
        if start == 0 and stop != 0:
            tokens = cls._read_tokens(shard, span, 0, span.count)
            yield pa.Table.from_arrays([arrays.list_array(tokens, [span.count])], [TOKENS])


def stored_dtype(schema: pa.Schema) -> np.dtype[Any]:
    return np.dtype(str(schema.field(TOKENS).type.value_type))


def write_tokens(sink: Sink, tables: Iterator[pa.Table], chunk: ChunkSpec) -> npt.NDArray[np.int64]:
    """Write the tokens straight from Arrow's buffers, and return each document's length."""
    lengths = [np.empty(0, np.int64)]
    for table in tables:
        documents = arrays.single(table[TOKENS])
        tokens, counts = arrays.list_parts(documents)
        if documents.null_count or tokens.null_count:
            raise DataError(f"field {TOKENS!r} holds a null, which a token file cannot: filter such records out")
        sink.write(arrays.to_numpy(tokens).view(np.uint8).data)
        lengths.append(counts)
    joined = np.concatenate(lengths)
    if joined.sum() != chunk.tokens:
        raise BuildError(f"chunk {chunk.index} was planned with {chunk.tokens} tokens, and got {joined.sum()}")
    return joined
