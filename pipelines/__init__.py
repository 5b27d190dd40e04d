"""Recipes as Dagster definitions. Importing this package neither imports Dagster nor reads a recipe."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwright.pipelines.recipes import recipe_definitions

__all__ = ["recipe_definitions"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardwright.pipelines import recipes

    return getattr(recipes, name)
