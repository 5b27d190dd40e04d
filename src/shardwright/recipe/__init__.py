"""The recipe: one dataset, described in YAML or in Python."""

from shardwright.recipe.model import Recipe

__all__ = ["Recipe"]
