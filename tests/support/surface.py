"""Prints the public surface, one fact to a line."""

import dataclasses
import inspect

from pydantic import BaseModel

import shardwright
from shardwright import pipelines, plugins, resources
from shardwright.cli import command_line
from shardwright.core.records.batch import Origins, Scope
from shardwright.engine.forecast import Forecast
from shardwright.formats import FORMATS
from shardwright.recipe import Recipe, sections
from shardwright.recipe.inputs import Input
from shardwright.sources import SOURCES
from shardwright.sources.tokens import HeaderlessTokens
from shardwright.steps import STEPS


def parameters(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({each.name}{default}) {where}"


def keys(name, model):
    for key, field in model.model_fields.items():
        default = "required" if field.is_required() else "optional" if field.default_factory else repr(field.default)
        yield f"{name}.{field.alias or key}: {default}"
        if inspect.isclass(field.default_factory) and issubclass(field.default_factory, BaseModel):
            yield from keys(f"{name}.{field.alias or key}", field.default_factory)


def members(name, value):
    if inspect.isfunction(value):
        yield from parameters(name, value)
        return
    yield name
    if issubclass(value, BaseException):
        yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-3])
        return
    if issubclass(value, BaseModel):
        yield from keys(name, value)
        if value in (resources.Compute, resources.Storage):  # their methods are for the assets alone
            return
    else:
        yield from parameters(name, value)
    # The token loaders get their common methods from a base that is not public itself.
    bases = [base for base in value.__mro__[1:] if base.__module__.startswith("shardwright.loaders")]
    for attribute, member in [item for each in (value, *bases) for item in vars(each).items()]:
        member = getattr(member, "__func__", member)
        if attribute.startswith(("_", "model_")):
            continue
        if inspect.isfunction(member):
            yield from parameters(f"{name}.{attribute}", member)
        elif isinstance(member, property):
            yield f"{name}.{attribute}"


def surface():
    for module in (shardwright, plugins, pipelines, resources):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    # A step meets these through its batches, without importing them.
    yield from members("Batch.origins", Origins)
    yield from members("Batch.scope", Scope)
    for contract in (plugins.Source, plugins.Step, plugins.Format):
        yield from (f"{contract.__name__} requires {name}" for name in contract.__abstractmethods__)
    for name, command in command_line.commands.items():
        yield f"command {name}"
        yield from (f"command {name} {option}" for each in command.params for option in each.opts)
    for name, result in [("build", shardwright.BuildResult), ("plan", Forecast)]:
        yield from (f"json {name}.{field.name}" for field in dataclasses.fields(result))
    parts = [sections.Dedup, sections.Split, sections.Mix, sections.Pack, sections.Chunk, sections.Output, sections.Run]
    for model in (Recipe, Input, *parts):
        yield from keys(f"recipe {model.__name__.lower()}", model)
    for registry in (STEPS, SOURCES):
        for name in registry.builtin:
            yield from keys(f"{registry.kind} {name}", registry.get(name))
    yield from keys("source tokens", HeaderlessTokens)
    for name in FORMATS.builtin:
        yield from (f"format {name} {option}" for option in ("filename", *FORMATS.get(name).options))
    from shardwright.pipelines.definitions import defs

    graph = defs.resolve_asset_graph()
    yield from (f"asset {key.to_user_string()}" for key in graph.get_all_asset_keys())
    yield from (f"check {key.to_user_string()}" for key in graph.asset_check_keys)
    yield from (f"dagster {each.name}" for each in (*defs.jobs, *defs.sensors))


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
