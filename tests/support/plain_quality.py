"""The quality rules as docs/curation.md states them, one text at a time, and text to try them on."""

import random
import re
import unicodedata
from collections import Counter

UNSPACED = ("CJK UNIFIED", "HIRAGANA LETTER", "KATAKANA LETTER")


def is_unspaced(character):
    return unicodedata.name(character, "").startswith(UNSPACED)


def forms_words(character):
    return unicodedata.category(character)[0] in "LNM" and not is_unspaced(character)


def tokens_of(text):
    tokens = []
    for chunk in text.split():
        at = 0
        while at < len(chunk):
            end = at + 1
            if forms_words(chunk[at]):
                for ahead in range(end, len(chunk)):
                    divided = ahead == end + 1 and chunk[end] in "-–—~/,:<>=" and chunk[ahead].isalpha()
                    if divided or is_unspaced(chunk[ahead]):
                        break
                    if forms_words(chunk[ahead]):
                        end = ahead + 1
            elif chunk[at] in ".-~^":
                end = len(chunk) - len(chunk[at:].lstrip(chunk[at]))
            tokens.append(chunk[at:end])
            at = end
    return tokens


def lines_of(text, separator="\n"):
    return [line.rstrip() for line in re.split(separator, text) if line.strip()]


def over(part, whole):
    return part / max(whole, 1)


def repeated(items):
    return [item for place, item in enumerate(items) if item in items[:place]]


def gopher(text, options):
    tokens, lines = tokens_of(text), lines_of(text)
    words = [token for token in tokens if forms_words(token[0]) or is_unspaced(token[0])]
    mean_length = over(sum(map(len, words)), len(words))
    return text, {
        "min_words": len(words),
        "max_words": len(words),
        "min_word_length": mean_length,
        "max_word_length": mean_length,
        "max_hashes": over(text.count("#"), len(tokens)),
        "max_ellipses": over(text.count("...") + text.count("…"), len(tokens)),
        "max_bullet_lines": over(sum(line.lstrip()[0] in "-•‣⁃◦▪●" for line in lines), len(lines)),
        "max_ellipsis_lines": over(sum(line.endswith(("...", "…")) for line in lines), len(lines)),
        "min_alphabetic": over(sum(any(map(str.isalpha, token)) for token in tokens), len(tokens)),
        "min_stop_words": len(set(tokens) & set(options.stop_words)),
    }


def gopher_repetition(text, options):
    found, tokens = {}, tokens_of(text)
    for name, pieces in [("paragraph", lines_of(text, r"\n[ \t\n\f]*\n")), ("line", lines_of(text))]:
        found[f"max_repeated_{name}s"] = over(len(repeated(pieces)), len(pieces))
        found[f"max_repeated_{name}_chars"] = over(sum(map(len, repeated(pieces))), len(text))
    for n in range(2, 11):
        grams = [tuple(tokens[at : at + n]) for at in range(len(tokens) - n + 1)]
        if n <= 4:
            gram, copies = Counter(grams).most_common(1)[0] if grams else ((), 0)
            found[f"max_top_{n}grams"] = over(len(" ".join(gram)) * copies, len(text)) if copies > 1 else 0
            continue
        seen, characters, free_from = set(), 0, 0
        for at, gram in enumerate(grams):
            if gram in seen and at >= free_from:
                characters, free_from = characters + len("".join(gram)), at + n
            seen.add(gram)
        found[f"max_repeated_{n}grams"] = over(characters, len(text))
    return text, found


