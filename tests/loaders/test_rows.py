import pickle
import random
import shutil
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import shardwright as sw
from shardwright.formats import FORMATS
from shardwright.loaders import random_access
from support.loading import cached_files
from support.shards import save

WITH_ROWS = ["parquet", "jsonl", "hf", "litdata", "webdataset", "mds", "megatron"]


def documents(start, stop):
    return [list(range(row, row + 1 + row % 3)) for row in range(start, stop)]


def written(folder, format, edges=(0, 7, 8, 20), **options):
    tables = [pa.table({"input_ids": pa.array(documents(*pair), pa.list_(pa.uint16()))}) for pair in pairwise(edges)]
    return save(folder, format, tables, **options)


def ids(records):
    return [list(record["input_ids"]) for record in records]


@pytest.fixture(params=["from the chunks", "from decoded copies"])
def either_way(request, monkeypatch):
    """Rows must not depend on whether a chunk was found worth decoding."""
    decoding = request.param == "from decoded copies"
    monkeypatch.setattr(random_access, "_SECONDS_PER_BYTE", -1 if decoding else 1)
    monkeypatch.setattr(random_access, "_LEAST_WASTE_SECONDS", -1)
    return decoding


@pytest.mark.parametrize("format", WITH_ROWS)
def test_length_index_slice_and_iteration(tmp_path, cache, format, either_way):
    written(tmp_path / "out", format, batch_rows=3)
    rows, expected = sw.open(tmp_path / "out"), documents(0, 20)
    assert len(rows) == 20
    assert ids(rows) == expected
    assert ids(rows[row] for row in np.arange(-20, 20)) == expected * 2
    for part in (
        slice(None),
        slice(5, 9),
        slice(7, 8),
        slice(9, 9),
        slice(-3, 99),
        slice(18, 2, -5),
        slice(1, None, 6),
    ):
        assert ids(rows[part]) == expected[part]
    assert ids(rows.__getitems__([18, 19, 0, -1])) == [expected[row] for row in (18, 19, 0, -1)]
    assert ids(pickle.loads(pickle.dumps(rows))[6:9]) == expected[6:9]
    assert bool(cached_files(cache)) == either_way
    for row in (20, -21):
        with pytest.raises(IndexError, match=f"row {row} is out of range: .* has 20 rows"):
            rows[row]


@pytest.mark.parametrize("format", ["npy", "llmc"])
def test_a_shard_of_bare_tokens_is_one_row_holding_an_array(tmp_path, format):
    written(tmp_path / "out", format)
    rows = sw.open(tmp_path / "out")
    expected = [[token for document in documents(*pair) for token in document] for pair in pairwise((0, 7, 8, 20))]
    assert ids(rows) == ids(rows[:]) == expected
    assert (len(rows), rows[-1]["input_ids"].dtype) == (3, np.uint16)


@pytest.mark.parametrize("format", ["hf", "litdata", "mds", "megatron"])
def test_a_dataset_without_our_manifest(tmp_path, format, either_way):
    written(tmp_path / "out", format)
    (tmp_path / "out/manifest.json").unlink()
    rows = sw.open(tmp_path / "out")
    assert len(rows) == 20 and len(list(rows)) == 20
    np.testing.assert_equal([rows[7], rows[19]], [list(rows)[7], list(rows)[19]])
    assert ids(rows[6:9]) == documents(6, 9)


def test_only_the_chunks_needed_are_read(tmp_path):
    shards = written(tmp_path / "out", "parquet").shards("train")
    for shard in (shards[0], shards[2]):
        shard.location.write(bytes(shard.location.stat().size))
    rows = sw.open(tmp_path / "out")
    assert (len(rows), ids([rows[7]])) == (20, documents(7, 8))
    with pytest.raises(sw.DataError, match=f"{shards[2].location.name} is damaged"):
        rows[8]


@pytest.mark.parametrize(("format", "options"), [("parquet", {}), ("jsonl", {"compression": "gzip"})])
def test_random_rows_do_not_decode_a_chunk_each(tmp_path, monkeypatch, format, options):
    texts = [f"{row} " * 20 for row in range(40_000)]
    save(tmp_path / "out", format, [pa.table({"text": texts})], **options)
    reads, read = [], FORMATS.get(format).read
    monkeypatch.setattr(FORMATS.get(format), "read", lambda *arguments: reads.append(1) or read(*arguments))
    rows, picks = sw.open(tmp_path / "out"), random.Random(0).sample(range(40_000), 2000)
    assert [rows[row]["text"] for row in picks] == [texts[row] for row in picks]
    assert 0 < len(reads) < 200
    reads.clear()
    assert sw.open(tmp_path / "out")[5] == {"text": texts[5]} and not reads  # as another worker finds it


@pytest.mark.parametrize("fault", ["too small", "no folder"])
def test_rows_still_come_without_a_usable_cache(tmp_path, cache, monkeypatch, fault, either_way):
    monkeypatch.setenv("SHARDWRIGHT_CACHE_SIZE", "100") if fault == "too small" else cache.write_text("a file")
    written(tmp_path / "out", "jsonl")
    assert ids(sw.open(tmp_path / "out")[::-1]) == documents(0, 20)[::-1]
    assert cached_files(cache) == []


def test_splits(tmp_path):
    save(tmp_path / "out", "jsonl", {"train": [pa.table({"n": [1, 2]})], "val": [pa.table({"n": [3]})]})
    assert list(sw.open(tmp_path / "out", split="val")) == [{"n": 3}]
    assert list(sw.open(tmp_path / "out")) == [{"n": 1}, {"n": 2}]
    with pytest.raises(sw.RecipeError, match="no split 'vall': did you mean 'val'"):
        sw.open(tmp_path / "out", split="vall")
    with pytest.raises(sw.DataError, match="nowhere holds no finished dataset"):
        sw.open(tmp_path / "nowhere")


def test_a_samplers_state_belongs_to_its_data(tmp_path):
    written(tmp_path / "one", "jsonl"), written(tmp_path / "other", "jsonl", (1, 8, 9, 21))
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    state = sw.RowSampler(sw.open(tmp_path / "one"), 4, start_step=3).state_dict()
    sampler = sw.RowSampler(sw.open(tmp_path / "copy"), 4)
    sampler.load_state_dict(state)
    assert list(sampler) == [[12, 13, 14, 15], [16, 17, 18, 19]]
    with pytest.raises(sw.DataError, match="from other data"):
        sw.RowSampler(sw.open(tmp_path / "other"), 4).load_state_dict(state)
