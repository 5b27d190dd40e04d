"""The repetition rules of Rae et al. 2021, "Scaling Language Models", table A1."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc
from pydantic import Field

from shardwright.core.records.offsets import Numbers
from shardwright.steps.curation.rules.base import Fragments, Measures, RuleSet, Share, Texts, numbered, ratio, repeats
from shardwright.steps.curation.rules.tokens import Tokens

_TOP = "The share of characters that the commonest run of {} tokens may take."
_REPEATED = "The share of characters that repeats of earlier runs of {} tokens may take."


class GopherRepetition(RuleSet):
    max_repeated_paragraphs: Share = Field(
        default=0.3, description="The share of paragraphs that may repeat an earlier one."
    )
    max_repeated_paragraph_chars: Share = Field(default=0.2, description="The share of characters that those may take.")
    max_repeated_lines: Share = Field(default=0.3, description="The share of lines that may repeat an earlier one.")
    max_repeated_line_chars: Share = Field(
        default=0.2, description="The share of characters that those lines may take."
    )
    max_top_2grams: Share = Field(default=0.2, description=_TOP.format(2))
    max_top_3grams: Share = Field(default=0.18, description=_TOP.format(3))
    max_top_4grams: Share = Field(default=0.16, description=_TOP.format(4))
    max_repeated_5grams: Share = Field(default=0.15, description=_REPEATED.format(5))
    max_repeated_6grams: Share = Field(default=0.14, description=_REPEATED.format(6))
    max_repeated_7grams: Share = Field(default=0.13, description=_REPEATED.format(7))
    max_repeated_8grams: Share = Field(default=0.12, description=_REPEATED.format(8))
    max_repeated_9grams: Share = Field(default=0.11, description=_REPEATED.format(9))
    max_repeated_10grams: Share = Field(default=0.1, description=_REPEATED.format(10))

    def measure(self, texts: Texts) -> tuple[Texts, Measures]:
        return texts, _measures(texts)


def _measures(texts: Texts) -> Measures:
    paragraphs = Fragments.of(pc.split_pattern_regex(texts.strings, r"\n\s*\n"))
    for name, fragments in (("paragraph", paragraphs), ("line", texts.lines)):
        repeated = fragments.repeats()
        yield f"max_repeated_{name}s", fragments.share(repeated)
        yield f"max_repeated_{name}_chars", ratio(fragments.total(fragments.lengths * repeated), texts.lengths)
    tokens = texts.tokens
    owners = tokens.owners()
    for n, starts, ids in _recurring(tokens, owners, longest=10):
        if n <= 4:
            yield f"max_top_{n}grams", ratio(_top_characters(tokens, owners, n, starts, ids), texts.lengths)
        else:
            yield f"max_repeated_{n}grams", ratio(_covered(tokens, owners, n, starts[repeats(ids)]), texts.lengths)


def _recurring(tokens: Tokens, owners: Numbers, longest: int) -> Iterator[tuple[int, Numbers, Numbers]]:
    """For each n, where the n-grams start that may recur in their text, and `numbered`'s number for each.

    An n-gram is two shorter ones that overlap, and can only recur if both do. So few are left after the first rounds.
    """
    starts, ids = np.arange(len(owners)), numbered(owners * len(owners) + numbered(tokens.strings))
    for n in range(2, longest + 1):
        recurs = np.bincount(ids)[ids] > 1
        is_pair = recurs[:-1] & recurs[1:] & (np.diff(starts) == 1) & (np.diff(owners[starts]) == 0)
        pairs = np.flatnonzero(is_pair)
        starts, ids = starts[pairs], numbered(ids[pairs] * len(ids) + ids[pairs + 1])
        yield n, starts, ids


def _top_characters(tokens: Tokens, owners: Numbers, n: int, starts: Numbers, ids: Numbers) -> Numbers:
    """The characters in all copies of each text's commonest n-gram, a space between tokens. The first wins a tie."""
    counts = np.bincount(ids)[ids]
    starts, counts = starts[counts > 1], counts[counts > 1]
    most, characters = np.zeros((2, len(tokens.edges) - 1), np.int64)
    np.maximum.at(most, owners[starts], counts)
    top = starts[counts == most[owners[starts]]]
    top = top[np.diff(owners[top], prepend=-1) != 0]
    characters[owners[top]] = tokens.offsets[top + n] - tokens.offsets[top] + n - 1
    return most * characters


def _covered(tokens: Tokens, owners: Numbers, n: int, starts: Numbers) -> Numbers:
    """Each text's characters in these n-grams, taken from the left, without those that overlap one already taken."""
    flags = np.zeros(len(owners), np.uint8)
    flags[starts] = 1
    # Each choice depends on the one before, which NumPy cannot express, but a regular expression does just that.
    chosen = re.sub(b"\1.{%d}" % (n - 1), b"\2" + bytes(n - 1), flags.tobytes())
    taken = np.flatnonzero(np.frombuffer(chosen, np.uint8) == 2)
    characters = tokens.offsets[taken + n] - tokens.offsets[taken]
    return np.bincount(owners[taken], characters, len(tokens.edges) - 1).astype(np.int64)
