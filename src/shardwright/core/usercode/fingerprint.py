"""A digest of any value, and of all the user's code that it leads to.

It follows structure alone, so the hash seed, addresses and the process never reach it.
"""

import marshal
import os
import sys
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from itertools import chain
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import xxhash

from shardwright.core.records import arrays, objects
from shardwright.core.records.tensors import flat_values
from shardwright.core.usercode import code, libraries, reducers
from shardwright.core.usercode.survey import Survey
from shardwright.core.usercode.targets import Target
from shardwright.core.usercode.top_level import top_level

# Version 2 is the last that writes equal values as equal bytes, whether or not they are one object.
_MARSHAL = 2
_BULK = 64
_NO_BEHAVIOUR = {"__dict__", "__weakref__", "__module__", "__signature__", "_abc_impl"}
_SET_BY_PYTHON = {"__slotnames__", "__firstlineno__", "__static_attributes__", "_value2member_map_"}
# Mode `append` stores fingerprints, so our own modules count under the names that they were first released with.
_FIRST_NAMES = {
    "shardwright.core": "shardwright",
    "shardwright.loaders": "shardwright.loading",
    "shardwright.engine.build": "shardwright.building",
}


def fingerprint(value: Any) -> str:
    """Of data. Record ids depend on it in mode `append`, so it never changes."""
    return Walk(whole_modules=True).finish(value)


