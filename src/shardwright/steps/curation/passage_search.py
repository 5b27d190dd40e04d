"""Searching texts for the passages of all evaluation files at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core import ids
from shardwright.core.records.offsets import ranges
from shardwright.core.text.folding import Positions
from shardwright.core.text.words import Words, slabs
from shardwright.steps.curation.passages import WHOLE_TEXT, Items, Rule, joined, opening_length, passages_of


class Hit(NamedTuple):
    text: int
    file: int
    row: int
    passage: str


class Index:
    """Passages differ in length, and a text may divide their letters into other words. So the search looks up the
    letters that follow each start of a word among the passages' openings, which say what lengths to try there.
    """

    def __init__(self, files: Sequence[Items], rule: Rule) -> None:
        found = [passages_of(items, rule) for items in files]
        passages = joined(found)
        self._hashes = _Table(passages.hash)
        self._files = np.repeat(np.arange(len(files)), [len(each.hash) for each in found])
        self._rows = passages.row
        searched = passages.take(passages.letters > 0)
        distinct = np.unique(searched.opening + searched.letters.astype(np.uint64), return_index=True)[1]
        self._openings, self._letters = _Table(searched.opening[distinct]), searched.letters[distinct]
        self._opening_lengths = np.unique(opening_length(self._letters)).tolist()

    def search(self, texts: Sequence[str]) -> Iterator[Hit]:
        """For each text and each file that it holds a passage of, the first such passage."""
        for slab in slabs(texts):
            words = Words(texts[slab])
            starts, stops, hashes = self._candidates(words)
            matches, passages = self._hashes.find(hashes)
            starts, stops, files = starts[matches], stops[matches], self._files[passages]
            owners = np.searchsorted(words.edges[words.firsts], starts, "right") - 1
            order = np.lexsort((self._rows[passages], -stops, starts, files, owners))
            first = order[np.flatnonzero(np.diff(owners[order], prepend=-1) | np.diff(files[order], prepend=-1))]
            if len(first):
                numbers = (owners[first] + slab.start, files[first], self._rows[passages[first]])
                yield from map(Hit, *(each.tolist() for each in numbers), words.as_written(starts[first], stops[first]))

    def _candidates(self, words: Words) -> tuple[Positions, Positions, ids.Ids]:
        """Stretches of whole words, each within one text, that may be passages."""
        bounds, word_starts = words.edges[words.firsts], words.edges[:-1]
        whole = np.flatnonzero(np.diff(bounds))
        found = [(bounds[whole], bounds[whole + 1], words.hashes(bounds[whole], bounds[whole + 1]) ^ WHOLE_TEXT)]
        for length in self._opening_lengths:
            at, openings = self._openings.find(words.hashes(word_starts, np.minimum(word_starts + length, bounds[-1])))
            starts, stops = word_starts[at], word_starts[at] + self._letters[openings]
            within = stops <= bounds[np.searchsorted(bounds, starts, "right")]
            within[within] = words.edges[np.searchsorted(words.edges, stops[within])] == stops[within]
            found.append((starts[within], stops[within], words.hashes(starts[within], stops[within])))
        starts, stops, hashes = map(np.concatenate, zip(*found, strict=True))
        return starts, stops, hashes


class _Table:
    """Hashes, to look many others up in. Most of those are absent, which a table of flags tells without a search."""

    def __init__(self, hashes: ids.Ids) -> None:
        self._order = np.argsort(hashes)
        self._sorted = hashes[self._order]
        bits = len(hashes).bit_length() + 4
        self._shift, self._flags = np.uint64(64 - bits), np.zeros(1 << bits, np.bool_)
        self._flags[hashes >> self._shift] = True

    def find(self, wanted: ids.Ids) -> tuple[Positions, Positions]:
        """Every pair of a place in `wanted` and a place of the same hash in the table."""
        likely = np.flatnonzero(self._flags.take((wanted >> self._shift).view(np.int64)))
        if len(likely) == 0:
            return likely, likely
        likely = likely[np.argsort(wanted[likely])]  # searches in order find the table in the processor's cache
        likely = likely[self._sorted.take(np.searchsorted(self._sorted, wanted[likely]), mode="clip") == wanted[likely]]
        low, high = (np.searchsorted(self._sorted, wanted[likely], side) for side in ("left", "right"))
        return np.repeat(likely, high - low), self._order[ranges(low, high - low)]
