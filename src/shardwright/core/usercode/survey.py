"""Which of the user's modules some code draws on, and which of their names."""

import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from shardwright.core.usercode import code, libraries
from shardwright.core.usercode.modules import Importer, ModuleFinder, ModuleSource, source_of

_REACH_ANY_MEMBER = {"getattr", "hasattr", "vars", "dir", "__dict__", "getmembers", "attrgetter", "eval"}
_IMPORT_BY_NAME = {"import_module", "__import__"}
_READ_ANNOTATIONS = {"__annotations__", "get_annotations", "get_type_hints", "signature", "getfullargspec"}
# Libraries look up names that a text spells: `frame.query("n > @LIMIT")` and `"{config.LANG}".format(...)`.
_SPELLED_GLOBAL, _SPELLED_MEMBER = re.compile(r"@(\w+)"), re.compile(r"\.(\w+)")
_EVALUATE_TEXT = {"eval", "evaluate", "query", "sql", "execute"}


@dataclass(eq=False)
class Home:
    """The globals of one of the user's modules, scripts or notebooks."""

    globals: dict[str, Any]
    source: ModuleSource | None
    used: set[str] = field(default_factory=set)
    module: ModuleType | None = None
    """Set if code holds the module itself, and so may read its members."""
    members: set[str] = field(default_factory=set)
    """The names that are reached from outside, through the module itself or as a recipe's `module:name`."""

    @property
    def name(self) -> str:
        return str(self.globals.get("__name__", "__main__"))

    @property
    def package(self) -> str | None:
        return self.globals.get("__package__")


