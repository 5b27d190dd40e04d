"""The base of everything a user configures: frozen, typed, and strict about unknown keys."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from shardwright.core.errors import RecipeError, suggest

_QUANTITY = re.compile(r"([\d_]+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)

_PLAINER = {
    "missing": "this key is required",
    "int_parsing": "expected a whole number",
    "tuple_type": "expected a list",
    "dict_type": "expected a mapping of keys and values",
}


def parse_quantity(value: Any) -> Any:
    """`100M` and `64MB` are decimal, `64MiB` is binary."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    match = _QUANTITY.fullmatch(value.strip())
    # A bare B is refused: it means bytes to some and billions to others.
    if not match or (match[4] and not match[2]):
        raise ValueError(f"{value!r} is not a quantity; write it like 64, 100M, 2G, 64MB or 64MiB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    amount = Decimal(match[1]) * (1024 if match[3] else 1000) ** power
    if amount != int(amount):
        raise ValueError(f"{value!r} is not a whole number")
    return int(amount)


def one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


PathText = Annotated[str, BeforeValidator(_path_text), Field(min_length=1)]
Quantity = Annotated[int, BeforeValidator(parse_quantity), Field(gt=0, lt=2**63)]
Names = Annotated[tuple[str, ...], BeforeValidator(one_or_more)]


class Options(BaseModel):
    """A field's docstring is its description in the JSON Schema."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, arbitrary_types_allowed=True)

    @classmethod
    def recipe_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _suggest_keys(cls, given: Any) -> Any:
        if isinstance(given, cls):
            return given
        known = cls.recipe_keys()
        if not isinstance(given, Mapping):
            raise ValueError(cls._expected_mapping(known))
        if cls.model_config["extra"] == "forbid":
            for key in given:
                if isinstance(key, int) and given[key] is None:  # YAML reads {fraction: 0,05} as two keys
                    raise ValueError("a comma cannot be part of a number: write numbers like 0.05 or 10_000")
                if key not in known:
                    raise ValueError(f"unknown key {key!r}: {cls._advice_for(str(key))}")
        return given

    @model_validator(mode="wrap")
    @classmethod
    def _doubt_booleans(cls, given: Any, validate: Any) -> Any:
        """pydantic takes a boolean for a number, and to YAML `off` and `no` are booleans."""
        options = validate(given)
        for name, field in cls.model_fields.items() if isinstance(given, Mapping) else ():
            key, taken = field.alias or name, getattr(options, name)
            if isinstance(typed := given.get(key), bool) and type(taken) in (int, float):
                logging.getLogger("shardwright").warning(
                    f"`{key}` takes a number, so {'true, yes or on' if typed else 'false, no or off'} is read as "
                    f"{taken:g}. Write the number that you mean, or leave the key out"
                )
        return options

    @classmethod
    def _expected_mapping(cls, known: list[str]) -> str:
        if not known:
            return "it takes no options"
        needed = [field.alias or name for name, field in cls.model_fields.items() if field.is_required()] or known[:1]
        example = ", ".join(f"{key}: ..." for key in needed)
        return f"expected a mapping, such as {{{example}}}" + (
            f"; its keys are {', '.join(known)}" if known != needed else ""
        )

    @classmethod
    def _advice_for(cls, unknown: str) -> str:
        homes = [
            f"`{field.alias or name}`"
            for name, field in cls.model_fields.items()
            if isinstance(section := field.annotation, type(Options)) and unknown in section.recipe_keys()
        ]
        return f"it goes under {' or '.join(homes)}" if homes else suggest(unknown, cls.recipe_keys())


@contextmanager
def explained(where: str = "") -> Iterator[None]:
    """Turn pydantic's report into a `RecipeError` that names each key. Values are never echoed."""
    try:
        yield
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            if problem["type"] == "too_short" and problem["input"]:  # only because its members were refused
                continue
            steps = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem["loc"])
            place = (where + "".join(steps)).lstrip(".")
            cause = _PLAINER.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
            cause = cause.replace("Input should", "it should")  # in a recipe, an input is something else
            raised = problem.get("ctx", {}).get("error")
            first, *rest = raised.lines if isinstance(raised, RecipeError) else [cause]
            problems += [f"{place}: {first}" if place else first, *rest]
        raise RecipeError(*problems) from None
