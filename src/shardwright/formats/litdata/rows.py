"""A LitData row: one uint32 size for each leaf of the record's tree, then the leaves."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.frozen import frozen
from shardwright.core.records import arrays, values, varying
from shardwright.core.records.arrays import BARE, ArrayKind
from shardwright.formats.litdata import json_leaf, media_leaves
from shardwright.formats.shared import blobs, cells, plain
from shardwright.formats.shared.cells import Cells, Spans
from shardwright.formats.shared.ndarrays import Flat

# A dtype's code is its place in its library's list. Of two names for one torch type, litdata writes the later.
DTYPES = {
    "numpy": (
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128", "bool"),
    ),
    "torch": (
        *("float32", "float32", "float64", "float64", "complex64", "complex64", "complex128", "complex128"),
        *("float16", "float16", "bfloat16", "uint8", "int8", "int16", "int16", "int32", "int32"),
        *("int64", "int64", "bool", "uint16"),
    ),
}
_CODES = {ArrayKind(library, dtype): code for library in DTYPES for code, dtype in enumerate(DTYPES[library])}
_ARRAY_LEAVES = {"numpy": "numpy", "torch": "tensor"}
_LIBRARIES = {leaf: library for library, leaf in _ARRAY_LEAVES.items()}
_HEADER_WORDS = {"numpy": "<u4", "torch": ">u4"}
_NUMBERS = {"int": "<i8", "float": "<f8", "bool": "?"}
_FILES = {"bytes", "file", "jpeg", "image", "video", "audio", "tifffile", "nifti", "mesh", "pdf"}

_DICT, _TUPLE, _LIST = "builtins.dict", "builtins.tuple", "builtins.list"
_MAPPINGS = (_DICT, "collections.OrderedDict")


@frozen
class Tree:
    """A container with its children, or a leaf with the name of its serializer."""

    kind: str
    children: "tuple[Tree, ...] | None" = None
    names: Sequence[str] = ()
    own_type: pa.DataType | None = None
    """What a leaf of our own holds, if that is JSON or media."""

    @classmethod
    def of_schema(cls, schema: pa.Schema) -> "Tree":
        """Raises `DataError` for a field that no leaf holds."""
        if schema.names == [BARE]:
            return cls._of_type(schema[0].type, BARE)
        return cls(_DICT, tuple(cls._of_type(field.type, field.name) for field in schema), schema.names)

    @classmethod
    def _of_type(cls, arrow_type: pa.DataType, field: str) -> "Tree":
        if (kind := arrays.array_kind(arrow_type)) in _CODES:
            return cls(_ARRAY_LEAVES[kind.library])
        if plain.is_json(arrow_type):
            return cls("json", own_type=arrow_type)
        if serializer := media_leaves.serializer_of(arrow_type):
            return cls(serializer, own_type=arrow_type)
        if plain.is_bytes(arrow_type):
            return cls("file")  # the `bytes` leaf reads back as a view of a mapped file, which cannot be pickled
        if plain.is_record(arrow_type):
            children = tuple(cls._of_type(child.type, f"{field}.{child.name}") for child in arrow_type)
            return cls(_TUPLE if arrays.is_tuple(arrow_type) else _DICT, children, arrow_type.names)
        if pa.types.is_fixed_size_list(arrow_type):
            return cls(_LIST, (cls._of_type(arrow_type.value_type, f"{field}[]"),) * arrow_type.list_size)
        if kind or any(map(arrays.array_kind, plain.types_within(arrow_type))):
            raise plain.refusal("litdata", field, arrow_type, "" if kind else " (a tuple of arrays it can)")
        raise plain.refusal("litdata", field, arrow_type, " in a record with arrays, tuples, media or `any`, or bare")

    @classmethod
    def of_config(cls, data_spec: str, data_format: Sequence[str]) -> "Tree":
        leaves = list(reversed(data_format))

        def node(spec: dict[str, Any]) -> Tree:
            if spec["type"] is None:
                return cls(leaves.pop())
            if spec["type"] not in (*_MAPPINGS, _TUPLE, _LIST):
                raise DataError(f"its records hold a {spec['type']}; only dicts, lists and tuples can be read")
            names = list(map(str, json.loads(spec["context"]))) if spec["type"] in _MAPPINGS else ()
            return cls(spec["type"], tuple(map(node, spec["children_spec"])), names)

        return node(json.loads(data_spec)[1])

    def data_format(self) -> list[str]:
        if self.children is None:
            return [self.kind]
        return [leaf for child in self.children for leaf in child.data_format()]

    def data_spec(self) -> str:
        return json.dumps([1, self._spec()])

    def _spec(self) -> dict[str, Any]:
        if self.children is None:
            return {"type": None, "context": None, "children_spec": []}
        context = json.dumps(list(self.names) if self.kind == _DICT else None)
        return {"type": self.kind, "context": context, "children_spec": [each._spec() for each in self.children]}

    def encode(self, table: pa.Table) -> list[Cells]:
        columns = [arrays.single(column) for column in table.columns]
        if table.column_names == [BARE]:
            leaves = list(self._encode(columns[0], BARE))
        else:
            leaves = list(self._encode_children(columns, table.column_names))
        sizes = np.stack([cells.total_sizes(leaf) for leaf in leaves], axis=1)
        return [cells.of_numbers(sizes, "<u4"), *(part for leaf in leaves for part in leaf)]

    def _encode_children(self, columns: Sequence[pa.Array], names: Sequence[str]) -> Iterator[list[Cells]]:
        for child, column, name in zip(self.children or (), columns, names, strict=True):
            yield from child._encode(column, name)

    def _encode(self, column: pa.Array, field: str) -> Iterator[list[Cells]]:
        if self.kind == "json":
            yield [json_leaf.encode(column, field)]
            return
        plain.refuse_nulls("litdata", field, column)
        if self.kind == "file":
            yield [cells.of_column(column)]
        elif self.own_type is not None:
            yield [media_leaves.encode(column, field)]
        elif self.children is None:
            flat = Flat.of_column(column, field)
            word = _HEADER_WORDS[flat.kind.library]
            head = np.stack([np.full(len(column), _CODES[flat.kind]), flat.ranks], axis=1)
            yield [cells.of_numbers(head, word), flat.shape_cells(word), flat.data_cells()]
        elif self.kind == _LIST:
            items, width = column.flatten(), len(self.children)
            places = [items.take(arrays.from_numpy(np.arange(at, len(items), width))) for at in range(width)]
            yield from self._encode_children(places, [f"{field}[]"] * width)
        else:
            yield from self._encode_children(column.flatten(), [f"{field}.{name}" for name in self.names])

    def decode(self, rows: Spans, allow_pickle: bool) -> pa.Table:
        sizes = [rows.take_sizes() for _ in self.data_format()]
        leaves = iter([rows.take(each) for each in sizes])
        rows.finish()
        field = "" if self.kind in _MAPPINGS else BARE
        column = self._decode(leaves, field, len(rows.starts), allow_pickle)
        return pa.Table.from_arrays([column], [BARE]) if field else pa.Table.from_struct_array(column)

    def _decode(self, leaves: Iterator[Spans], field: str, rows: int, allow_pickle: bool) -> pa.Array:
        if self.kind.partition(":")[0] == "json":
            return json_leaf.decode(next(leaves), field, self.own_type)
        if self.own_type is not None:
            return media_leaves.decode(next(leaves), self.own_type)
        if self.children is None:
            return decode_leaf(self.kind, next(leaves), field, allow_pickle)
        names = self.names if self.kind in _MAPPINGS else arrays.tuple_names(len(self.children))
        columns = [
            child._decode(leaves, f"{field}.{name}" if field else name, rows, allow_pickle)
            for child, name in zip(self.children, names, strict=True)
        ]
        if self.kind == _LIST and not columns:
            return arrays.list_array(pa.nulls(0), np.zeros(rows, np.int64))
        if self.kind == _LIST and len({each.type for each in columns}) == 1:
            by_row = np.arange(rows * len(columns)).reshape(len(columns), rows).T.reshape(-1)
            items = pa.concat_arrays(columns).take(arrays.from_numpy(by_row))
            return pa.FixedSizeListArray.from_arrays(items, len(columns))
        # A list of unlike things becomes a tuple: an Arrow list has one type.
        return arrays.struct_array(columns, names, np.zeros(rows, np.bool_))


def headerless_kind(serializer: str) -> ArrayKind:
    """The arrays that a name such as `no_header_numpy:5` stands for."""
    name, _, code = serializer.partition(":")
    library = _LIBRARIES[name.removeprefix("no_header_")]
    return ArrayKind(library, DTYPES[library][int(code)])


def headerless_serializer(kind: ArrayKind) -> str:
    """The reverse of `headerless_kind`."""
    if kind not in _CODES:
        raise DataError(f"litdata has no {kind} arrays: set output.dtype")
    return f"no_header_{_ARRAY_LEAVES[kind.library]}:{_CODES[kind]}"


def decode_leaf(serializer: str, leaves: Spans, field: str, allow_pickle: bool) -> pa.Array:
    name = serializer.partition(":")[0]
    if name in ("str", "text"):
        return leaves.text()
    if name in _FILES:
        return leaves.binary()
    if name in _NUMBERS:
        return leaves.numbers(_NUMBERS[name])
    if name.startswith("no_header_"):
        return Flat.of_spans(headerless_kind(serializer), leaves).column()
    if name in _LIBRARIES:
        return _decode_arrays(leaves, _LIBRARIES[name], field)
    if name == "pickle":
        return varying.to_array(blobs.unpickled(leaves.values(), field, allow_pickle), field)
    if name in ("pil", "jpeg_array"):
        decode = blobs.pixels if name == "pil" else blobs.blob_list
        return values.to_array([decode(blob) for blob in leaves.values()], field)
    raise DataError(f"field {field!r} was written by litdata's serializer {serializer!r}, which cannot be read")


def _decode_arrays(leaves: Spans, library: str, field: str) -> pa.Array:
    word = _HEADER_WORDS[library]
    dtypes = sorted({DTYPES[library][code] for code in set(leaves.take_numbers(word).tolist())})
    if len(dtypes) > 1:
        raise DataError(f"field {field!r} holds both {dtypes[0]} and {dtypes[1]} arrays")
    extents, ranks = leaves.take(4 * leaves.take_numbers(word).astype(np.int64)).runs(word)
    return Flat.of_spans(ArrayKind(library, dtypes[0]), leaves, extents, ranks).column()
