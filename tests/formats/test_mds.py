"""MDS, against mosaicml-streaming's own reader and writer."""

import datetime
import decimal
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from shardwright.core import memory_use
from shardwright.core.errors import DataError
from shardwright.core.records import values
from shardwright.formats.shared import spool
from support import mosaic
from support.building import tree
from support.exact import exactly, refused_mutations
from support.shards import documents, input_tables, read_back, records_in, save


def record(n):
    """Nulls come only from row 8 on."""
    return {
        "text": None if n == 8 else "é\0" * n,
        "id": None if n == 9 else 2**63 - 1 - n,
        "blob": bytes(range(n)),
        "grid": np.full((n, 2), n, np.float16),
        "ranks": np.full((2,) * (n % 3), n, np.uint64),
        "flag": n % 2 == 0,
        "turns": [{"role": "user", "score": float("nan")}] * (n % 3),
        "tokens": list(range(n)),
        "price": decimal.Decimal(f"{n}.10"),
    }


RECORDS = [record(n) for n in range(12)]
TABLE = values.to_table(RECORDS)


@pytest.mark.slow
def test_both_readers_give_back_every_value(tmp_path):
    variants = {"plain": {}, "zstd": {"compression": "zstd:7"}, "bz2": {"compression": "bz2"}}
    variants["gz"] = {"compression": "gzip", "filename": "part-{index}.data"}
    for name, options in variants.items():
        assert exactly(read_back(save(tmp_path / name, "mds", [TABLE[:8], TABLE[8:]], **options))) == exactly(RECORDS)
    tokens = documents([1, 65535], [], dtype="int64").append_column("loss", pa.array([0.1, 2], pa.float32()))
    assert read_back(save(tmp_path / "tokens", "mds", [tokens], dtype="uint16")) == tokens.to_pylist()

    *datasets, numbers = mosaic.read(*(tmp_path / name for name in [*variants, "tokens"]))
    assert [exactly(samples) for samples in datasets] == [exactly(RECORDS)] * len(variants)
    assert exactly(numbers[0]) == exactly({"input_ids": np.array([1, 65535], np.uint16), "loss": np.float32(0.1)})


def test_only_a_shard_with_a_null_stores_that_field_as_json(tmp_path):
    save(tmp_path, "mds", [pa.table({"text": ["a"]}), pa.table({"text": ["a", None]})])
    shards = json.loads((tmp_path / "index.json").read_text())["shards"]
    assert [shard["column_encodings"] for shard in shards] == [["str"], ["json"]]
    assert len({shard["raw_data"]["basename"].split(".")[2] for shard in shards}) == 2


@pytest.mark.parametrize("compression", [None, "zstd", "gzip"])
def test_bytes_depend_neither_on_batches_nor_on_what_fits_in_memory(compression, tmp_path, monkeypatch):
    save(tmp_path / "whole", "mds", [TABLE], compression=compression)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 300)
    monkeypatch.setattr(memory_use, "own_memory", lambda: None)
    save(tmp_path / "spilled", "mds", [TABLE], batch_rows=1, compression=compression)
    assert tree(tmp_path / "spilled") == tree(tmp_path / "whole")


@pytest.mark.parametrize("odd", [[b"", None], [np.zeros(1, bool)], [{"x": np.zeros(1)}], [(1, 2)], [datetime.date.min]])
def test_what_would_need_a_pickle_is_refused_by_name(odd, tmp_path):
    with pytest.raises(DataError, match="field 'odd'"):
        save(tmp_path, "mds", [values.to_table([{"odd": each} for each in odd])])


PICTURE = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(2, 4, 3))
COLUMNS = {
    "str": lambda n: "é" * n,
    "int": lambda n: -n,
    "bytes": lambda n: b"\0" * n,
    "json": lambda n: {"n": [n]},
    "ndarray": lambda n: np.ones((n + 1, 300 if n % 2 else 2), np.int16),
    "ndarray:float32": lambda n: np.ones(70_000 if n == 3 else 1, np.float32),
    "ndarray:uint8:2,3": lambda n: np.full((2, 3), n, np.uint8),
    "float32": lambda n: n / 2,
    "uint64": lambda n: 2**64 - 1 - n,
    "str_int": lambda n: n,
    "str_float": lambda n: n / 3,
    "str_decimal": lambda n: decimal.Decimal(n),
}
THEIRS = [{name: make(n) for name, make in COLUMNS.items()} for n in range(9)]
COMPRESSIONS = [None, "zstd:5", "gz", "bz2", "br:1", "snappy"]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mosaic")
    plain = {"columns": {name: name for name in COLUMNS}, "samples": THEIRS, "size_limit": 5000, "hashes": ["xxh64"]}
    images = {"pil": PICTURE, "png": PICTURE, "list[png]": [PICTURE] * 2, "list[pil]": [PICTURE], "jpeg_array": [b"a"]}
    mosaic.write(
        *(plain | {"out": str(folder / str(each)), "compression": each} for each in COMPRESSIONS),
        {"out": str(folder / "images"), "columns": {name: name for name in images}, "samples": [images]},
        {"out": str(folder / "pickled"), "columns": {"when": "pkl"}, "samples": [{"when": datetime.date.min}]},
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_mosaics_own_datasets_are_read_and_left_alone(compression, theirs):
    before = tree(theirs / str(compression))
    assert len(before) > 2
    assert exactly(records_in(input_tables(theirs / str(compression)))) == exactly(THEIRS)
    assert tree(theirs / str(compression)) == before


@pytest.mark.slow
def test_mosaics_images_come_as_bytes_or_pixels(theirs):
    (found,) = records_in(input_tables(theirs / "images"))
    files = [np.asarray(Image.open(io.BytesIO(data))) for data in (found["png"], *found["list[png]"])]
    assert exactly([found["pil"], *found["list[pil]"], *files]) == exactly([np.asarray(PICTURE)] * 5)
    assert found["jpeg_array"] == [b"a"]


@pytest.mark.slow
def test_nothing_is_unpickled_unless_the_input_allows_it(theirs):
    with pytest.raises(DataError, match=r"shard\.00000\.mds.*'when'.*allow_pickle: true"):
        input_tables(theirs / "pickled")
    assert records_in(input_tables(theirs / "pickled", allow_pickle=True)) == [{"when": datetime.date.min}]


@pytest.mark.slow
@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("hashed", [True, False])
def test_a_damaged_or_missing_shard_of_mosaics_fails_by_name(compression, hashed, theirs, tmp_path):
    folder = shutil.copytree(theirs / str(compression), tmp_path / "copy")
    (path,) = folder.glob("shard.00001.*")
    data = path.read_bytes()
    if not hashed:
        (folder / "index.json").write_text((folder / "index.json").read_text().replace("xxh64", "unknown"))
    for damaged in (b"", data[: len(data) // 2], data[:-1], *([data[:-1] + bytes([data[-1] ^ 1])] * hashed)):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match=path.name):
            input_tables(folder)
    path.unlink()
    with pytest.raises(DataError, match=f"{path.name} is missing"):
        input_tables(folder)


@pytest.mark.slow
def test_damage_anywhere_gives_records_or_an_error_with_the_name(tmp_path):
    dataset = save(tmp_path, "mds", [TABLE[5:]])
    assert refused_mutations(dataset, 7, 300) > 60
