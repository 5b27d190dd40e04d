import json
from collections import Counter
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardwright as sw
from support import whole_plan
from support.building import folder_in_memory, jsonl_chunks, manifest_of, quick_build, write_jsonl
from support.eval_sets import records_of
from support.needs import need


def write_documents(folder, lengths):
    starts = accumulate(lengths, initial=1)
    documents = [list(range(start, start + length)) for start, length in zip(starts, lengths, strict=False)]
    records = [{"name": "x", "input_ids": ids, "labels": ids, "weights": [0.5] * len(ids)} for ids in documents]
    write_jsonl(folder / "raw" / "a.jsonl", records)
    return documents


def pieces(tokens, size):
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


def concat(documents, size):
    rows, room = [], 0
    for document in documents:
        while document:
            if not room:
                rows, room = [*rows, []], size
            rows[-1].append(document[:room])
            document, room = document[room:], max(room - len(document), 0)
    return rows


def best_fit(documents, size):
    segments = list(enumerate(piece for document in documents for piece in pieces(document, size)))
    rows = []
    for segment in sorted(segments, key=lambda each: -len(each[1])):
        rooms = [(size - sum(len(tokens) for _, tokens in row), row[0][0], row) for row in rows]
        if fitting := [each for each in rooms if each[0] >= len(segment[1])]:
            min(fitting)[2].append(segment)
        else:
            rows.append([segment])
    return [[tokens for _, tokens in sorted(row)] for row in sorted(rows)]


@pytest.mark.slow
@settings(max_examples=80)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=40),
    st.integers(1, 24),
    st.sampled_from([concat, best_fit]),
    st.sampled_from(["drop", "truncate", "split"]),
    st.sampled_from([None, 0, 70_000]),
)
def test_packed_rows_equal_the_reference(lengths, size, strategy, overlong, pad_id):
    with folder_in_memory() as name:
        documents = write_documents(Path(name), lengths)
        keep = {"drop": 0, "truncate": size, "split": None}[overlong]
        rows = strategy([each[:keep] if len(each) > size else each for each in documents], size)
        assume(rows)
        pack = {"length": size, "strategy": strategy.__name__, "overlong": overlong, "pad_id": pad_id}
        result = quick_build(Path(name), pack=pack, chunk={"rows": 3}, output={"format": "jsonl"})

        expected = []
        for segments in rows:
            tokens = [token for segment in segments for token in segment]
            padding = 0 if pad_id is None else size - len(tokens)
            expected.append(
                {
                    "input_ids": tokens + [pad_id] * padding,
                    "labels": [label for segment in segments for label in [-100, *segment[1:]]] + [-100] * padding,
                    "weights": [0.5] * len(tokens) + [0.0] * padding,
                    "position_ids": [n for length in [*map(len, segments), padding] for n in range(length)],
                    "seq_lengths": list(map(len, segments)),
                }
            )
        assert jsonl_chunks(result.path)["train"] == pieces(expected, 3)
        manifest = manifest_of(result.path)
        figures, kept = manifest["counts"][-1]["figures"], sum(sum(row["seq_lengths"]) for row in expected)
        assert (figures["tokens"], figures["dropped_tokens"]) == (kept, sum(lengths) - kept)
        assert figures["padding"] == len(rows) * size - kept
        assert manifest["left_out"] == ["name"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_scattered_shuffle_packs_the_same_bytes(tmp_path, strategy):
    write_documents(tmp_path, [n * 37 % 500 for n in range(300)])
    keys = {"shuffle": True, "pack": {"length": 64, "strategy": strategy, "overlong": "split"}, "chunk": {"rows": 100}}
    direct = quick_build(tmp_path, **keys)
    assert quick_build(tmp_path, **keys, output={"path": "other"}, run={"memory": "100kB"}).digest == direct.digest


def test_packed_rows_go_into_token_shards(tmp_path):
    write_documents(tmp_path, [3, 2, 4])
    pack = {"length": 5, "strategy": "best_fit", "pad_id": 0}
    result = quick_build(tmp_path, pack=pack, chunk={"tokens": 7}, output={"format": "npy"})
    shards = [np.load(path).tolist() for path in sorted(Path(result.path).glob("*.npy"))]
    assert shards == [[1, 2, 3, 4, 5, 6, 7], [8, 9, 0]]


def test_best_fit_names_an_overlong_document(tmp_path):
    write_documents(tmp_path, [3, 9])
    with pytest.raises(sw.DataError, match=r"a\.jsonl, row 2: 9 tokens do not fit.*pack\.overlong"):
        quick_build(tmp_path, pack={"length": 5, "strategy": "best_fit"})


def test_labels_of_another_length_are_refused_rather_than_dropped(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"input_ids": [1, 2], "labels": [1]}])
    with pytest.raises(sw.DataError, match="'labels' to be as long as"):
        quick_build(tmp_path, pack={"length": 5})


@pytest.mark.slow
def test_best_fit_keeps_every_token_across_its_windows(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 10, 2 * whole_plan.WINDOW + 5).tolist()
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"input_ids": [n] * length} for n, length in enumerate(lengths)])
    result = quick_build(tmp_path, pack={"length": 16, "strategy": "best_fit"}, run={"memory": "3MB"})
    rows = [row["input_ids"] for row in sw.open(result.path)]
    assert Counter(token for row in rows for token in row) == dict(enumerate(lengths))
    assert max(map(len, rows)) == 16


@pytest.mark.slow
def test_best_fit_wastes_under_two_percent_on_gsm8k(tmp_path):
    need("hub")
    problems = write_jsonl(tmp_path / "gsm8k_test.jsonl", records := records_of("gsm8k_test"))
    steps = [
        {"map": {"function": lambda record: {"text": f"{record['question']}\n{record['answer']}"}}},
        {"tokenize": {"tokenizer": "openai-community/gpt2", "eos": "<|endoftext|>"}},
    ]
    pack = {"length": 2048, "strategy": "best_fit", "pad_id": 50256}
    result = quick_build(tmp_path, inputs=str(problems), steps=steps, shuffle=True, pack=pack)
    rows = list(sw.open(result.path))
    assert sum(len(row["seq_lengths"]) for row in rows) == len(records)
    share = 1 - sum(sum(row["seq_lengths"]) for row in rows) / (2048 * len(rows))
    print(json.dumps({"padding": share}))
    assert share < 0.02


@pytest.mark.parametrize("format", ["npy", "llmc"])
def test_a_stream_of_tokens_refuses_short_rows_that_others_follow(format, tmp_path):
    def build(lengths, **pack):
        documents = [{"input_ids": [1] * length} for length in lengths]
        pack = {"length": 4, "strategy": "best_fit"} | pack
        result = quick_build(tmp_path, inputs=documents, pack=pack, output={"format": format})
        return sw.open(result.path)[0]["input_ids"].tolist()

    with pytest.raises(
        sw.RecipeError, match=rf"pack\.pad_id: .* 1 row would be shorter than 4 tokens.* {format} joins"
    ):
        build([3, 3])
    assert build([3, 3], pad_id=0) == [1, 1, 1, 0] * 2
    assert build([3, 1, 2]) == build([3, 3], strategy="concat") == [1] * 6
