"""Sources, steps and formats by name: our own, then those of installed plug-ins."""

import importlib
from functools import cached_property
from typing import Generic, TypeVar

from shardwright.core.errors import RecipeError, suggest

Member = TypeVar("Member")


class Registry(Generic[Member]):
    """Maps names to `module:Class`. A member is imported when it is first asked for.

    A package adds members through the entry-point group `shardwright.<kind>s`.
    """

    def __init__(self, kind: str, builtin: dict[str, str]) -> None:
        self.kind = kind
        self.builtin = builtin

    def names(self) -> list[str]:
        return list(self.builtin | self._plugins)

    def get(self, name: str) -> type[Member]:
        target = self.builtin.get(name) or self._plugins.get(name)
        if target is None:
            raise RecipeError(f"unknown {self.kind} {name!r}: {suggest(name, self.names())}")
        module, _, attribute = target.partition(":")
        return getattr(importlib.import_module(module), attribute)

    @cached_property
    def _plugins(self) -> dict[str, str]:
        from importlib.metadata import entry_points

        found = entry_points(group=f"shardwright.{self.kind}s")
        return {point.name: point.value for point in sorted(found, key=lambda point: point.name)}
