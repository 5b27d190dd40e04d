"""Nested objects that a struct would change, kept exactly until the plan decides how to store them.

A struct gives each object the keys of all the others, in one order, and makes an integer beside a float a
float. Whether that matters depends on the format and on every other record. So such objects travel as JSON
text, with two notes:

    struct<shardwright.json: string, size: int64, varied: list<struct<a: int64, b: string>>>

`size` is what each would take as a struct. The last member holds only nulls: its name is a `Variety`, and
its type says which struct would hold the objects.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, json_text, measures, schemas, values


class Variety(StrEnum):
    """How the objects of one field differ."""

    UNIFORM = "uniform"
    """At most in the order of their keys, and by integers beside floats."""
    VARIED = "varied"
    """Some lack keys that others have."""
    MIXED = "mixed"
    """No one type holds the values of some key."""
    SPARSE = "sparse"
    """They have too many different keys to give each a column."""


WITHOUT_STRUCT = {Variety.MIXED, Variety.SPARSE}


def to_table(records: Sequence[Any], like: pa.Schema | None = None) -> pa.Table:
    """`values.to_table`, but every nested object of JSON values comes back from it as it was."""
    return values.to_table(records, like, _exact_objects)


def to_array(given: Sequence[Any], field: str, like: pa.DataType | None = None) -> pa.Array:
    """The same for one field."""
    return values.to_array(given, field, like, _exact_objects)


def keys_vary(given: Sequence[Any]) -> bool:
    """Whether one field's values hold objects of JSON values that differ in their keys."""
    return not {Variety.VARIED, Variety.SPARSE}.isdisjoint(varieties(to_array(given, "").type))


def filled_with_nulls(records: Sequence[Any], schema: pa.Schema) -> Iterator[str]:
    """The fields in which `to_table` gave objects keys that they lacked, since they could not be kept as text."""
    for field in schema:
        could_be_text = any(varieties(field.type)) or not arrays.holds(field.type, _is_beyond_json)
        if arrays.holds(field.type, _is_struct) and not could_be_text:
            given = records if field.name == arrays.BARE else [record.get(field.name) for record in records]
            if _difference(given, field.type) == Variety.VARIED:
                yield field.name


def exact(given: Sequence[Any], structs: pa.Array, variety: Variety | None = None) -> pa.Array:
    """A column that was made of these values, with their text in place of its structs if those changed them.

    With a `variety`, they are taken to have changed.
    """
    if not arrays.holds(structs.type, _is_struct):
        return structs
    if arrays.is_list(structs.type):
        items, lengths = arrays.list_parts(structs)
        kept = exact(list(chain.from_iterable(filter(None, given))), items, variety)
        return structs if kept is items else arrays.list_array(kept, lengths, arrays.nulls_of(structs))
    variety = variety or _difference(given, structs.type, all_keys=True)
    if variety is None or _sizes(given) is None:
        return structs
    return _noted(given, measures.value_sizes(structs), variety, structs.type)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """`schemas.conform`, but objects are not changed: they become text, with a note of the wider struct."""
    wide, own = schemas.conform(table, schema), dict(zip(table.column_names, table.columns, strict=True))
    fields, columns = list(wide.schema), wide.columns
    for number, field in enumerate(schema):
        column = own.get(field.name)
        if column is not None and column.type != field.type and arrays.holds(column.type, _is_struct):
            variety = variety_of([column.type, field.type])
            columns[number] = exact(values.to_values(column), arrays.single(columns[number]), variety)
            fields[number] = field.with_type(columns[number].type)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields)) if fields else wide


def as_structs(table: pa.Table) -> pa.Table:
    """The table as `values.to_table` would have made it. Raises `Unstorable` where that does."""
    if not any(variety for field in table.schema for variety in varieties(field.type)):
        return table
    fields, columns = [], []
    for field, column in zip(table.schema, table.columns, strict=True):
        found = set(varieties(field.type))
        if Variety.SPARSE in found:
            raise values.Unstorable(values.too_many_keys(field.name), [0])
        if Variety.MIXED in found:
            column = values.to_array(values.to_values(column), field.name)
        elif found:
            column = schemas.widen(arrays.single(column), struct_type(field.type), field.name)
        fields.append(field.with_type(column.type))
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def varieties(arrow_type: pa.DataType) -> Iterator[Variety]:
    """What the notes in a field's type say."""
    if arrays.is_list(arrow_type):
        yield from varieties(arrow_type.value_type)
    elif _is_noted(arrow_type):
        yield Variety(arrow_type[2].name)


