"""Installed libraries, which count by their version. Everything else, editable installs too, is the user's."""

import builtins
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from shardwright.core import digests

_SITE = re.compile(r".*?[/\\](site|dist)-packages(?=[/\\])")


def spec_of(top: str) -> ModuleSpec | None:
    """Where a top-level module would be imported from, without importing it."""
    specs = (finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def place_of(spec: ModuleSpec) -> str | None:
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


def is_installed(top: str, place: str | None) -> bool:
    """Whether the top-level module in this file or folder is a library. A built-in one has no place."""
    return place is None or top == "shardwright" or place.startswith(_stdlib()) or _site(top, place) is not None


def is_library(module: Any) -> bool:
    name = getattr(module, "__name__", None)
    if not isinstance(module, ModuleType) or name is None or name == "__main__":
        return False
    own = vars(module)
    if isinstance(names := own.get("__builtins__"), dict) and names is not vars(builtins):
        return False  # made by our Importer, wherever its file lies
    if own.get("__file__") and not own["__file__"].endswith(".py"):
        return True  # compiled, so it can only be imported
    top = sys.modules.get(name.partition(".")[0])
    spec = own.get("__spec__") if own.get("__file__") else getattr(top, "__spec__", None)
    if spec is None:
        return bool(own.get("__file__")) and is_installed(name.partition(".")[0], own["__file__"])
    return is_installed(name.partition(".")[0], place_of(spec))


def library_name(value: Any) -> tuple[str, str] | None:
    """The module and the name under which a library offers this very function or class."""
    owner = getattr(value, "__self__", None)
    names = [(getattr(value, "__module__", None), getattr(value, "__qualname__", None))]
    if owner is not None:  # such as `random.shuffle`, a method of a hidden generator
        names.append((type(owner).__module__, getattr(value, "__name__", None)))
    for module, name in names:
        if isinstance(module, str) and isinstance(name, str) and is_library(sys.modules.get(module)):
            found: Any = sys.modules[module]
            for part in name.split("."):
                found = getattr(found, part, None)
            if found is value:
                return module, name
    return None


def library_of(function: FunctionType) -> str | None:
    """The library module whose code a function is. Its `__module__` may be that of a function it wraps."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module.__name__ if module and is_library(module) and vars(module) is function.__globals__ else None


def versions(names: Iterable[str]) -> dict[str, str]:
    """The version of Python, and of the library behind each module's name."""
    found = {"python": "{}.{}".format(*sys.version_info)}
    for name in sorted(set(names)):
        top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        if file and not file.endswith(".py") and not is_installed(top, file):  # the user's own extension module
            found[name] = digests.of_bytes(Path(file).read_bytes())
        elif top not in sys.stdlib_module_names and top != "shardwright" and top not in found:
            spec = spec_of(top)
            found[top] = _version(top, place_of(spec) if spec else None)
    return found


@cache
def _stdlib() -> tuple[str, ...]:
    return tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})


@cache
def _site(top: str, place: str) -> str | None:
    """The folder that a module was installed into: site-packages, or one given to `pip install --target`."""
    if site := _SITE.match(place):
        return site[0]
    folders = (str(each.parent) for each in (Path(place), *Path(place).parents) if each.name.partition(".")[0] == top)
    return next((each for each in folders if any(_listed_files(info, top) for info in _infos(each))), None)


def _infos(site: str) -> list[Path]:
    return sorted(Path(site).glob("*.*-info"))


def _version(top: str, place: str | None) -> str:
    """`importlib.metadata` would read the file list of every installed package to answer this."""
    site = place and _site(top, place)
    if not place or not site:
        return "absent"
    owners = [each for each in _infos(site) if each.name.lower().startswith(f"{top.lower()}-")]
    owners = owners or [each for each in _infos(site) if _listed_files(each, top)]
    if not owners:
        return digests.of_bytes(Path(place).read_bytes()) if os.path.isfile(place) else "unknown"
    # A package from a folder or from git is often reinstalled under the same version.
    return ", ".join(
        f"{each.stem}+{digests.of_json(_listed_files(each, top))}" if (each / "direct_url.json").exists() else each.stem
        for each in owners
    )


def _listed_files(info: Path, top: str) -> list[str]:
    """The lines of a package's RECORD, with their checksums, that belong to one top-level module."""
    text = (info / "RECORD").read_text(errors="replace") if (info / "RECORD").is_file() else ""
    lines = text.splitlines() if top in text else []
    return sorted(line for line in lines if line.startswith((f"{top}/", f"{top}.")) and ".pyc," not in line)
