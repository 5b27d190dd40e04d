"""Splitting many texts into tokens at once.

A token is a word or a symbol. A word is a run of letters, digits and combining marks, with any symbols that stand
inside it, as in `don't` and `3.14`. A single hyphen, slash or the like before a letter divides it, and each Chinese or
Japanese character is a word of its own. Every other character but a space is a symbol, and so is a run of one of
`.-~^`. For English this is close to what spaCy does, with which FineWeb's thresholds were chosen.
"""

import sys
from functools import cache

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import regex

from shardwright.core.frozen import frozen
from shardwright.core.records import arrays
from shardwright.core.records.offsets import Numbers, offsets_of

Mask = npt.NDArray[np.bool_]

_UNSEEN, _SPACE, _SYMBOL, _DIVIDER, _DIGIT, _LETTER, _IDEOGRAPH = range(7)
_PATTERNS = {
    _SPACE: r"\s",
    _DIVIDER: r"[-–—~/,:<>=]",
    _IDEOGRAPH: r"[\p{Han}\p{Hiragana}\p{Katakana}]",
    _LETTER: r"\p{L}",
    _DIGIT: r"[\p{N}\p{M}]",  # like a digit, a mark is part of a word but no letter
}
_IN_RUNS = [ord(symbol) for symbol in ".-~^"]


@frozen
class Tokens:
    """The tokens of some texts, one text after another."""

    edges: Numbers
    """Where each text's tokens start, and where the last one's end."""
    offsets: Numbers
    """The same for each token's characters, with the spaces left out."""
    is_word: Mask
    has_letter: Mask
    strings: pa.Array
    """In UTF-32."""

    def owners(self) -> Numbers:
        """Each token's text."""
        return np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))

    def total(self, amounts: Mask | Numbers) -> Numbers:
        """Each text's sum of a number for each token."""
        return np.diff(offsets_of(amounts)[self.edges])

    def distinct_among(self, words: tuple[str, ...]) -> Numbers:
        """How many of these words each text has."""
        wanted = arrays.from_bytes([word.encode("utf-32-le") for word in words], text=False)
        places, texts = pc.index_in(self.strings, value_set=wanted.cast(pa.large_binary())), len(self.edges) - 1
        found = arrays.to_numpy(places.drop_null()).astype(np.int64) * texts + self.owners()[~arrays.nulls_of(places)]
        return np.bincount(np.unique(found) % texts, minlength=texts)


def tokenized(texts: pa.Array) -> Tokens:
    # With a space around each text, no token spans two, and every other character has two neighbours.
    codes = np.frombuffer(" ".join(["", *texts.to_pylist(), ""]).encode("utf-32-le"), "<u4")
    kinds = _kinds(codes)
    visible = np.flatnonzero(kinds != _SPACE)
    offsets = np.append(np.flatnonzero(~_continues(codes, kinds).take(visible)), len(visible))
    text_offsets = offsets_of(arrays.to_numpy(pc.utf8_length(texts)) + 1)
    highest = np.maximum.reduceat(kinds.take(visible), offsets[:-1])
    buffers = [None, pa.py_buffer(offsets * codes.itemsize), pa.py_buffer(codes.take(visible))]
    return Tokens(
        edges=np.searchsorted(offsets, np.searchsorted(visible, text_offsets)),
        offsets=offsets,
        is_word=highest >= _DIGIT,
        has_letter=highest >= _LETTER,
        strings=pa.Array.from_buffers(pa.large_binary(), len(highest), buffers),
    )


def _continues(codes: npt.NDArray[np.uint32], kinds: npt.NDArray[np.uint8]) -> Mask:
    """Which characters belong to the token of the one before."""
    in_word = (kinds == _DIGIT) | (kinds == _LETTER)
    is_symbol = (kinds == _SYMBOL) | (kinds == _DIVIDER)
    start, stop = (np.flatnonzero(is_symbol[1:] != is_symbol[:-1]) + 1).reshape(-1, 2).T
    divides = (stop - start == 1) & (kinds[start] == _DIVIDER) & (kinds[stop] == _LETTER)
    in_word[is_symbol] = np.repeat(in_word[start - 1] & in_word[stop] & ~divides, stop - start)

    continues = np.zeros(len(codes), np.bool_)
    continues[1:] = in_word[1:] & in_word[:-1]
    doubled = np.flatnonzero(is_symbol[1:] & (codes[1:] == codes[:-1])) + 1
    continues[doubled[np.isin(codes[doubled], _IN_RUNS)]] = True
    return continues


@cache
def _known_kinds() -> npt.NDArray[np.uint8]:
    return np.full(sys.maxunicode + 1, _UNSEEN, np.uint8)


def _kinds(codes: npt.NDArray[np.uint32]) -> npt.NDArray[np.uint8]:
    """A character is looked up when it is first seen, since doing so for all of Unicode would take seconds."""
    known = _known_kinds()
    if not (kinds := known.take(codes)).all():
        for code in np.unique(codes[kinds == _UNSEEN]).tolist():
            known[code] = next((kind for kind, each in _PATTERNS.items() if regex.match(each, chr(code))), _SYMBOL)
        kinds = known.take(codes)
    return kinds