class Survey:
    """Told of each function and module that a walk meets, it says which globals to visit next."""

    def __init__(self, as_first_released: bool = False) -> None:
        """The first release followed only what the code itself names. Its fingerprints must not change."""
        self._as_first_released = as_first_released
        self.homes: dict[int, Home] = {}
        self.sources: dict[str, ModuleSource] = {}
        self.libraries: set[str] = set()
        self.imported: dict[str, ModuleType] = {}
        """The user's modules that functions import when they run."""
        self.unloaded: set[str] = set()
        """Those that only workers can import, so that their values are unknown."""
        self.names: set[str] = set()
        """Every word in the code that might name a module or one of its members."""
        self.words: set[str] = set()
        """Short strings among the values."""
        self.spelled_globals: set[str] = set()
        """Words in texts that a library may look up as globals. They are guesses, so only their definitions count."""
        self.subclasses: dict[type, list[type]] = {}
        """Empty unless the code asks for subclasses."""
        self.annotated: set[FunctionType] = set()
        """Empty unless the code asks for annotations."""
        self.classes: list[type] = []
        self.optional_classes: list[type] = []
        """Those that only a subclass or an annotation leads to. The code may well never touch them."""
        self.optional_globals: set[tuple[Home, str]] = set()
        """Likewise."""
        self._is_inspecting = False
        self._identifiers: set[str] = set()
        self._bases: set[type | None] = set()
        self._functions: list[FunctionType] = []
        self._spelled_members: set[str] = set()
        self._live = ModuleFinder(None)
        self._visited: set[tuple[Home, str]] = set()
        self._dynamic: dict[Home, set[str]] = {}

    def home(self, namespace: dict[str, Any]) -> Home:
        if id(namespace) not in self.homes:
            home = self.homes[id(namespace)] = Home(namespace, source_of(namespace))
            if home.source is not None:
                self._add_source(home.name, home.source, self._finder(home))
        return self.homes[id(namespace)]

    def add_function(self, function: FunctionType) -> None:
        home, needs = self.home(function.__globals__), code.needs_of(function.__code__)
        home.used.update(code.globals_of(function))
        self.names |= needs.names
        for statement in needs.imports:
            self.names.update(statement.items)
            self._import(statement.modules(home.package), home)
        if needs.names & _IMPORT_BY_NAME:
            self._dynamic.setdefault(home, set())
        if self._as_first_released:
            return
        self._functions.append(function)
        self._identifiers |= needs.identifiers
        self._bases.update(code.bases_of(function))
        for text in needs.texts - {function.__doc__}:
            self.add_text(text)
            if needs.identifiers & _EVALUATE_TEXT and not text.isidentifier():
                self.spelled_globals.update(re.findall(r"\w+", text))

    def add_text(self, text: str) -> None:
        if not self._as_first_released:
            self.spelled_globals.update(_SPELLED_GLOBAL.findall(text))
            self._spelled_members.update(_SPELLED_MEMBER.findall(text) if "{" in text else ())

    def add_builtin(self, name: str) -> None:
        """One that is a value, as in `partial(getattr, config)`."""
        if name in _REACH_ANY_MEMBER and not self._as_first_released:
            self.names.add(name)

    def add_class(self, cls: type) -> None:
        if not self._as_first_released:
            self.classes.append(cls)
        if self._is_inspecting:
            self.optional_classes.append(cls)

    @property
    def asks_a_metaclass(self) -> bool:
        """As in `type.__subclasses__(Rule)`, where the class is an argument."""
        return any(each and issubclass(each, type) for each in self._bases)

    def inspected(self) -> Iterator[list[Any]]:
        """What code can find out about the classes and functions met so far, each with its owner.

        Call it only when all else has been visited: whatever is met from now on is optional.
        """
        self._is_inspecting = True
        of_any_class = None in self._bases or self.asks_a_metaclass
        for cls in self.classes[:]:
            if cls not in self.subclasses and (of_any_class or cls in self._bases):
                self.subclasses[cls] = type.__subclasses__(cls)
                yield [cls, self.subclasses[cls]]
        while self._functions and self._identifiers & _READ_ANNOTATIONS:
            self.annotated.add(function := self._functions.pop())
            yield [function, function.__annotations__]

    def add_module(self, module: ModuleType) -> None:
        self.home(vars(module)).module = module

    def add_source(self, name: str, source: ModuleSource) -> None:
        self._add_source(name, source, self._live)

    def add_member(self, module: ModuleType, name: str) -> None:
        home = self.home(vars(module))
        home.members.add(name)
        home.used.add(name)

    def unvisited(self) -> Iterator[tuple[Home, str]]:
        """Each global that is used, until visiting them brings up no more."""
        special_names = {"__all__", "__version__"} | (set() if self._as_first_released else {"__doc__"})
        while True:
            self._import_by_name()
            for home in self.homes.values():
                if home.module is not None:
                    public = {name for name in home.globals if not name.startswith("__")}
                    named = self.names | self._spelled_members
                    reached = public if self.names & _REACH_ANY_MEMBER else public & named
                    special = home.globals.keys() & (special_names & self.names | {"__getattr__"})
                    home.members |= reached | special
                    home.used |= home.members
            waiting = [(home, name) for home in self.homes.values() for name in sorted(home.used)]
            waiting = [each for each in waiting if each not in self._visited]
            if not waiting:
                return
            self._visited.update(waiting)
            self.optional_globals.update(waiting if self._is_inspecting else ())
            yield from waiting

    def _finder(self, home: Home) -> Any:
        importer = Importer.of(home.globals)
        return importer.sources if importer else self._live

    def _add_source(self, name: str, source: ModuleSource, finder: ModuleFinder) -> None:
        """A module's source, and that of every module of the user's that it imports, however far away."""
        waiting = [(name, source)]
        while waiting:
            name, source = waiting.pop()
            if name in self.sources:
                continue
            self.sources[name] = source
            package = name if source.folders else name.rpartition(".")[0]
            for statement in [code.Import(name, 0, ()), *code.imports_of(source)]:
                waiting += self._users(statement.modules(package), finder)

    def _users(self, names: list[str], finder: ModuleFinder) -> list[tuple[str, ModuleSource]]:
        """Those of a statement's modules that are the user's."""
        if names and finder.get(names[0]) is None:
            return []
        return [(name, source) for name in names if (source := finder.get(name)) is not None]

    def _import(self, names: list[str], home: Home) -> None:
        """Import now what a function would import later, so that the values in it count too."""
        importer, finder = Importer.of(home.globals), self._finder(home)
        self.libraries.update(name for name in names[:1] if finder.get(name) is None)
        self.libraries.update(name for name in names if libraries.is_library(sys.modules.get(name)))
        for name, source in self._users(names, finder):
            self._add_source(name, source, finder)
            self.names.update(name.split("."))
            try:
                self.imported[name] = (importer or importlib).import_module(name)
            except (Exception, SystemExit):
                self.unloaded.update(names)  # it may need what only workers have: they get its source
                return
            self.add_module(self.imported[name])

    def _import_by_name(self) -> None:
        """With `import_module`, any word in the code or among its values may name a module."""
        for home, tried in list(self._dynamic.items()):
            fresh = (self.names | self.words) - tried
            tried |= fresh
            for word in _module_names(sorted(fresh)):
                names = code.Import(word.lstrip("."), len(word) - len(word.lstrip(".")), ()).modules(home.package)
                source = names and self._finder(home).get(names[-1])
                if source and source.file:
                    self._import(names, home)


def _module_names(words: Iterable[str]) -> list[str]:
    return [word for word in words if all(part.isidentifier() for part in word.lstrip(".").split("."))]