class Walk:
    def __init__(self, folder: str | None = None, whole_modules: bool = False) -> None:
        """With `whole_modules`, all the source of the user's modules counts, as in the first release."""
        self.whole_modules = whole_modules
        self.details: dict[str, str] = {}
        """A digest of each function, global, class and module that counted, by the name that messages give it."""
        self.survey = Survey(as_first_released=whole_modules)
        self.folder = folder
        self.paths: set[str] = set()
        """Absolute paths that were digested as relative ones, so that a project can move."""
        self._roots: tuple[str, ...] = ()
        self._add_root(folder)
        self._done: dict[int, tuple[bytes, Any]] = {}
        self._open: dict[int, int] = {}
        self._classes: list[type] = []
        self._opaque_values = 0
        self._opaque_globals: set[str] = set()
        """Those whose values cannot be looked into, as a generator's. Their definitions count instead."""

    def finish(self, value: Any) -> str:
        """Globals and classes are digested apart and sorted, because they refer to each other in circles."""
        self._add_root(os.path.dirname(getattr(sys.modules.get("__main__"), "__file__", None) or ""))
        first, rest = self.digest(value), []
        while True:
            for home, name in self.survey.unvisited():
                self._add_root(os.path.dirname(home.globals.get("__file__") or ""))
                before = self._opaque_values
                rest.append(self._join("global", [home.name, name, found := home.globals[name]]))
                if self._opaque_values > before:
                    self._opaque_globals.add(name)
                if not isinstance(found, ModuleType | type):
                    self.details[f"{'function' if callable(found) else 'global'} {home.name}.{name}"] = rest[-1].hex()
            if not self._classes:
                if not (inspected := [self._join("inspected", each) for each in self.survey.inspected()]):
                    break
                rest += inspected
            while self._classes:
                rest.append(self._class_body(cls := self._classes.pop()))
                self.details[f"class {cls.__module__}.{cls.__qualname__}"] = rest[-1].hex()
        return _hash(b"all", first, *sorted(rest), marshal.dumps(self._module_texts(), _MARSHAL)).hex()

    def _module_texts(self) -> list[tuple[str, Any]]:
        survey = self.survey
        if self.whole_modules:
            return [(name, code.plain_text(source.text)) for name, source in sorted(survey.sources.items())]
        roots = [home.name for home in survey.homes.values() if home.source] + sorted(survey.unloaded)
        found = top_level(survey.sources, roots, survey.unloaded, self._opaque_globals | survey.spelled_globals)
        survey.libraries |= found.libraries
        for name, text in found.texts.items():
            self.details[f"the top level of module {name}"] = _hash(marshal.dumps(text, _MARSHAL)).hex()
        return list(found.texts.items())

    def digest(self, value: Any) -> bytes:
        cls = type(value)
        if cls is str and self.folder is not None:
            value = self._text(value)
        if cls in objects.ATOMS:
            return _hash(marshal.dumps(value, _MARSHAL))
        key = id(value)
        if key in self._done:
            return self._done[key][0]
        if key in self._open:
            return _hash(b"circle", b"%d" % (len(self._open) - self._open[key]))
        self._open[key] = len(self._open)
        try:
            digest = self._compound(value)
        finally:
            del self._open[key]
        self._done[key] = digest, value  # kept alive, or another value could take its id
        return digest

    def _join(self, label: str, values: Iterable[Any]) -> bytes:
        return _hash(label.encode(), *map(self.digest, values))

    def _add_root(self, folder: str | None) -> None:
        if folder and os.path.isabs(folder) and os.path.dirname(folder) != folder:
            self._roots = tuple(sorted({*self._roots, folder + os.sep}, key=len, reverse=True))

    def _text(self, text: str) -> Any:
        if len(text) < 4096 and (text + os.sep).startswith(self._roots):
            self.paths.add(text)
            return ["path", next(text[len(root) :] for root in self._roots if (text + os.sep).startswith(root))]
        if len(text) < 128:
            self.survey.words.add(text)
        self.survey.add_text(text)
        return text

    def _compound(self, value: Any) -> bytes:
        cls = type(value)
        if cls in (list, tuple, dict):
            if len(value) > _BULK and objects.is_plain(value):
                return _hash(marshal.dumps(value, _MARSHAL))
            return self._join(cls.__name__, chain.from_iterable(value.items()) if cls is dict else value)
        if isinstance(value, set | frozenset):
            kind = self._join("set", [cls, getattr(value, "__dict__", None)])
            return _hash(kind, *sorted(map(self.digest, value)))
        if isinstance(value, PurePath):
            return self._join("path", [str(value)])
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if cls is FunctionType:
            return self._function(value)
        if cls is CodeType:
            return self._code(value)
        if cls is CellType:
            with suppress(ValueError):
                return self._join("cell", [value.cell_contents])
            return _hash(b"empty cell")
        if cls is Target:
            return self._target(value)
        if isinstance(value, TypeVar | Executor):  # pickle gives them serial numbers, and they decide no result
            return self._join("kind", [cls])
        return self._array(value) or self._object(value)

    def _target(self, target: Target) -> bytes:
        module, names = target.module, target.name.split(".")
        self.survey.names.update(names)
        if self.whole_modules or libraries.is_library(module) or names[0] not in vars(module):
            return self._join("target", target)
        self.survey.add_member(module, names[0])
        return self._join("member", [module.__name__, target.name])

    def _library(self, module: str, name: str) -> bytes:
        self.survey.libraries.add(module)
        return _hash(b"library", f"{_first_name(module)}:{name}".encode())

    def _module(self, module: ModuleType) -> bytes:
        if libraries.is_library(module):
            return self._library(module.__name__, "")
        self.survey.add_module(module)
        return self._join("module", [module.__name__])

    def _function(self, function: FunctionType) -> bytes:
        if name := libraries.library_name(function):
            return self._library(*name)
        parts = [function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)]
        if library := libraries.library_of(function):  # such as the wrapper that a decorator made
            return _hash(self._library(library, function.__code__.co_qualname), self._join("inner", parts))
        self.survey.add_function(function)
        home = function.__globals__.get("__name__")
        return self._join("function", [home, function.__name__, function.__code__, *parts])

    def _code(self, body: CodeType) -> bytes:
        if (text := code.text_of(body)) is not None:
            named = map(self.digest, [body.co_qualname, body.co_freevars])
            return _hash(b"source", *named, _hash(marshal.dumps(text, _MARSHAL)))
        counts = body.co_argcount, body.co_posonlyargcount, body.co_kwonlyargcount, body.co_flags
        names = body.co_names, body.co_varnames, body.co_freevars, body.co_cellvars
        return self._join("bytecode", [body.co_code, body.co_exceptiontable, body.co_consts, counts, names])

    def _class(self, cls: type) -> bytes:
        if not reducers.is_users_class(cls):
            return self._library(cls.__module__, cls.__qualname__)
        self.survey.add_class(cls)
        if "<locals>" in cls.__qualname__:  # one name may stand for many such classes
            return self._class_body(cls)
        self._classes.append(cls)
        return self._join("class", [cls.__module__, cls.__qualname__])

    def _class_body(self, cls: type) -> bytes:
        members = {
            name: member
            for name, member in vars(cls).items()
            if name not in _NO_BEHAVIOUR | _SET_BY_PYTHON
            and (name != "__annotations__" or member)
            # A dataclass without a docstring gets one that prints its defaults, addresses and all.
            and (name != "__doc__" or not str(member).startswith(f"{cls.__name__}("))
            # pydantic derives these from the fields and methods, and puts addresses in them.
            and (not name.startswith("__pydantic_") or name == "__pydantic_fields__")
        }
        if not self.whole_modules and (attributes := reducers.enum_attributes(cls)):
            members["the members' attributes"] = attributes
        return self._join("body", [cls.__module__, cls.__qualname__, type(cls), cls.__bases__, members])

    def _array(self, value: Any) -> bytes | None:
        if isinstance(value, np.generic | np.memmap) or type(value) is np.ndarray:
            content = (
                value.tolist()
                if value.dtype.hasobject
                else _hash(np.ascontiguousarray(value).reshape(-1).view(np.uint8) if value.nbytes else b"")
            )
            return self._join("numpy", [isinstance(value, np.generic), str(value.dtype), value.shape, content])
        kind = arrays.kind_of_value(value)
        if kind and kind.library == "torch" and kind.supported and value.layout == sys.modules["torch"].strided:
            content = _hash(flat_values(value, kind).view(np.uint8))
            return self._join("tensor", [type(value), str(kind), tuple(value.shape), content])
        return None

    def _object(self, value: Any) -> bytes:
        """An object is what pickle would make it from."""
        if isinstance(value, BuiltinFunctionType):
            self.survey.add_builtin(value.__name__)
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
            parts = reducers.reduce(value) or (reducer(value) if reducer else value.__reduce_ex__(4))
        except RecursionError:
            raise
        except Exception:  # it cannot travel either: workers make it by running its module, whose source counts
            self._opaque_values += 1
            return self._join("opaque", [type(value), getattr(value, "__dict__", None)])
        if isinstance(parts, str):
            module = getattr(value, "__module__", None) or type(value).__module__
            inner = None if libraries.library_name(value) else getattr(value, "__wrapped__", None)
            return _hash(self._library(module, parts), self._join("named", [type(value), inner]))
        return self._join("object", [*parts[:3], *(list(items or ()) for items in parts[3:5])])


def _first_name(module: str) -> str:
    for now, first in _FIRST_NAMES.items():
        if f"{module}.".startswith(f"{now}."):
            return first + module.removeprefix(now)
    return module


def _hash(*parts: Any) -> bytes:
    return xxhash.xxh3_128_digest(parts[0] if len(parts) == 1 else b"\0".join(parts))
