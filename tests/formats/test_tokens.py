"""npy, llmc and megatron: the tokens' width, and each against its own reader or writer."""

import io
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records import values
from shardwright.core.storage import locate
from shardwright.formats.base import ChunkSpec, Shard
from shardwright.formats.finding import find_dataset
from shardwright.formats.llmc import Llmc
from shardwright.formats.npy import Npy
from support.building import quick_build
from support.shards import documents, input_files, input_tables, read_back, records_in, save, writer

TOKEN_FORMATS = ["npy", "llmc", "megatron"]


def stored_dtype(format, source="int64"):
    return str(format.stored_schema(documents([1], dtype=source).schema).field("input_ids").type.value_type)


def token_lists(path, **options):
    return [record["input_ids"] for record in records_in(input_tables(path, **options))]


@pytest.mark.parametrize(("name", "wide"), [("npy", "uint32"), ("llmc", "uint32"), ("megatron", "int32")])
def test_the_width_follows_the_largest_token(name, wide):
    assert stored_dtype(writer(name, 65_535)) == "uint16"
    assert stored_dtype(writer(name, 65_536), "uint16") == wide
    assert stored_dtype(writer(name, 100, dtype=wide)) == wide
    with pytest.raises(RecipeError, match=f"65536, does not fit in uint16: use {wide}"):
        writer(name, 65_536, dtype="uint16")


@pytest.mark.parametrize(
    ("source", "stored"),
    [
        ("uint8", ["uint16", "uint16", "uint16"]),
        ("uint16", ["uint16", "uint16", "uint16"]),
        ("int32", ["int32", "uint32", "int32"]),
        ("uint32", ["uint32", "uint32", "int32"]),
        ("int64", ["uint32", "uint32", "int32"]),
    ],
)
def test_without_a_tokenizer_the_width_follows_the_source(source, stored):
    assert [stored_dtype(writer(name), source) for name in TOKEN_FORMATS] == stored


@pytest.mark.parametrize("name", TOKEN_FORMATS)
def test_only_integer_tokens_are_stored(name):
    format = writer(name)
    records = [{"text": "a", "input_ids": np.arange(3, dtype="uint16")}]
    assert format.stored_schema(values.to_table(records).schema) == documents([1]).schema
    with pytest.raises(DataError, match="only 'text': add a `tokenize`"):
        format.stored_schema(pa.schema([("text", pa.string())]))
    with pytest.raises(DataError, match=r"'input_ids' is list<float32>"):
        format.stored_schema(documents([1], dtype="float32").schema)


@pytest.mark.parametrize("name", TOKEN_FORMATS)
@pytest.mark.parametrize("document", [None, [1, None]])
def test_a_null_is_refused(name, document, tmp_path):
    with pytest.raises(DataError, match="'input_ids' holds a null"):
        save(tmp_path, name, [documents([1], document)])


@pytest.mark.parametrize("name", TOKEN_FORMATS)
@pytest.mark.parametrize("largest", [50_256, 128_000])
def test_token_span_points_at_the_tokens(name, largest, tmp_path):
    dataset = save(tmp_path, name, [documents([1, largest], [], [3], dtype="int64")], largest_token=largest)
    (shard,) = dataset.shards("train")
    offset, count, dtype = dataset.format.token_span(shard)
    assert np.fromfile(shard.location.url, dtype, count, offset=offset).tolist() == [1, largest, 3]

    path = Path(shard.location.url)
    for data, fault in [(path.read_bytes()[:-1], "cut off"), (path.read_bytes() + b"00", "damaged")]:
        path.write_bytes(data)
        with pytest.raises(DataError, match=f"{path.name} is {fault}"):
            dataset.format.token_span(shard)


@pytest.mark.parametrize("dtype", Npy.dtypes)
def test_npy_has_the_bytes_that_numpy_would_write(dtype, tmp_path):
    save(tmp_path, "npy", {"val": [documents([1, 2], [255])], "train": [documents([4])]}, dtype=dtype)
    reference = io.BytesIO()
    np.save(reference, np.array([1, 2, 255], dtype))
    assert (tmp_path / "shard_val_000000.npy").read_bytes() == reference.getvalue()
    assert np.load(tmp_path / "shard_train_000001.npy", mmap_mode="r").tolist() == [4]


@pytest.mark.parametrize(("dtype", "version"), [("<u2", (1, 0)), (">u4", (1, 0)), ("<i8", (2, 0)), ("<i4", (3, 0))])
def test_npy_from_numpy_is_an_input(dtype, version, tmp_path):
    with open(tmp_path / "tokens.npy", "wb") as file:
        np.lib.format.write_array(file, np.array([1, 2, 300], dtype), version)
    assert token_lists(tmp_path) == token_lists(tmp_path / "tokens.npy") == [[1, 2, 300]]


