"""What an open reader sees when its dataset is built again."""

import os
import shutil

import pytest

import shardwright as sw
from shardwright.core.storage import locate
from shardwright.loaders import split
from support.loading import World, build_tokens, flat, plain_npy

OLD, NEW = [range(1000)], [range(5000, 6000)]


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def out(request, tmp_path):
    return f"{tmp_path if request.param == 'local' else request.getfixturevalue('bucket')}/out"


@pytest.mark.slow
@pytest.mark.parametrize("format", ["npy", "megatron"])
def test_a_new_version_changes_nothing(tmp_path, out, format):
    build_tokens(tmp_path / "raw", out, OLD, format)
    world, rows = World(out, 3, 3), sw.open(out)
    batches = world.take(5)
    build_tokens(tmp_path / "raw", out, [range(500), range(5000, 5500)], format)  # links the first five chunks
    assert flat(batches + world.take(106)) == list(range(999))
    assert rows[-1]["input_ids"][-1] == 999
    assert sw.open(out)[-1]["input_ids"][-1] == 5499


@pytest.mark.slow
def test_replaced_files_are_reported_and_never_read(tmp_path, out):
    build_tokens(tmp_path / "raw", out, OLD, mode="replace")
    world, rows = World(out, 2, 5), sw.open(out)
    batches = world.take(1)
    build_tokens(tmp_path / "raw", out, NEW, mode="replace")
    with pytest.raises(sw.DataError, match=r"shard_train_\d+\.npy is gone: it was replaced"):
        while len(batches) < 99:
            batches += world.take(1)
    assert len(batches) >= 9  # the shard that was open is kept
    assert flat(batches) == list(range(10 * len(batches)))
    assert world.state()["position"] == 2 * len(batches)
    for read in (lambda: rows[9], lambda: list(rows)):
        with pytest.raises(sw.DataError, match="is gone"):
            read()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["replace", "versions"])
def test_chunks_whose_manifest_has_not_arrived_are_not_taken_for_a_dataset(tmp_path, bucket, mode):
    folder = locate(build_tokens(tmp_path / "raw", f"{bucket}/out", [range(300)], mode=mode).path)
    for last_to_arrive in (locate(f"{bucket}/out/latest"), folder / "manifest.json", folder / "shard_train_000002.npy"):
        last_to_arrive.remove()
    for read in (sw.open, lambda path: World(path, 2, 5)):
        with pytest.raises(sw.DataError, match="has no manifest: a build is writing it"):
            read(f"{bucket}/out")


@pytest.mark.slow
def test_a_replacement_with_the_same_bytes_is_read_on(tmp_path):
    build_tokens(tmp_path / "raw", tmp_path / "out", OLD, mode="replace")
    world, rows = World(tmp_path / "out", 3, 3), sw.open(tmp_path / "out")
    (tmp_path / "out").rename(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "out")
    assert flat(world.take(111)) == list(range(999))
    assert rows[9]["input_ids"][0] == 900


@pytest.mark.slow
def test_a_replacement_during_opening_gives_the_new_data_whole(tmp_path, monkeypatch):
    build_tokens(tmp_path / "raw", tmp_path / "out", OLD, mode="replace")
    pin = split._pin

    def rebuild_first(*arguments):
        monkeypatch.setattr(split, "_pin", pin)
        build_tokens(tmp_path / "raw", tmp_path / "out", NEW, mode="replace")
        return pin(*arguments)

    monkeypatch.setattr(split, "_pin", rebuild_first)
    world = World(tmp_path / "out", 2, 5)
    assert world.state() == World(tmp_path / "out", 2, 5).state()
    assert flat(world.take(1)) == list(range(5000, 5010))


@pytest.mark.parametrize("size", [100, 20, 200])
def test_a_shard_overwritten_in_place_is_reported(tmp_path, size):
    folder = plain_npy(tmp_path / "data", [100])
    os.utime(next(folder.iterdir()), (0, 0))  # the kernel's clock is coarser than this test
    world = World(folder, 2, 5)
    world.take(3)
    plain_npy(folder, [size], first=5000)
    with pytest.raises(sw.DataError, match="is gone"):
        world.take(1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 4])
def test_after_an_append_a_state_finishes_its_epoch_on_the_chunks_it_began_with(tmp_path, seed):
    raw, out = tmp_path / "raw", tmp_path / "out"
    build_tokens(raw, out, [range(251)], mode="append")
    before = World(out, 2, 5, seed=seed)
    before.take(25 + 7)
    state = before.state()
    build_tokens(raw, out, [range(251), range(251, 401)], mode="append")
    rest_of_epoch = before.take(18)

    after = World(out, 1, 5, 2, seed=seed).resumed(state)
    first = after.take(3)
    build_tokens(raw, out, [range(251), range(251, 401), range(401, 501)], mode="append")
    after = World(out, 2, 5, seed=seed).resumed(after.state())
    assert first + after.take(15) == rest_of_epoch
    assert (after.ranks[0].epoch, after.ranks[0].batches_per_epoch) == (2, 50)
    assert sorted(flat(after.take(50))) == list(range(500))


@pytest.mark.slow
def test_after_an_append_a_sampler_finishes_its_epoch_too(tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"
    build_tokens(raw, out, [range(200)], "jsonl", mode="append")
    before = sw.RowSampler(sw.open(out), 4, seed=1, start_step=2)
    build_tokens(raw, out, [range(200), range(120)], "jsonl", mode="append")
    after = sw.RowSampler(sw.open(out), 4, seed=1)
    after.load_state_dict(before.state_dict())
    assert list(after) == list(before)
    assert sorted(flat(list(after))) == list(range(32))


@pytest.mark.slow
def test_a_split_that_no_record_fell_into_is_empty(tmp_path):
    splits = {"val": {"fraction": 1e-9}, "train": "rest"}
    build_tokens(tmp_path / "raw", tmp_path / "out", [range(30)], "jsonl", splits=splits)
    rows = sw.open(tmp_path / "out", split="val")
    assert (len(rows), list(rows), rows[:]) == (0, [], [])
