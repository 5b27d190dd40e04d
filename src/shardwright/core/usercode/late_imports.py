"""The user's modules that a step imports while it runs, and that no reading of its code could have found.

After `sys.path.insert` inside a function, say. Python imports them as usual, and we note their files.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardwright.core import digests
from shardwright.core.usercode import libraries
from shardwright.core.usercode.modules import foreign_imports, source_of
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

    def __init__(self, known: Iterable[str]) -> None:
        """`known` has the files that the step imported in earlier builds."""
        _forget_outdated(known)
        self._asked: set[str] = set()
        self._arrived: set[str] = set()
        self._reported: set[tuple[str, bool]] = set()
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
        files = {}
        for names, direct in ((self._arrived, False), (self._asked, True)):
            survey = Survey()
            for name in [name for name in names if (name, direct) not in self._reported]:
                self._reported.add((name, direct))
                module = sys.modules.get(name)
                if module and not libraries.is_library(module) and source_of(getattr(module, "__dict__", {})):
                    survey.home(vars(module))
            for source in survey.sources.values():
                if source.file:
                    path = os.path.abspath(source.file)
                    files[path] = ImportedFile(_loaded.setdefault(path, digests.of_bytes(source.text)), direct)
        return files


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