@pytest.mark.parametrize("array", [np.zeros((2, 2), "uint16"), np.zeros(2, "float32"), np.array([{}], object)])
def test_other_arrays_are_not_tokens(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    assert input_files(tmp_path) is None
    with pytest.raises(DataError, match=r"a\.npy.*flat array of integers"):
        token_lists(tmp_path / "a.npy", format="npy")


@pytest.mark.parametrize(
    ("largest", "magic", "version", "dtype"), [(9, 20240520, 1, "<u2"), (2**17, 20240801, 7, "<u4")]
)
def test_llmc_is_laid_out_as_its_trainers_expect(largest, magic, version, dtype, tmp_path):
    save(tmp_path / "ours", "llmc", [documents([1, 2], [largest], dtype="int64")], largest_token=largest)
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, 3
    described = header.tobytes() + np.array([1, 2, largest], dtype).tobytes()
    assert (tmp_path / "ours/shard_train_000000.bin").read_bytes() == described

    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/fineweb_val_000000.bin").write_bytes(described)
    assert token_lists(tmp_path / "theirs", split="val") == [[1, 2, largest]]


def test_llmc_refuses_a_count_that_its_header_cannot_hold():
    format, schema = writer("llmc"), documents([1]).schema
    format.check(ChunkSpec("train", 0, 1, 2**31 - 1, None), schema)
    with pytest.raises(RecipeError, match=r"2147483648 tokens.*smaller chunks"):
        format.check(ChunkSpec("train", 0, 1, 2**31, None), schema)


def test_llmc_of_an_unknown_version_is_refused(tmp_path):
    (tmp_path / "a.bin").write_bytes(struct.pack("<3i1012x", 20240520, 2, 0))
    with pytest.raises(DataError, match=r"a\.bin.*version 2"):
        Llmc.token_span(Shard(locate(tmp_path / "a.bin")))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64"])
def test_megatron_agrees_with_megatron_core_both_ways(dtype, tmp_path):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    lists = [[1, 2, 3], [], [255], [4, 5]]
    built = quick_build(
        tmp_path, inputs=documents(*lists), output={"format": "megatron", "dtype": dtype, "origins": True}
    )
    (shard,) = find_dataset(locate(built.path)).shards("train")
    prefix = shard.location.url.removesuffix(".bin")
    opened = IndexedDataset(prefix)
    assert [sequence.tolist() for sequence in opened[:]] == lists
    assert opened[0].dtype == dtype

    builder = IndexedDatasetBuilder(str(tmp_path / "corpus.bin"), dtype=np.dtype(dtype).type)
    for tokens in lists:
        builder.add_item(torch.tensor(tokens))
        builder.end_document()
    builder.finalize(str(tmp_path / "corpus.idx"))
    for suffix in (".bin", ".idx"):
        assert Path(prefix + suffix).read_bytes() == (tmp_path / f"corpus{suffix}").read_bytes()
    assert token_lists(tmp_path / "corpus") == token_lists(tmp_path / "corpus.bin") == lists
    assert input_files(tmp_path / "corpus.idx") == []


def test_megatron_names_follow_the_content_because_it_caches_by_path(tmp_path):
    one, other = (save(tmp_path / str(token), "megatron", [documents([token])]) for token in (1, 2))
    assert one.manifest.chunks[0].file != other.manifest.chunks[0].file
    with pytest.raises(RecipeError, match=r"end in \.bin"):
        writer("megatron", filename="part-{index}.tokens")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: data[:34] + struct.pack("<i", 1) + data[38:],
        lambda data: data[:17] + b"\x07" + data[18:],
    ],
    ids=["cut off", "cut within the header", "a wrong length", "floats"],
)
def test_a_damaged_megatron_index_fails_by_name(damage, tmp_path):
    save(tmp_path, "megatron", [documents([1, 2], [3], [4])], filename="part{index}.bin")
    (tmp_path / "manifest.json").unlink()
    (tmp_path / "part0.idx").write_bytes(damage((tmp_path / "part0.idx").read_bytes()))
    with pytest.raises(DataError, match=r"part0\.idx"):
        read_back(find_dataset(locate(tmp_path)))


@pytest.mark.parametrize("half", ["part1.idx", "part1.bin"])
def test_half_a_megatron_pair_is_not_passed_over(half, tmp_path):
    save(tmp_path, "megatron", [documents([1]), documents([2])], filename="part{index}.bin")
    (tmp_path / "manifest.json").unlink()
    (tmp_path / half).unlink()
    with pytest.raises(DataError, match=f"{half} is missing"):
        input_files(tmp_path)
