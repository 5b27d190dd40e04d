"""How Arrow holds the values it has no type for: arrays of any shape, tuples and bare records.

Each is a plain struct known by its field names, so every Arrow kernel and Parquet carry it as it is:

    a float32 numpy array    struct<numpy.float32: list<float>, shape: list<int64>>
    a bfloat16 torch tensor  struct<torch.bfloat16: list<uint16>, shape: list<int64>>
    a pair                   struct<tuple.0: ..., tuple.1: ...>
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records.offsets import Numbers, offsets_of

BARE = "_value"
"""The only field of a record that is not a mapping, such as a bare tensor."""

FEATURE = b"shardwright.feature"
"""Field metadata: the field's Hugging Face feature, as JSON."""

TOKENS, LABELS, ATTENTION = "input_ids", "labels", "attention_mask"
IGNORED_LABEL = -100
"""The label that PyTorch's cross-entropy passes over."""

MEDIA_KINDS = {kind: f"shardwright.{kind}" for kind in ("image", "pil", "audio", "video")}
"""The name of the member that marks each kind of struct in `media`."""

MAX_DEPTH = 48
"""Arrow's files nest 64 levels at most, and arrays and formats add a few of their own."""

TypeTest = Callable[[pa.DataType], Any]

# Arrow has no such numbers, so their bits are stored as another type.
_STORED_AS = {"bfloat16": "uint16", "complex64": "float32", "complex128": "float64"}
_NATIVE = {"bool", "float16", "float32", "float64"} | {f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)}


class ArrayKind(NamedTuple):
    library: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.library}.{self.dtype}"

    @property
    def supported(self) -> bool:
        return self.dtype in _NATIVE or self.dtype in _STORED_AS

    @property
    def is_native(self) -> bool:
        """Whether Arrow has these numbers, so that more than their bits is stored."""
        return self.dtype in _NATIVE

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(_STORED_AS.get(self.dtype, self.dtype))

    @property
    def arrow_type(self) -> pa.DataType:
        values = pa.list_(pa.from_numpy_dtype(self.stored_dtype))
        return pa.struct([(str(self), values), ("shape", pa.list_(pa.int64()))])


def array_kind(arrow_type: pa.DataType) -> ArrayKind | None:
    """What kind of array this type holds, if any."""
    if pa.types.is_struct(arrow_type) and arrow_type.num_fields == 2 and arrow_type[1].name == "shape":
        kind = ArrayKind(*arrow_type[0].name.partition(".")[::2])
        if kind.library in ("numpy", "torch") and kind.supported and all(is_list(each.type) for each in arrow_type):
            return kind
    return None


def kind_of_value(value: Any) -> ArrayKind | None:
    if isinstance(value, np.ndarray):
        return ArrayKind("numpy", value.dtype.name)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return ArrayKind("torch", str(value.dtype).removeprefix("torch."))
    return None


def media_kind(arrow_type: pa.DataType) -> str | None:
    """What kind of media this type holds, if any."""
    marked = pa.types.is_struct(arrow_type) and arrow_type.num_fields == 3
    return arrow_type[2].name.partition(".")[2] if marked and arrow_type[2].name in MEDIA_KINDS.values() else None


def tuple_names(length: int) -> list[str]:
    return [f"tuple.{place}" for place in range(length)]


def is_tuple(arrow_type: pa.DataType) -> bool:
    if not pa.types.is_struct(arrow_type) or arrow_type.num_fields == 0:
        return False
    return arrow_type[0].name == "tuple.0" and arrow_type.names == tuple_names(arrow_type.num_fields)


def is_object(arrow_type: pa.DataType) -> bool:
    """A struct that stands for no array, tuple or media."""
    return pa.types.is_struct(arrow_type) and not (
        array_kind(arrow_type) or is_tuple(arrow_type) or media_kind(arrow_type)
    )


def is_number(arrow_type: pa.DataType) -> bool:
    """An integer or a float, and not a boolean or a decimal."""
    return pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not (
        pa.types.is_map(arrow_type)
    )


def is_list_view(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListViewType | pa.LargeListViewType)


def holds(arrow_type: pa.DataType, wanted: TypeTest) -> bool:
    """Whether the type is a wanted one, or has one in its lists and structs."""
    if wanted(arrow_type):
        return True
    if is_list(arrow_type):
        return holds(arrow_type.value_type, wanted)
    return pa.types.is_struct(arrow_type) and any(holds(child.type, wanted) for child in arrow_type)


