"""The user's function as a worker holds it: loaded and set up once, with its arguments."""

import json
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shardwright.core import ids
from shardwright.core.errors import BuildError
from shardwright.core.records.batch import Batch
from shardwright.core.storage.temporary import temporary_path
from shardwright.core.timing import untimed
from shardwright.core.usercode import Captured, callable_of, report
from shardwright.steps.batch_progress import ignore

Verb = Literal["map", "flat_map", "filter"]

USER_ERRORS = (Exception, SystemExit)
"""`sys.exit()` in a function is that function's failure, not a reason for the worker to end."""

_loading = threading.RLock()


class WrongResult(Exception):
    """The function ran, and gave something that its step cannot use."""


class UserFunction:
    def __init__(self, code: Captured, label: str, extras: tuple[str, ...], saves: bool = False) -> None:
        self.code = code
        self.label = label
        self.extras = extras
        """Which of `index`, `file`, `rng`, `state` and `progress` the function declares."""
        self.saves = saves
        self._function: Callable[..., Any] | None = None
        self._mentions: dict[str, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction, (self.code, self.label, self.extras, self.saves)

    def function(self) -> Callable[..., Any]:
        if self._function is None:
            with untimed(), _loading:
                if self._function is None:
                    self._function = self._load()
        return self._function

    def mentions(self, name: str) -> bool:
        """Whether its module or its arguments spell a field's name anywhere."""
        if name not in self._mentions:
            self._mentions[name] = name.encode() in self.code.payload
        return self._mentions[name]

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

    def batch_arguments(self, batch: Batch, progress: Callable[[int], None] = ignore) -> dict[str, Any]:
        arguments = self._origins(batch) | ({"rng": next(_generators(batch))} if "rng" in self.extras else {})
        return arguments | ({"progress": progress} if "progress" in self.extras else {})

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
        function = partial(_load_saved, function) if self.saves else function
        return partial(function, **kwargs) if kwargs else function


def _load_saved(function: Callable[..., Any], batch: Any, /, **arguments: Any) -> Any:
    """What the function saves at a path that is new for each call, so that a call may be repeated."""
    import datasets

    with temporary_path() as path:
        function(batch, path, **arguments)
        state = Path(path, "state.json")
        if not state.is_file():
            raise WrongResult("saved no `Dataset` at its path: call `save_to_disk(path)` on its result")
        if not json.loads(state.read_bytes())["_data_files"]:  # datasets saves an empty result, but cannot load it
            return []
        return datasets.Dataset.load_from_disk(path, keep_in_memory=True)


def _generators(batch: Batch) -> Iterator["np.random.Generator"]:  # quoted, since that import is slow
    seeds = ids.draw(batch.origins.id, "rng", batch.scope.seed).tolist()
    # Named, because numpy is free to change the generator behind `default_rng`.
    return (np.random.Generator(np.random.PCG64(seed)) for seed in seeds)
