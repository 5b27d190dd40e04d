"""What a person asked for, which may be more than the run at hand does."""

from dataclasses import dataclass
from typing import Self

import dagster as dg

from shardwright.assets.entries import Entry
from shardwright.assets.stages import STAGES, Stage, raw_inputs

_BACKFILL_TAG = "dagster/backfill"


@dataclass(frozen=True)
class Launch:
    pin: str
    """What the runs of one backfill, or a run and its re-executions, have in common."""
    asked: list[Stage]
    """The stages that were selected, for this run or for the backfill that it comes from."""
    lists_inputs: bool
    """Whether the snapshot was taken for this very try. An older one may hold a file that has been mended since."""
    left_over: dict[Stage, list[Stage]]
    """For this run's last stage, those that a failed backfill never came to. Dagster re-executes only one run of it."""

    @classmethod
    def of(cls, context: dg.AssetExecutionContext, entry: Entry) -> Self:
        run, instance = context.run, context.instance
        first_try = (instance.get_run_by_id(run.root_run_id) if run.root_run_id else None) or run
        backfill = instance.get_backfill(name) if (name := first_try.tags.get(_BACKFILL_TAG)) else None
        in_job = context.job_def.asset_layer.executable_asset_keys
        selected = {*in_job, *((backfill and backfill.asset_selection) or ())}
        asked = [stage for stage in STAGES if entry.key(stage.__name__) in selected]
        pin = run.tags.get(_BACKFILL_TAG) or first_try.run_id
        if first_try is run:
            return cls(pin, asked, raw_inputs in asked, {})
        own = [stage for stage in asked if entry.key(stage.__name__) in in_job]
        steps = run.step_keys_to_execute
        lists_inputs = raw_inputs in own and (not steps or entry.key("raw_inputs").to_python_identifier() in steps)
        left_over = [] if first_try.is_success else asked[asked.index(own[-1]) + 1 :]
        return cls(pin, asked, lists_inputs, {own[-1]: left_over})
