"""Whole builds with datasets as inputs and outputs."""

import os
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from shardwright.formats import FORMATS
from support.building import jsonl_chunks, manifest_of, quick_build, tree
from support.shards import documents, save

RECORDS = [{"input_ids": list(range(row, 2 * row + 1)), "text": f"record {row}"} for row in range(10)]
TOKENS = [token for record in RECORDS for token in record["input_ids"]]


def built(folder, name, inputs=RECORDS, **keys):
    output = {"path": name, "format": name} | keys.pop("output", {})
    return quick_build(folder, inputs=inputs, output=output, **{"chunk": {"rows": 3}} | keys)


@pytest.mark.parametrize("name", FORMATS.names())
def test_every_format_converts_to_another(name, tmp_path):
    source = built(tmp_path, name)
    before = tree(source.path)
    result = quick_build(tmp_path, inputs=name, chunk={"rows": 4}, output={"format": "jsonl"})
    rows = [row for chunk in jsonl_chunks(result.path)["train"] for row in chunk]

    format = FORMATS.get(name)
    assert [token for row in rows for token in row["input_ids"]] == TOKENS
    assert len(rows) == (4 if format.token_stream else 10)
    assert manifest_of(source.path)["left_out"] == (["text"] if format.tokens_only else [])
    assert format.tokens_only or rows == RECORDS
    assert tree(source.path) == before
    assert quick_build(tmp_path, inputs=name, chunk={"rows": 4}, output={"format": "jsonl"}).chunks_built == 0


@pytest.mark.parametrize("name", ["npy", "llmc", "megatron", "hf", "parquet"])
def test_tokens_are_cut_anew_into_exact_shards_of_their_width(name, tmp_path):
    save(tmp_path / "raw", name, [documents(TOKENS[:30], TOKENS[30:31]), documents(TOKENS[31:])])
    result = quick_build(tmp_path, chunk={"tokens": 16}, output={"format": "npy"})
    shards = [np.load(path) for path in sorted(Path(result.path).glob("*.npy"))]
    assert [(len(shard), shard.dtype) for shard in shards] == [(size, np.uint16) for size in (16, 16, 16, 7)]
    assert np.concatenate(shards).tolist() == TOKENS


def as_array(record):
    return {"input_ids": np.array(record["input_ids"], "uint16")}


@pytest.mark.parametrize("name", ["npy", "llmc", "megatron"])
def test_a_function_may_return_tokens_as_arrays(name, tmp_path):
    result = built(tmp_path, name, steps=[{"map": {"function": as_array}}])
    assert [token for row in sw.open(result.path) for token in row["input_ids"]] == TOKENS


@pytest.mark.parametrize("token", [-1, 65_536])
def test_a_token_that_does_not_fit_never_wraps_round(token, tmp_path):
    with pytest.raises(sw.DataError, match=f"input_ids.*{token}.*uint16"):
        built(tmp_path, "npy", [{"input_ids": [1, token]}], output={"dtype": "uint16"})


def test_skip_does_not_hide_a_cut_off_shard(tmp_path):
    save(tmp_path / "raw", "hf", [documents([1]), documents([2])])
    (tmp_path / "raw/manifest.json").unlink()
    os.truncate(tmp_path / "raw/data-00001.arrow", 300)
    with pytest.raises(sw.DataError, match=r"data-00001\.arrow"):
        quick_build(tmp_path, on_bad_record="skip")


def test_a_new_version_of_the_input_is_read_and_its_unchanged_chunks_are_not(tmp_path):
    keys = {"inputs": "parquet", "shuffle": True, "output": {"format": "jsonl"}}
    built(tmp_path, "parquet", RECORDS[:9])
    quick_build(tmp_path, **keys)
    built(tmp_path, "parquet", RECORDS)
    result = quick_build(tmp_path, **keys)
    assert sorted(sw.open(result.path), key=lambda row: row["text"]) == RECORDS
    assert result.pieces_reused > 0


def test_a_folder_of_saved_datasets_may_hold_the_output(tmp_path):
    for number in (1, 2):
        save(tmp_path / "raw" / str(number), "hf", [documents([number])])
    first, second = (quick_build(tmp_path, output={"path": "raw/out", "format": "hf"}) for _ in range(2))
    assert (first.rows, second.digest) == (2, first.digest)
