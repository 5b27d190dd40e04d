"""Values that lead to the user's code, frozen together with their fingerprint."""

from collections.abc import Callable, Set
from contextlib import suppress
from pickle import PickleBuffer
from typing import Any

from shardwright.core import digests
from shardwright.core.errors import RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.usercode import libraries, pickling
from shardwright.core.usercode.fingerprint import Walk
from shardwright.core.usercode.pickling import Member
from shardwright.core.usercode.survey import Survey

_ADVICE = "make connections, open files and such in the step's `setup`"


@frozen
class Captured:
    fingerprint: str
    """The same in any folder and on any machine."""
    environment: dict[str, str]
    """The versions of the libraries that the code uses, and the places that it names."""
    details: dict[str, str]
    """What the fingerprint is made of, by name."""
    payload: bytes

    def load(self) -> Any:
        """A fresh copy of the value, as it was when it was captured."""
        return pickling.loads(self.payload)


def capture(value: dict[str, Any], folder: str, label: str, counted: Any = None) -> Captured:
    """`counted` stands in for the value in the fingerprint. `label` is what messages call it."""
    walk = Walk(folder)
    try:
        fingerprint = walk.finish(value)
    except RecursionError:
        raise RecipeError(f"{label} uses a value that is nested too deeply; make it in `setup`") from None
    payload = _pickled(value, walk.survey, label)
    if counted is not None:
        walk = Walk(folder)
        fingerprint = walk.finish(counted)
    details = {name: walk.digest(each).hex() for name, each in value.items() if counted is None or "kwargs" in name}
    environment = libraries.versions(walk.survey.libraries)
    if walk.paths:
        environment["absolute paths"] = digests.of_bytes(ascii(sorted(walk.paths)).encode())
    return Captured(fingerprint, environment, details | walk.details, payload)


def first_release_fingerprint(value: Any, folder: str) -> str:
    return Walk(folder, whole_modules=True).finish(value)


def dumps_data(value: Any, buffer_callback: Callable[[PickleBuffer], None] | None = None) -> bytes:
    """Pickle for `loads`, or raise `HoldsUserCode`. `buffer_callback` is pickle's own."""
    return pickling.Pickler(None, buffer_callback=buffer_callback).pickled(value)


def dumps(value: Any, label: str) -> bytes:
    """Pickle data that may hold instances of the user's classes, for `loads`."""
    try:
        return dumps_data(value)
    except Exception:  # the longer way either succeeds or explains
        walk = Walk()
        walk.finish(value)
        return _pickled(value, walk.survey, label)


def _pickled(value: Any, survey: Survey, label: str) -> bytes:
    """Whole if it can be. Otherwise without some globals, and only at last without optional members too."""
    with suppress(Exception):
        return _rehearsed(value, survey, set())
    optional = pickling.optional_members(survey)
    rerun = _unpicklable_globals(survey, optional.keys(), label)
    with suppress(Exception):
        return _rehearsed(value, survey, rerun)
    withheld = {
        (cls, name): f"{cls.__qualname__}.{name} cannot be sent to the workers ({error}): {_ADVICE}"
        for (cls, name), each in optional.items()
        if (error := _failure(each, survey, rerun | optional.keys()))
    }
    try:
        return _rehearsed(value, survey, rerun | withheld.keys(), withheld)
    except Exception as error:
        raise RecipeError(f"{label} cannot be sent to the workers ({error}): {_ADVICE}") from None


def _rehearsed(
    value: Any, survey: Survey, left_out: Set[Member], withheld: dict[tuple[type, str], str] | None = None
) -> bytes:
    payload = pickling.Pickler(survey, left_out, withheld).pickled(value)
    pickling.Rehearsal(payload).load()
    return payload


def _failure(value: Any, survey: Survey, left_out: Set[Member]) -> Exception | None:
    try:
        _rehearsed(value, survey, left_out)
    except Exception as error:
        return error
    return None


def _unpicklable_globals(survey: Survey, optional: Set[Member], label: str) -> set[Member]:
    """Those that workers must make for themselves, which they can only do for a module."""
    used = [(home, name) for home in survey.homes.values() for name in sorted(home.used)]
    everything = {*used, *optional}
    found: set[Member] = set()
    for home, name in used:
        if error := _failure(home.globals[name], survey, everything):
            if home.source is not None:
                found.add((home, name))
            elif (home, name) not in survey.optional_globals:  # else the members that use it are withheld
                raise RecipeError(
                    f"{label} uses the global {name!r}, which cannot be sent to the workers ({error}): {_ADVICE}"
                )
    return found
