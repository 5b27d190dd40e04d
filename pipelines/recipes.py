"""From recipes to definitions: for each, five assets, their checks, two jobs, a sensor and perhaps a schedule."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import dagster as dg

from shardwright.assets.checks import dataset_checks
from shardwright.assets.definitions import stage_assets
from shardwright.assets.entries import Entry
from shardwright.assets.steps import COMPUTE, STORAGE
from shardwright.core.errors import RecipeError
from shardwright.core.storage.urls import without_credentials
from shardwright.engine.prepared import PreparedRecipe
from shardwright.pipelines.jobs import build_job, build_schedule, repair_job
from shardwright.pipelines.sensors import inputs_sensor
from shardwright.recipe import Recipe
from shardwright.resources import Compute, Storage

# Definitions merge only if a resource's key names the very same object in each.
_STORAGE, _COMPUTE = Storage(), Compute()
_MAX_REJECTED, _QUIET_SECONDS = 0.01, 30
_NOT_RECIPES = ("dagster.yaml", "workspace.yaml")


def recipe_definitions(
    recipe: Recipe | str | os.PathLike[str],
    *,
    deps: Iterable[Any] = (),
    storage: Storage = _STORAGE,
    compute: Compute = _COMPUTE,
    max_rejected: float = _MAX_REJECTED,
    quiet_seconds: int = _QUIET_SECONDS,
) -> dg.Definitions:
    """A recipe's definitions, to give to `Definitions.merge` beside your own.

    `deps` are the assets that produce its inputs. The `rejected_share` check warns above `max_rejected`.
    The sensor starts a run once the inputs have stayed the same for `quiet_seconds`. Recipes that are
    merged share one `storage` and one `compute`.

    A broken recipe does not raise: its assets show the error, and fail with it until it is mended.
    """
    if not 0 <= max_rejected <= 1:
        raise RecipeError(f"max_rejected is a share from 0 to 1, not {max_rejected}")
    if quiet_seconds < 0:
        raise RecipeError(f"quiet_seconds cannot be negative, as {quiet_seconds} is")
    return _definitions(Entry.of(recipe), deps, storage, compute, max_rejected, quiet_seconds)


def folder_definitions(path: Path) -> dg.Definitions:
    """The definitions of one recipe file, or of each that lies directly in a folder."""
    files = [each for each in sorted(path.iterdir()) if _is_recipe(each)] if path.is_dir() else [path]
    if not files or not path.exists():
        raise RecipeError(f"SHARDWRIGHT_RECIPES: {path.absolute()} is neither a recipe nor a folder with .yaml files")
    by_name: dict[str, list[Entry]] = {}
    for entry in map(Entry.of, files):
        by_name.setdefault(entry.name, []).append(entry)
    return dg.Definitions.merge(
        *(_definitions(_only(each), (), _STORAGE, _COMPUTE, _MAX_REJECTED, _QUIET_SECONDS) for each in by_name.values())
    )


def _is_recipe(file: Path) -> bool:
    return file.suffix in (".yaml", ".yml") and not file.name.startswith(".") and file.name not in _NOT_RECIPES


def _only(namesakes: list[Entry]) -> Entry:
    first, *others = namesakes
    if not others:
        return first
    files = " and ".join(str(each.origin) for each in namesakes)
    return replace(first, problem=f"{files} are each called {first.name!r} in Dagster: give each its own `name`")


def _definitions(
    entry: Entry, deps: Iterable[Any], storage: Storage, compute: Compute, max_rejected: float, quiet_seconds: int
) -> dg.Definitions:
    cron = None
    prepared: PreparedRecipe | str
    try:
        recipe = entry.load()
        cron = recipe.run.schedule  # read first, so that the schedule stays even if `prepare` fails
        prepared = PreparedRecipe.prepare(recipe)
    except Exception as error:  # of any kind, or one recipe would hide all the others
        prepared = without_credentials(str(error))
        dg.get_dagster_logger("shardwright").warning("recipe %s is broken: %s", entry.name, prepared)
    assets = stage_assets(entry, prepared, deps)
    job = build_job(entry, assets)
    return dg.Definitions(
        assets=assets,
        asset_checks=[dataset_checks(entry, max_rejected)],
        jobs=[job, repair_job(entry, assets)],
        sensors=[inputs_sensor(entry, job, quiet_seconds, broken=isinstance(prepared, str))],
        schedules=[build_schedule(entry, job, cron)] if cron else [],
        resources={STORAGE: storage, COMPUTE: compute},
    )