def has_part(arrow_type: pa.DataType, wanted: TypeTest) -> bool:
    """`holds`, looking also into maps and Arrow's other nested types."""
    parts = (arrow_type.field(at).type for at in range(arrow_type.num_fields))
    return wanted(arrow_type) or any(has_part(part, wanted) for part in parts)


def within(column: pa.Array, wanted: TypeTest) -> Iterator[pa.Array]:
    """The outermost columns of a wanted type in a column's lists and structs."""
    if wanted(column.type):
        yield column
    elif holds(column.type, wanted):
        for child in [column.flatten()] if is_list(column.type) else column.flatten():
            yield from within(child, wanted)


def retyped(arrow_type: pa.DataType, wanted: TypeTest, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The type with `change` applied to the outermost wanted types in it."""
    if wanted(arrow_type):
        return change(arrow_type)
    if not holds(arrow_type, wanted):
        return arrow_type
    if is_list(arrow_type):
        items = retyped(arrow_type.value_type, wanted, change)
        return pa.large_list(items) if pa.types.is_large_list(arrow_type) else pa.list_(items)
    return pa.struct([(child.name, retyped(child.type, wanted, change)) for child in arrow_type])


def rebuilt(
    column: pa.Array,
    arrow_type: pa.DataType,
    path: str,
    wanted: TypeTest,
    convert: Callable[[pa.Array, pa.DataType, str], pa.Array],
) -> pa.Array:
    """The column with `convert` applied wherever `arrow_type` has a wanted type."""
    if wanted(arrow_type):
        return convert(column, arrow_type, path)
    if not holds(arrow_type, wanted):
        return column
    missing = nulls_of(column)
    if is_list(arrow_type):
        children, lengths = list_parts(column)
        children = rebuilt(children, arrow_type.value_type, f"{path}[]", wanted, convert)
        return list_array(children, lengths, missing if missing.any() else None)
    members = [
        rebuilt(child, field.type, f"{path}.{field.name}", wanted, convert)
        for child, field in zip(column.flatten(), arrow_type, strict=True)
    ]
    return struct_array(members, arrow_type.names, missing)


def cast(column: Any, target: pa.DataType) -> Any:
    """`column.cast(target)`, made part by part where Arrow's own would fail or give a broken column."""
    if _arrow_can_cast(column.type, target):
        return column.cast(target)
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([cast(chunk, target) for chunk in column.chunks], target)
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), target)
    column = pa.concat_arrays([column])  # a copy, so that its offset into its buffers is 0
    if pa.types.is_run_end_encoded(column.type):
        runs = np.searchsorted(to_numpy(column.run_ends), np.arange(len(column)), "right")
        return cast(column.values, target).take(from_numpy(runs))
    if pa.types.is_map(target):
        pairs = cast(column.values, target.field(0).type)
        return pa.Array.from_buffers(target, len(column), column.buffers()[:2], children=[pairs])
    if pa.types.is_struct(target):
        children = [cast(column.field(place), child.type) for place, child in enumerate(target)]
        return pa.Array.from_buffers(target, len(column), column.buffers()[:1], children=children)
    (items, lengths), validity = list_parts(column), column.buffers()[0]
    if pa.types.is_fixed_size_list(target):  # which has items under its nulls too
        rows = np.flatnonzero(np.repeat(~nulls_of(column), target.list_size)).tolist()
        items, buffers = spread(items, rows, len(column) * target.list_size), [validity]
    else:
        ends = offsets_of(lengths).astype(np.int64 if pa.types.is_large_list(target) else np.int32)
        buffers = [validity, pa.py_buffer(ends)]
    return pa.Array.from_buffers(target, len(column), buffers, children=[cast(items, target.value_type)])


def _arrow_can_cast(given: pa.DataType, target: pa.DataType) -> bool:
    if pa.types.is_null(target) or pa.types.is_union(target):
        return True
    # Arrow decodes no runs, takes a list view's offsets for a list's, and gives nulls within a list the list's length.
    is_encoded = has_part(given, lambda part: is_list_view(part) or pa.types.is_run_end_encoded(part))
    return not (is_encoded or (has_part(target, pa.types.is_null) and has_part(given, pa.types.is_null)))


