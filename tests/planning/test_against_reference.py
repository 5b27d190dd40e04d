from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardwright as sw
from support import reference
from support.building import folder_in_memory, jsonl_chunks, manifest_of, quick_build, write_jsonl

lengths_by_file = st.lists(st.lists(st.integers(0, 30), max_size=40), min_size=1, max_size=12)
chunk_rules = st.one_of(
    st.fixed_dictionaries({"rows": st.integers(1, 25)}),
    st.fixed_dictionaries({"count": st.integers(1, 7)}),
    st.fixed_dictionaries({"tokens": st.integers(10, 200)}),
    st.fixed_dictionaries({"bytes": st.integers(100, 2000)}),
)
split_rules = st.dictionaries(
    st.sampled_from(["val", "test", "dev"]),
    st.sampled_from([{"fraction": 0.1}, {"fraction": 0.25}, {"rows": 1}, {"rows": 13}, {"chunks": 1}, {"chunks": 2}]),
)


def write_files(folder, lengths):
    identified = []
    for number, file_lengths in enumerate(lengths):
        records = [
            {"n": number * 100 + row, "input_ids": [number * 100 + row + place for place in range(length)]}
            for row, length in enumerate(file_lengths)
        ]
        write_jsonl(folder / "raw" / f"{number}.jsonl", records)
        identified += [(reference.record_id(f"{number}.jsonl", row), record) for row, record in enumerate(records)]
    return identified


def size_of(record, kind):
    return len(record["input_ids"]) if kind == "tokens" else 8 + 8 * len(record["input_ids"])


@pytest.mark.slow
@settings(max_examples=120)
@given(
    lengths_by_file,
    chunk_rules,
    split_rules,
    st.booleans(),
    st.integers(0, 9),
    st.sampled_from([None, 2, 3]),
    st.booleans(),
)
def test_the_same_records_land_in_the_same_chunks(lengths, chunk, splits, shuffle, seed, modulus, scatter):
    assume(not ("count" in chunk and any("chunks" in rule for rule in splits.values())))
    with folder_in_memory() as name:
        identified = [pair for pair in write_files(Path(name), lengths) if not modulus or pair[1]["n"] % modulus]
        assume(identified)
        keys = {"seed": seed, "shuffle": shuffle, "splits": splits | {"train": "rest"}, "chunk": chunk}
        steps = [{"filter": {"function": lambda record: record["n"] % modulus != 0}}] if modulus else []
        run = {"memory": 1000} if scatter else {}
        result = quick_build(Path(name), steps=steps, output={"format": "jsonl"}, run=run, **keys)
        assert jsonl_chunks(result.path) == reference.arrange(identified, **keys, size_of=size_of)
        assert result.rows == len(identified)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    lengths_by_file, st.integers(7, 120), st.booleans(), st.sampled_from([{"chunks": 1}, {"chunks": 3}, {"rows": 4}])
)
def test_token_shards_are_exact_and_lose_no_token(lengths, size, shuffle, val):
    with folder_in_memory() as name:
        identified = write_files(Path(name), lengths)
        if shuffle:
            identified.sort(key=lambda pair: reference.draw(pair[0], "shuffle"))
        documents = [record["input_ids"] for _, record in identified]
        stream = [token for document in documents for token in document]
        assume(stream)
        keys = {"shuffle": shuffle, "splits": {"val": val, "train": "rest"}, "chunk": {"tokens": size}}
        result = quick_build(Path(name), output={"format": "npy"}, **keys)

        border = size * val["chunks"] if "chunks" in val else sum(map(len, documents[:4]))
        expected = [
            (split, part[start : start + size])
            for split, part in (("val", stream[:border]), ("train", stream[border:]))
            for start in range(0, len(part), size)
        ]
        chunks = manifest_of(result.path)["chunks"]
        shards = [(chunk["split"], np.load(Path(result.path) / chunk["file"]).tolist()) for chunk in chunks]
        assert [shard for shard in shards if shard[1]] == expected
        assert [chunk["file"] for chunk in chunks] == [f"shard_{c['split']}_{n:06d}.npy" for n, c in enumerate(chunks)]
        assert [chunk["tokens"] for chunk in chunks] == [len(tokens) for _, tokens in shards]
        assert result.rows == len(documents)


