"""LitData, against litdata's own reader and writer."""

import datetime
import decimal
import io
import json
import pickle

import litdata
import numpy as np
import pyarrow as pa
import pytest
import torch
from litdata.streaming import Cache, TokensLoader
from PIL import Image

from shardwright.core import memory_use
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records import values
from shardwright.formats.base import ChunkSpec
from shardwright.formats.shared import spool
from support.building import tree
from support.exact import exactly, refused_mutations
from support.shards import documents, input_tables, read_back, records_in, save, writer

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")

NAN = float("nan")
RECORDS = {
    "plain": lambda n: {
        "id": -(2**63) + n,
        "big": 2**64 - 1 - n,
        "text": None if n % 3 == 0 else "é\0\n" * n,
        "score": [NAN, None, 0.1, -0.0][n % 4],
        "flag": [True, None, False][n % 3],
        "nothing": None,
        "tokens": None if n == 4 else list(range(n % 5)),
        "holes": [1, None][: n % 3],
        "floats": [NAN, 1.0][: n % 3],
        "words": ["a", "", "bc"][: n % 4],
        "mask": [True, False][: n % 3],
        "turns": [{"role": "user", "n": n, "grid": [[0.5], []]}] * (n % 2),
        "meta": None if n == 2 else {"a": {"b": n}, "c": [NAN]},
    },
    "arrays": lambda n: {
        "tensor": torch.arange(n * 2.0).reshape(n, 2),
        "half": torch.ones(3, dtype=torch.bfloat16) * n,
        "ranks": np.full((2,) * (n % 4), n, np.uint16),
        "nested": {"pair": (np.array([True, False]), n), "z": np.array([1j * n], np.complex64)},
        "blob": bytes(range(n % 200)),
        "caption": None if n % 2 else "x",
    },
    "bare": lambda n: torch.full((4, 3), n, dtype=torch.int64),
    "tuples": lambda n: (np.arange(n, dtype=np.float32), "label"),
    "times": lambda n: {
        "at": None if n == 1 else datetime.datetime(2024, 1, 1, 0, 0, 0, n),
        "price": decimal.Decimal(f"{n}.10"),
        "frames": [b"\0" * n, None],
    },
}


def table_of(kind, numbers):
    return values.to_table([RECORDS[kind](n) for n in numbers])


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("kind", RECORDS)
def test_both_readers_give_back_every_value(kind, compression, tmp_path):
    table = table_of(kind, range(310))
    dataset = save(tmp_path, "litdata", [table[:300], table[300:]], batch_rows=70, compression=compression)
    before, expected = tree(tmp_path), exactly(values.to_records(table))

    theirs = litdata.StreamingDataset(str(tmp_path))
    assert exactly(list(theirs)) == expected
    assert exactly(theirs[299]) == expected[299]
    assert exactly(read_back(dataset)) == expected
    assert exactly(records_in(dataset.format.read(dataset.shards(None)[0], 250, 260))) == expected[250:260]
    assert tree(tmp_path) == before
    assert b"pickle" not in before["index.json"]


@pytest.mark.parametrize("compression", [None, "zstd:9"])
@pytest.mark.parametrize("kind", RECORDS)
def test_bytes_depend_neither_on_batches_nor_on_what_fits_in_memory(kind, compression, tmp_path, monkeypatch):
    table = table_of(kind, range(20))
    save(tmp_path / "whole", "litdata", [table], compression=compression)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 300)
    monkeypatch.setattr(memory_use, "own_memory", lambda: None)
    save(tmp_path / "spilled", "litdata", [table], batch_rows=1, compression=compression)
    assert tree(tmp_path / "spilled") == tree(tmp_path / "whole")


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_large_rows_are_read_one_at_a_time(compression, tmp_path):
    records = [{"audio": bytes([n]) * 1_500_000, "n": n} for n in range(5)]
    dataset = save(tmp_path, "litdata", [values.to_table(records)], compression=compression)
    theirs = litdata.StreamingDataset(str(tmp_path))
    assert [theirs[row] for row in (4, 0, 3)] == [records[4], records[0], records[3]]
    assert read_back(dataset) == records


