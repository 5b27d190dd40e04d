"""Folding: what is left of each character once case, accents and punctuation no longer count."""

import sys
import unicodedata
from typing import Any

import numpy as np
import numpy.typing as npt

Codes = npt.NDArray[np.uint32]
Positions = npt.NDArray[np.int64]

UNICODE = unicodedata.unidata_version
"""A later version knows more characters, so this belongs in the key of whatever is made of folded text."""

GAP = ord(" ")
"""What spaces, punctuation and symbols become. Every letter and digit is above it."""
ALONE = 1 << 21
"""Added to a letter of a script that is written without spaces. Each such letter counts as a word."""

_WITHOUT_SPACES = (
    "CJK ", "IDEOGRAPHIC ", "HIRAGANA", "KATAKANA", "BOPOMOFO ", "YI ", "THAI ", "LAO ", "KHMER ", "MYANMAR "
)  # fmt: skip
_WIDEST = 4
_UNEVEN = 1 << 22

# Folding all of Unicode takes seconds, so these tables fill as characters are met. Unused pages take no memory.
_FOLDED = np.zeros(sys.maxunicode + 1, np.uint32)
"""0 until a character is met. Then its folded code, or `_UNEVEN` plus the number of its codes if that is not one."""
_EXPANDED = np.zeros((sys.maxunicode + 1, _WIDEST), np.uint32)


class Folded:
    """A text as folded codes. One character may give none, as an accent does, or several, as `ß` does."""

    def __init__(self, text: str) -> None:
        characters = np.array([text]).view(np.uint32)[: len(text)]  # quicker than encoding it as UTF-32
        codes = pick(_FOLDED, characters)
        rare = np.flatnonzero((codes == 0) | (codes >= _UNEVEN))
        _learn(set(characters[rare[codes[rare] == 0]].tolist()))
        codes[rare] = _FOLDED[characters[rare]]
        self._uneven = rare[codes[rare] >= _UNEVEN]
        widths = (codes[self._uneven] - _UNEVEN).astype(np.int64)
        self._shifts = np.concatenate([[0], np.cumsum(widths - 1)])
        expanded = _EXPANDED[characters[self._uneven]]
        codes[self._uneven], others = expanded[:, 0], expanded[:, 1:]
        if others.any():
            codes = np.insert(codes, np.repeat(self._uneven + 1, np.maximum(widths - 1, 0)), others[others > 0])
        if not widths.all():
            codes = codes[codes > 0]
        self.codes: Codes = codes

    def positions_of(self, characters: Positions) -> Positions:
        """Where in `codes` these characters of the text start."""
        return characters + self._shifts[np.searchsorted(self._uneven, characters)]

    def characters_at(self, positions: Positions) -> Positions:
        """Which characters of the text gave the codes at these positions."""
        passed = np.searchsorted(self._uneven + self._shifts[1:], positions)
        return np.minimum(positions - self._shifts[passed], np.append(self._uneven, sys.maxsize)[passed])


def pick(values: npt.NDArray[Any], places: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """`values[places]`, for places that are known to be in range. Not checking them saves a quarter of the time."""
    return values.take(places, mode="wrap")


def _learn(characters: set[int]) -> None:
    for character in characters:
        codes = _fold(chr(character))[:_WIDEST]
        _EXPANDED[character, : len(codes)] = codes  # first, since another thread may be reading
        _FOLDED[character] = codes[0] if len(codes) == 1 else _UNEVEN + len(codes)


def _fold(character: str) -> list[int]:
    if unicodedata.category(character)[0] in "PSZ":  # or ™ would become letters
        return [GAP]
    # Through upper case, because the Turkish ı and I would otherwise differ.
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).upper().casefold())
    return [] if _is_ignored(character) else [_code(each) for each in plain if not _is_ignored(each)]


def _is_ignored(character: str) -> bool:
    category = unicodedata.category(character)
    invisible = category == "Cf" or (category == "Mn" and "VARIATION SELECTOR" in unicodedata.name(character, ""))
    return invisible or unicodedata.combining(character) > 0


def _code(character: str) -> int:
    if unicodedata.category(character).startswith(("P", "S", "Z", "Cc")):
        return GAP
    return ord(character) + ALONE * unicodedata.name(character, "").startswith(_WITHOUT_SPACES)
