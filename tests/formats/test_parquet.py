import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.core.errors import DataError
from shardwright.formats.parquet import ParquetFormat
from support.building import tree
from support.shards import input_files, input_tables, read_back, save


def mixed_table():
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "text": [f"word{number}" for number in rng.integers(0, 900, 5000)],
            "score": pa.array(rng.normal(size=5000), mask=rng.random(5000) < 0.1),
            "input_ids": pa.array([rng.integers(0, 50_000, row % 40) for row in range(5000)], pa.list_(pa.uint16())),
            "flag": rng.random(5000) < 0.5,
        }
    )


@pytest.mark.parametrize(
    ("codec", "stored"), [(None, "ZSTD"), ("snappy", "SNAPPY"), ("gzip", "GZIP"), ("none", "UNCOMPRESSED")]
)
def test_pyarrow_reads_a_splits_folder(codec, stored, tmp_path):
    table = mixed_table()
    save(tmp_path, "parquet", [table[:3000], table[3000:]], compression=codec)
    assert pq.read_table(tmp_path / "train").equals(table)
    columns = pq.read_metadata(tmp_path / "train/shard-00000.parquet").row_group(0)
    assert columns.column(0).compression == stored
    assert [columns.column(place).has_dictionary_page for place in range(3)] == [True, False, True]


@pytest.mark.slow
def test_bytes_do_not_depend_on_threads_or_the_processors_instructions(tmp_path):
    save(tmp_path / "here", "parquet", [mixed_table()])
    script = "import sys, test_parquet as t; t.save(sys.argv[1], 'parquet', [t.mixed_table()])"
    folder = Path(__file__).parent
    settings = {"ARROW_USER_SIMD_LEVEL": "NONE", "OMP_NUM_THREADS": "7", "PYTHONPATH": f"{folder}:{folder.parent}"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "there"], env=os.environ | settings, check=True)
    assert tree(tmp_path / "here") == tree(tmp_path / "there")


def test_a_big_shard_is_read_in_parts_of_whole_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(ParquetFormat, "batch_bytes", 50_000)
    monkeypatch.setattr("shardwright.sources.dataset.PART_BYTES", 100_000)
    table = mixed_table()
    (shard,) = save(tmp_path, "parquet", [table]).shards("train")
    (file,) = input_files(tmp_path)
    assert 1 < len(file.source.scan(file).parts) < pq.read_metadata(shard.location.url).num_row_groups
    assert pa.concat_tables(input_tables(tmp_path)).equals(table)


def test_a_changed_value_is_noticed_without_the_manifests_checksum(tmp_path):
    dataset = save(tmp_path, "parquet", [pa.table({"x": [b"a" * 200]})], compression="none")
    path = tmp_path / "train/shard-00000.parquet"
    head, _, tail = path.read_bytes().partition(b"\xc8\x00\x00\x00a")
    path.write_bytes(head + b"\xc8\x00\x00\x00b" + tail)
    with pytest.raises(DataError, match=r"shard-00000\.parquet is damaged.*checksum"):
        read_back(dataset)
