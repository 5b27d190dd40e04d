"""Checks of the arguments that the loaders share."""

import operator
from typing import Any

from shardwright.core.errors import RecipeError, suggest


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
