"""Every error that Shardwright raises on purpose. Each holds only text, so it survives pickling."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


def escaped(line: str) -> str:
    """One line for a person to read. A name or a value in it can neither steer the terminal nor begin another line."""
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in line)


def escaped_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(escaped, lines))


class ShardwrightError(Exception):
    """The base of all our errors. The command prints the message and exits with `exit_status`.

    Each argument is one line of the message, and is shown escaped.
    """

    exit_status = 1

    @property
    def lines(self) -> list[str]:
        return [escaped(str(line)) for line in self.args]

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def at(self, place: object) -> list[str]:
        """The lines, for an error that also names the place."""
        first, *rest = self.lines or [""]
        return [f"{place}: {first}", *rest]


class RecipeError(ShardwrightError, ValueError):
    """A wrong call or recipe."""

    exit_status = 2


class DataError(ShardwrightError, ValueError):
    """An input, a record or a stored shard that cannot be used as it is."""


class BuildError(ShardwrightError):
    """A build that cannot go on: a worker that keeps dying, a time-out."""


class StageTooEarly(BuildError):
    """The stage before this one has not done all its work on this snapshot of the inputs."""


class StorageError(ShardwrightError, OSError):
    """A disk or an object store that failed or refused."""


class AccessDenied(StorageError, PermissionError):
    """A store's policy does not cover this place."""


@contextmanager
def storage_errors() -> Iterator[None]:
    """Give the operating system's errors one clear line."""
    try:
        yield
    except (ShardwrightError, BrokenPipeError):
        raise
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
        raise StorageError(cause) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or all of them."""
    known = sorted(choices)
    in_another_case = [each for each in known if each.casefold() == word.casefold()]
    if nearest := in_another_case or difflib.get_close_matches(word, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(known)}" if known else "there are none"


def version_of(library: str, purpose: str, install: str) -> str:
    """The version of an optional dependency whose package and module have the same name."""
    from importlib.metadata import version

    require(library, purpose, install)
    return version(library)


def require(module: str, purpose: str, install: str) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise RecipeError(f"{purpose} needs {error.name}, which is not installed: install {install}") from None
