"""Prints docs/recipe.schema.json, from the recipe's model and the registered steps and sources."""

import inspect
import json

from shardwright.formats import FORMATS
from shardwright.recipe import Recipe, sections
from shardwright.recipe.inputs import Input
from shardwright.sources import SOURCES
from shardwright.sources.tokens import HeaderlessTokens
from shardwright.steps import STEPS

TEXT = {"type": "string"}
VARIABLE = {"type": "string", "pattern": r"\$\{"}


def reference(name):
    return {"$ref": f"#/$defs/{name}"}


def one_or_more(schema):
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def value_schema(field):
    """What YAML may hold for a field, which is wider than its type: `100M`, `${VAR}`, one name for a list."""
    from pydantic import TypeAdapter

    annotation = str(field.annotation)
    if "Callable" in annotation:
        return TEXT
    if "ReadOptions" in annotation:
        return one_or_more(reference("input"))
    for name, section in inspect.getmembers(sections, inspect.isclass):
        if f"sections.{name}" in annotation:
            return model_schema(section)
    exact = TypeAdapter(field.annotation).json_schema()
    is_quantity = "parse_quantity" in f"{field.metadata} {annotation}"
    is_names = "one_or_more" in f"{field.metadata} {annotation}"
    return {"anyOf": [*exact.get("anyOf", [exact]), TEXT if is_quantity or is_names else VARIABLE]}


def model_schema(model, **given):
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    properties = {
        key: ({"description": field.description} if field.description else {}) | (given.get(key) or value_schema(field))
        for key, field in fields.items()
    }
    required = [key for key, field in fields.items() if field.is_required()]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def recipe_schema():
    steps = {"type": "array", "items": reference("step")}
    one_input = model_schema(Input, steps=steps, path=TEXT)
    for source in (*map(SOURCES.get, SOURCES.builtin), HeaderlessTokens):
        for key, option in model_schema(source)["properties"].items():
            one_input["properties"].setdefault(key, option)
    output = model_schema(sections.Output, format={"anyOf": [{"enum": list(FORMATS.builtin)}, TEXT]})
    recipe = model_schema(
        Recipe,
        inputs=one_or_more(reference("input")),
        dedup=one_or_more(model_schema(sections.Dedup)),
        steps=steps,
        splits={"type": "object", "additionalProperties": {"anyOf": [{"const": "rest"}, model_schema(sections.Split)]}},
        output=output,
    )
    step = {name: model_schema(STEPS.get(name)) for name in STEPS.builtin}
    definitions = {
        "input": {"anyOf": [TEXT, one_input]},
        "step": {"type": "object", "properties": step, "minProperties": 1, "maxProperties": 1},
    }
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Shardwright recipe"}
    return header | recipe | {"$defs": definitions}


if __name__ == "__main__":
    print(json.dumps(recipe_schema(), indent=1))
