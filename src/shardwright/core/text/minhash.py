"""MinHash signatures: two texts agree in a share of their values that estimates their Jaccard similarity.

Mode `append` stores signatures, so they never change. All the arithmetic is on integers, and so is the same on
any processor.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core import ids
from shardwright.core.records import measures
from shardwright.core.text.folding import UNICODE
from shardwright.core.text.words import Words, slabs

Signatures = npt.NDArray[np.uint16]

VERSION = f"MinHash 1, Unicode {UNICODE}"
HASHES = 112
SHINGLE_WORDS = 5

# Multiplying by an odd number permutes the odd 32-bit numbers, and leaves none of them small for every multiplier.
_MULTIPLIERS = (ids.child(ids.of_text("minhash"), np.arange(HASHES)) | np.uint64(1)).astype(np.uint32)
# Each step turns the permutation two before it into its own. Multiplying in place is quicker than into a copy.
_STEPS = _MULTIPLIERS * np.array([1, 1, *(pow(each, -1, 1 << 32) for each in _MULTIPLIERS[:-2].tolist())], np.uint32)


def sign(texts: Sequence[str]) -> Signatures:
    """`HASHES` values for each text."""
    signatures = np.empty((len(texts), HASHES), np.uint16)
    for slab in slabs(texts):
        minima = _minima(*_shingles(texts[slab]))
        # 16 bits of each minimum are enough: two that differ then agree once in 65,536 times.
        signatures[slab] = (minima * _MULTIPLIERS[0] >> np.uint32(16)).T
    return signatures


def _shingles(texts: Sequence[str]) -> tuple[ids.Ids, npt.NDArray[np.int64]]:
    """The hashes of shingles, and for each text where its own start and stop. Each text has one at least."""
    words = Words(texts)
    # Those that span two texts are hashed too, which is quicker than picking the others.
    hashes = words.hashes(words.edges[:-SHINGLE_WORDS], words.edges[SHINGLE_WORDS:])
    spans = np.stack([words.firsts[:-1], words.firsts[1:] - (SHINGLE_WORDS - 1)], axis=1)
    # In a text as short as `C++` or `:-(`, punctuation is much of the meaning, so its one shingle keeps it.
    short = np.flatnonzero(spans[:, 0] >= spans[:, 1])
    whole = measures.key_hashes([" ".join(texts[each].casefold().split()) for each in short.tolist()])[:, 0]
    spans[short] = len(hashes) + np.arange(len(short))[:, None] + [0, 1]
    return np.concatenate([hashes, whole]), spans


def _minima(hashes: ids.Ids, spans: npt.NDArray[np.int64]) -> npt.NDArray[np.uint32]:
    edges, places = np.unique(spans, return_inverse=True)
    minima = np.empty((HASHES, len(edges) - 1), np.uint32)
    permuted = np.frombuffer(pa.allocate_buffer(4 * len(hashes)), np.uint32)  # aligned, which numpy's own are not
    # Half of the permutations take each half of a hash. On 32 bits alone, a million texts of one shingle would
    # hold hundreds of pairs that agree in every value.
    for first, half in enumerate((hashes, hashes >> np.uint64(32))):
        permuted[:] = half
        permuted |= np.uint32(1)
        for number in range(first, HASHES, 2):
            permuted *= _STEPS[number]
            np.minimum.reduceat(permuted, edges[:-1], out=minima[number])
    return minima[:, places.reshape(spans.shape)[:, 0]]
