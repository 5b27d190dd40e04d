"""The user's function as a worker holds it: loaded and set up once, with its arguments."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, Literal

import numpy as np

from shardwright.core import ids
from shardwright.core.errors import BuildError
from shardwright.core.records.batch import Batch
from shardwright.core.usercode import Captured, callable_of, report

Verb = Literal["map", "flat_map", "filter"]

USER_ERRORS = (Exception, SystemExit)
"""`sys.exit()` in a function is that function's failure, not a reason for the worker to end."""

_loading = threading.RLock()


class WrongResult(Exception):
    """The function ran, and gave something that its step cannot use."""


class UserFunction:
    def __init__(self, code: Captured, label: str, extras: tuple[str, ...]) -> None:
        self.code = code
        self.label = label
        self.extras = extras
        """Which of `index`, `file`, `rng` and `state` the function declares."""
        self._function: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction, (self.code, self.label, self.extras)

    def function(self) -> Callable[..., Any]:
        with _loading:
            if self._function is None:
                self._function = self._load()
            return self._function

    def arguments(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """The `index`, `file` and `rng` of each record, as far as the function declares them."""
        columns = self._origins(batch)
        if "index" in columns:
            columns["index"] = columns["index"].tolist()
        if "rng" in self.extras:
            columns["rng"] = _generators(batch)
        if not columns:
            return repeat({})
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    def batch_arguments(self, batch: Batch) -> dict[str, Any]:
        return self._origins(batch) | ({"rng": next(_generators(batch))} if "rng" in self.extras else {})

    def reject(self, batch: Batch, position: int, error: BaseException, context: str = "") -> None:
        if isinstance(error, WrongResult):
            batch.reject(position, f"{self.label} {error}{context}")
        else:
            message = f"{type(error).__name__}: {error}".removesuffix(": ")
            batch.reject(position, f"{self.label} raised {message}{context}", error)

    def _origins(self, batch: Batch) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        if "index" in self.extras:
            columns["index"] = batch.origins.row.copy()
        if "file" in self.extras:
            columns["file"] = list(map(batch.scope.file_name, batch.origins.file.tolist()))
        return columns

    def _load(self) -> Callable[..., Any]:
        doing = "loading"
        try:
            loaded = self.code.load()
            function, setup = callable_of(loaded["function"]), callable_of(loaded["setup"])
            doing = "the `setup` of"
            state = None if setup is None else setup(**loaded.get("setup_kwargs", {}))
        except USER_ERRORS as error:
            raise BuildError(f"{doing} {self.label} failed in a worker:", *report(error).split("\n")) from None
        kwargs = loaded["kwargs"] | ({"state": state} if "state" in self.extras else {})
        return partial(function, **kwargs) if kwargs else function


def _generators(batch: Batch) -> Iterator[np.random.Generator]:
    seeds = ids.draw(batch.origins.id, "rng", batch.scope.seed).tolist()
    # Named, because numpy is free to change the generator behind `default_rng`.
    return (np.random.Generator(np.random.PCG64(seed)) for seed in seeds)
