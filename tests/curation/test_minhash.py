"""Signatures, against a plain, slow version and against theory."""

import hashlib
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from shardwright.core import ids
from shardwright.core.text import minhash
from support.wording import mixed_text, plain_words

MASK = 2**64 - 1
PINNED = "from shardwright.core.text import minhash; print(minhash.sign(%r).astype('<u2').tobytes().hex())"


def plain_signature(text):
    words = plain_words(text)
    hashes = []
    for letters in ("".join(words[n : n + 5]) for n in range(len(words) - 4)):
        codes = [ord(each) + 2**21 * (len(plain_words(each * 2)) == 2) for each in letters]
        total = sum(code * pow(0xD1342543DE82EF95, place, 2**64) for place, code in enumerate(codes)) & MASK
        hashes.append(int(ids.scramble(np.array([total], np.uint64))[0]))
    multipliers = [each % 2**32 | 1 for each in ids.child(ids.of_text("minhash"), range(112)).tolist()]
    minima = [min((h >> n % 2 * 32 | 1) * m % 2**32 for h in hashes) for n, m in enumerate(multipliers)]
    return [each * multipliers[0] % 2**32 >> 16 for each in minima]


def test_signatures_are_those_of_a_plain_version_in_many_scripts():
    chance = random.Random(0)
    texts = [mixed_text(chance, chance.choice([0, 12, 30])) for _ in range(60)]
    for text, signature in zip(texts, minhash.sign(texts).tolist(), strict=True):
        assert not text or signature == plain_signature(text)


@pytest.mark.slow
@pytest.mark.parametrize("without", ["", "X86_V3 X86_V4 AVX2 AVX512F AVX512_SKX AVX512_ICL AVX512_SPR"])
def test_signatures_never_change_whatever_the_processor_has(without):
    texts = ["", "C++", "Die Straße ist naß, und 中文 steht an der Wand. " + " ".join(map(str, range(500)))]
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": without}
    printed = subprocess.run([sys.executable, "-c", PINNED % texts], env=environment, capture_output=True, check=True)
    assert hashlib.sha256(printed.stdout).hexdigest()[:16] == "97ae8d9e8f67b982"


@pytest.mark.slow
def test_texts_of_one_shingle_differ_in_more_than_32_bits():
    # Among this many, about nine pairs would agree in a signature that was made of 31 bits.
    bands = minhash.sign([f"this is text number {n}" for n in range(200_000)])[:, :8]
    assert len(np.unique(np.ascontiguousarray(bands).view("V16"))) == len(bands)
