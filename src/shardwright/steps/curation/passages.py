"""The passages of evaluation items that a training text must not hold."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardwright.core import ids
from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import ranges
from shardwright.core.text.folding import Positions
from shardwright.core.text.words import Words, slabs

_LETTERS_IN_A_WORD = 2
"""A passage has at least this many on average, so that `1 2 3 4` or a few Chinese characters are none."""
_LONGEST_OPENING = 32
WHOLE_TEXT = np.uint64(1)
"""Flips a bit in the hash of a passage that only counts where it is a whole text."""


@frozen
class Items:
    """One evaluation file."""

    name: str
    texts: list[str]
    rows: list[int]
    """For each text, the row of its item, from 0."""


@frozen
class Rule:
    words: int
    min_words: int
    max_shared: int


class Passages(NamedTuple):
    hash: ids.Ids
    row: Positions
    letters: Positions
    """0 for one that only counts as a whole text."""
    opening: ids.Ids
    """The hash of its first letters, as many as `opening_length` says."""

    def take(self, chosen: npt.NDArray[Any]) -> "Passages":
        return Passages(*(column[chosen] for column in self))


def passages_of(items: Items, rule: Rule) -> Passages:
    def each_slab() -> Iterator[_Slab]:
        return (_Slab(Words(items.texts[slab]), np.array(items.rows[slab]), rule) for slab in slabs(items.texts))

    boilerplate = _shared(joined([slab.plain() for slab in each_slab()]), rule.max_shared)
    own, last_resorts = map(joined, zip(*(slab.without(boilerplate) for slab in each_slab()), strict=True))
    passages = joined([own, last_resorts.take(~np.isin(last_resorts.row, own.row[own.letters > 0]))])
    return passages.take(np.unique(passages.hash, return_index=True)[1])


def are_between(texts: Sequence[str], fewest: int, most: int) -> list[bool]:
    """Which texts have at least `fewest` words, and are too short for a run of `most`."""
    found: list[bool] = []
    for words in (Words(texts[slab]) for slab in slabs(texts)):
        counts, letters = np.diff(words.firsts), np.diff(words.edges[words.firsts])
        found += ((counts >= fewest) & (np.minimum(counts, letters // _LETTERS_IN_A_WORD) < most)).tolist()
    return found


def _shared(passages: Passages, most: int) -> ids.Ids:
    """The hashes that more than `most` items have."""
    once_an_item = np.unique(ids.child(passages.hash, passages.row), return_index=True)[1]
    hashes, counts = np.unique(passages.hash[once_an_item], return_counts=True)
    return hashes[counts > most]


class _Slab:
    """Some texts of one evaluation file. Its methods take stretches of words: each one's first, and its end."""

    def __init__(self, words: Words, rows: Positions, rule: Rule) -> None:
        self._words, self._rule, self._row_of_word = words, rule, rows[words.text_of_words()]
        filled = np.flatnonzero(np.diff(words.firsts))
        self._texts = words.firsts[filled], words.firsts[filled + 1]

    def plain(self) -> Passages:
        """The passages that the texts would have if nothing were boilerplate."""
        return self._passages(*self._runs(*self._texts, self._rule.min_words))

    def without(self, boilerplate: ids.Ids) -> tuple[Passages, Passages]:
        """The passages between the boilerplate; and the texts that hold some, for items that have nothing else."""
        rule, (firsts, ends), size = self._rule, self._texts, len(self._words) + 1
        starts, stops = self._runs(firsts, ends, rule.min_words)
        shared = np.isin(self._passages(starts, stops).hash, boilerplate)
        depth = np.cumsum(np.bincount(starts[shared], minlength=size) - np.bincount(stops[shared], minlength=size))
        touched = np.isin(np.arange(len(firsts)), np.searchsorted(firsts, starts[shared], "right") - 1)
        cuts = np.union1d(self._words.firsts, np.flatnonzero(np.diff(depth > 0, prepend=False)))
        free = (depth[cuts[:-1]] == 0) & touched[np.searchsorted(firsts, cuts[:-1], "right") - 1]
        tiny = ~self._reaches(firsts, ends, rule.min_words)
        own = [
            self._passages(*self._runs(firsts[~touched], ends[~touched], rule.min_words)),
            # What fills a gap in a template is often a common name or phrase, so more of it is asked for.
            self._passages(*self._runs(cuts[:-1][free], cuts[1:][free], max(rule.min_words, rule.words // 2))),
            self._passages(firsts[tiny], ends[tiny], whole=True),
        ]
        long = self._reaches(firsts, ends, rule.words)
        last_resorts = [
            self._passages(firsts[touched & long], ends[touched & long]),
            self._passages(firsts[touched & ~long], ends[touched & ~long], whole=True),
        ]
        return joined(own), joined(last_resorts)

    def _runs(self, firsts: Positions, ends: Positions, fewest: int) -> tuple[Positions, Positions]:
        """Every run of the rule's length in these stretches. A shorter stretch is one run, if it has `fewest` words."""
        starts = ranges(firsts, ends - firsts)
        stops = self._end_of(starts, self._rule.words)
        fits = stops <= np.repeat(ends, ends - firsts)
        short = self._reaches(firsts, ends, fewest) & ~self._reaches(firsts, ends, self._rule.words)
        return np.concatenate([starts[fits], firsts[short]]), np.concatenate([stops[fits], ends[short]])

    def _reaches(self, firsts: Positions, ends: Positions, words: int) -> npt.NDArray[np.bool_]:
        return self._end_of(firsts, words) <= ends

    def _end_of(self, starts: Positions, words: int) -> Positions:
        edges = self._words.edges
        return np.maximum(starts + words, np.searchsorted(edges, edges[starts] + words * _LETTERS_IN_A_WORD))

    def _passages(self, firsts: Positions, ends: Positions, whole: bool = False) -> Passages:
        starts, stops = self._words.edges[firsts], self._words.edges[ends]
        hashes, rows, letters = self._words.hashes(starts, stops), self._row_of_word[firsts], stops - starts
        if whole:
            return Passages(hashes ^ WHOLE_TEXT, rows, np.zeros_like(letters), hashes)
        return Passages(hashes, rows, letters, self._words.hashes(starts, starts + opening_length(letters)))


def opening_length(letters: Positions) -> Positions:
    """The largest power of two that fits, so that a search needs only a few passes."""
    return np.minimum(np.int64(1) << (np.frexp(letters)[1] - 1), _LONGEST_OPENING)


def joined(parts: Sequence[Passages]) -> Passages:
    return Passages(*map(np.concatenate, zip(*parts, strict=True)))