def struct_type(arrow_type: pa.DataType) -> pa.DataType:
    """A field's type with its objects as structs. They are null if no struct holds them."""
    return arrays.retyped(arrow_type, _is_noted, lambda noted: noted[2].type.value_type)


def text_type(arrow_type: pa.DataType) -> pa.DataType:
    """A field's type with its objects as `any`."""
    return arrays.retyped(arrow_type, arrays.is_object, lambda _: json_text.ANY)


def is_any(arrow_type: pa.DataType) -> bool:
    """Whether a field's outermost objects are `any`."""
    return is_any(arrow_type.value_type) if arrays.is_list(arrow_type) else arrow_type == json_text.ANY


def struct_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(field.with_type(struct_type(field.type)) for field in schema)


def varieties_in(found: Iterable[pa.Schema]) -> dict[str, Variety]:
    """`variety_of` for each field that holds objects."""
    types = defaultdict(list)
    for field in chain.from_iterable(found):
        if arrays.holds(field.type, _is_struct):
            types[field.name].append(field.type)
    return {name: variety_of(each) for name, each in types.items()}


def would_change(found: Collection[pa.Schema]) -> bool:
    """Whether one table for the records of all these would change an object."""
    noted = any(variety for field in chain.from_iterable(found) for variety in varieties(field.type))
    return noted or any(variety != Variety.UNIFORM for variety in varieties_in(found).values())


def one_schema(found: Collection[pa.Schema]) -> pa.Schema | None:
    """The schema that holds all of these, with structs for their objects. None if there is no such."""
    if WITHOUT_STRUCT & set(varieties_in(found).values()):
        return None
    if values.spare_keys([schema.names for schema in found]) > values.MAX_SPARE_KEYS:
        return None
    try:
        return schemas.unify((struct_schema(schema), "") for schema in found)
    except DataError:
        return None


def variety_of(types: Iterable[pa.DataType]) -> Variety:
    """How a field's objects differ over a whole build, given the type that it has in each batch."""
    distinct = set(types)
    found = {variety for each in distinct for variety in varieties(each)}
    structs = list(map(struct_type, distinct))
    keys_at: dict[tuple[str, ...], set[frozenset[str]]] = defaultdict(set)
    for each in structs:
        for path, names in _keys(each, ()):
            keys_at[path].add(names)
    if Variety.SPARSE in found or sum(map(values.spare_keys, keys_at.values())) > values.MAX_SPARE_KEYS:
        return Variety.SPARSE
    if Variety.MIXED in found:
        return Variety.MIXED
    try:
        schemas.unify((pa.schema([("", each)]), "") for each in structs)
    except DataError:
        return Variety.MIXED
    varied = Variety.VARIED in found or any(len(each) > 1 for each in keys_at.values())
    return Variety.VARIED if varied else Variety.UNIFORM


def _keys(arrow_type: pa.DataType, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], frozenset[str]]]:
    if arrays.is_list(arrow_type):
        yield from _keys(arrow_type.value_type, path)
    elif _is_struct(arrow_type):
        yield path, frozenset(arrow_type.names)
        for child in arrow_type:
            yield from _keys(child.type, (*path, child.name))


def _is_struct(arrow_type: pa.DataType) -> bool:
    """Whether it stands for objects that are not declared `any`."""
    return arrays.is_object(arrow_type) and arrow_type != json_text.ANY


def _is_beyond_json(arrow_type: pa.DataType) -> bool:
    if pa.types.is_struct(arrow_type):
        return not arrays.is_object(arrow_type)
    kinds = (pa.types.is_temporal, pa.types.is_decimal, pa.types.is_binary, pa.types.is_large_binary)
    return any(is_kind(arrow_type) for is_kind in kinds)


