"""`quality`: drop texts by the published rules of Gopher, C4 and FineWeb."""

from importlib.metadata import version
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, model_validator

from shardwright.core.options import one_or_more
from shardwright.core.records import arrays
from shardwright.core.records.offsets import Numbers, runs_of
from shardwright.steps.base import Operation
from shardwright.steps.curation.dropping import PASSED, DroppingStep, Verdicts
from shardwright.steps.curation.rules.base import RuleSet, Texts
from shardwright.steps.curation.rules.c4 import C4
from shardwright.steps.curation.rules.fineweb import FineWeb
from shardwright.steps.curation.rules.gopher import Gopher
from shardwright.steps.curation.rules.repetition import GopherRepetition

RuleSetName = Literal["gopher", "gopher_repetition", "c4", "fineweb"]
_ALL: tuple[RuleSetName, ...] = ("gopher", "gopher_repetition", "c4", "fineweb")

_BYTES_AT_ONCE = 1 << 18
"""So that the arrays for each character and token stay in the processor's cache. It changes no verdict."""


class Quality(DroppingStep):
    """Drop a text at the first rule that it breaks. `c4` also removes lines from the texts that stay."""

    name = "quality"

    rules: Annotated[tuple[RuleSetName, ...], BeforeValidator(one_or_more)] = Field(
        _ALL, min_length=1, description="The rule sets, in the order in which they apply."
    )
    gopher: Gopher = Field(default_factory=Gopher, description="Gopher's thresholds. null turns a rule off.")
    gopher_repetition: GopherRepetition = Field(default_factory=GopherRepetition, description="Those on repetition.")
    c4: C4 = Field(default_factory=C4, description="C4's thresholds and switches.")
    fineweb: FineWeb = Field(default_factory=FineWeb, description="FineWeb's thresholds.")

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        for name in _ALL:
            if name not in self.rules and getattr(self, name).model_dump(exclude_defaults=True):
                raise ValueError(f"`{name}` has options, but is not among `rules`")
        return self

    def prepare(self, folder: str) -> Operation:
        # Both bring their own tables of Unicode.
        versions = {"pyarrow": pa.__version__, "regex": version("regex")}
        return self.operation(self._judge, edits="c4" in self.rules, versions=versions, warnings=self.gopher.warnings())

    def _judge(self, texts: pa.Array) -> Verdicts:
        reasons: dict[str, int] = {}
        runs = runs_of(arrays.to_numpy(pc.binary_length(texts)), _BYTES_AT_ONCE)
        failed, passed = zip(*(self._sift(texts[run], reasons) for run in runs), strict=True)
        return Verdicts(
            list(reasons), np.concatenate(failed), edited=pa.concat_arrays(passed) if "c4" in self.rules else None
        )

    def _sift(self, given: pa.Array, reasons: dict[str, int]) -> tuple[Numbers, pa.Array]:
        """`Verdicts.failed` and the texts that passed. `reasons` gains the rules that were checked."""
        failed, left = np.full(len(given), PASSED), np.arange(len(given))
        texts = Texts(pc.replace_substring_regex(given, "\r\n?", "\n"))
        for name in self.rules:
            rule_set: RuleSet = getattr(self, name)
            texts, measures = rule_set.measure(texts)
            passes = np.ones(len(left), np.bool_)
            for rule, measured in measures:
                broken = passes & rule_set.breaks(rule, measured)
                failed[left[broken]] = reasons.setdefault(f"{name}.{rule}", len(reasons))
                passes &= ~broken
            if not passes.all():
                texts, left = Texts(texts.strings.filter(arrays.from_numpy(passes))), left[passes]
            if not len(left):
                break
        return failed, texts.strings
