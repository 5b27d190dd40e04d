import collections
import dataclasses
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwright as sw
from shardwright.core.records import arrays
from shardwright.recipe.inputs import Input
from shardwright.sources import memory
from shardwright.sources.base import PART_BYTES
from support.building import jsonl_chunks, quick_build


def scan(data, multiple_of=1):
    return memory.scan(memory.select(Input(path=data)), multiple_of)


def blocks(data, **options):
    selected = memory.select(Input(path=data, **options))
    return [
        block for part in memory.scan(selected).parts for block in memory.unpack(memory.pack(selected, *part.where))
    ]


def items(data):
    return [item for block in blocks(data) for item in block]


@given(st.integers(0, 10**9), st.integers(1, 10**8), st.integers(1, 2000))
def test_parts_are_many_small_and_multiples(rows, row_bytes, multiple):
    length = memory.part_rows(rows, rows * row_bytes, multiple)
    assert length % multiple == 0
    assert length == multiple or (length * row_bytes <= PART_BYTES and rows // length >= 32)


def test_data_that_grows_keeps_its_parts():
    before, after = scan(list(range(300))), scan(list(range(400)))
    assert before.parts[:-1] == after.parts[: len(before.parts) - 1]
    assert [row for part in after.parts for row in range(*part.where)] == list(range(400))
    assert {part.rows for part in scan(range(400), 25).parts} == {25}


def test_large_items_make_parts_of_a_few_megabytes():
    assert {part.rows for part in scan([np.broadcast_to(np.uint8(0), 3 << 20)] * 130).parts} == {2}


@pytest.mark.parametrize(
    "data",
    [
        range(5, 200, 3),
        [(1, "a"), {1: {2}}, Path("a"), None, 2**80, b"x", 1j, np.float16(1), "\ud800", math.nan],
        np.arange(12, dtype="int16").reshape(6, 2),
        np.array(["a", "bc"]),
        collections.deque([1, 2]),
    ],
    ids=lambda data: type(data).__name__,
)
def test_items_arrive_as_the_values_they_were(data):
    assert ascii(items(data)) == ascii(list(data))


def test_repeats_of_one_item_are_separate_records(tmp_path):
    def bump(record):
        record["n"] += 1
        return record

    data = [{"n": 0}] * 200
    result = quick_build(
        tmp_path, inputs={"path": data}, steps=[{"map": {"function": bump}}], output={"format": "jsonl"}
    )
    assert jsonl_chunks(result.path) == {"train": [[{"n": 1}] * 200]}
    assert data[0] == {"n": 0}


@dataclasses.dataclass
class Job:
    path: object


def test_an_item_and_the_function_agree_on_the_users_class(tmp_path):
    steps = [{"map": {"function": lambda item: {"mine": isinstance(item, Job), "path": item.path}}}]
    result = quick_build(tmp_path, inputs={"path": [Job(1)]}, steps=steps, output={"format": "jsonl"})
    assert jsonl_chunks(result.path) == {"train": [[{"mine": True, "path": 1}]]}


@pytest.mark.slow
def test_a_tables_digest_follows_its_values_and_not_its_chunks():
    def table(**changed):
        columns = {
            "text": ["a", None, "bc", ""],
            "list": [[1, None], None, [], [2]],
            "struct": [{"x": 0.5}, None, {"x": None}, {"x": 1.0}],
            "flag": [True, False, None, True],
        }
        return pa.concat_tables([pa.table(columns | changed)] * 50)

    whole = table().combine_chunks()
    offset = pa.concat_tables([whole[3:], whole]).combine_chunks()[197:]
    assert scan(whole) == scan(table()) == scan(offset)
    others = [
        table(text=["ab", None, "c", ""]),
        table(text=["a", "", "bc", None]),
        table(list=[[1], None, [None], [2]]),
        table(struct=[{"x": 0.5}, {"x": None}, None, {"x": 1.0}]),
        table(flag=[True, False, None, False]),
        whole.rename_columns(list("abcd")),
    ]
    assert len({scan(each).digest for each in [whole, *others]}) == 7


@pytest.mark.slow
def test_the_digest_is_the_same_under_any_hash_seed_and_whichever_values_are_one_object():
    word = "word" * 3
    program = "from shardwright.sources import memory; print(memory.scan([{'a', 'b', 'c'}, 'word' * 3] * 4000).digest)"
    found = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert found.strip() == scan([{"c", "b", "a"}, word] * 4000).digest
    assert scan([word] * 8000).digest == scan(["".join(word) for _ in range(8000)]).digest


@pytest.mark.parametrize(
    "naming",
    [
        lambda file: [str(file)],
        lambda file: [file.name],
        lambda file: [file],
        lambda file: [f"{file.parent}/"],
        lambda file: [{"files": [(1, str(file))]}],
        lambda file: [Job(file)],
        lambda file: np.array([str(file)]),
        lambda file: pd.DataFrame({"path": [str(file)]}),
        lambda file: pa.table({"image": [{"path": str(file)}]}),
    ],
)
def test_an_edited_file_renews_the_part_that_names_it_but_not_the_manifests_digest(tmp_path, monkeypatch, naming):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "a.txt").write_text("one")
    before = scan(naming(file))
    assert scan(naming(file)) == before
    file.write_text("other")
    after = scan(naming(file))
    assert after.digest == before.digest
    assert after.parts[0].digest != before.parts[0].digest


