"""The user's classes in a worker. Each must exist there once, or `isinstance` and registries of classes go wrong."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NoReturn

from shardwright.core.usercode.modules import Importer
from shardwright.core.usercode.reducers import is_users_class

_copies: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def defined_in(importer: Importer, module: str, name: str) -> Any:
    """What running that module has made under this qualified name, if anything."""
    return reduce(lambda found, part: getattr(found, part, None), name.split("."), importer.modules.get(module))


def own_or_copy(importer: Importer, module: str, name: str, *copying: Any) -> type:
    own = defined_in(importer, module, name)
    return own if isinstance(own, type) else copy(*copying)


def copy(identity: str, make: Callable[..., type], arguments: Any) -> type:
    """An empty class, for pickle to fill. All the steps that use one class get the same copy.

    cloudpickle alone would make a second one and throw it away, by when its bases have listed it.
    """
    if (found := _copies.get(identity)) is None:
        found = _copies[identity] = make(*arguments)
    return found


def has_hook(cls: type) -> bool:
    """Whether the user's own code runs when this class or a subclass is made."""
    return "__init_subclass__" in vars(cls) or is_users_class(type(cls))


class NotSent(BaseException):
    """No `Exception`, so that neither the user's own handler nor `on_bad_record: skip` takes it for a bad record."""


class _Withheld:
    """Takes the place of a member that could not be sent, or the class would inherit another in silence."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, *_: Any) -> NoReturn:
        raise NotSent(self._message)


def settle(
    importer: Importer,
    families: Sequence[Sequence[type]],
    lists: Sequence[tuple[list[Any], Any]],
    withheld: Mapping[tuple[type, str], str],
) -> None:
    """Once all has arrived: make `__subclasses__()` give each family, and give each list the items that it had.

    A hook runs again for a copy, and may have added it to a list that holds it already.
    """
    for (cls, name), message in withheld.items():
        if cls in _copies.values():  # one that the worker made by running its module lacks nothing
            type.__setattr__(cls, name, _Withheld(message))
    for cls in (cls for family in families for cls in family):
        cls.__bases__ = cls.__bases__  # which moves it to the end of its bases' subclasses
        importer.kept.append(cls)
    for each, items in lists:
        each[:] = items
