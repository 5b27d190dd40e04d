"""Checks of the arguments that the loaders share."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from shardwright.core.errors import RecipeError, require, suggest


def whole(name: str, value: Any, least: int | None = None) -> int:
    """A plain int from any integer type, so that it is exact at any size and fit for JSON."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise RecipeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise RecipeError(f"{name} must be at least {least}, not {number}")
    return number


def rank_in_world(rank: Any, world_size: Any) -> tuple[int, int]:
    rank, world_size = whole("rank", rank), whole("world_size", world_size, 1)
    if not 0 <= rank < world_size:
        raise RecipeError(f"rank {rank} is outside a world of size {world_size}, whose ranks are 0 to {world_size - 1}")
    return rank, world_size


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise RecipeError(f"{name} cannot be {value!r}: {suggest(str(value), choices)}")
    return value


def tensor_maker(tensors: str) -> Callable[[Any], Any] | None:
    """What turns numpy's arrays into the kind that `tensors` names. None for numpy's own."""
    if one_of("tensors", tensors, ("numpy", "torch")) == "numpy":
        return None
    return require("torch", 'tensors="torch"', "torch").from_numpy


def named_sources(name: str, sources: Any) -> list[str]:
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(each, str) for each in sources):
        raise RecipeError(f"{name} must map one or more names to the datasets that are mixed")
    return list(sources)
