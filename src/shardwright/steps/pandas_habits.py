"""Where a function that is right by pandas' rules would give a wrong batch. pandas matches rows by their index."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from shardwright.core.records import frames
from shardwright.core.records.batch import Batch, warn_all


def check_given(frame: pd.DataFrame, batch: Batch) -> None:
    for name in frames.with_nan_and_null(frame):
        warn_all(
            batch,
            f"field {name!r} holds both NaN and null in their batch, so `isna`, `fillna` and `dropna` may pass over "
            f"the NaN: to count both as missing, use frame[{name!r}].astype('float64')",
        )


def in_order(returned: Any, batch: Batch, is_mask: bool, is_aligned: bool) -> Any:
    """The result with its Series matched by index, as `frame[mask]` and `DataFrame(columns)` would match them."""
    rows = pd.RangeIndex(len(batch))
    if is_mask and isinstance(returned, pd.Series) and frames.is_reordering(returned.index, rows):
        warn_all(
            batch, "the mask's index is in another order, and is matched as pandas would: confirm with `.sort_index()`"
        )
        return returned.sort_index()
    if is_aligned and isinstance(returned, pd.DataFrame) and frames.is_reordering(returned.index, rows):
        warn_all(batch, "the step is `aligned`, but its index shows reordered rows: end with `.sort_index()`")
    if isinstance(returned, Mapping):
        series = {name: each for name, each in returned.items() if isinstance(each, pd.Series)}
        first = next((each.index for each in series.values()), rows)
        return {**returned} | {
            name: each.reindex(first) for name, each in series.items() if frames.is_reordering(each.index, first)
        }
    return returned
