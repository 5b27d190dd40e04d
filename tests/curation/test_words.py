"""Words and their hashes, against a plain, slow reading."""

import random
from itertools import pairwise

import numpy as np
import pytest

from shardwright.core.text.words import Words
from support.wording import mixed_text, plain_words


@pytest.mark.parametrize("seed", range(5))
def test_words_are_those_of_a_plain_reading_and_equal_letters_have_equal_hashes(seed):
    chance = random.Random(seed)
    texts = [mixed_text(chance, chance.choice([0, 1, 3, 40])) for _ in range(60)] + ["\u0301a", "ß", "", "\u00ad", "!"]
    chance.shuffle(texts)
    words, expected = Words(texts), [plain_words(text) for text in texts]
    assert np.diff(words.firsts).tolist() == list(map(len, expected))

    flat = [word for each in expected for word in each]
    runs = [
        (at, at + n) for first, end in pairwise(words.firsts) for n in (1, 2, 5) for at in range(first, end - n + 1)
    ]
    hashes = words.hashes(*words.edges[np.array(runs).T]).tolist()
    letters = ["".join(flat[start:stop]) for start, stop in runs]
    assert len(set(hashes)) == len(set(letters)) == len(set(zip(hashes, letters, strict=True)))


def test_a_word_is_quoted_as_it_was_written():
    words = Words(["Stra\u00adße, e-mail", "", "中文abc ﬁn 한글"])
    quoted = words.as_written(words.edges[:-1], words.edges[1:])
    assert quoted == ["Stra\u00adße", "e", "mail", "中", "文", "abc", "ﬁn", "한글"]


def test_a_hash_is_the_same_in_a_text_of_any_length():
    short, long = Words(["the end"]), Words(["word " * 200_000 + "The End."])
    assert short.hashes(short.edges[:1], short.edges[-1:]) == long.hashes(long.edges[-3:-2], long.edges[-1:])
