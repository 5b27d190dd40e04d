"""Whichever engine runs, the ids are those of tokenizers 0.x."""

import json
import random
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numpy as np
import pytest
import tiktoken

from shardwright.core import memory_use
from shardwright.steps.tokenizing import fast, shapes
from shardwright.steps.tokenizing.batches import as_utf8
from shardwright.steps.tokenizing.fast import FastEngine, passes_probe
from shardwright.steps.tokenizing.files import TokenizerFiles
from shardwright.steps.tokenizing.reference import ReferenceEngine
from shardwright.steps.tokenizing.runs import Marks
from shardwright.steps.tokenizing.tokenizer import Tokenizer
from support.tokenizing import (
    BERT,
    GPT2,
    SMALL,
    SMOL,
    T5,
    added_token,
    hub_file,
    library_encoder,
    library_ids,
    on_old_line,
    saved,
    small_file,
    step_ids,
)

PIECES = [
    *" \n\t\r\0\x04\x0b\x1c\x85\xa0\u2028\u3000\u200d\ufeff'.!▁²½٣İßſΣé中한😀𝒳",
    *["  ", "\r\n", "'s", "'S", "'ll", "'LL", "'re", "a", "The", " probe", "1", "23", "4567", "e\u0301", "\u212b"],
    *["<|endoftext|>", "<|im_start|>", "<tool>", "<tool>1", "क्षि", "\U0001e290", "\U00010d4a"],
]
# Letters and digits from Unicode 17, which gigatoken knows and tokenizers does not.
NEWEST = "\u088f\u0c5c\ua7ce\ua7f1\U00010940\U00011de0\U00016ea0\U0002b73a\U000323b0"


def hard_texts():
    chance = random.Random(0)
    texts = ["".join(chance.choices(PIECES, k=chance.choice([1, 3, 8, 60]))) for _ in range(1500)]
    texts += [f"a{each}'s 1{each} {each}\n" for each in NEWEST]
    return [*texts, "", " " * 5000, " " * 5000 + "a", "\n" * 3000, "a" * 5000, "7" * 999, "ab" * 999]


def across_unicode():
    """Every character beside a letter, a digit and a space; of the large uniform blocks, a sample."""

    def uniform(character):
        return unicodedata.name(character, "CJK UNIFIED").startswith(("CJK UNIFIED", "HANGUL SYLLABLE"))

    characters = [chr(n) for n in range(sys.maxunicode + 1) if not 0xD800 <= n < 0xE000]
    chosen = [each for each in characters if ord(each) < 0x100 or ord(each) % 251 == 0 or not uniform(each)]
    # A text goes to one engine whole, so like stays with like.
    chosen.sort(key=unicodedata.category)
    return ["".join(f"a{c}1{c}\t{c}\n" for c in chosen[start : start + 8]) for start in range(0, len(chosen), 8)]


def byte_level(splits):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": splits}


def splitting(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(False)]}


DIGITS = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, byte_level(True)]}
SHAPES = {
    "gpt2": {},
    "digits": {"pre_tokenizer": DIGITS},
    "llama3": {"pre_tokenizer": splitting(shapes.PATTERNS["llama3"])},
    "qwen2": {"pre_tokenizer": splitting(shapes.PATTERNS["qwen2"]), "normalizer": {"type": "NFC"}},
}


def revealing_file(shape):
    """A vocabulary that joins a letter, a digit or a space to any byte, unless the text is cut between them."""
    alphabet = list(shapes.BYTE_NAMES.values())
    merges = [list(pair) for pair in product("a1ĉĠ'Ċ", alphabet)]
    pieces = [*alphabet, *map("".join, merges), "Ġprobe"]
    file = small_file() | SHAPES[shape]
    file["model"] |= {"vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": merges}
    file["model"]["ignore_merges"] = shape == "llama3"
    file["added_tokens"] += [added_token("<tool>"), added_token("<tool>1")]
    return file


