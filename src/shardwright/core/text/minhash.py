"""MinHash signatures: two texts agree in a share of their values that estimates their Jaccard similarity.

Mode `append` stores signatures, so they never change. All the arithmetic is on integers, and so is the same on
any processor.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shardwright.core import ids
from shardwright.core.records import arrays, measures
from shardwright.core.text.folding import UNICODE
from shardwright.core.text.words import Words, slabs

Signatures = npt.NDArray[np.uint16]

VERSION = f"MinHash 1, Unicode {UNICODE}"
HASHES = 112
SHINGLE_WORDS = 5

# Multiplying by an odd number permutes the odd 32-bit numbers, and leaves none of them small for every multiplier.
_MULTIPLIERS = (ids.child(ids.of_text("minhash"), np.arange(HASHES)) | np.uint64(1)).astype(np.uint32)


def sign(texts: Sequence[str]) -> Signatures:
    """`HASHES` values for each text."""
    signatures = np.empty((len(texts), HASHES), np.uint16)
    for slab in slabs(texts):
        minima = _minima(*_shingles(texts[slab]))
        # 16 bits of each minimum are enough: two that differ then agree once in 65,536 times.
        signatures[slab] = (minima * _MULTIPLIERS[0] >> np.uint32(16)).T
    return signatures


def _shingles(texts: Sequence[str]) -> tuple[ids.Ids, npt.NDArray[np.int64]]:
    """The hashes of all the texts' shingles, and how many each text has, which is one at least."""
    words = Words(texts)
    counts = np.maximum(np.diff(words.firsts) - (SHINGLE_WORDS - 1), 0)
    firsts = arrays.ranges(words.firsts[:-1], counts)
    hashes = words.hashes(words.edges.take(firsts), words.edges.take(firsts + SHINGLE_WORDS))
    # In a text as short as `C++` or `:-(`, punctuation is much of the meaning, so its one shingle keeps it.
    short = np.flatnonzero(counts == 0)
    whole = measures.key_hashes([" ".join(texts[each].casefold().split()) for each in short.tolist()])[:, 0]
    return np.insert(hashes, arrays.offsets_of(counts)[short], whole), np.maximum(counts, 1)


def _minima(hashes: ids.Ids, counts: npt.NDArray[np.int64]) -> npt.NDArray[np.uint32]:
    # Half of the permutations take each half of a hash. On 32 bits alone, a million texts of one shingle would
    # hold hundreds of pairs that agree in every value.
    halves = [half.astype(np.uint32) | np.uint32(1) for half in (hashes, hashes >> np.uint64(32))]
    offsets, permuted = arrays.offsets_of(counts)[:-1], np.empty(len(hashes), np.uint32)
    minima = np.empty((HASHES, len(counts)), np.uint32)
    for number, multiplier in enumerate(_MULTIPLIERS):
        np.minimum.reduceat(np.multiply(halves[number % 2], multiplier, out=permuted), offsets, out=minima[number])
    return minima