def test_text_that_happens_to_spell_a_folder_is_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").mkdir()
    data = [{"split": "train", "marks": [".", "/", "", "a\0b/c", "x" * 5000]}]
    before = scan(data)
    (tmp_path / "train" / "new").touch()
    assert scan(data) == before


def test_a_dataframe_keeps_its_values():
    frame = pd.DataFrame(
        {
            "n": pd.array([2**53 + 1, None], "Int64"),
            "s": ["a", None],
            "c": pd.Categorical(["x", "y"]),
            "o": [[1], np.nan],
        },
        index=pd.Index([7, 8], name="id"),
    )
    table = pa.concat_tables(blocks(frame))
    assert table.to_pydict() == {
        "id": [7, 8],
        "n": [2**53 + 1, None],
        "s": ["a", None],
        "c": ["x", "y"],
        "o": [[1], None],
    }
    assert table["s"].type == table["c"].type == pa.string()


@pytest.mark.slow
def test_a_dataset_comes_with_its_shuffle_its_selection_and_its_features():
    import datasets

    features = datasets.Features({"n": datasets.Value("int32"), "label": datasets.ClassLabel(names=["a", "b"])})
    parts = [
        datasets.Dataset.from_dict({"n": range(n, n + 50), "label": [0, 1] * 25}, features) for n in range(0, 300, 50)
    ]
    shown = datasets.concatenate_datasets(parts).shuffle(seed=1).select([*range(200), 0, 0])
    table = pa.concat_tables(blocks(datasets.DatasetDict(train=parts[0], test=shown), split="test"))
    assert table.to_pylist() == list(shown)
    assert b'"names":["a","b"]' in table.schema.field("label").metadata[arrays.FEATURE]
    assert scan(shown) == scan(shown.flatten_indices())
    with pytest.raises(sw.RecipeError, match="has the splits train, test: pick one"):
        scan(datasets.DatasetDict(train=shown, test=shown))
    with pytest.raises(sw.RecipeError, match="has a transform"):
        scan(shown.with_transform(lambda rows: rows))


@pytest.mark.slow
def test_rows_of_a_tensor_travel_without_the_rest_of_it():
    import torch

    data = torch.arange(64_000.0).reshape(64, 1000)
    assert len(memory.pack(data, 0, 1)) < 5000
    assert torch.equal(torch.stack(items(data)), data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": iter([1])}, r"pass `list\(...\)`"),
        ({"path": {1, 2}}, "not a set"),
        ({"path": b"raw"}, "not a bytes"),
        ({"path": [1], "split": "train"}, "picks from a DatasetDict"),
        ({"path": [1], "delimiter": ";"}, "'delimiter' is not an option of data in memory"),
        ({"path": [(n for n in ())]}, "an item of the input cannot be sent"),
    ],
)
def test_anything_else_is_refused(options, message):
    with pytest.raises(sw.RecipeError, match=message):
        blocks(options.pop("path"), **options)