def load(path):
    return Tokenizer.load(TokenizerFiles(str(path), None, "."))


def engines(tokenizer):
    reference = ReferenceEngine(tokenizer.definition, tokenizer.name)
    assert passes_probe(tokenizer.definition, tokenizer.shape)
    return reference, FastEngine(tokenizer.definition, tokenizer.shape, lambda: reference)


def differences(texts, found, expected):
    return [text for text, one, other in zip(texts, found, expected, strict=True) if list(one) != other][:3]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_cut_alike_by_all_engines_across_unicode(shape, tmp_path):
    path, texts = saved(revealing_file(shape), tmp_path), across_unicode() + hard_texts()
    tokenizer = load(path)
    reference, quick = engines(tokenizer)
    expected = [each.tolist() for each in reference.encode(as_utf8(texts))]
    assert not differences(texts, quick.encode(as_utf8(texts)), expected)
    assert len(shapes.Screen(tokenizer.shape).doubtful(as_utf8(texts))) < len(texts) / 2

    # The two lines may differ in characters newer than Python's tables, where the cache is told so.
    known = [not tokenizer.environment or "Cn" not in map(unicodedata.category, text) for text in texts]
    texts, expected = ([each for each, keep in zip(both, known, strict=True) if keep] for both in (texts, expected))
    assert not differences(texts, expected, on_old_line(library_ids, path, texts))


@pytest.mark.slow
@pytest.mark.parametrize("model", [GPT2, SMOL, BERT, T5])
def test_real_tokenizers_give_the_old_lines_ids_on_both_lines(model):
    path, texts = hub_file(model), hard_texts()
    expected = on_old_line(library_ids, path, texts)
    assert not differences(texts, step_ids(path, texts), expected)
    assert not differences(texts, on_old_line(step_ids, path, texts), expected)
    if model in (GPT2, SMOL):
        for engine in engines(load(path)):
            assert not differences(texts, engine.encode(as_utf8(texts)), expected)


@pytest.mark.slow
def test_gpt2_equals_tiktoken():
    byte_of = {name: byte for byte, name in shapes.BYTE_NAMES.items()}
    vocab = json.loads(hub_file(GPT2).read_text())["model"]["vocab"]
    ranks = {bytes(map(byte_of.get, piece)): n for piece, n in vocab.items() if piece != "<|endoftext|>"}
    pattern = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    encoding = tiktoken.Encoding("gpt2", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    texts = hard_texts() + across_unicode()[::5]
    assert not differences(texts, step_ids(hub_file(GPT2), texts), list(map(encoding.encode_ordinary, texts)))


def test_the_probe_notices_text_that_the_screen_should_have_kept_back(monkeypatch):
    tokenizer = load(SMALL)
    monkeypatch.setattr(shapes.Screen, "doubtful", lambda self, texts: [])
    assert not passes_probe(tokenizer.definition, tokenizer.shape)


def repeat_a_merge(file):
    file["model"]["merges"].append(file["model"]["merges"][0])


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file["pre_tokenizer"].update(add_prefix_space=True),
        lambda file: file["pre_tokenizer"].update(use_regex=False),
        lambda file: file.update(normalizer={"type": "Lowercase"}),
        lambda file: file.update(pre_tokenizer=splitting(r"\w+")),
        lambda file: file["added_tokens"].append(added_token("<tool>", lstrip=True)),
        lambda file: file["added_tokens"].append(added_token("The", single_word=True)),
        repeat_a_merge,
    ],
)
def test_other_tokenizers_are_left_to_the_reference(change, tmp_path):
    change(file := small_file())
    path, texts = saved(file, tmp_path), hard_texts()[:200]
    assert load(path).shape is None
    assert step_ids(path, texts) == list(map(library_encoder(path), texts))


def test_the_reference_takes_over_where_gigatoken_is_not_installed(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "gigatoken.gigatoken_rs", None)
    assert step_ids(saved(small_file(), tmp_path), ["A chisel"]) == [library_encoder(SMALL)("A chisel")]


