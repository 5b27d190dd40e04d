"""The tokenizers that the fast engine may take, and the text that it must leave to the reference.

gigatoken does not run a tokenizer's regular expression: it recognises it, and runs code of its own.
So it gets only the shapes below, each of which the tests compare with the reference across Unicode.
"""

import sys
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import compress, count
from operator import not_
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.frozen import frozen
from shardwright.steps.tokenizing.definition import SEAL

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
PATTERNS = {
    "llama3": _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen2": _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_NAMES = {byte: chr(byte) for byte in _PRINTABLE} | {byte: chr(256 + n) for n, byte in enumerate(_OTHERS)}
"""How a byte-level vocabulary writes each byte."""

# gigatoken follows Unicode 17 and tokenizers Unicode 16, so they disagree on whether the newest characters
# are letters. A character is safe if it is in a table that is no newer than either.
_PYTHON_IS_OLDER = int(unicodedata.unidata_version.partition(".")[0]) <= 16
_category = unicodedata.category if _PYTHON_IS_OLDER else unicodedata.ucd_3_2_0.category
_ASCII = bytes(range(128))
_SAFE, _DOUBTFUL, _UNSEEN = range(3)


class DelimiterParts(NamedTuple):
    """A delimiter's three parts: one is encoded with the text on each side, and one alone."""

    left: str
    middle: str
    right: str


@frozen
class Shape:
    """A byte-level BPE, as gigatoken is told of it."""

    pre_tokenizer: dict[str, Any]
    nfc: bool
    digits: Mapping[str, int]
    """The ids of 0 to 9, if each digit is split off before anything else."""
    missing: bytes
    """The bytes that have no token."""
    spaced_tokens: bool
    """Whether a text can spell an added token that holds white space."""

    def parts_of(self, delimiter: str) -> DelimiterParts | None:
        """The delimiter in parts that no token spans, so that the texts around it can be encoded apart.

        Both texts must touch it with something other than white space.
        """
        if self.spaced_tokens:
            return None
        # GPT-2's pattern ends a word before any white space. The others let punctuation keep its line breaks.
        keeps_line_breaks = "pretokenizers" in self.pre_tokenizer
        if not keeps_line_breaks and delimiter.startswith(("\n", "\t")) and not delimiter[1:2].isspace():
            return DelimiterParts("", delimiter[0], delimiter[1:])
        if delimiter.startswith(" " if keeps_line_breaks else (" ", "\n", "\t")):
            return DelimiterParts("", "", delimiter)
        lines, line_break, rest = delimiter.rpartition("\n")
        can_cut = keeps_line_breaks and line_break and not rest[:1].isspace()
        return DelimiterParts(lines + line_break, "", rest) if can_cut else None


def shape_of(file: dict[str, Any]) -> Shape | None:
    """None for a tokenizer that only the reference may run."""
    model, normalizer = file["model"], file.get("normalizer")
    if normalizer == {"type": "Sequence", "normalizers": []}:
        normalizer = None
    added = [token for token in file["added_tokens"] if not token["content"].endswith(SEAL)]
    if (
        file.get("version") != "1.0"
        or normalizer not in (None, {"type": "NFC"})
        or not model.get("merges")
        or any(model.get(key) for key in ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"))
        or any(token.get(key) for token in added for key in ("lstrip", "rstrip", "single_word"))
        or any("\0" in token["content"] for token in added)  # it could reach into the engine's divider
        or len({token.get("normalized") for token in added}) > 1
        or (normalizer and not all(unicodedata.is_normalized("NFC", token["content"]) for token in added))
        or _has_repeats(model["merges"])
    ):
        return None

    vocab, pre_tokenizer, digits = model["vocab"], file.get("pre_tokenizer") or {}, {}
    match pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        case [last] if _is_byte_level(last, splits=True):
            pre_tokenizer = last
        case [{"type": "Digits", "individual_digits": True}, last] if _is_byte_level(last, splits=True):
            pre_tokenizer, digits = last, {digit: vocab.get(digit) for digit in "0123456789"}
            if None in digits.values():
                return None
        case [{"type": "Split", "behavior": "Isolated", "invert": False, "pattern": pattern}, last]:
            if pattern.get("Regex") not in PATTERNS.values() or not _is_byte_level(last, splits=False):
                return None
        case _:
            return None
    missing = bytes(byte for byte, name in BYTE_NAMES.items() if name not in vocab)
    spaced = any(character.isspace() for token in added for character in token["content"])
    return Shape(pre_tokenizer, normalizer is not None, digits, missing, spaced)


def _is_byte_level(stage: dict[str, Any], splits: bool) -> bool:
    found = (stage.get("type"), stage.get("add_prefix_space"), stage.get("use_regex", True))
    return found == ("ByteLevel", False, splits)


def _has_repeats(merges: list[Any]) -> bool:
    """The engines give a merge that is listed twice different ranks."""
    return len(set(merges if isinstance(merges[0], str) else map(tuple, merges))) < len(merges)


class Screen:
    """Tells the texts on which the engines agree from those on which they might not."""

    def __init__(self, shape: Shape) -> None:
        self._nfc = shape.nfc
        self._present = bytes(set(range(256)) - set(shape.missing)) if shape.missing else None
        # gigatoken splits off 0 to 9 as added tokens, but no other numeral.
        self._doubtful = {"Cn", "Nd", "Nl", "No"} if shape.digits else {"Cn"}
        self._verdicts = np.full(sys.maxunicode + 1, _UNSEEN, np.uint8)

    def doubtful(self, texts: Sequence[bytes]) -> list[int]:
        """The places of the texts, given in UTF-8, that are for the reference."""
        suspects = range(len(texts)) if self._present else list(compress(count(), map(not_, map(bytes.isascii, texts))))
        # Nearly every batch is safe as a whole, which is several times cheaper to find out.
        if not self._nfc and self._is_safe(b"".join(map(texts.__getitem__, suspects))):
            return []
        return [place for place in suspects if not (self._is_safe(texts[place]) and self._is_normal(texts[place]))]

    def _is_normal(self, data: bytes) -> bool:
        return not self._nfc or unicodedata.is_normalized("NFC", data.decode())

    def _is_safe(self, data: bytes) -> bool:
        if self._present is not None and data.translate(None, self._present):
            return False
        return data.isascii() or not self._holds_doubtful(data.translate(None, _ASCII).decode())

    def _holds_doubtful(self, characters: str) -> bool:
        """Each character is judged when it is first met, and looked up from then on."""
        codes = np.frombuffer(characters.encode("utf-32-le"), "<u4")
        while (worst := (verdicts := self._verdicts.take(codes)).max()) == _UNSEEN:
            for code in set(codes[verdicts == _UNSEEN].tolist()):
                self._verdicts[code] = _DOUBTFUL if _category(chr(code)) in self._doubtful else _SAFE
        return bool(worst == _DOUBTFUL)