def test_dtype_writes_tokens_for_the_tokens_loader(tmp_path):
    table = documents([1, 2, 3], [], [4, 65535, 6], dtype="int64").append_column("text", pa.array(["a", "b", "c"]))
    dataset = save(tmp_path, "litdata", [table], dtype="uint16")
    blocks = litdata.StreamingDataset(str(tmp_path), item_loader=TokensLoader(block_size=2))
    assert exactly(list(blocks)) == exactly([np.array(pair, np.uint16) for pair in ([1, 2], [3, 4], [65535, 6])])
    assert read_back(dataset) == table.select(["input_ids"]).to_pylist()
    with pytest.raises(RecipeError, match="largest id"):
        writer("litdata", largest_token=70_000, dtype="uint16")


def test_updated_at_follows_the_content(tmp_path):
    def stamp(folder, text):
        save(tmp_path / folder, "litdata", [pa.table({"text": [text]})])
        return json.loads((tmp_path / folder / "index.json").read_text())["updated_at"]

    assert stamp("a", "one") == stamp("b", "one") != stamp("c", "two")


@pytest.mark.parametrize(
    "records",
    [
        [{"odd": np.zeros(2)}, {"odd": None}],
        [{"odd": [np.zeros(2)]}],
        [{"odd": torch.zeros(2, dtype=torch.uint32)}],
        [{"odd": datetime.date(2024, 1, 1), "x": np.zeros(2)}],
        [{"odd": [[NAN]]}],
    ],
)
def test_what_would_need_a_pickle_is_refused_by_name(records, tmp_path):
    with pytest.raises(DataError, match="field 'odd'"):
        save(tmp_path, "litdata", [values.to_table(records)])


@pytest.mark.parametrize("name", ["litdata", "mds"])
def test_a_chunk_past_32_bit_offsets_is_refused_at_planning(name):
    schema = pa.schema([("text", pa.string())])
    writer(name).check(ChunkSpec("train", 0, 10, None, 4 * 10**9), schema)
    with pytest.raises(RecipeError, match="under 4 GiB"):
        writer(name).check(ChunkSpec("train", 0, 10, None, 2**32), schema)


def written_by_litdata(folder, records, **options):
    cache = Cache(str(folder), chunk_size=4, **options)
    for row, record in enumerate(records):
        cache[row] = record
    cache.done()
    cache.merge()


THEIRS = {
    "footer": lambda n: {"id": n, "text": "x" * n, "tags": ["a"] * (n % 3 + 1), "note": None if n % 2 else "y"},
    "leaves": lambda n: {
        "matrix": torch.full((n + 1, 2), 0.5),
        "vector": torch.arange(n),
        "image": np.full((2, n + 1, 3), n, np.uint8),
        "ids": np.arange(n, dtype=np.uint16),
        "numbers": [1.5] * (n + 1),
        "turns": [{"role": "a", "n": n, "ok": True}],
        "text": "é" * n,
        "flag": n % 2 == 0,
        "blob": b"\0" * n,
        "x": n / 3,
    },
    "bare": lambda n: torch.full((2, 2), n),
    "tuple": lambda n: (torch.zeros(2, 1), n),
    "list": lambda n: [torch.zeros(2, 1), torch.ones(n + 1, 2)],
}


@pytest.mark.parametrize("level", [None, "batch", "sample", "chunk"])
@pytest.mark.parametrize("kind", THEIRS)
def test_litdatas_own_datasets_are_read_and_left_alone(kind, level, tmp_path):
    records = [THEIRS[kind](n) for n in range(10)]
    written_by_litdata(tmp_path / "in", records, compression=level and "zstd", compression_level=level)
    before, tables = tree(tmp_path / "in"), input_tables(tmp_path / "in")
    assert exactly(records_in(tables)) == exactly(records)
    assert tree(tmp_path / "in") == before

    save(tmp_path / "out", "litdata", tables)
    assert exactly(list(litdata.StreamingDataset(str(tmp_path / "out")))) == exactly(records)


def test_chunks_that_litdatas_reader_decompressed_in_place_are_still_read(tmp_path):
    records = [THEIRS["bare"](n) for n in range(10)]
    written_by_litdata(tmp_path, records, compression="zstd", compression_level="chunk")
    list(litdata.StreamingDataset(str(tmp_path)))
    assert (tmp_path / "chunk-0-0.bin").exists()
    assert exactly(records_in(input_tables(tmp_path))) == exactly(records)


