"""The user's modules, read from source and imported apart from `sys.modules`.

A long-lived process therefore never meets an old copy or a stale .pyc, two recipes may each have a
`cleaning.py`, and a worker needs no file.
"""

import builtins
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from shardwright.core.frozen import frozen
from shardwright.core.usercode import libraries

_importing = threading.RLock()

foreign_imports: ContextVar[dict[str, list[str]] | None] = ContextVar("foreign_imports", default=None)
"""While it is set, it gathers the names that the user's code asks for and an `Importer` leaves to Python,
each with `sys.path` as it was then."""


@frozen
class ModuleSource:
    text: bytes
    file: str | None
    """None for a package without `__init__.py`."""
    folders: tuple[str, ...] | None = None
    """Where a package's modules are."""

    @classmethod
    def read(cls, file: str | None, folders: Sequence[str] | None = None) -> "ModuleSource":
        return cls(Path(file).read_bytes() if file else b"", file, tuple(folders) if folders else None)


class ModuleFinder:
    """Finds the user's modules: beside the recipe, or else where Python would. Each is read once."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self._found: dict[str, ModuleSource | None] = {}

    def get(self, name: str) -> ModuleSource | None:
        """None for a library, and for a module that does not exist."""
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> ModuleSource | None:
        parent, _, last = name.rpartition(".")
        if name == "__main__" or not last.isidentifier():
            return None
        if self.folder is None and (live := sys.modules.get(name)) is not None:
            return None if libraries.is_library(live) else source_of(vars(live))
        if parent:
            package = self.get(parent)
            return package and _within(package.folders or (), last)
        beside = _within([self.folder], name) if self.folder else None
        if beside and beside.file:
            return beside
        spec = libraries.spec_of(name)
        if spec is None or (beside and not spec.origin):
            return beside  # as in Python, a plain folder such as datasets/ hides no real package
        unreadable = spec.origin and not (spec.origin.endswith(".py") and os.path.isfile(spec.origin))
        if unreadable or libraries.is_installed(name, libraries.place_of(spec)):
            return None
        return ModuleSource.read(spec.origin, list(spec.submodule_search_locations or ()))


class Importer:
    """Serves the `import` statements of the user's code. Libraries are imported as usual."""

    def __init__(self, sources: ModuleFinder | Mapping[str, ModuleSource]) -> None:
        self.sources = sources
        self.modules: dict[str, ModuleType] = {}
        self.kept: list[Any] = []
        """What must live as long as the code does, though no name leads to it."""
        self.builtins = vars(builtins) | {"__import__": self.statement}
        self.importlib = ModuleType("importlib")
        vars(self.importlib).update(
            vars(importlib), import_module=self.import_module, __getattr__=importlib.__getattribute__
        )

    @staticmethod
    def of(namespace: Mapping[str, Any]) -> "Importer | None":
        """The importer that made the module with these globals."""
        names = namespace.get("__builtins__")
        owner = getattr(names.get("__import__"), "__self__", None) if isinstance(names, dict) else None
        return owner if isinstance(owner, Importer) else None

    def statement(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """Our `__import__`."""
        full = absolute_name(name, level, globals.get("__package__")) if level else name
        if not self._owns(full.partition(".")[0]) and not self._owns(full):
            _note_foreign([full, *(f"{full}.{item}" for item in fromlist or ())])
            module = builtins.__import__(full, None, None, fromlist)
            return self.importlib if module is importlib else module
        module = self.import_module(full)
        if not fromlist:
            return self.import_module(full.partition(".")[0])
        for item in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
            if hasattr(module, "__path__") and not hasattr(module, item):
                try:
                    setattr(module, item, self.import_module(f"{full}.{item}"))
                except ModuleNotFoundError as error:
                    if error.name is None or not f"{full}.{item}.".startswith(f"{error.name}."):
                        raise
        return module

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = importlib.util.resolve_name(name, package)
        if not self._owns(name):
            _note_foreign([name])
            return importlib.import_module(name)
        parent, _, last = name.rpartition(".")
        with _importing:
            above = self.import_module(parent) if self._owns(parent) else None
            if name in self.modules:
                return self.modules[name]
            module = self._run(name)
            if above is not None:
                setattr(above, last, module)
            return module

    def blank(self, name: str, source: ModuleSource | None) -> ModuleType:
        """A module in which no code has run."""
        module = ModuleType(name)
        module.__package__ = name if source and source.folders else name.rpartition(".")[0]
        vars(module)["__builtins__"] = self.builtins
        if source and source.file:
            module.__file__ = source.file
        if source and source.folders:
            module.__path__ = list(source.folders)
        return module

    def _owns(self, name: str) -> bool:
        return name in self.modules or self.sources.get(name) is not None

    def _run(self, name: str) -> ModuleType:
        source = self.sources.get(name)
        assert source is not None
        module = self.modules[name] = self.blank(name, source)
        try:
            with _announced(module):
                exec(compile(source.text, source.file or name, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self.modules[name]
            raise
        return module


def _note_foreign(names: list[str]) -> None:
    if (gathered := foreign_imports.get()) is not None:
        gathered.update((name, sys.path[:]) for name in names if name not in gathered)


def absolute_name(name: str, level: int, package: str | None) -> str:
    return importlib.util.resolve_name("." * level + name, package)


def source_of(namespace: Mapping[str, Any]) -> ModuleSource | None:
    """The source of the module with these globals. A script's or a notebook's does not count."""
    name, file, folders = (namespace.get(key) for key in ("__name__", "__file__", "__path__"))
    if not isinstance(name, str) or name.startswith(("__", "<")):
        return None
    if importer := Importer.of(namespace):
        return importer.sources.get(name)
    if isinstance(file, str) and file.endswith(".py") and os.path.isfile(file):
        return ModuleSource.read(file, list(folders or ()))
    return ModuleSource.read(None, list(folders)) if folders else None


def _within(folders: Sequence[str], name: str) -> ModuleSource | None:
    paths = [os.path.join(folder, name) for folder in folders]
    for path in paths:
        if os.path.isfile(marker := os.path.join(path, "__init__.py")):
            return ModuleSource.read(marker, [path])
        if os.path.isfile(f"{path}.py"):
            return ModuleSource.read(f"{path}.py")
    plain = [path for path in paths if os.path.isdir(path)]
    return ModuleSource.read(None, plain) if plain else None


@contextmanager
def _announced(module: ModuleType) -> Iterator[None]:
    """`dataclasses` and others look a class's module up in `sys.modules` while the class is made."""
    name = module.__name__
    before = sys.modules.get(name)
    if libraries.is_library(before) or name in sys.stdlib_module_names:
        yield
        return
    sys.modules[name] = module
    try:
        yield
    finally:
        sys.modules.pop(name, None)
        if before is not None:
            sys.modules[name] = before
