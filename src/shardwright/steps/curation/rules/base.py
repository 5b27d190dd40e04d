"""The contract of a rule set, and the texts that it measures."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from shardwright.core.frozen import frozen
from shardwright.core.options import Options
from shardwright.core.records import arrays
from shardwright.core.records.offsets import Numbers
from shardwright.steps.curation.rules.tokens import Mask, Tokens, tokenized

Measures = Iterator[tuple[str, npt.NDArray[Any]]]
"""The name of each rule's option, with what the rule measures in each text."""

# Strict, or `false` would be taken for the threshold 0 where it is meant to turn the rule off.
Share = Annotated[float, Field(ge=0, le=1, strict=True)] | None
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)] | None
Count = Annotated[int, Field(ge=0, strict=True)] | None


@frozen
class Fragments:
    """The lines or paragraphs of some texts, in order, without blank ones and without spaces at their ends."""

    strings: pa.Array
    owners: Numbers
    """Each one's text."""
    texts: int

    @classmethod
    def of(cls, lists: pa.Array) -> Self:
        strings, counts = arrays.list_parts(lists)
        fragments = cls(pc.utf8_rtrim_whitespace(strings), np.repeat(np.arange(len(lists)), counts), len(lists))
        return fragments.where(arrays.to_numpy(pc.binary_length(fragments.strings)) > 0)

    def where(self, chosen: Mask) -> Self:
        if chosen.all():
            return self
        return type(self)(self.strings.filter(arrays.from_numpy(chosen)), self.owners[chosen], self.texts)

    @cached_property
    def lengths(self) -> Numbers:
        return lengths(self.strings)

    def total(self, amounts: Mask | Numbers | None = None) -> Numbers:
        """Each text's sum of a number for each fragment, or its number of fragments."""
        return np.bincount(self.owners, amounts, self.texts).astype(np.int64)

    def share(self, chosen: Mask) -> npt.NDArray[np.float64]:
        return ratio(self.total(chosen), self.total())

    def repeats(self) -> Mask:
        """Those that equal an earlier one of their text."""
        return repeats(numbered(numbered(self.strings) * self.texts + self.owners))


@frozen
class Texts:
    """Some texts whose lines end in LF, and the ways to divide them. Each is worked out once."""

    strings: pa.Array

    @cached_property
    def lengths(self) -> Numbers:
        return lengths(self.strings)

    @cached_property
    def tokens(self) -> Tokens:
        return tokenized(self.strings)

    @cached_property
    def lines(self) -> Fragments:
        return Fragments.of(pc.split_pattern(self.strings, "\n"))

    def count(self, substring: str) -> Numbers:
        # Arrow's plain search is several times slower than its regular expressions.
        return arrays.to_numpy(pc.count_substring_regex(self.strings, rf"\Q{substring}\E"))


class RuleSet(Options, ABC):
    """A rule is named by its option. `min_` and `max_` options are thresholds, and the others are switches."""

    @abstractmethod
    def measure(self, texts: Texts) -> tuple[Texts, Measures]:
        """The texts as the rule set leaves them, and its measures in the order in which they are checked."""

    def breaks(self, rule: str, measured: npt.NDArray[Any]) -> Mask:
        option = getattr(self, rule)
        if option is None or option is False:
            return np.zeros(len(measured), np.bool_)
        return measured < option if rule.startswith("min_") else measured > (0 if option is True else option)


def ratio(part: Numbers, whole: Numbers) -> npt.NDArray[np.float64]:
    return part / np.maximum(whole, 1)


def lengths(strings: pa.Array) -> Numbers:
    return arrays.to_numpy(pc.utf8_length(strings))


def matches(strings: pa.Array, pattern: str) -> Mask:
    return arrays.to_numpy(pc.match_substring_regex(strings, pattern))


def numbered(values: pa.Array | Numbers) -> Numbers:
    """Equal values get one number. The numbers count from 0, in order of first appearance."""
    column = arrays.from_numpy(values) if isinstance(values, np.ndarray) else values
    return arrays.to_numpy(column.dictionary_encode().indices).astype(np.int64)


def repeats(numbers: Numbers) -> Mask:
    """Of what `numbered` gave, those that have appeared before."""
    return np.diff(np.maximum.accumulate(numbers), prepend=-1) == 0
