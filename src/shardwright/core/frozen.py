"""Immutable dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, and a build imports a hundred such classes. `frozen`
compiles only `__init__`. Its classes share the code that compares, hashes and prints them, and only mypy refuses an
assignment. Types that users' code may hold are ordinary frozen dataclasses, since mypy may never see that code.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def frozen(cls: type[T], /) -> type[T]: ...
@overload
def frozen(*, eq: bool = True, slots: bool = False) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True, slots: bool = False) -> Any:
    """In place of `dataclass(frozen=True)`, with two of its options."""
    if cls is None:
        return partial(frozen, eq=eq, slots=slots)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` takes time to write one
    cls = dataclass(cls, eq=False, repr=False, slots=slots)
    cls.__repr__ = _shown
    if eq:
        # With the class in it, this gives a tuple even for one field, and so compares as a dataclass does.
        compared = attrgetter("__class__", *(each.name for each in fields(cls) if each.compare))
        cls.__eq__ = lambda self, other: (
            compared(self) == compared(other) if type(other) is type(self) else NotImplemented
        )
        cls.__hash__ = lambda self: hash(compared(self))
    return cls


def _shown(self: Any) -> str:
    values = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(values)})"
