"""`map`, `flat_map` and `filter`: the user's own function, on each record or on each batch."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from shardwright.core import digests, usercode
from shardwright.core.errors import RecipeError, require, suggest
from shardwright.core.options import Quantity
from shardwright.core.storage.urls import without_credentials
from shardwright.steps import per_batch, per_record
from shardwright.steps.base import Operation, Step
from shardwright.steps.calls import UserFunction, Verb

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
    batch: Literal["dict", "pandas", "arrow", "datasets"] | None = Field(
        None, description="Give the function many records at once, in this form."
    )
    batch_size: Quantity | None = Field(None, description="Records in each batch. Default: 1000.")
    aligned: bool = Field(
        False, description="Row i of a batch's result comes from its row i, and keeps that record's id."
    )
    saves: bool = Field(
        False, description="The function gets a batch and a path, and calls `save_to_disk(path)` on its result."
    )
    setup: Function | None = Field(
        None, description="A function that each worker runs once; a parameter `state` gets its result."
    )
    setup_kwargs: dict[str, Any] = Field({}, description="Keyword arguments for `setup`.")
    depends_on: Annotated[tuple[str, ...], BeforeValidator(_paths)] = Field(
        (), description="Files, folders or globs that the function reads."
    )
    cache_key: str | int | None = Field(
        None, description="Stands in for the code and the values that it uses: change it when they change."
    )

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if (self.batch_size or self.aligned) and not self.batch:
            option = "batch_size" if self.batch_size else "aligned"
            raise ValueError(f"`{option}` goes with `batch`: dict, pandas, arrow or datasets")
        if self.saves and (not self.batch or self.verb == "filter"):
            raise ValueError("`saves` goes with `map` or `flat_map`, and a `batch` such as `datasets`")
        if self.setup_kwargs and self.setup is None:
            raise ValueError("`setup_kwargs` goes with `setup`")
        return self

    def prepare(self, folder: str) -> Operation:
        if self.batch == "datasets" or self.saves:
            require("datasets", "`saves`" if self.saves else "`batch: datasets`", "shardwright[datasets]")
        name = usercode.name_of(self.function)
        label = f"{self.verb} function {name}"
        value = self._resolved(folder)
        extras = self._extras(usercode.callable_of(value["function"]), label)
        self._check_setup(usercode.callable_of(value["setup"]), label)
        code = usercode.capture(value, folder, label, counted=self._stand_in)
        call = UserFunction(code, label, extras, self.saves)
        size = self.batch and (self.batch_size or DEFAULT_BATCH_SIZE)
        apply = (
            per_batch.PerBatch(call, self.verb, self.batch, size, self.aligned)
            if self.batch and size
            else per_record.PerRecord(call, self.verb)
        )
        files = usercode.digest_files(self.depends_on, folder)
        libraries = usercode.versions([self.batch]) if self.batch and self.batch != "dict" else {}
        named = zip(self.depends_on, files, strict=True)
        return Operation(
            apply=usercode.Watched(apply, self.depends_on, folder, files) if files else apply,
            fingerprint=digests.of_json(code.fingerprint, files),
            environment=code.environment | libraries | usercode.namesakes(self.depends_on, folder),
            details=code.details | {f"file {_shown(pattern)}": digests.of_json(own) for pattern, own in named},
            watch_imports=self.cache_key is None,
            label=None if name.endswith("<lambda>") else name.rpartition(":")[2],
            one_to_one=self.aligned if self.batch and self.verb != "filter" else self.verb == "map",
            batch_size=size,
            shareable=True,
            rejoin=None if self.batch else partial(per_record.rejoined, self.verb),
            spans_files=self.aligned,
            filters=self.verb == "filter",
            renumbers=bool(self.batch) and not self.aligned and self.verb != "filter",
            reports_progress="progress" in extras,
            uses_seed="rng" in extras,
            warnings=list(_overridden(usercode.callable_of(value["function"]), extras)),
        )

    def previous_fingerprint(self, folder: str) -> str:
        code = usercode.first_release_fingerprint(self._stand_in or self._resolved(folder), folder)
        return digests.of_json(code, usercode.digest_files(self.depends_on, folder))

    def _resolved(self, folder: str) -> dict[str, Any]:
        function, setup = usercode.resolve([self.function, self.setup], folder)
        value = {"function": function, "setup": setup, "kwargs": self.kwargs}
        return value | ({"setup_kwargs": self.setup_kwargs} if self.setup_kwargs else {})

    @property
    def _stand_in(self) -> list[Any] | None:
        """What counts instead of the code, where there is a `cache_key`."""
        if self.cache_key is None:
            return None
        return [self.cache_key, self.kwargs, *([self.setup_kwargs] if self.setup_kwargs else [])]

    def describe(self) -> dict[str, Any]:
        options = {
            "function": usercode.name_of(self.function),
            "kwargs": _shown(self.kwargs) or None,
            "batch": self.batch,
            "batch_size": self.batch_size,
            "aligned": self.aligned or None,
            "saves": self.saves or None,
            "setup": None if self.setup is None else usercode.name_of(self.setup),
            "setup_kwargs": _shown(self.setup_kwargs) or None,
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
        others = list(signature.parameters.values())[1 + self.saves :]
        named = [each.name for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        given = {*self.kwargs, *(function.keywords if isinstance(function, partial) else ())}
        offered = ["index", "rng", *(["state"] if self.setup is not None else [])]
        # A parameter such as `file="words.txt"` or `progress=False` is the function's own.
        if_required = ["file", *(["progress"] if self.batch else [])]
        offered += [each.name for each in others if each.name in if_required and each.default is each.empty]
        extras = tuple(name for name in offered if name in named and name not in given)
        if not any(each.kind is each.VAR_KEYWORD for each in others):
            for name in self.kwargs:
                if name not in named:
                    raise RecipeError(f"{label} takes no keyword argument {name!r}: {suggest(name, named)}")
        try:
            signature.bind(*[None] * (1 + self.saves), **self.kwargs, **dict.fromkeys(extras))
        except TypeError as error:
            what = "a batch, a path" if self.saves else "a batch" if self.batch else "a record"
            raise RecipeError(f"{label} cannot be called with {what} and its `kwargs`: {error}") from None
        return extras

    def _check_setup(self, setup: Any, label: str) -> None:
        try:
            signature = inspect.signature(setup)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(**self.setup_kwargs)
        except TypeError as error:
            raise RecipeError(f"the `setup` of {label} cannot be called with its `setup_kwargs`: {error}") from None


def _overridden(function: Any, extras: tuple[str, ...]) -> Iterator[str]:
    """In `pick(row, index=2)` the parameter is probably the function's own."""
    for name in sorted({"index", "rng"}.intersection(extras)):
        default = inspect.signature(function).parameters[name].default
        if default is not None and default is not inspect.Parameter.empty:
            yield (
                f"the parameter `{name}` gets each record's own {name}, and never its default: "
                "rename it, or confirm this by removing the default"
            )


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
