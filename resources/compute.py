"""What runs the work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import dagster as dg
from pydantic import Field, PrivateAttr

from shardwright.core.options import explained
from shardwright.engine.build import open_build
from shardwright.engine.stage import Build
from shardwright.executors import Executor, open_executor
from shardwright.recipe import Recipe
from shardwright.recipe.sections import Run


class Compute(dg.ConfigurableResource["Compute"]):
    """Overrides the recipes' `run` settings, and keeps their workers for the length of a run."""

    workers: int | None = Field(
        default=None, description="Worker processes. Default: the recipe's, or one for each core."
    )
    executor: str | None = Field(default=None, description="local, dask or ray. Default: the recipe's.")
    address: str | None = Field(default=None, description="The Dask scheduler or the Ray cluster.")
    memory: str | None = Field(default=None, description="The budget that a shuffle keeps to, such as 8GB.")

    _open: ExitStack = PrivateAttr()
    _executors: dict[Run, Executor] = PrivateAttr()
    _builds: dict[str, Build] = PrivateAttr()

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Self]:
        self._executors, self._builds = {}, {}
        with ExitStack() as self._open:
            yield self

    def build(self, name: str, load: Callable[[], Recipe]) -> Build:
        """The recipe of this name, read and prepared once in each run: never earlier, so never stale."""
        if name not in self._builds:
            recipe = load()
            run = self._overridden(recipe.run)
            opening = open_build(recipe.model_copy(update={"run": run}), executor=self._executor(run))
            self._builds[name] = self._open.enter_context(opening)
        return self._builds[name]

    def _overridden(self, run: Run) -> Run:
        # The recipe's address is that of the recipe's kind of cluster.
        own = vars(run) | ({} if self.executor in (None, run.executor) else {"address": None})
        with explained("shardwright_compute"):
            return Run.model_validate(own | self.model_dump(exclude_none=True))

    def _executor(self, run: Run) -> Executor:
        """Recipes that ask for the same workers share them."""
        key = run.model_copy(update={"work": None, "keep_pieces": True, "schedule": None})
        if key not in self._executors:
            # Fresh workers: a copy of this process would carry Dagster and its database connections.
            self._executors[key] = self._open.enter_context(open_executor(run, fork=False))
            self._executors[key].warm_up(open_build.__module__)
        return self._executors[key]