def _is_noted(arrow_type: pa.DataType) -> bool:
    return json_text.is_json_text(arrow_type) and arrow_type.num_fields == 3


def _exact_objects(objects: Sequence[Any], field: str, like: pa.DataType | None) -> pa.Array | None:
    """The objects as text. None if a struct holds them exactly, or if JSON does not."""
    variety = _difference(objects, like)
    if variety is None or (sizes := _sizes(objects)) is None:
        return None
    try:
        struct = _StructFinder().type_of(objects, like)
    except _TooManyKeys:
        variety, struct = Variety.SPARSE, pa.null()
    except values.Unstorable:
        variety, struct = Variety.MIXED, pa.null()
    return _noted(objects, sizes, variety, struct)


def _sizes(objects: Sequence[Any]) -> Any:
    try:
        return np.fromiter(map(json_text.size_of, objects), np.int64, len(objects))
    except ValueError:
        return None


def _noted(objects: Sequence[Any], sizes: Any, variety: Variety, struct: pa.DataType) -> pa.Array:
    text = json_text.encode(objects)
    members = [text.field(0), arrays.from_numpy(sizes), pa.nulls(len(objects), pa.list_(struct))]
    return arrays.struct_array(members, [json_text.TEXT, "size", variety.value], arrays.nulls_of(text))


def _difference(
    given: Sequence[Any], like: pa.DataType | None, all_keys: bool = False, levels: int = arrays.MAX_DEPTH
) -> Variety | None:
    """None if one Arrow type gives all these values back, else `VARIED` if keys differ, else `UNIFORM`.

    With `all_keys`, a key of the type `like` that the objects lack counts as a difference.
    """
    classes = set(map(type, given))
    if type(None) in classes:
        given, classes = [each for each in given if each is not None], classes - {type(None)}
    if not classes or not levels or like == json_text.ANY:
        return None
    if all(issubclass(cls, list) for cls in classes):
        return _difference(list(chain.from_iterable(given)), values.item_type(like), all_keys, levels - 1)
    if not all(issubclass(cls, Mapping) for cls in classes):
        beyond_int64 = classes == {int} and not -(2**63) <= min(given) <= max(given) < 2**63
        return Variety.UNIFORM if len(classes) > 1 or beyond_int64 else None
    orders, members = set(map(tuple, given)), values.member_types(like)
    if len(set(map(frozenset, orders))) > 1 or (all_keys and members.keys() != given[0].keys()):
        return Variety.VARIED
    found = {Variety.UNIFORM if len(orders) > 1 else None}
    found.update(_difference([each[key] for each in given], members.get(key), all_keys, levels - 1) for key in given[0])
    return next((each for each in (Variety.VARIED, Variety.UNIFORM) if each in found), None)


class _TooManyKeys(Exception):
    pass


class _StructFinder:
    """Finds the type that `values.to_array` would give, without making the nulls for the keys that are absent."""

    def __init__(self) -> None:
        self._spare_keys = 0

    def type_of(self, given: Sequence[Any], like: pa.DataType | None) -> pa.DataType:
        if like == json_text.ANY:
            return json_text.ANY
        given = [each for each in given if each is not None]
        classes = set(map(type, given))
        if given and all(issubclass(cls, list) for cls in classes):
            return pa.list_(self.type_of(list(chain.from_iterable(given)), values.item_type(like)))
        if not any(issubclass(cls, Mapping | list) for cls in classes):
            return values.to_array(given, "").type
        if not all(issubclass(cls, Mapping) for cls in classes):
            raise values.Unstorable("")
        self._spare_keys += values.spare_keys(given)
        if self._spare_keys > values.MAX_SPARE_KEYS:
            raise _TooManyKeys
        by_key = defaultdict(list)
        for each in given:
            for key, value in each.items():
                by_key[key].append(value)
        members = values.member_types(like)
        return pa.struct([(key, self.type_of(column, members.get(key))) for key, column in by_key.items()])
