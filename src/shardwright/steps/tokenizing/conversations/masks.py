"""From spans of a text to the tokens that overlap them. Not every engine reports tokens' offsets."""

import bisect
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shardwright.core.records.arrays import IGNORED_LABEL
from shardwright.steps.tokenizing.runs import Tokens
from shardwright.steps.tokenizing.tokenizer import Tokenizer

_HEADER_CHARACTERS, _MOST_HEADERS = 100, 256


class Labeller:
    """No token reaches across a control token, so a place in a text is found by counting from the last of those."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_control = np.zeros(tokenizer.largest_id + 1, np.bool_)
        self._is_control[list(tokenizer.control_names)] = True
        self._headers: dict[str, Tokens] = {}

    def labels(self, text: str, ids: Tokens, spans: Sequence[tuple[int, int]]) -> npt.NDArray[np.int32]:
        """A text's ids, with `IGNORED_LABEL` for each token that lies wholly outside the spans."""
        labels = np.full(len(ids), IGNORED_LABEL, np.int32)
        characters, tokens = self._landmarks(text, ids)

        def tokens_before(place: int) -> tuple[int, bool]:
            if place in (0, len(text)):
                return len(ids) if place else 0, False
            last = bisect.bisect_left(characters, place) - 1
            count, straddles = self._tokens_in(ids[tokens[last] :], text[characters[last] : place])
            return tokens[last] + count, straddles

        for start, stop in spans:
            if start < stop:
                first, last = tokens_before(start)[0], sum(tokens_before(stop))
                labels[first:last] = ids[first:last]
        return labels

    def _landmarks(self, text: str, ids: Tokens) -> tuple[list[int], list[int]]:
        """Where the text starts and where each control token does, in characters and in tokens."""
        tokens = self._is_control.take(ids).nonzero()[0]
        names = [self._tokenizer.control_names[number] for number in ids[tokens].tolist()]
        # An unknown word gives a control token that is not spelled, and a name inside a word may give none.
        spelled = {name for name in set(names) if text.count(name) == names.count(name)}
        characters, kept, place = [0], [0], 0
        for token, name in zip(tokens.tolist(), names, strict=True):
            if name in spelled:
                if (found := text.find(name, place)) < 0:
                    return [0], [0]
                characters.append(found)
                kept.append(token)
                place = found + len(name)
        return characters, kept

    def _tokens_in(self, ids: Tokens, beginning: str) -> tuple[int, bool]:
        """How many of a text's tokens lie within its beginning, and whether the next one starts there too."""
        alone, decode = self._encoded(beginning), self._tokenizer.decode
        if ids[: len(alone)].tobytes() == alone.tobytes():
            return len(alone), False

        # The last word or run of spaces was cut differently for lack of what follows: compare it as text.
        shared = shared_tokens(ids, alone)
        rest, count, straddles = decode(alone[shared:].tolist()), shared, True
        for stop in range(shared + 1, len(ids) + 1):
            piece = decode(ids[shared:stop].tolist())
            if rest.startswith(piece):
                count, straddles = stop, piece != rest
            elif not rest.startswith(piece.rstrip("\ufffd")) or piece.startswith(rest):  # else half a character
                break
        return count, straddles

    def _encoded(self, text: str) -> Tokens:
        """Most of these are the same few headers and endings of turns."""
        if (ids := self._headers.get(text)) is None:
            ids = self._tokenizer.encode([text]).ids
            if len(text) <= _HEADER_CHARACTERS and len(self._headers) < _MOST_HEADERS:
                self._headers[text] = ids
        return ids


def shared_length(one: str, other: str) -> int:
    """The length of the beginning that two texts have in common."""
    if one.startswith(other):
        return len(other)
    return bisect.bisect(range(len(other)), False, key=lambda place: not one.startswith(other[: place + 1]))


def shared_tokens(one: Tokens, other: Tokens) -> int:
    """The length of the beginning that two runs of tokens have in common."""
    both = min(len(one), len(other))
    differences = (one[:both] != other[:both]).nonzero()[0]
    return int(differences[0]) if len(differences) else both
