"""A pickle that holds the user's functions, classes and modules by value, for workers that cannot import them."""

import contextlib
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _dynamic_class_reduce

from shardwright.core.usercode import classes, code, libraries, reducers
from shardwright.core.usercode.modules import Importer, ModuleSource
from shardwright.core.usercode.survey import Home, Survey

_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)

Member = tuple[Home | type, str]
"""A module's global, or an attribute of a class."""


class _Arrival:
    """Unpickles as the worker's `Importer`."""


class _Settling:
    """Unpickles as a call of `classes.settle`."""


class HoldsUserCode(Exception):
    """The value leads to the user's code, and no survey was given. The message names that code."""


class Pickler(cloudpickle.Pickler):
    """A worker makes the globals that are `left_out` by running their module.

    `withheld` has the message that a worker gives if it uses a class's member that was left out.
    """

    def __init__(
        self,
        survey: Survey | None,
        left_out: Set[Member] = frozenset(),
        withheld: Mapping[tuple[type, str], str] | None = None,
        buffer_callback: Callable[[pickle.PickleBuffer], None] | None = None,
    ) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self.survey = survey
        self.left_out, self.withheld = left_out, withheld or {}
        self.arrival = _Arrival()
        self._met_hook = False

    def pickled(self, value: Any) -> bytes:
        imported = list(self.survey.imported.values()) if self.survey else []
        self.dump((self.survey and self.arrival, imported, value, self.survey and _Settling(), value))
        return self.stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is _Arrival:
            return self._importer()
        if cls is _Settling:
            return classes.settle, (self.arrival, self._families(), self._lists(), self.withheld)
        if cls is Home:
            return _module, (self.arrival, value.name, value.source is not None, value.package)
        if cls is CodeType:  # cloudpickle would drop its file's name, which tracebacks show
            return marshal.loads, (marshal.dumps(value),)
        if cls is CellType:  # filled with its function's state, and still shared between closures
            return _cell, ()
        if self.survey and reducers.is_import_module(value):
            return getattr, (self.arrival, "import_module")
        if isinstance(value, ModuleType):
            return self._module(value)
        if cls is FunctionType and libraries.library_name(value) is None:
            return self._function(value)
        if isinstance(value, type) and reducers.is_users_class(value):
            return self._class(value)
        return reducers.reduce(value) or super().reducer_override(value)

    def _surveyed(self, met: Any = None) -> Survey:
        if self.survey is None:
            raise HoldsUserCode(getattr(met, "__qualname__", "a module"))
        return self.survey

    def _importer(self) -> tuple[Any, ...]:
        survey = self._surveyed()
        needed = sorted({owner.name for owner, _ in self.left_out if isinstance(owner, Home)})
        # A module that a recipe names is run as Python would run it, for what it does to libraries.
        named = [home.name for home in survey.homes.values() if home.source and Importer.of(home.globals)]
        return _start_importer, (survey.sources, needed, named)

    def _families(self) -> list[list[type]]:
        """A worker that runs a class's module has its subclasses already."""
        return [
            own
            for cls, own in self._surveyed().subclasses.items()
            if (cls, "__subclasses__") not in self.left_out and not self._is_made_by_running(cls)
        ]

    def _lists(self) -> list[tuple[list[Any], tuple[Any, ...]]]:
        """Those that have been pickled, with their items, if making a class could change them."""
        pickled = [each for _, each in self.memo.copy().values()] if self._met_hook else []
        return [(each, tuple(each)) for each in pickled if type(each) is list]

    def _is_made_by_running(self, cls: type) -> bool:
        importers = {Importer.of(home.globals) for home in self._surveyed(cls).homes.values()}
        return any(each and classes.defined_in(each, cls.__module__, cls.__qualname__) is cls for each in importers)

    def _values(self, home: Home, names: Any) -> dict[str, Any]:
        return {name: home.globals[name] for name in names if (home, name) not in self.left_out}

    def _module(self, module: ModuleType) -> tuple[Any, ...]:
        if self.survey and module.__name__ == "importlib":
            return getattr, (self.arrival, "importlib")
        if libraries.is_library(module):
            below = list(_submodules(module, self.survey.names)) if self.survey else []
            return _library, (module.__name__, below)
        home = self._surveyed().home(vars(module))
        return _same, (home,), self._values(home, sorted(home.members)), None, None, _fill_module

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        home: Any
        if library := libraries.library_of(function):
            home, values = sys.modules[library], {}
        else:
            home = self._surveyed(function).home(function.__globals__)
            values = self._values(home, code.globals_of(function))
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        if self.survey and function in self.survey.annotated:  # otherwise `-> torch.Tensor` would import torch
            attributes["__annotations__"] = function.__annotations__
        state = values, attributes, code.closed_over(function)
        return _function, (function.__code__, home, function.__closure__), state, None, None, _fill_function

    def _class(self, cls: type) -> tuple[Any, ...]:
        self._surveyed(cls)
        make, (*arguments, identity, extra), (members, slots), _, _, fill = _dynamic_class_reduce(cls)
        if named := reducers.enum_members(cls):  # cloudpickle would make the enum without its aliases
            arguments[3] = {name: each.value for name, each in named.items()}
        members = {name: members[name] for name in members if name not in named and (cls, name) not in self.left_out}
        own = {name: each for name, each in reducers.enum_attributes(cls).items() if (cls, name) not in self.left_out}
        rest = (fill, (members, slots), own), None, None, _fill_class
        # Under cloudpickle's own identity, loading in this process or a fork would rewrite the user's class.
        copying = identity, make, (*arguments, f"copy of {identity}", extra)
        self._met_hook |= classes.has_hook(cls)
        # Pickle sets every attribute again, which a metaclass may forbid in a class that is complete.
        if self._is_made_by_running(cls) and not reducers.is_users_class(type(cls)):
            return classes.own_or_copy, (self.arrival, cls.__module__, cls.__qualname__, *copying), *rest
        return classes.copy, copying, *rest