@pytest.mark.parametrize("make", [torch.arange, lambda n: np.arange(n, dtype=np.uint16)])
def test_litdatas_tokens_become_input_ids(make, tmp_path):
    written_by_litdata(tmp_path, [make(n) for n in range(1, 7)], item_loader=TokensLoader())
    assert records_in(input_tables(tmp_path)) == [{"input_ids": list(range(n))} for n in range(1, 7)]


def test_litdatas_images_come_as_bytes_or_pixels(tmp_path):
    picture, encoded = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(2, 4, 3)), io.BytesIO()
    picture.save(encoded, "JPEG")
    written_by_litdata(tmp_path, [{"jpeg": litdata.types.Jpeg(bytes=encoded.getvalue()), "raw": picture}])
    assert exactly(records_in(input_tables(tmp_path))) == exactly(
        [{"jpeg": encoded.getvalue(), "raw": np.asarray(picture)}]
    )


def test_nothing_is_unpickled_unless_the_input_allows_it(tmp_path, monkeypatch):
    written_by_litdata(tmp_path, [{"x": torch.zeros(1, 1), "label": np.int32(7)}])
    assert records_in(input_tables(tmp_path, allow_pickle=True))[0]["label"] == 7
    monkeypatch.setattr(pickle, "loads", lambda data: pytest.fail("unpickled"))
    with pytest.raises(DataError, match=r"chunk-0-0\.bin.*'label'.*allow_pickle: true"):
        input_tables(tmp_path)


@pytest.mark.parametrize("kind", ["footer", "leaves"])
@pytest.mark.parametrize("level", [None, "batch", "chunk"])
def test_a_cut_or_missing_chunk_of_litdatas_fails_by_name(kind, level, tmp_path):
    written_by_litdata(tmp_path, map(THEIRS[kind], range(8)), compression=level and "zstd", compression_level=level)
    (path,) = tmp_path.glob("chunk-0-1*")
    data = path.read_bytes()
    for size in (0, 3, 30, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(DataError, match=path.name):
            input_tables(tmp_path)
    path.unlink()
    with pytest.raises(DataError, match=f"{path.name} is missing"):
        input_tables(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("chunk-0-0.bin", "../chunk-0-0.bin"), "inside its folder"),
        (lambda text: text.replace('"encryption": null', '"encryption": {"level": "chunk"}'), "encrypted"),
        (lambda text: text.replace('"filename"', '"name"'), "damaged"),
        (lambda text: text[:-9], "damaged"),
    ],
)
def test_an_index_that_cannot_be_followed_fails_by_name(change, message, tmp_path):
    written_by_litdata(tmp_path, [THEIRS["bare"](1)])
    (tmp_path / "index.json").write_text(change((tmp_path / "index.json").read_text()))
    with pytest.raises(DataError, match=rf"index\.json.*{message}"):
        input_tables(tmp_path)


@pytest.mark.parametrize(
    ("kind", "compression"), [("plain", None), ("arrays", None), ("arrays", "zstd"), ("times", None)]
)
def test_damage_anywhere_gives_records_or_an_error_with_the_name(kind, compression, tmp_path):
    dataset = save(tmp_path, "litdata", [table_of(kind, range(4))], compression=compression)
    assert refused_mutations(dataset, 4, 150) > 30


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["replace", "versions"])
def test_litdata_reads_a_build_from_s3_and_sees_a_rebuild(mode, secure_bucket, tmp_path):
    import shardwright as sw

    for word in ("old", "new"):
        records = [{"n": n, "text": f"{word} {n}"} for n in range(10)]
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        output = {"path": f"{secure_bucket}/out", "format": "litdata", "mode": mode}
        result = sw.build(sw.Recipe(inputs=str(tmp_path / "in.jsonl"), chunk={"rows": 4}, output=output), workers=1)
        dataset = litdata.StreamingDataset(str(result.path), cache_dir=str(tmp_path / "cache"))
        assert dataset[7] == records[7]
        assert list(dataset) == records
