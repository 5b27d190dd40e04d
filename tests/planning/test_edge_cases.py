"""Plans at their boundaries: exact fits, empty splits and records without tokens."""

import numpy as np
import pytest

import shardwright as sw
from shardwright.engine.plan.dedup.exact import first_equals
from support.building import jsonl_chunks, manifest_of, quick_build, write_jsonl

JSONL = {"format": "jsonl"}


def write_documents(folder, lengths):
    write_jsonl(folder / "raw" / "a.jsonl", [{"input_ids": [7] * length} for length in lengths])


def test_hashes_that_share_one_half_are_not_duplicates():
    hashes = np.array([[1, 1], [1, 2], [2, 2], [1, 2]], np.uint64)
    assert first_equals(*hashes.T).tolist() == [0, 1, 2, 1]


def test_a_mixs_total_is_shared_between_the_fractions(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"source": name}] * 200)
    result = quick_build(
        tmp_path,
        inputs=[{"path": "a.jsonl", "weight": 3}, {"path": "b.jsonl", "weight": 1}],
        mix={"total": 80},
        splits={"val": {"fraction": 0.25}, "train": "rest"},
        output=JSONL,
    )
    taken = {split: [record["source"] for record in chunk] for split, (chunk,) in jsonl_chunks(result.path).items()}
    assert {split: (each.count("a"), each.count("b")) for split, each in taken.items()} == {
        "val": (15, 5),
        "train": (45, 15),
    }


def test_padding_counts_towards_a_ceiling_in_bytes(tmp_path):
    write_documents(tmp_path, [6] * 12)
    result = quick_build(
        tmp_path,
        pack={"length": 10, "strategy": "best_fit", "pad_id": 0},
        chunk={"bytes": 60},
        output={"format": "npy", "dtype": "uint16"},
    )
    assert [chunk["tokens"] for chunk in manifest_of(result.path)["chunks"]] == [30] * 4


def test_rows_that_fill_a_ceiling_exactly_share_a_chunk(tmp_path):
    write_documents(tmp_path, [2, 2, 1, 3, 5, 0])
    chunks = manifest_of(quick_build(tmp_path, chunk={"tokens": 4}).path)["chunks"]
    assert [(chunk["rows"], chunk["tokens"]) for chunk in chunks] == [(2, 4), (2, 4), (1, 5), (1, 0)]


@pytest.mark.parametrize("pack", [None, {"length": 4}, {"length": 4, "strategy": "best_fit"}])
def test_an_empty_split_gets_no_chunk_and_takes_no_record(tmp_path, pack):
    write_documents(tmp_path, [4, 4])
    splits = {"val": {"fraction": 1e-9}, "test": {"rows": 5}, "train": "rest"}
    chunks = manifest_of(quick_build(tmp_path, splits=splits, pack=pack, shuffle=True).path)["chunks"]
    assert [(chunk["split"], chunk["rows"]) for chunk in chunks] == [("test", 2)]


@pytest.mark.parametrize("format_name", ["npy", "llmc", "megatron", "parquet"])
def test_a_file_whose_records_all_lack_tokens_goes_with_one_that_has_some(tmp_path, format_name):
    write_documents(tmp_path, [0, 0])
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"input_ids": [1, 2, 3]}])
    result = quick_build(tmp_path, chunk={"tokens": 3}, output={"format": format_name})
    assert (result.rows, [token for row in sw.open(result.path) for token in row["input_ids"]]) == (3, [1, 2, 3])


def test_packing_nothing_but_empty_documents_says_so(tmp_path):
    write_documents(tmp_path, [0, 0])
    with pytest.raises(sw.DataError, match="none of 2 records came through `pack`"):
        quick_build(tmp_path, pack={"length": 4})
