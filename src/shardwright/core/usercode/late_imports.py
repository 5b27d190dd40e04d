"""The user's modules that a step imports while it runs, and that no reading of its code could have found.

After `sys.path.insert` inside a function, say. Python imports them as usual, and we note their files.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardwright.core import digests
from shardwright.core.usercode import libraries
from shardwright.core.usercode.modules import ModuleSource, foreign_imports, source_of
from shardwright.core.usercode.survey import Survey

_loaded: dict[str, str | None] = {}
"""The digest that each such file had when this process first used it."""


class ImportedFile(NamedTuple):
    digest: str | None
    direct: bool
    """The user's code asked for it. What a library imports may be a file that it has made for the moment."""


def file_digest(path: str) -> str | None:
    try:
        return digests.of_bytes(Path(path).read_bytes())
    except OSError:
        return None


class ImportWatch:
    """Enter it whenever the step's code is about to run, and leave it when that stops."""

    def __init__(self, known: Iterable[str], indirect: dict[str, ImportedFile]) -> None:
        """`known` has the files that the step imported in earlier builds.

        All the steps in a worker share `indirect`. Python loads a module only for the first that needs it, so
        unless an import statement names it, there is no telling which of the others use it too.
        """
        _forget_outdated(known)
        self._indirect = indirect
        self._asked: dict[str, list[str]] = {}
        self._arrived: set[str] = set()
        self._looked_up: set[str] = set()
        self._reported: dict[str, ImportedFile] = {}
        self._before = set(sys.modules)

    def enter(self) -> None:
        if len(self._before) != len(sys.modules):
            self._before = set(sys.modules)
        foreign_imports.set(self._asked)

    def leave(self) -> None:
        foreign_imports.set(None)
        if len(self._before) != len(sys.modules):
            self._arrived |= set(sys.modules) - self._before

    def new_files(self) -> dict[str, ImportedFile]:
        """Those that have been imported since the last call, with the user's modules that they import."""
        asked, self._looked_up = self._asked.keys() - self._looked_up, set(self._asked)
        arrived, self._arrived = self._arrived, set()
        direct = _files_of({name: self._asked[name] for name in asked}, direct=True)
        for path, file in _files_of(dict.fromkeys(arrived, ()), direct=False).items():
            if path not in direct and path not in self._reported:
                self._indirect[path] = file
        new = {path: file for path, file in self._indirect.items() if path not in self._reported} | direct
        self._reported |= new
        return new


def _files_of(searched: Mapping[str, Sequence[str]], direct: bool) -> dict[str, ImportedFile]:
    """`searched` has modules' names, each with the folders in which Python looked for it."""
    survey, absent = Survey(), []
    for name, folders in searched.items():
        top = name.partition(".")[0]
        if (module := sys.modules.get(name)) is not None:
            if not libraries.is_library(module) and source_of(getattr(module, "__dict__", {})):
                survey.home(vars(module))
        elif not libraries.is_library(sys.modules.get(top)):
            # Its import failed. Mending the file, or making it, changes what the step does.
            stems = (os.path.join(os.path.abspath(folder), *name.split(".")) for folder in folders)
            for path in (stem + end for stem in stems for end in (".py", "/__init__.py")):
                if libraries.is_installed(top, path):
                    continue
                if os.path.isfile(path):
                    survey.add_source(name, ModuleSource.read(path))
                elif top not in sys.modules:
                    absent.append(path)
    found = {os.path.abspath(each.file): digests.of_bytes(each.text) for each in survey.sources.values() if each.file}
    now: dict[str, str | None] = {**dict.fromkeys(absent), **found}
    return {path: ImportedFile(_loaded.setdefault(path, digest), direct) for path, digest in now.items()}


def _forget_outdated(known: Iterable[str]) -> None:
    """A process that outlives a build must not run the old copy of a module that has been edited since."""
    now = {path: file_digest(path) for path in (*known, *_loaded)}
    if all(_loaded.get(path, "") == digest for path, digest in now.items()):
        return
    # All of them go, because those that have not changed may hold functions of those that have.
    for name, module in list(sys.modules.items()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str) and os.path.abspath(file) in now:
            del sys.modules[name]
    for path in now:
        # Python takes a .pyc for fresh if its source was edited within the same second and has the same size.
        with suppress(OSError):
            if os.stat(compiled := importlib.util.cache_from_source(path)).st_ctime_ns <= os.stat(path).st_ctime_ns:
                os.unlink(compiled)
    _loaded.clear()
    _loaded.update(now)
    importlib.invalidate_caches()
