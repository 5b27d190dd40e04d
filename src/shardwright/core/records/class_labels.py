"""The type `{class_label: [cat, dog]}`: an integer, with the classes' names in the field's feature.

Only a declaration has this type. It is a struct whose one member's name holds the names. A folder of images
is cast one record at a time, so whatever takes time for each of a thousand names is cached.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa

from shardwright.core.errors import RecipeError

KEY = "class_label"
_PREFIX = "shardwright.class_label:"
_WHOLE_NUMBER = re.compile(r"-?[0-9]+")
_UNLABELLED = -1
"""What datasets gives the records of a test set whose labels are secret."""


def type_of(given: Sequence[Any]) -> pa.DataType:
    if not set(map(type, given)) <= {str, int}:
        name = next(each for each in given if type(each) not in (str, int))
        raise RecipeError(f"{KEY}: {name!r} is not a name: put it in quotes, as YAML needs for yes, no and 1.0")
    return _type_of(tuple(given))


@lru_cache
def _type_of(given: tuple[str | int, ...]) -> pa.DataType:
    names = list(map(str, given))
    if len(set(names)) < len(names):
        raise RecipeError(f"{KEY}: {Counter(names).most_common(1)[0][0]!r} is there twice")
    return pa.struct([(_PREFIX + json.dumps(names), pa.int64())])


def names_of(declared: pa.DataType) -> tuple[str, ...] | None:
    is_label = pa.types.is_struct(declared) and declared.num_fields == 1 and declared[0].name.startswith(_PREFIX)
    return _names(declared[0].name) if is_label else None


@lru_cache
def _names(member: str) -> tuple[str, ...]:
    return tuple(json.loads(member.removeprefix(_PREFIX)))


@lru_cache
def numbering(names: tuple[str, ...], earlier: tuple[str, ...]) -> Callable[[Any], int]:
    """From a class's name or number to its number. `earlier` are the names that the numbers stood for so far.

    Where names are numbers themselves, a number is a name. Where all are new, the classes are being renamed.
    """
    numbers = {name: number for number, name in enumerate(names)}
    renumbered = {} if numbers.keys().isdisjoint(earlier) else dict(enumerate(earlier))
    places = {str(number): number for number in range(_UNLABELLED, len(names))}
    known = numbers if any(map(_WHOLE_NUMBER.fullmatch, names)) else places | numbers

    def number_of(value: Any) -> int:
        if type(value) is int and earlier:
            found = numbers.get(renumbered[value]) if value in renumbered else places.get(str(value))
        else:
            found = known.get(str(value)) if isinstance(value, str | int) else None
        if found is None:
            raise ValueError
        return found

    return number_of