@pytest.mark.parametrize("system_tells_memory", [True, False])
def test_the_cache_of_words_is_dropped_when_it_has_grown(system_tells_memory, monkeypatch):
    from gigatoken import gigatoken_rs

    reference, quick = engines(load(SMALL))
    loads, real_load = [], gigatoken_rs.load_hf_json
    monkeypatch.setattr(gigatoken_rs, "load_hf_json", lambda file: loads.append(1) or real_load(file))
    monkeypatch.setattr(fast, "CACHE_BYTES", 4 << 20)
    if not system_tells_memory:
        monkeypatch.setattr(memory_use, "own_memory", lambda: None)
    chance = np.random.default_rng(0)
    for _ in range(40):
        letters = chance.integers(97, 123, 1 << 20, np.uint8)
        letters[::7] = 32
        texts = [letters.tobytes().decode()]
        found = quick.encode(as_utf8(texts))
        if loads:
            break
    assert loads
    assert np.array_equal(found.ids, reference.encode(as_utf8(texts)).ids)


def test_threads_may_share_a_tokenizer():
    tokenizer, text, start = load(SMALL), "One thing after another. " * 20_000, threading.Barrier(4)

    def encode(_):
        start.wait()
        return tokenizer.encode([text]).ids.tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(encode, range(4))) == [library_encoder(SMALL)(text)] * 4


@pytest.mark.slow
def test_a_50_mb_document_and_a_million_spaces():
    tokenizer, encode = load(hub_file(GPT2)), library_encoder(hub_file(GPT2))
    sentence = " It's naïve to measure 2 boards once."
    document, spaces = tokenizer.encode([sentence * 1_350_000, " " * 1_000_000])
    assert np.array_equal(document, np.tile(np.array(encode(sentence), np.uint32), 1_350_000))
    assert np.array_equal(spaces, np.tile(encode(" "), 1_000_000))


@pytest.mark.parametrize("marks", [Marks(), Marks((1,)), Marks((), (2,)), Marks((1,), (2,))], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_texts_that_are_encoded_together_keep_their_own_ids_and_marks(shape, marks, tmp_path):
    path, texts = saved(revealing_file(shape), tmp_path), ["", "\0", *hard_texts()[:150], "\0a", "", ""]
    expected = [[*marks.before, *library_encoder(path)(text), *marks.after] for text in texts]
    for engine in engines(load(path)):
        assert not differences(texts, engine.encode(as_utf8(texts), marks), expected)
        assert not differences(texts[5:6], engine.encode(as_utf8(texts[5:6]), marks), expected[5:6])
        assert len(engine.encode([], marks)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_text_may_be_cut_where_its_shape_says(shape, tmp_path):
    file = revealing_file(shape)
    merges = [list(pair) for pair in product(".!", "ĊĠĉ")]
    file["model"]["vocab"] |= {"".join(pair): n for n, pair in enumerate(merges, len(file["model"]["vocab"]))}
    file["model"]["merges"] += merges
    tokenizer = load(saved(file, tmp_path))
    sides = [text.strip() for text in hard_texts()[:300] if text.strip()]
    delimiters = ["".join(each) for size in range(4) for each in product(" \n\t.a", repeat=size)]
    cuts = {each: cut for each in delimiters if (cut := tokenizer.shape.parts_of(each)) is not None}
    assert {" ", "\n", "\n\n", "\n\na"} <= cuts.keys()
    for delimiter, cut in cuts.items():
        parts = [(left + cut.left, cut.middle, cut.right + right) for left, right in pairwise(sides)]
        apart = tokenizer.encode([part for three in parts for part in three])
        whole = tokenizer.encode([left + delimiter + right for left, right in pairwise(sides)])
        assert np.array_equal(apart.ids, whole.ids), delimiter

    file["added_tokens"].append(added_token(".\n"))
    assert load(saved(file, tmp_path)).shape.parts_of("\n") is None
