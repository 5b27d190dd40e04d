"""Python records as objects in memory: what they hold, how large they are, and copies that share nothing."""

import copy
from collections.abc import Collection, Iterator, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np

from shardwright.core.records import arrays, pictures

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = frozenset({list, tuple, dict})
_STRINGS = (str, bytes, bytearray)
_MAX_DEPTH = 64
_OPEN_FILE_BYTES = 32 << 10
"""The least that a Pillow image counts for: it may keep its file open, and a process can keep only so many."""


def is_plain(value: Any) -> bool:
    """Whether it is made of nothing but lists, tuples, dicts and `ATOMS`."""
    return all(classes <= ATOMS | _CONTAINERS for _, classes in levels([value], keys=True))


def levels(values: list[Any], keys: bool = False) -> Iterator[tuple[list[Any], set[type]]]:
    """The values, then all that their containers hold, and so on down, each level with its classes.

    A level at a time keeps the loops in C.
    """
    seen: set[int] = set()
    for depth in range(_MAX_DEPTH):
        classes = set(map(type, values))
        yield values, classes
        if not classes & _CONTAINERS:
            return
        if depth > 4:  # a container that holds itself would otherwise multiply
            holders = set(map(id, only(_CONTAINERS, values, classes)))
            if not seen.isdisjoint(holders):
                break
            seen |= holders
        sequences = only(_CONTAINERS if keys else _CONTAINERS - {dict}, values, classes)
        values = [*chain.from_iterable(chain(sequences, map(dict.values, only({dict}, values, classes))))]
    yield [], {object}


def only(wanted: Set[type], values: list[Any], classes: set[type]) -> list[Any]:
    """The values of the wanted classes, in one of `levels`."""
    if classes.isdisjoint(wanted):
        return []
    return values if classes <= wanted else [each for each in values if type(each) in wanted]


def all_keys(mappings: Sequence[Collection[Any]]) -> list[Any]:
    """In order of first appearance."""
    # Counting them is four times quicker than putting them in order, and the first mapping mostly has them all.
    first_has_all = mappings and len(mappings[0]) == len(set().union(*mappings))
    return list(mappings[0] if first_has_all else dict.fromkeys(chain.from_iterable(mappings)))


def weigh(value: Any, depth: int = 0, *, pixels: bool = True) -> int:
    """About how many bytes a value's content takes. It depends on the content alone.

    Where the result decides published bytes, Pillow's images count as they always have: without their `pixels`.
    """
    if isinstance(value, _STRINGS):
        return len(value) + 8
    if type(value) in ATOMS or depth > 16:
        return 8
    if isinstance(value, dict):
        return 8 + sum(weigh(each, depth + 1, pixels=pixels) for each in value.values())
    if isinstance(value, list | tuple):
        few = value[:: len(value) // 8 + 1]
        return 8 + sum(weigh(each, depth + 1, pixels=pixels) for each in few) * len(value) // max(len(few), 1)
    if pixels and pictures.is_picture_class(type(value)):
        return max(value.width * value.height * len(value.getbands()), _OPEN_FILE_BYTES)
    size = getattr(value, "nbytes", None)
    return 8 + size if isinstance(size, int) else 64


def copied(value: Any, plain: bool = False, holders: tuple[int, ...] = ()) -> Any:
    """A copy of the containers and arrays in a record, which later changes to the original leave alone.

    With `plain`, a dict of any class becomes a plain one. `holders` are the ids of the containers around the value.
    """
    cls = type(value)
    if cls is dict:
        for each in value.values():  # a loop is quicker than a call for the few fields of most records
            if type(each) not in ATOMS:
                break
        else:
            return value.copy()
    if cls in ATOMS or len(holders) > _MAX_DEPTH or id(value) in holders:
        return value
    if cls is dict or (plain and isinstance(value, dict)):
        inner = (*holders, id(value))
        return {key: each if type(each) in ATOMS else copied(each, plain, inner) for key, each in value.items()}
    if cls is list or cls is tuple:
        inner = (*holders, id(value))
        return cls(value if ATOMS.issuperset(map(type, value)) else [copied(each, plain, inner) for each in value])
    if isinstance(value, dict | set):
        return copy.deepcopy(value)
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    if pictures.is_picture_class(cls) and not pictures.is_unread(value):
        return pictures.copied(value)
    return value.detach().clone() if arrays.kind_of_value(value) else value
