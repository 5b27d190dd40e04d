import itertools
import random
from collections import Counter

import numpy as np
import pytest

import shardwright as sw
from support import reference
from support.building import TOKENIZER, jsonl_chunks, manifest_of, quick_build, write_jsonl

JSONL = {"format": "jsonl"}


def records_of(result, split="train"):
    return [record for chunk in jsonl_chunks(result.path)[split] for record in chunk]


def test_dedup_keeps_the_first_across_all_inputs(tmp_path):
    chance = random.Random(0)
    records = [{"n": n, "text": f"text {chance.randrange(60)}"} for n in range(300)]
    for number in range(3):
        write_jsonl(tmp_path / f"{number}.jsonl", records[number * 100 :][:100])
    inputs = ["0.jsonl", "1.jsonl", "2.jsonl"]
    first = {}
    for record in records:
        first.setdefault(record["text"], record)
    result = quick_build(tmp_path, inputs=inputs, dedup={"field": "text"}, output=JSONL)
    assert records_of(result) == list(first.values())
    assert manifest_of(result.path)["counts"][-1] == {
        "step": "dedup",
        "rows_in": 300,
        "rows_out": len(first),
        "rejected": 0,
    }

    steps = [{"tokenize": {"tokenizer": str(TOKENIZER)}}]
    tokenized = quick_build(tmp_path, inputs=inputs, steps=steps, dedup={"field": "text"}, output=JSONL)
    assert [record["n"] for record in records_of(tokenized)] == [record["n"] for record in first.values()]


def test_keys_are_equal_exactly_when_values_are():
    from shardwright.core.records.measures import key_hashes

    groups = [
        ["1"], [b"1"], [1, 1.0, np.int32(1)], [True], [1.5], [[1, 2], [1.0, 2], (1, 2)], [[12]], [["1", "2"]], [["12"]],
        [{"a": 1, "b": 2}, {"b": 2, "a": 1, "c": None}], [np.zeros((2, 1))], [np.zeros((1, 2))], [""], [[]],
    ]  # fmt: skip
    hashes = [{tuple(row) for row in key_hashes(group).tolist()} for group in groups]
    assert [len(each) for each in hashes] == [1] * len(groups)
    assert len(set().union(*hashes)) == len(groups)


def test_a_record_without_the_dedup_field_is_bad(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "a"}, {"text": None}, {"text": "b"}])
    with pytest.raises(sw.DataError, match=r"row 1: .*'txt'.*did you mean 'text'"):
        quick_build(tmp_path, dedup={"field": "txt"})
    result = quick_build(tmp_path, dedup={"field": "text"}, on_bad_record="skip")
    assert (result.rows, result.rejected) == (2, 1)


@pytest.fixture
def weighted(tmp_path):
    write_jsonl(tmp_path / "web.jsonl", [{"id": f"w{n}", "input_ids": [1] * 10} for n in range(300)])
    write_jsonl(tmp_path / "code.jsonl", [{"id": f"c{n}", "input_ids": [2] * 40} for n in range(20)])
    return [{"path": "web.jsonl", "weight": 3}, {"path": "code.jsonl", "weight": 1}]


@pytest.mark.parametrize(
    ("mix", "web", "code"),
    [
        ({}, 60, 20),
        ({"total": 40}, 30, 10),
        ({"total": 4000}, 60, 20),
        ({"exhausted": "repeat"}, 300, 100),
        ({"exhausted": "repeat", "total": 200}, 150, 50),
        ({"by": "tokens"}, 240, 20),
        ({"by": "tokens", "exhausted": "repeat", "total": 8000}, 600, 50),
    ],
)
def test_a_mix_takes_whole_passes_then_a_seeded_sample(tmp_path, weighted, mix, web, code):
    result = quick_build(tmp_path, inputs=weighted, mix=mix, seed=4, output=JSONL)
    found = [record["id"] for record in records_of(result)]
    for number, (name, size, taken) in enumerate([("web", 300, web), ("code", 20, code)]):
        drawn = sorted(
            range(size), key=lambda n: reference.draw(reference.record_id(f"{name}.jsonl", n, number), "mix", 4)
        )
        rows = list(range(size)) * (taken // size) + sorted(drawn[: taken % size])
        assert [each for each in found if each[0] == name[0]] == [f"{name[0]}{row}" for row in rows]
    first_half = sum(each[0] == "c" for each in found[: len(found) // 2])
    assert abs(first_half - code / 2) <= 1
    report = manifest_of(result.path)["counts"][-1]["figures"]["train"]
    assert [each["share"] for each in report] == [0.75, 0.25]
    assert (report[1]["passes"], report[1]["repeated_rows"]) == (code / 20, max(code - 20, 0))


def test_repeats_are_shuffled_apart_and_stay_in_their_split(tmp_path, weighted):
    splits = {"val": {"fraction": 0.25}, "train": "rest"}
    mix = {"exhausted": "repeat", "total": 2000}
    result = quick_build(tmp_path, inputs=weighted, mix=mix, splits=splits, shuffle=True, output=JSONL)
    val, train = ([record["id"] for record in records_of(result, split)] for split in ("val", "train"))
    assert (len(val), len(train)) == (500, 1500)
    assert max(Counter(train).values()) > 10
    assert not set(val) & set(train)
    assert sum(one == other for one, other in itertools.pairwise(train)) < 50


def test_an_input_with_nothing_left_cannot_be_mixed(tmp_path, weighted):
    weighted[1]["steps"] = [{"filter": {"function": lambda record: False}}]
    with pytest.raises(sw.DataError, match=r"inputs\[1\] has no record left"):
        quick_build(tmp_path, inputs=weighted, mix={})