def c4(text, options):
    policies = ["terms of use", "privacy policy", "cookie policy", "use cookies", "uses cookies", "use of cookies"]
    kept = []
    for whole in lines_of(text):
        line = (re.sub(r"\[[0-9]*\]|\[edit\]|\[citation needed\]", "", whole) if options.citations else whole).strip()
        words = line.split()
        if not (
            not line
            or (options.terminal_punctuation and (line[-1] not in ".!?\"'" or line.endswith("...")))
            or len(words) < (options.min_line_words or 0)
            or (options.max_word_length is not None and max(map(len, words)) > options.max_word_length)
            or (options.javascript and "javascript" in line.lower())
            or (options.policy and any(policy in line.lower() for policy in policies))
        ):
            kept.append(line)
    ends = [word.rstrip("\"'”’)]").endswith(tuple(".!?")) for line in kept for word in line.split()[:-1]]
    return "\n".join(kept), {
        "lorem_ipsum": sum("lorem ipsum" in line.lower() for line in kept),
        "curly_bracket": sum("{" in line for line in kept),
        "min_sentences": len(kept) + sum(ends),
    }


def fineweb(text, options):
    lines = lines_of(text)
    return text, {
        "min_punctuated_lines": over(sum(line[-1] in ".!?。！؟।" for line in lines), len(lines)),
        "max_short_lines": over(sum(len(line) <= options.short_line_length for line in lines), len(lines)),
        "max_repeated_line_chars": over(sum(map(len, repeated(lines))), len(text.replace("\n", ""))),
        "max_line_breaks": over(text.count("\n"), len(tokens_of(text))),
    }


RULE_SETS = {each.__name__: each for each in (gopher, gopher_repetition, c4, fineweb)}

PROSE = """The river rises in the hills to the north, and runs for ninety miles before it meets the sea.
Farmers have drawn water from it since the first villages were built along its banks.
In spring the melting snow can double its depth within a single week.
A stone bridge with seven arches still carries the old road across it.
Few boats go above that point, because the bed is rocky and the current strong."""

ALPHABETS = [
    "etaoinshrdlucmfw",
    "etaoinéßñİ\u0301",
    "абвгдежзиклмнопр",
    "αβγδεζηθικλμ",
    "ابتثجحخدر\u064e٣",
    "אבגדהוזחט",
    "कखगघचजतदािीु्५",
    "กขคงจฉชซัิ่",
    "的一是不了人我在𠀋",
    "あいうえおカキク日本",
    "가나다라마바사",
    "ab01_-./:=#'(){𐐀😀\0",
]
ODDITIES = [
    *[
        "the",
        "of",
        "and",
        "with",
        "#",
        "...",
        "…",
        "--",
        "~~^^",
        "**",
        "3.14",
        "don't",
        "well-known",
        "a--b",
        "(so)",
        "it.",
        'no!"',
    ],
    *["[1]", "[edit]", "x[]", "[citation needed]", "JavaScript", "Lorem Ipsum", "Privacy Policy", "uses cookies", "{"],
]
ENDINGS = [*"......!?\"'。！؟।…,", "", "", "...", ". ", ".[2]"]


def generated(count, seed=0):
    """Each text has its own scripts, vocabulary and habits, so that every rule sees a wide range of values."""
    chance = random.Random(seed)

    def text():
        alphabet = "".join(chance.sample(ALPHABETS, chance.choice([1, 1, 2])))
        longest, size = chance.choice([3, 9, 9, 25]), chance.choice([2, 8, 60, 60])
        words = ["".join(chance.choices(alphabet, k=chance.randint(1, longest))) for _ in range(size)]
        words += chance.sample(ODDITIES, chance.choice([0, 2, 6]))
        starts = chance.choice([[""], [""], ["• "], ["", " - ", "\t"]])
        endings, spaces = chance.sample(ENDINGS, 3), chance.choice([" ", " ", " ", "", "\xa0", "\u3000", "  "])
        lines, repeating = [], chance.choice([0, 0, 0.1, 0.5])
        for _ in range(chance.randint(1, 14)):
            new = chance.choice(starts) + spaces.join(chance.choices(words, k=chance.randint(0, 14)))
            lines.append(
                chance.choice(lines) if lines and chance.random() < repeating else new + chance.choice(endings)
            )
        return "".join(line + chance.choice(["\n", "\n", "\n\n", "\n \n\n"]) for line in lines)[
            : chance.choice([-1, None])
        ]

    return ["", " ", "\n\n", "a", ".", "[1]", *(text() for _ in range(count)), ""]
