"""Made-up texts in many scripts, and a plain, slow reading of their words."""

import random
import unicodedata
from itertools import groupby

SPACED = [
    "abcdefghiklmnoprstu",
    "äéñøßçıİłﬁœ",
    "абвгдежзиклмн",
    "αβγδεζηθςΐ",
    "ابتثجحخدَُ",
    "कखगघचािीु्",
    "한국어말글",
    "0123½",
]
UNSPACED = ["的一是不了人我在有他这中大来上国个到说们为子和你地出道也时年", "あいうえおがぎカキクｶﾞー", "กขคงจฉชซญาิี่้"]
GAPS = [" ", " ", " ", "\n", ", ", ". ", "-", "’", "\u00a0", "。", "\t\0", " 😀\ufe0f", "\u00ad", " \u200f", "™"]
_UNSPACED_BLOCKS = [(0x0E00, 0x0E7F), (0x3040, 0x30FF), (0x4E00, 0x9FFF)]


def mixed_text(chance, words):
    alphabets = chance.sample(SPACED + UNSPACED, 2)
    made = ("".join(chance.choices(chance.choice(alphabets), k=chance.randint(1, 6))) for _ in range(words))
    return "".join(word + chance.choice(GAPS) for word in made)


def prose(seed, words):
    """Words that no other seed's text is likely to have."""
    chance = random.Random(seed)
    return " ".join("".join(chance.choices(SPACED[0], k=chance.randint(5, 8))) for _ in range(words))


def chinese(seed, characters):
    chance = random.Random(seed)
    return "".join(chr(0x4E00 + chance.randrange(3000)) for _ in range(characters))


def plain_words(text):
    text = "".join(" " if unicodedata.category(each)[0] in "PSZ" else each for each in text)
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).upper().casefold())
    seen = [c for c in text if not (unicodedata.combining(c) or unicodedata.category(c) == "Cf" or c == "\ufe0f")]
    runs = [(kind, "".join(run)) for kind, run in groupby(seen, _kind) if kind != "gap"]
    return [word for kind, run in runs for word in (run if kind == "alone" else [run])]


def _kind(character):
    if unicodedata.category(character)[0] not in "LMN":
        return "gap"
    return "alone" if any(low <= ord(character) <= high for low, high in _UNSPACED_BLOCKS) else "letter"