def entries(maps: pa.Array) -> pa.Array:
    """Maps as lists of keys with values, without a copy. Most of Arrow's functions take only those."""
    return pa.Array.from_buffers(
        pa.list_(maps.type.field(0)), len(maps), maps.buffers()[:2], offset=maps.offset, children=[maps.values]
    )


def cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays(list(map(cast, table.columns, schema.types)), schema=schema) if schema.names else table


def from_numpy(values: npt.NDArray[Any]) -> pa.Array:
    """Wrap a flat array without a copy. `pa.array` would import pandas, which takes longer than a small build."""
    if values.dtype == np.bool_:
        return pa.Array.from_buffers(pa.bool_(), len(values), [None, _bitmap(values)])
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, data])


def narrowed(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Numbers from 0 up, in the smallest type that holds them."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def from_bytes(pieces: Sequence[bytes], *, text: bool) -> pa.Array:
    """Bytes as a column, or UTF-8 as a column of strings."""
    offsets = offsets_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))
    if offsets[-1] < 2**31:
        arrow_type, ends = pa.string() if text else pa.binary(), pa.py_buffer(offsets.astype(np.int32))
    else:
        arrow_type, ends = pa.large_string() if text else pa.large_binary(), pa.py_buffer(offsets)
    return pa.Array.from_buffers(arrow_type, len(pieces), [None, ends, pa.py_buffer(b"".join(pieces))])


def from_texts(texts: Iterable[str]) -> pa.Array:
    return from_bytes(list(map(str.encode, texts)), text=True)


def spread(values: pa.Array, rows: Sequence[int] | npt.NDArray[Any], length: int) -> pa.Array:
    """A column that holds `values` in these rows, and null in the others."""
    places = np.full(length, -1, np.int64)
    places[rows] = np.arange(len(rows))
    return values.take(pa.Array.from_buffers(pa.int64(), length, [_bitmap(places >= 0), pa.py_buffer(places)]))


def to_numpy(values: pa.Array) -> npt.NDArray[Any]:
    """A read-only view of numbers that hold no null, again without importing pandas."""
    if pa.types.is_boolean(values.type):
        return to_numpy(values.cast(pa.uint8())).view(np.bool_)
    letter = "f" if pa.types.is_floating(values.type) else "i" if pa.types.is_signed_integer(values.type) else "u"
    dtype = np.dtype(f"{letter}{values.type.byte_width}")
    if len(values) == 0:
        return np.empty(0, dtype)
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)


def nulls_of(values: pa.Array) -> npt.NDArray[np.bool_]:
    return to_numpy(values.is_null()) if values.null_count else np.zeros(len(values), np.bool_)


def list_array(values: pa.Array, lengths: npt.ArrayLike, missing: Any = None) -> pa.Array:
    """Lists of the given lengths cut from `values`; null where the mask `missing` says."""
    offsets = offsets_of(lengths)
    validity = None if missing is None else _bitmap(~np.asarray(missing))
    if offsets[-1] < 2**31:
        arrow_type, ends = pa.list_(values.type), pa.py_buffer(offsets.astype(np.int32))
    else:
        arrow_type, ends = pa.large_list(values.type), pa.py_buffer(offsets)
    return pa.Array.from_buffers(arrow_type, len(offsets) - 1, [validity, ends], children=[values])


def list_parts(lists: pa.Array) -> tuple[pa.Array, Numbers]:
    """The reverse of `list_array`: all values, and each list's length (0 for a null)."""
    lengths = to_numpy(lists.value_lengths()).astype(np.int64)
    if lists.null_count:
        lengths[nulls_of(lists)] = 0
    return lists.flatten(), lengths


def single(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as one array, copied only if it is in several."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """Tables of one schema as one. `pa.concat_tables` would lose the rows of tables that have no columns."""
    return pa.Table.from_batches([batch for table in tables for batch in table.to_batches()], tables[0].schema)


def struct_array(children: Sequence[pa.Array], names: Sequence[str], missing: Any) -> pa.Array:
    arrow_type = pa.struct([(name, child.type) for name, child in zip(names, children, strict=True)])
    validity = _bitmap(~np.asarray(missing, np.bool_)) if np.any(missing) else None
    return pa.Array.from_buffers(arrow_type, len(missing), [validity], children=list(children))


def _bitmap(flags: npt.NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
