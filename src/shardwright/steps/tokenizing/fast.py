"""The fast engine: gigatoken, for the tokenizers and the texts on which it gives the reference's ids."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
import orjson

from shardwright.core.memory_use import Growth
from shardwright.steps.tokenizing.definition import Definition, number_added_tokens
from shardwright.steps.tokenizing.reference import ReferenceEngine
from shardwright.steps.tokenizing.runs import NO_MARKS, Marks, Runs, Tokens
from shardwright.steps.tokenizing.shapes import BYTE_NAMES, Screen, Shape

CACHE_BYTES = 128 << 20
"""gigatoken remembers every word it meets. Once the process has grown this much, it is loaded afresh."""
_LOOK_EVERY_CHARACTERS = 1 << 16
"""Asking for the process's memory takes longer than encoding a short text."""

_PROBE = (
    "It's we'll THEY'RE I'M o'clock ''s 'ſ probe\n\n\n  two   three\t\t\r\n \n x\u00a0\u00a0y\u2028\u3000z\x85\x1c\0 "
    "1 22  333 4444 5.5e-10 x86_64 (a) -- ...\n!? café İıß Ωμέγα Привет مرحبا हिन्दी ไทย 한국어 中文，かな "
    "👩\u200d🔬 🇳🇴 𝒳𠀀 \ufeff\ufffd a\U0001e290a\U00031350a\U00010d4aa\U000323b0a end  "
)


class FastEngine:
    """A call of gigatoken costs more than a short text does, so it gets all the texts as one.

    A token of our own, which no text can spell, keeps them apart. It also stands in for each mark.
    """

    def __init__(self, definition: Definition, shape: Shape, reference: Callable[[], ReferenceEngine]) -> None:
        self._divider, self._divider_id, self._dtype = f"\0{definition.seal}\0", definition.size, definition.dtype
        self._json = _for_gigatoken(definition, shape, {self._divider: self._divider_id})
        self._screen = Screen(shape)
        self._reference = reference
        self._lock = threading.Lock()  # gigatoken refuses a second thread
        self._load()

    def _load(self) -> None:
        from gigatoken.gigatoken_rs import load_hf_json

        self._tokenizer: Any = None  # frees the old cache before the new one is made
        self._tokenizer = load_hf_json(self._json)
        self._growth, self._characters, self._looked_at = Growth(), 0, 0

    def encode(self, texts: Sequence[bytes], marks: Marks = NO_MARKS) -> Runs:
        if not (places := self._screen.doubtful(texts)):
            return self._encode(list(texts), marks)
        doubtful = np.isin(np.arange(len(texts)), places)
        quick = self._encode(list(compress(texts, ~doubtful)), marks)
        both = Runs.joined([quick, self._reference().encode(list(compress(texts, doubtful)), marks)])
        return both.take(np.argsort(np.argsort(doubtful, kind="stable")))

    def _encode(self, texts: list[bytes], marks: Marks) -> Runs:
        if not texts:
            return Runs.of([], self._dtype)
        before, after = (self._divider.encode() * len(each) for each in marks)
        if not (before or after):
            found = self._ids(self._divider.encode().join(texts))
            if len(texts) == 1:
                return Runs(found.astype(self._dtype), np.array([len(found)]))
            is_text = found != self._divider_id
            lengths = np.diff(np.flatnonzero(~is_text), prepend=-1, append=len(found)) - 1
            return Runs(found.astype(self._dtype)[is_text], lengths)
        texts[0] = before + texts[0]
        texts[-1] += after
        found = self._ids((after + before).join(texts))
        ids, places = found.astype(self._dtype), np.flatnonzero(found == self._divider_id).reshape(len(texts), -1)
        ids[places] = marks.before + marks.after
        return Runs(ids, np.diff(places[:, 0], append=len(ids)) if before else np.diff(places[:, -1], prepend=-1))

    def _ids(self, text: bytes) -> Tokens:
        with self._lock:
            if self._characters - self._looked_at >= _LOOK_EVERY_CHARACTERS:
                self._looked_at = self._characters
                # Where memory cannot be measured, assume that the cache grows by one byte for each character.
                if self._growth.exceeds(CACHE_BYTES, estimate=self._characters):
                    self._load()
            self._characters += len(text)
            return self._tokenizer.encode(text)


def passes_probe(definition: Definition, shape: Shape) -> bool:
    """Whether the installed engines agree on hard text, with this tokenizer's settings.

    Loading the reference with a real vocabulary would take longer than a small build. So the probe
    has a tiny one, which merges any two bytes that meet in it, and thereby shows where words are cut.
    """
    added = definition.spellable_tokens()
    names = [token["content"] for token in added[:20] + added[-20:]]
    texts = list(map(str.encode, [_PROBE, _PROBE[::-1], "".join(names), " a ".join(names), *_PROBE.split(" ")]))

    spelled = "".join(BYTE_NAMES[byte] for byte in b"".join(texts))
    merges = list(dict.fromkeys(pairwise(spelled)))
    pieces = [*BYTE_NAMES.values(), *map("".join, merges), "Ġprobe"]  # the last shows `ignore_merges`
    vocab = {piece: number for number, piece in enumerate(pieces)}
    model = definition.settings["model"] | {"vocab": vocab, "merges": merges, "unk_token": None}
    file = definition.settings | {"model": model, "added_tokens": [dict(token) for token in added]}
    size = max([len(vocab) - 1, *number_added_tokens(file, vocab).values()]) + 1

    tiny = Definition.of(file, size)
    tiny_shape = replace(shape, digits={digit: vocab[digit] for digit in shape.digits}, missing=b"")
    reference = ReferenceEngine(tiny, "the probe")
    found = FastEngine(tiny, tiny_shape, lambda: reference).encode(texts)
    return all(map(np.array_equal, found, reference.encode(texts)))


def _for_gigatoken(definition: Definition, shape: Shape, own_tokens: dict[str, int]) -> bytes:
    added = definition.spellable_tokens()
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    added += [flags | {"content": name, "id": number} for name, number in {**shape.digits, **own_tokens}.items()]
    # The screen lets through only text that is in normal form already.
    changes = {"added_tokens": added, "pre_tokenizer": shape.pre_tokenizer, "normalizer": None}

    vocab = definition.vocab
    if shape.missing:  # it insists on a token for each byte, though the screen keeps these from it
        ids = orjson.loads(vocab)
        free = max(own_tokens.values()) + 1
        vocab = orjson.dumps(ids | {BYTE_NAMES[byte]: free + n for n, byte in enumerate(shape.missing)})
    return replace(definition, settings=definition.settings | changes, vocab=vocab).to_json()
