import os

import pyarrow as pa
import pytest

import shardwright as sw
from support.loading import counting, plain_llmc, plain_npy
from support.shards import documents, save


@pytest.fixture
def data(tmp_path):
    return plain_npy(tmp_path / "data", [40, 40, 40])


def ours(folder, format="npy", first=0):
    dataset = save(folder, format, [documents(part.tolist()) for part in counting([40, 40, 40], first)])
    return [shard.location.url for shard in dataset.shards("train")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank 2 is outside a world of size 2"),
        ({"rank": -1}, "rank -1 is outside"),
        ({"world_size": 0}, "world_size must be at least 1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"seq_len": 4.0}, "seq_len must be a whole number"),
        ({"start_step": -1}, "start_step must be at least 0"),
        ({"seed": True}, "seed must be a whole number"),
        ({"tokens_per_step": 24, "world_size": 2}, "24, which is not a multiple of the global batch of 16"),
        ({"tokens_per_step": 0}, "tokens_per_step must be at least 1"),
        ({"tails": "cary"}, "did you mean 'carry'"),
        ({"tensors": "jax"}, "choose from numpy, torch"),
    ],
)
def test_wrong_arguments_are_named(data, options, message):
    with pytest.raises(sw.RecipeError, match=message):
        sw.TokenLoader(data, **{"batch_size": 2, "seq_len": 4} | options)


def test_no_shards_for_the_split(data, tmp_path):
    with pytest.raises(sw.DataError, match="no shards for the split 'val': choose from train"):
        sw.TokenLoader(data, 2, 4, split="val")
    with pytest.raises(sw.DataError, match="nowhere has no shards for the split 'train'"):
        sw.TokenLoader(tmp_path / "nowhere", 2, 4)


def test_a_format_without_bare_tokens(tmp_path):
    save(tmp_path / "out", "parquet", [pa.table({"input_ids": [[1, 2]]})])
    with pytest.raises(sw.RecipeError, match="format parquet, and TokenLoader reads npy, llmc and megatron"):
        sw.TokenLoader(tmp_path / "out", 1, 1)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train_1 train_2 train_4", r"3 is missing, between train_2\.npy and train_4\.npy"),
        ("val_0 train_2 train_3", r"1 is missing, between val_0\.npy and train_2\.npy"),
        ("val_0 val_1 train_0 train_2", "1 is missing"),
        ("train-0-of-3 train-1-of-3", "2 of the 3"),
        ("train_0 val_1 train_2", None),
        ("train_7 train_8 val_99", None),
        ("code_train_0 code_train_1 web_train_5 web_train_6", None),
    ],
)
def test_a_gap_in_the_numbers(tmp_path, names, message):
    for name in names.split():
        plain_npy(tmp_path / "data", [20], name=f"{name}.npy")
    if message is None:
        assert sw.TokenLoader(tmp_path / "data", 2, 4).total_tokens == 20 * names.count("train")
    else:
        with pytest.raises(sw.DataError, match=f"has a gap.*{message}"):
            sw.TokenLoader(tmp_path / "data", 2, 4)


def test_mixed_dtypes(data):
    plain_npy(data, [40], number=3, dtype="uint32")
    with pytest.raises(sw.DataError, match=r"mixed dtypes: .*000000\.npy is uint16, and .*000003\.npy is uint32"):
        sw.TokenLoader(data, 2, 4)


@pytest.mark.parametrize("write", [plain_npy, plain_llmc])
def test_another_writers_cut_off_shard(tmp_path, write):
    last = max(write(tmp_path / "data", [40, 40, 40]).iterdir())
    os.truncate(last, last.stat().st_size - 2)
    with pytest.raises(sw.DataError, match=f"{last.name} is cut off"):
        sw.TokenLoader(tmp_path / "data", 2, 4)


@pytest.mark.parametrize("format", ["npy", "llmc", "megatron"])
def test_our_cut_off_or_missing_shard(tmp_path, format):
    last = ours(tmp_path / "out", format)[-1]
    os.truncate(last, os.path.getsize(last) - 2)
    with pytest.raises(sw.DataError, match=f"{last} is cut off"):
        sw.TokenLoader(tmp_path / "out", 2, 4)
    os.unlink(last)
    with pytest.raises(sw.DataError, match=f"{last} is missing"):
        sw.TokenLoader(tmp_path / "out", 2, 4)


def test_a_header_that_disagrees_with_the_manifest(tmp_path):
    last = ours(tmp_path / "out")[-1]
    plain_npy(tmp_path / "out", [20], name=os.path.basename(last), dtype="uint32")
    with pytest.raises(sw.DataError, match="header says 20 tokens of uint32, and it should hold 40 of uint16"):
        sw.TokenLoader(tmp_path / "out", 2, 4, start_step=11).next_batch()


def test_less_data_than_one_batch(data):
    assert sw.TokenLoader(data, 7, 17).batches_per_epoch == 1
    with pytest.raises(sw.DataError, match="has 120 tokens, less than one batch: that takes 121"):
        sw.TokenLoader(data, 6, 10, world_size=2)
    with pytest.raises(sw.DataError, match=r"largest shard .* has 40 tokens, less than one batch: that takes 41"):
        sw.TokenLoader(data, 4, 10, tails="drop")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 5}, "saved with seq_len=4, and here it is 5"),
        ({"seed": 0}, "saved with seed=None, and here it is 0"),
        ({"tails": "carry"}, "saved with tails='drop'"),
        ({"world_size": 2}, "saved with global_batch=2, and here it is 4"),
    ],
)
def test_a_state_of_another_order_is_refused(data, options, message):
    usual = {"batch_size": 2, "seq_len": 4, "tails": "drop"}
    with pytest.raises(sw.RecipeError, match=message):
        sw.TokenLoader(data, **usual | options).load_state_dict(sw.TokenLoader(data, **usual).state_dict())


def test_a_state_from_other_data_is_refused(data, tmp_path):
    ours(tmp_path / "one"), ours(tmp_path / "other", first=1)
    same_sizes, longer = plain_npy(tmp_path / "same", [40] * 3, first=1), plain_npy(tmp_path / "longer", [40] * 4)
    for saved_on, loaded_on in [(data, same_sizes), (data, longer), (tmp_path / "one", tmp_path / "other")]:
        with pytest.raises(sw.DataError, match="from other data than split 'train' of"):
            sw.TokenLoader(loaded_on, 2, 4).load_state_dict(sw.TokenLoader(saved_on, 2, 4).state_dict())


def test_a_damaged_state_is_refused_and_moves_nothing(data):
    loader = sw.TokenLoader(data, 2, 4, start_step=3)
    good = loader.state_dict()
    damaged = [None, {}, {"version": 1}, sw.RowSampler(9, 2).state_dict()]
    changes = [{"version": 2}, {"position": -1}, {"position": "6"}, {"position": 1.5}, {"data": []}]
    for state in damaged + [good | change for change in changes]:
        with pytest.raises(sw.RecipeError, match="state"):
            loader.load_state_dict(state)
    assert loader.state_dict() == good
