import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json
import pytest
import zstandard

from shardwright.core.errors import DataError, RecipeError
from support.building import tree
from support.shards import read_back, records_in, save, writer

DECOMPRESS = {
    "none": bytes,
    "gzip": gzip.decompress,
    # This stops at the end of the first frame.
    "zstd": lambda data: zstandard.ZstdDecompressor().decompressobj().decompress(data),
}


@pytest.fixture(scope="module")
def several_blocks():
    return pa.table({"text": [f"é{row} " * (row % 400) for row in range(3000)], "ids": [[1, 2], []] * 1500})


@pytest.mark.parametrize("codec", DECOMPRESS)
def test_other_readers_get_every_line_whatever_the_batches(codec, several_blocks, tmp_path):
    (shard,) = save(tmp_path / "a", "jsonl", [several_blocks], compression=codec).shards("train")
    save(tmp_path / "b", "jsonl", [several_blocks], batch_rows=77, compression=codec)
    assert tree(tmp_path / "a") == tree(tmp_path / "b")

    text = DECOMPRESS[codec](Path(shard.location.url).read_bytes())
    assert len(text) > 3 << 20
    assert [json.loads(line) for line in text.splitlines()] == several_blocks.to_pylist()
    assert pyarrow.json.read_json(shard.location.url).equals(several_blocks)


def test_gzip_carries_no_clock_or_name(tmp_path):
    save(tmp_path, "jsonl", [pa.table({"a": [1]})], compression="gzip")
    assert (tmp_path / "train/shard-00000.jsonl.gz").read_bytes()[3:8] == bytes(5)


@pytest.mark.parametrize(("codec", "count"), [("none", 4), ("gzip", 1), ("zstd", 1)])
def test_plain_text_is_divided_and_a_compressed_stream_is_not(codec, count, several_blocks, tmp_path):
    dataset = save(tmp_path, "jsonl", [several_blocks], compression=codec)
    (shard,) = dataset.shards("train")
    stretches = dataset.format.divide(shard, 1_000_000)
    assert len(stretches) == count
    tables = [
        table
        for start, stop, _, hint in stretches
        for table in dataset.format.read(replace(shard, details=hint or {}), start, stop)
    ]
    assert records_in(tables) == several_blocks.to_pylist()


def test_a_file_cut_between_two_lines_is_not_taken_for_whole(tmp_path):
    dataset = save(tmp_path, "jsonl", [pa.table({"a": [1, 2]})])
    (tmp_path / "train/shard-00000.jsonl").write_bytes(b'{"a":1}\n')
    with pytest.raises(DataError, match=r"shard-00000\.jsonl is damaged: it holds 1 rows, and its index says 2"):
        read_back(dataset)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([{"scores": [1.0, np.nan]}], r"'x.scores\[\]' holds NaN or infinity"),
        ([{"image": b"1"}], "'x.image' holds binary values"),
        ([np.datetime64(0, "s")], "'x' holds timestamp"),
    ],
)
def test_what_json_cannot_give_back_is_refused_by_its_path(column, message, tmp_path):
    with pytest.raises(DataError, match=message):
        save(tmp_path, "jsonl", [pa.table({"x": column})])


def test_the_files_name_and_its_codec_agree():
    assert writer("jsonl", filename="{index}.jsonl.zst").compression == "zstd"
    with pytest.raises(RecipeError, match=r"says gzip, and output\.compression zstd"):
        writer("jsonl", filename="{index}.jsonl.gz", compression="zstd")
