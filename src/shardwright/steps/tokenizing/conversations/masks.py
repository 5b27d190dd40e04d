"""From spans of a text to the tokens that overlap them. Not every engine reports tokens' offsets."""

import bisect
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
    # No token reaches across a control token, so counting starts anew at the one that ends a span.
    place, passed = 0, 0
    for start, stop in sorted(spans):
        if max(start, place) < stop:
            rest = ids[passed:]
            first, _ = _tokens_in(tokenizer, rest, text[place:start])
            last, straddles = (len(rest), False) if stop == len(text) else _tokens_in(tokenizer, rest, text[place:stop])
            labels[passed:][first : last + straddles] = rest[first : last + straddles]
            name = tokenizer.control_names.get(int(rest[last - 1])) if last and not straddles else None
            if name and text.endswith(name, 0, stop):
                place, passed = stop - len(name), passed + last - 1
    return ids, labels


def shared_length(one: str, other: str) -> int:
    """The length of the beginning that two texts have in common."""
    if one.startswith(other):
        return len(other)
    return bisect.bisect(range(len(other)), False, key=lambda place: not one.startswith(other[: place + 1]))


def shared_tokens(one: Tokens, other: Tokens) -> int:
    """The length of the beginning that two runs of tokens have in common."""
    both = min(len(one), len(other))
    differences = np.flatnonzero(one[:both] != other[:both])
    return int(differences[0]) if len(differences) else both


def _tokens_in(tokenizer: Tokenizer, ids: Tokens, beginning: str) -> tuple[int, bool]:
    """How many of a text's tokens lie within its beginning, and whether the next one starts there too."""
    (alone,) = tokenizer.encode([beginning])
    shared = shared_tokens(ids, alone)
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
