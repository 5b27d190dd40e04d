"""How values that pickle handles badly are taken apart, for fingerprints and for travel alike."""

import enum
import functools
import importlib
import inspect
import os
import re
import sys
import threading
from collections.abc import Mapping
from types import MethodType
from typing import Any

from shardwright.core.usercode import libraries
from shardwright.core.usercode.modules import Importer

_HEAP_TYPE = 1 << 9
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_SET_BY_ENUM = re.compile(r"_[^_].*_|__objclass__")
_CACHED = type(functools.lru_cache(len))


def is_users_class(cls: type) -> bool:
    return bool(cls.__flags__ & _HEAP_TYPE) and libraries.library_name(cls) is None


def is_import_module(value: Any) -> bool:
    return value is importlib.import_module or (type(value) is MethodType and value.__func__ is Importer.import_module)


def reduce(value: Any) -> tuple[Any, ...] | None:
    """What `__reduce__` should have returned, or None where it does well."""
    cls = type(value)
    if cls in _LOCKS:
        return _new_lock, (cls is not type(threading.Lock()),)
    if cls is functools.cached_property:
        return cls, (value.func,), {"attrname": value.attrname}
    if is_import_module(value) and cls is MethodType:
        return attribute, ("importlib", "import_module")
    if value is os.environ:
        return attribute, ("os", "environ")
    if callable(value) and getattr(value, "__self__", None) is not None:
        name = libraries.library_name(value)
        return name and (attribute, name)
    if cls is _CACHED and libraries.library_name(value) is None:
        return _cached, (value.__wrapped__, value.cache_parameters())
    torch = sys.modules.get("torch")
    if torch is not None and cls is torch.Tensor and value.layout == torch.strided:
        # A row of a large tensor would take all the other rows along.
        viewed = value.untyped_storage().nbytes() > value.nbytes
        return value.detach().clone().__reduce_ex__(5) if viewed else None
    return None


def enum_members(cls: type) -> Mapping[str, Any]:
    """Aliases too. Any other class has none."""
    return cls.__members__ if isinstance(cls, enum.EnumType) else {}


def enum_attributes(cls: type) -> dict[str, dict[str, Any]]:
    """What the user's code has set on an enum's members, by attribute and member. Pickle keeps their values alone."""
    found: dict[str, dict[str, Any]] = {}
    for name, member in enum_members(cls).items():
        for key, value in vars(member).items():
            is_cached = isinstance(inspect.getattr_static(cls, key, None), functools.cached_property)
            if not (is_cached or _SET_BY_ENUM.fullmatch(key)):
                found.setdefault(key, {})[name] = value
    return found


def attribute(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _new_lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
