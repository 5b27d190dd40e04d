"""The words of many texts at once, and a hash of any run of them.

A run's hash covers its letters and not the gaps between them, so `e-mail`, `e mail` and `email` are equal. Mode
`append` stores signatures that are made of these hashes: they never change.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from shardwright.core import ids
from shardwright.core.records.offsets import offsets_of, runs_of
from shardwright.core.text.folding import ALONE, GAP, Folded, Positions, pick

_SLAB = 1 << 18
"""How many characters are worked on at once. The arrays of this many stay in the processor's cache."""
_BASE = 0xD1342543DE82EF95


def slabs(texts: Sequence[str]) -> list[slice]:
    """Stretches of the texts that are a good size for `Words`."""
    return runs_of(np.fromiter(map(len, texts), np.int64, len(texts)) + 1, _SLAB)


class Words:
    """The letters of all the texts stand in one row, and words and texts are stretches of it."""

    edges: Positions
    """The letter at which each word starts, and where the last one ends."""
    firsts: Positions
    """The word at which each text starts, and where the last one ends."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._text = " ".join(["", *texts])
        self._folded = Folded(self._text)
        codes = self._folded.codes[1:]
        self._places = np.flatnonzero(codes > GAP)
        letters = pick(codes, self._places)
        is_alone, is_edge = letters >= ALONE, np.ones(len(letters) + 1, np.bool_)
        is_edge[1:-1] = (np.diff(self._places.astype(np.int32)) > 1) | is_alone[1:] | is_alone[:-1]
        self.edges = np.flatnonzero(is_edge)
        offsets = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)
        first_letters = np.searchsorted(self._places, self._folded.positions_of(offsets))
        self.firsts = np.searchsorted(self.edges, first_letters)

        # Sums of letter i times _BASE ** i. A run's hash is the difference of two, divided by the power at its start.
        count = len(letters)
        powers, self._inverses = _powers(2 * _SLAB) if count < 2 * _SLAB else _powers.__wrapped__(count + 1)
        self._sums = np.empty(count + 1, np.uint64)
        self._sums[0], self._sums[1:] = 0, letters
        self._sums[1:] *= powers[:count]
        np.cumsum(self._sums, out=self._sums)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def text_of_words(self) -> Positions:
        """The number of each word's text."""
        return np.repeat(np.arange(len(self.firsts) - 1), np.diff(self.firsts))

    def hashes(self, starts: Positions, stops: Positions) -> ids.Ids:
        """64 bits for each stretch of letters."""
        return ids.scramble((pick(self._sums, stops) - pick(self._sums, starts)) * pick(self._inverses, starts))

    def as_written(self, starts: Positions, stops: Positions) -> list[str]:
        """These stretches of letters as the texts have them."""
        firsts, lasts = (self._folded.characters_at(self._places[each] + 1) for each in (starts, stops - 1))
        return [self._text[first : last + 1] for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True)]


@lru_cache
def _powers(count: int) -> tuple[ids.Ids, ids.Ids]:
    """Those of `_BASE` and of its inverse, modulo 2 ** 64, from the first on."""
    base, inverse = (np.full(count, pow(_BASE, sign, 1 << 64), np.uint64) for sign in (1, -1))
    return np.cumprod(base, out=base), np.cumprod(inverse, out=inverse)
