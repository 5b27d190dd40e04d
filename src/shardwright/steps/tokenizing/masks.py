"""From spans of a text to the tokens that overlap them. Not every engine reports tokens' offsets."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shardwright.steps.tokenizing.reference import Tokens
from shardwright.steps.tokenizing.tokenizer import Tokenizer

IGNORED = -100
"""The label that PyTorch's cross-entropy passes over."""


def labelled(tokenizer: Tokenizer, text: str, spans: Sequence[tuple[int, int]]) -> tuple[Tokens, npt.NDArray[np.int32]]:
    """A text's ids, and the same with `IGNORED` for each token that lies wholly outside the spans."""
    (ids,) = tokenizer.encode([text])
    labels = np.full(len(ids), IGNORED, np.int32)
    for start, stop in spans:
        if start < stop:
            first, _ = _tokens_in(tokenizer, ids, text[:start])
            last, straddles = (len(ids), False) if stop == len(text) else _tokens_in(tokenizer, ids, text[:stop])
            labels[first : last + straddles] = ids[first : last + straddles]
    return ids, labels


def _tokens_in(tokenizer: Tokenizer, ids: Tokens, beginning: str) -> tuple[int, bool]:
    """How many of a text's tokens lie within its beginning, and whether the next one starts there too."""
    (alone,) = tokenizer.encode([beginning])
    both = min(len(ids), len(alone))
    differences = np.flatnonzero(ids[:both] != alone[:both])
    shared = int(differences[0]) if len(differences) else both
    if shared == len(alone):
        return shared, False

    # The last word or run of spaces was cut differently for lack of what follows: compare it as text.
    rest, count, straddles = tokenizer.decode(alone[shared:].tolist()), shared, True
    for stop in range(shared + 1, len(ids) + 1):
        piece = tokenizer.decode(ids[shared:stop].tolist())
        if rest.startswith(piece):
            count, straddles = stop, piece != rest
        elif not rest.startswith(piece.rstrip("\ufffd")) or piece.startswith(rest):  # else half a character
            break
    return count, straddles
