"""What every step of a Dagster run does around its call into the library."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import dagster as dg

from shardwright.assets.entries import Entry
from shardwright.assets.heartbeat import beating
from shardwright.core.errors import RecipeError, ShardwrightError, storage_errors
from shardwright.core.progress import Progress
from shardwright.core.storage.urls import without_credentials
from shardwright.engine.stage import Build

T = TypeVar("T")

STORAGE, COMPUTE = "shardwright_storage", "shardwright_compute"
"""The resources' keys."""


def attempt(work: Callable[[], T]) -> T | dg.Failure:
    """The result, or our error as a failure that is fit to show.

    It is returned and not raised, because Dagster displays every exception that was being handled
    at a `raise`, and a library's may quote a signed URL.
    """
    try:
        with storage_errors():
            return work()
    except ShardwrightError as error:
        return dg.Failure(without_credentials(str(error)), allow_retries=not isinstance(error, RecipeError))


def run_step(
    context: dg.AssetExecutionContext | dg.AssetCheckExecutionContext,
    entry: Entry,
    work: Callable[[Build], Iterator[T]],
) -> Iterator[T]:
    storage, compute = getattr(context.resources, STORAGE), getattr(context.resources, COMPUTE)

    def with_build() -> Iterator[T]:
        build = compute.build(entry.name, lambda: storage.placed(entry.load(), entry.name))
        repair = context.run.job_name == entry.repair_job
        yield from work(replace(build, progress=Progress(context.log), repair=repair))

    results = with_build()
    with beating(context.instance, context.run.run_id):
        while (outcome := attempt(lambda: next(results, None))) is not None:
            if isinstance(outcome, dg.Failure):
                raise outcome
            yield outcome
