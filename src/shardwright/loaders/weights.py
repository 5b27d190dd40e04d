"""A mix's weights, or its schedule of them, as exact shares."""

import math
from bisect import bisect_right
from collections.abc import Collection, Mapping
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

from shardwright.core.errors import RecipeError, suggest
from shardwright.loaders.arguments import whole
from shardwright.loaders.blend import ONE

Weights = Mapping[str, float] | Mapping[int, Mapping[str, float]]
"""Numbers by source, or such mappings by the first step at which each holds."""


class Schedule:
    def __init__(self, weights: Weights, sources: Collection[str]) -> None:
        if not isinstance(weights, Mapping) or not weights:
            raise RecipeError(f"weights must map sources to numbers, or first steps to such mappings, not {weights!r}")
        entries: dict[int, Any] = {0: weights}
        if any(isinstance(entry, Mapping) for entry in weights.values()):
            entries = {_step(key): entry for key, entry in weights.items()}
            if len(entries) < len(weights):
                raise RecipeError("weights has two entries for one step")
        self._steps = sorted(entries)
        if self._steps[0] != 0:
            raise RecipeError(f"weights begins at step {self._steps[0]}: a schedule needs an entry for step 0")
        labels = {step: "weights" if entry is weights else f"weights[{step}]" for step, entry in entries.items()}
        self._shares = [_shares(entries[step], sources, labels[step]) for step in self._steps]
        for name in sources:
            if not any(name in entry for entry in entries.values()):
                raise RecipeError(f"weights never names the source {name!r}: give it a weight, or 0 to leave it out")

    def shares_at(self, step: int) -> Mapping[str, int]:
        return self._shares[bisect_right(self._steps, step) - 1]

    def change_after(self, step: int) -> int | None:
        """The first step of the next entry, if there is one."""
        following = bisect_right(self._steps, step)
        return self._steps[following] if following < len(self._steps) else None


def _step(key: Any) -> int:
    # JSON and TOML have only text for keys.
    return whole("a step in weights", int(key) if isinstance(key, str) and key.isdecimal() else key, 0)


def _shares(weights: Any, sources: Collection[str], label: str) -> dict[str, int]:
    if not isinstance(weights, Mapping):
        raise RecipeError(f"{label} must map sources to numbers, not {weights!r}")
    for name, weight in weights.items():
        if name not in sources:
            raise RecipeError(f"{label} names {name!r}, which is not a source: {suggest(str(name), sources)}")
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise RecipeError(f"{label}: the weight of {name!r} must be a finite number of 0 or more, not {weight!r}")
    # By name, so that the order in which the user lists them changes no batch.
    names = sorted(weights)
    sums = [Fraction(0), *accumulate(Fraction(float(weights[name])) for name in names)]
    if not sums[-1]:
        raise RecipeError(f"{label} gives no source a weight above 0")
    edges = [round(each * ONE / sums[-1]) for each in sums]
    return {name: stop - start for name, (start, stop) in zip(names, pairwise(edges), strict=True) if stop > start}
