"""The user's classes in a worker. Each must exist there once, or `isinstance` and registries of classes go wrong."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

from shardwright.core.usercode.modules import Importer
from shardwright.core.usercode.reducers import is_users_class

_copies: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def defined_in(importer: Importer, module: str, name: str) -> Any:
    """What running that module has made under this qualified name, if anything."""
    return reduce(lambda found, part: getattr(found, part, None), name.split("."), importer.modules.get(module))


def own_or_copy(importer: Importer, module: str, name: str, *copying: Any) -> type:
    own = defined_in(importer, module, name)
    return own if isinstance(own, type) else copy(*copying)


def copy(identity: str, bases: Sequence[type], metaclass: type, make: Callable[..., type], arguments: Any) -> type:
    """An empty class, for pickle to fill. All the steps that use one class get the same copy."""
    if (found := _copies.get(identity)) is None:
        # These ran when the original was defined, and what they did travels with the values.
        with _without(bases, "__init_subclass__"), _without([metaclass], "__prepare__", "__new__", "__init__"):
            found = _copies[identity] = make(*arguments)
    return found


@contextmanager
def _without(classes: Sequence[type], *methods: str) -> Iterator[None]:
    """Take the user's own versions of these methods away for a moment."""
    with ExitStack() as restoring:
        for cls in (cls for each in classes for cls in each.__mro__ if is_users_class(cls)):
            for name in vars(cls).keys() & methods:
                restoring.callback(setattr, cls, name, vars(cls)[name])
                delattr(cls, name)
        yield


def keep_subclasses(importer: Importer, families: Sequence[Sequence[type]]) -> None:
    """Make `__subclasses__()` give each of these lists, in its order. It holds no class alive by itself."""
    for cls in (cls for family in families for cls in family):
        cls.__bases__ = cls.__bases__  # which moves it to the end
        importer.kept.append(cls)