def test_a_token_shard_counts_the_records_that_start_in_it(tmp_path):
    write_files(tmp_path, [[3, 10, 1, 1, 2]])
    result = quick_build(tmp_path, chunk={"tokens": 4}, output={"format": "npy"})
    assert [chunk["rows"] for chunk in manifest_of(result.path)["chunks"]] == [2, 0, 0, 3, 0]


def test_results_of_a_flat_map_are_shuffled_by_their_own_ids(tmp_path):
    identified = write_files(tmp_path, [[1] * 9])
    step = {"flat_map": {"function": lambda record: [{"n": record["n"] * 10 + k} for k in range(3)]}}
    result = quick_build(tmp_path, steps=[step], shuffle=True, seed=5, output={"format": "jsonl"})
    pairs = [(reference.child(i, k), {"n": record["n"] * 10 + k}) for i, record in identified for k in range(3)]
    expected = [record for i, record in sorted(pairs, key=lambda pair: reference.draw(pair[0], "shuffle", 5))]
    assert jsonl_chunks(result.path) == {"train": [expected]}


@pytest.mark.parametrize("run", [{}, {"memory": 1000}])
@pytest.mark.parametrize(("sample", "limit"), [(17, None), ("all", None), (5000, None), (None, 45), (10, 45)])
def test_samples_and_limits_pick_records_before_the_steps(tmp_path, sample, limit, run):
    identified = write_files(tmp_path, [[2] * 30, [], [3] * 40, [1] * 20])[:limit]
    if sample:
        identified.sort(key=lambda pair: reference.draw(pair[0], "sample", 3))
        identified = identified[: None if sample == "all" else sample]
    step = {"map": {"function": lambda record, index: record | {"row": index}}}
    given_input = {"path": "raw", "sample": sample, "limit": limit}
    result = quick_build(tmp_path, inputs=given_input, steps=[step], seed=3, output={"format": "jsonl"}, run=run)
    assert jsonl_chunks(result.path)["train"] == [[r | {"row": r["n"] % 100} for _, r in identified]]


def test_a_limit_reads_no_file_far_past_it(tmp_path):
    write_files(tmp_path, [[1] * 5] * 3)
    (tmp_path / "raw" / "9.jsonl.gz").write_bytes(b"not gzip")
    result = quick_build(tmp_path, inputs={"path": "raw", "limit": 7})
    assert (result.rows, [each["file"] for each in manifest_of(result.path)["inputs"]]) == (7, ["0.jsonl", "1.jsonl"])


def test_a_bad_record_in_a_sample_is_rejected_once(tmp_path):
    write_files(tmp_path, [[1] * 5])
    with open(tmp_path / "raw" / "0.jsonl", "a") as stream:
        stream.write("{broken\n")
    result = quick_build(tmp_path, inputs={"path": "raw", "sample": "all"}, on_bad_record="skip")
    assert (result.rows, result.rejected) == (5, 1)


def test_neither_new_files_nor_a_new_seed_move_a_record_between_splits(tmp_path):
    def val(lengths, seed):
        write_files(tmp_path, lengths)
        splits = {"val": {"fraction": 0.3}, "train": "rest"}
        result = quick_build(tmp_path, splits=splits, seed=seed, shuffle=True, output={"format": "jsonl"})
        return {record["n"] for chunk in jsonl_chunks(result.path)["val"] for record in chunk}

    before, after = val([[1] * 90], seed=1), val([[1] * 90, [1] * 90], seed=2)
    assert before == {n for n in after if n < 100} != after


def test_a_split_by_a_field_keeps_its_groups_together(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"site": n % 40} for n in range(200)])
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"site": float(n % 40)} for n in range(200)])
    splits = {"val": {"fraction": 0.3, "by": "site"}, "train": "rest"}
    chunks = jsonl_chunks(quick_build(tmp_path, splits=splits, output={"format": "jsonl"}).path)
    val, train = ({record["site"] for record in chunks[split][0]} for split in ("val", "train"))
    assert val and train and not val & train


def test_records_without_tokens_cannot_go_into_token_shards(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"input_ids": [1]}, {"input_ids": None}])
    with pytest.raises(sw.DataError, match=r"a\.jsonl, row 2: the format npy needs one flat list"):
        quick_build(tmp_path, output={"format": "npy"})
