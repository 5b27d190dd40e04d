"""`map`, `flat_map` and `filter`: the user's own function, on each record or on each batch."""

import inspect
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from shardwright.core import digests, usercode
from shardwright.core.errors import RecipeError, require, suggest
from shardwright.core.options import Quantity
from shardwright.core.storage.urls import without_credentials
from shardwright.steps import per_batch, per_record
from shardwright.steps.base import Operation, Step
from shardwright.steps.calls import Call, Verb

DEFAULT_BATCH_SIZE = 1000
"""It decides published bytes, so it never changes."""

_TARGET = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_SECRET = re.compile(r"secret|passw|credential|auth|(^|_)(api_?key|key|token)$", re.IGNORECASE)


def _function(given: Any) -> Any:
    if callable(given) or (isinstance(given, str) and _TARGET.fullmatch(given) and ".py:" not in given):
        return given
    raise ValueError('expected "module:name", such as "cleaning:is_english" for a function in cleaning.py')


def _paths(given: Any) -> Any:
    listed = given if isinstance(given, list | tuple) else [given]
    return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in listed]


Function = Annotated[Any, AfterValidator(_function)]


class FunctionStep(Step):
    verb: ClassVar[Verb]

    function: Function = Field(description="`module:name`, beside the recipe or installed; or a callable.")
    kwargs: dict[str, Any] = Field({}, description="Keyword arguments for the function.")
    batch: Literal["pandas", "arrow", "datasets"] | None = Field(
        None, description="Give the function many records at once, in this form."
    )
    batch_size: Quantity | None = Field(None, description="Records in each batch. Default: 1000.")
    setup: Function | None = Field(
        None, description="A function that each worker runs once; a parameter `state` gets its result."
    )
    depends_on: Annotated[tuple[str, ...], BeforeValidator(_paths)] = Field(
        (), description="Files, folders or globs that the function reads."
    )
    cache_key: str | int | None = Field(
        None, description="Stands in for the code and the values that it uses: change it when they change."
    )

    @model_validator(mode="after")
    def _size_needs_batch(self) -> Self:
        if self.batch_size and not self.batch:
            raise ValueError("`batch_size` goes with `batch`: pandas, arrow or datasets")
        return self

    def prepare(self, folder: str) -> Operation:
        if self.batch == "datasets":
            require("datasets", "`batch: datasets`", "shardwright[datasets]")
        label = f"{self.verb} function {usercode.name_of(self.function)}"
        function, setup = usercode.resolve([self.function, self.setup], folder)
        extras = self._extras(usercode.callable_of(function), label)
        code = usercode.capture(
            {"function": function, "setup": setup, "kwargs": self.kwargs},
            folder,
            label,
            counted=None if self.cache_key is None else [self.cache_key, self.kwargs],
        )
        call = Call(code, label, extras)
        size = self.batch and (self.batch_size or DEFAULT_BATCH_SIZE)
        apply = (
            partial(per_batch.apply, call, self.verb, self.batch, size)
            if self.batch and size
            else partial(per_record.apply, call, self.verb)
        )
        files = usercode.digest_files(self.depends_on, folder)
        libraries = usercode.versions([self.batch]) if self.batch else {}
        return Operation(
            apply=usercode.Watched(apply, self.depends_on, folder, files) if files else apply,
            fingerprint=digests.of_json(code.fingerprint, files),
            environment=code.environment | libraries | usercode.namesakes(self.depends_on, folder),
            one_to_one=self.verb == "map" and not self.batch,
            batch_size=size,
            uses_seed="rng" in extras,
        )

    def describe(self) -> dict[str, Any]:
        options = {
            "function": usercode.name_of(self.function),
            "kwargs": _shown(self.kwargs) or None,
            "batch": self.batch,
            "batch_size": self.batch_size,
            "setup": None if self.setup is None else usercode.name_of(self.setup),
            "depends_on": _shown(self.depends_on) or None,
            "cache_key": self.cache_key,
        }
        return {name: value for name, value in options.items() if value is not None}

    def _extras(self, function: Any, label: str) -> tuple[str, ...]:
        """Which of the arguments that we offer the function declares. Refuses a call that cannot work."""
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # some functions written in C have none
            return ()
        others = list(signature.parameters.values())[1:]
        named = [each.name for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        given = {*self.kwargs, *(function.keywords if isinstance(function, partial) else ())}
        offered = ("index", "rng") if self.setup is None else ("index", "rng", "state")
        extras = tuple(name for name in offered if name in named and name not in given)
        if not any(each.kind is each.VAR_KEYWORD for each in others):
            for name in self.kwargs:
                if name not in named:
                    raise RecipeError(f"{label} takes no keyword argument {name!r}: {suggest(name, named)}")
        try:
            signature.bind(None, **self.kwargs, **dict.fromkeys(extras))
        except TypeError as error:
            what = "a batch" if self.batch else "a record"
            raise RecipeError(f"{label} cannot be called with {what} and its `kwargs`: {error}") from None
        return extras


class Map(FunctionStep):
    """The function returns the new record, or the new batch."""

    name = verb = "map"


class FlatMap(FunctionStep):
    """The function returns or yields any number of records, or of batches."""

    name = verb = "flat_map"


class Filter(FunctionStep):
    """The function says whether to keep the record, or each record of the batch."""

    name = verb = "filter"


def _shown(value: Any) -> Any:
    """A value as the manifest may show it. The fingerprint covers what this leaves out."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        if os.path.isabs(value) or "://" in value:
            return f".../{without_credentials(value).partition('?')[0].rpartition('/')[2].rpartition('@')[2]}"
        return value[:1000].encode(errors="replace").decode()
    if value is None or type(value) is bool or (type(value) in (int, float) and abs(value) < 2**63):
        return value
    if isinstance(value, list | tuple) and len(value) <= 100:
        return [_shown(each) for each in value]
    if isinstance(value, Mapping) and len(value) <= 100 and all(type(key) is str for key in value):
        return {
            key: "<hidden>" if isinstance(each, str) and _SECRET.search(key) else _shown(each)
            for key, each in value.items()
        }
    return f"<{type(value).__name__}>"
