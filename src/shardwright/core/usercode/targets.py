"""Functions as a recipe names them: `module:name`, or the callable itself."""

import traceback
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from shardwright.core.errors import RecipeError, suggest
from shardwright.core.usercode import modules
from shardwright.core.usercode.modules import Importer, ModuleFinder


class Target(NamedTuple):
    """A name in a module. Workers look it up themselves, so what it names need not pickle."""

    module: ModuleType
    name: str


def resolve(functions: Sequence[Any], folder: str) -> list[Any]:
    """Turn each `module:name` into a `Target`, from the files as they are now. They share their modules."""
    importer = Importer(ModuleFinder(folder))
    return [_target(each, importer) if isinstance(each, str) else each for each in functions]


def callable_of(function: Any) -> Any:
    if not isinstance(function, Target):
        return function
    found: Any = function.module
    for part in function.name.split("."):
        found = getattr(found, part)
    return found


def name_of(function: Any) -> str:
    """What messages and the manifest call a function: never with an address or a path."""
    if isinstance(function, str):
        return function
    if isinstance(function, partial):
        return name_of(function.func)
    name = getattr(function, "__qualname__", None)
    return (name if isinstance(name, str) else type(function).__qualname__).rpartition("<locals>.")[2]


def _target(text: str, importer: Importer) -> Target:
    module_name, _, name = text.partition(":")
    try:
        module = importer.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            file = f"{module_name.replace('.', '/')}.py"
            raise RecipeError(f"{text}: there is no {file} beside the recipe, and no such package") from None
        raise RecipeError(f"{text}: importing {module_name} failed:", *report(error).split("\n")) from None
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            choices = [each for each in dir(found) if not each.startswith("_") and callable(getattr(found, each))]
            raise RecipeError(f"{text}: {module_name} has no {part!r}: {suggest(part, choices)}")
        found = getattr(found, part)
    if not callable(found):
        raise RecipeError(f"{text} is a {type(found).__name__}, not a function")
    return Target(module, name)


def report(error: BaseException) -> str:
    """A traceback with only the user's part of the way."""
    summary = traceback.TracebackException.from_exception(error)
    ours = modules.__file__.removesuffix("core/usercode/modules.py")
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(ours)]
    return "".join(summary.format()).rstrip()
