"""A recipe as Dagster knows it: a name, and a way to read it as it is now."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import dagster as dg

from shardwright.core.errors import RecipeError
from shardwright.recipe import Recipe
from shardwright.recipe.files import read_keys


@dataclass(frozen=True)
class Entry:
    name: str
    """Valid in Dagster."""
    origin: Recipe | Path
    problem: str | None = None
    """What is wrong with the name, which only new definitions can mend."""

    @classmethod
    def of(cls, recipe: Recipe | str | os.PathLike[str]) -> Self:
        """Never raises: even a broken recipe needs a name to be reported under."""
        origin = recipe if isinstance(recipe, Recipe) else Path(os.path.abspath(recipe))
        given = origin.name if isinstance(origin, Recipe) else _name_in(origin)
        name = re.sub(r"\W", "_", given, flags=re.ASCII)
        if name.strip("_"):
            return cls(name, origin)
        return cls(name, origin, f"{given!r} cannot name Dagster assets: set a `name` with ASCII letters or digits")

    @property
    def build_job(self) -> str:
        return f"build_{self.name}"

    @property
    def repair_job(self) -> str:
        return f"repair_{self.name}"

    def key(self, stage: str) -> dg.AssetKey:
        return dg.AssetKey([self.name, stage])

    def load(self) -> Recipe:
        if self.problem:
            raise RecipeError(self.problem)
        recipe = self.origin if isinstance(self.origin, Recipe) else Recipe.from_file(self.origin)
        if (cron := recipe.run.schedule) is not None:
            try:
                dg.ScheduleDefinition(name="trial", job_name="trial", cron_schedule=cron)
            except dg.DagsterInvalidDefinitionError:
                raise RecipeError(f"run.schedule: {cron!r} is not a cron schedule, such as '0 3 * * *'") from None
        return recipe


def _name_in(file: Path) -> str:
    with suppress(Exception):  # `load` meets it again, and reports it
        if isinstance(name := read_keys(file, {})["name"], str) and name:
            return name
    return file.stem or "_"