def optional_members(survey: Survey) -> dict[tuple[type, str], Any]:
    """What the code may never touch, with its value. A build can go ahead without those that cannot be sent."""
    found: dict[tuple[type, str], Any] = {}
    for cls in survey.optional_classes:
        _, _, (members, _), *_ = _dynamic_class_reduce(cls)
        found |= {(cls, name): each for name, each in members.items()}
    for cls in survey.classes:
        found |= {(cls, name): each for name, each in reducers.enum_attributes(cls).items()}
    if not survey.asks_a_metaclass:  # which would not notice that they are withheld
        found |= {(cls, "__subclasses__"): each for cls, each in survey.subclasses.items()}
    return found


def loads(payload: bytes | memoryview, buffers: Iterable[Any] = ()) -> Any:
    return pickle.loads(payload, buffers=buffers)[-1]


class Rehearsal(pickle.Unpickler):
    """Loads a payload without running any module. Some values, such as templates, pickle but do not load."""

    def __init__(self, payload: bytes) -> None:
        super().__init__(io.BytesIO(payload))

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda sources, *_: Importer(sources)) if found is _start_importer else found


def _submodules(package: ModuleType, names: set[str]) -> Iterator[str]:
    """What `import xml.dom.minidom` added to `xml`, as far as the code names it."""
    for name in sorted(vars(package).keys() & names):
        if (module := sys.modules.get(f"{package.__name__}.{name}")) is vars(package)[name] is not None:
            yield f"{package.__name__}.{name}"
            yield from _submodules(module, names) if module is not package else ()


# The rest runs in workers.


def _start_importer(sources: Mapping[str, ModuleSource], needed: list[str], named: list[str]) -> Importer:
    importer = Importer(sources)
    for name in needed:
        importer.import_module(name)
    for name in named:
        # It may read a file that this machine lacks. The values that it made travel anyway.
        with contextlib.suppress(Exception):
            importer.import_module(name)
    return importer


def _module(importer: Importer, name: str, importable: bool, package: str | None) -> ModuleType:
    if importable and name in importer.modules:
        return importer.modules[name]
    module = importer.blank(name, importer.sources.get(name) if importable else None)
    module.__package__ = package
    if importable:
        importer.modules[name] = module
    return module


def _library(name: str, submodules: list[str]) -> ModuleType:
    for submodule in submodules:
        importlib.import_module(submodule)
    return importlib.import_module(name)


def _same(module: ModuleType) -> ModuleType:
    return module


def _fill_module(module: ModuleType, values: dict[str, Any]) -> None:
    vars(module).update(values)


def _fill_class(cls: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    fill, members, enum_attributes = state
    fill(cls, members)
    for attribute, values in enum_attributes.items():
        for name, value in values.items():
            vars(cls[name])[attribute] = value


def _cell() -> CellType:
    return CellType()


def _function(body: CodeType, home: ModuleType, cells: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(body, vars(home), None, None, cells)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any], dict[int, Any]]) -> None:
    values, attributes, contents = state
    function.__globals__.update(values)
    for name, value in attributes.items():
        setattr(function, name, value)
    for number, cell in enumerate(function.__closure__ or ()):
        if number in contents:
            cell.cell_contents = contents[number]
