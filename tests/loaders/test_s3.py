import threading

import numpy as np
import pyarrow as pa
import pytest

import shardwright as sw
from shardwright.core.storage import locate
from shardwright.loaders import token_batches, token_source
from shardwright.loaders.pinning import PinnedFile
from support.building import tree
from support.loading import World, cached_files, counting, flat, plain_npy, run_python
from support.shards import documents, save

pytestmark = pytest.mark.slow

SHARD_BYTES = 128 + 2 * 100


def upload(folder, url):
    for name, data in tree(folder).items():
        (locate(url) / name).write(data)
    return url


def token_shards(tmp_path, bucket, shards=10, format="npy"):
    save(tmp_path / "out", format, [documents(part.tolist()) for part in counting([100] * shards)])
    return upload(tmp_path / "out", f"{bucket}/data")


def settle():
    for thread in threading.enumerate():
        if thread.name == "shardwright-prefetch":
            thread.join()


@pytest.fixture
def downloads(monkeypatch):
    """Each shard's number as it is downloaded, and whether the reader had to do that itself."""
    seen, download = [], PinnedFile.download

    def watched(file, target):
        seen.append((int(target.name[-10:-4]), threading.current_thread() is threading.main_thread()))
        download(file, target)

    settle()  # an earlier test's loader may still be fetching ahead
    monkeypatch.setattr(PinnedFile, "download", watched)
    yield seen
    settle()


@pytest.mark.parametrize(("format", "options"), [("npy", {}), ("llmc", {"tails": "drop"}), ("megatron", {"seed": 1})])
def test_batches_and_states_are_those_of_a_local_copy(tmp_path, bucket, format, options):
    remote = World(token_shards(tmp_path, bucket, format=format), 2, 7, 2, **options)
    local = World(tmp_path / "out", 2, 7, 2, **options)
    assert remote.take(50) == local.take(50)
    assert remote.state() == local.state()


@pytest.mark.parametrize("seed", [None, 1])
def test_a_mix_with_boundaries_is_that_of_a_local_copy(tmp_path, bucket, seed):
    remote = {
        format: token_shards(tmp_path / format, f"{bucket}/{format}", 3, format) for format in ("megatron", "npy")
    }
    options = {"seed": seed, "boundaries": True, "eos": 150, "check_tokenizers": False}
    loaders = [
        sw.MixedLoader(sources, {"megatron": 2, "npy": 1}, 3, 7, **options)
        for sources in (remote, {format: tmp_path / format / "out" for format in remote})
    ]
    for _ in range(40):
        np.testing.assert_equal(*map(next, loaders))
    settle()


def test_each_source_of_a_mix_is_fetched_ahead(tmp_path, bucket, downloads):
    firsts = {"a": 0, "b": 1000}
    sources = {name: upload(plain_npy(tmp_path / name, [100] * 5, firsts[name]), f"{bucket}/{name}") for name in firsts}
    loader = sw.MixedLoader(sources, {"a": 1, "b": 1}, 2, 23, check_tokenizers=False)
    for _ in range(20):
        next(loader)
        settle()
    assert [number for number, by_reader in downloads if by_reader] == [0, 0]
    assert sorted(number for number, _ in downloads) == sorted([*range(5)] * 2)


def test_another_writers_shards(tmp_path, bucket):
    url = upload(plain_npy(tmp_path / "data", [10] * 20), f"{bucket}/data")
    world = World(url, 3, 5).resumed(World(tmp_path / "data", 3, 5, start_step=2).state())
    assert flat(world.take(8)) == list(range(30, 150))
    settle()
    upload(plain_npy(tmp_path / "data", [10] * 20, first=5000), url)
    with pytest.raises(sw.DataError, match="is gone"):
        world.take(3)


def test_a_late_start_fetches_nothing_that_it_passes(tmp_path, bucket, downloads):
    world = World(token_shards(tmp_path, bucket), 2, 5, start_step=62)
    assert downloads == []
    assert flat(world.take(1)) == list(range(620, 630))
    settle()
    assert sorted(number for number, _ in downloads) == [6, 7, 8]


@pytest.mark.parametrize("room", [2, 3, 4])
def test_shards_arrive_before_they_are_needed_in_a_cache_that_keeps_its_bound(
    tmp_path, bucket, cache, monkeypatch, downloads, room
):
    monkeypatch.setenv("SHARDWRIGHT_CACHE_SIZE", str(room * SHARD_BYTES))
    world = World(token_shards(tmp_path, bucket), 1, 23)
    for step in range(50):
        assert flat(world.take(1))[0] == step % 43 * 23
        settle()
        assert len(cached_files(cache)) <= room
    assert not any(by_reader for _, by_reader in downloads[room:])
    assert len(downloads) <= 10 + 2 + 2


def test_a_seed_needs_only_a_windows_shards_at_a_time(tmp_path, bucket, cache, monkeypatch, downloads):
    monkeypatch.setattr(token_source, "_WINDOW_TOKENS", 1600)
    monkeypatch.setattr(token_batches, "_PLANNED_SEQUENCES", 16)
    monkeypatch.setenv("SHARDWRIGHT_CACHE_SIZE", str(64 * SHARD_BYTES))
    world = World(token_shards(tmp_path, bucket, 96), 8, 5, seed=2)
    assert world.take(239) == World(tmp_path / "out", 8, 5, seed=2).take(239)
    settle()
    assert len(cached_files(cache)) <= 64
    assert len(downloads) < 3 * 96  # for 1,912 sequences


def test_a_cache_too_small_for_a_seed_is_reported_and_still_right(tmp_path, bucket, cache, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE_SIZE", str(3 * SHARD_BYTES))
    with pytest.warns(UserWarning, match="downloaded over and over: set SHARDWRIGHT_CACHE_SIZE to 6560"):
        world = World(token_shards(tmp_path, bucket), 4, 5, seed=2)
    assert world.take(5) == World(tmp_path / "out", 4, 5, seed=2).take(5)


def test_a_shard_that_fails_its_checksum_is_never_read(tmp_path, bucket, cache):
    shard = locate(url := token_shards(tmp_path, bucket)) / "shard_train_000001.npy"
    shard.write(shard.read()[:-2] + b"xx")
    world = World(url, 1, 33)
    assert flat(world.take(3)) == list(range(99))
    with pytest.raises(sw.DataError, match=r"000001\.npy is damaged: it does not have the SHA-256"):
        world.take(1)
    shard.write(shard.read()[:-2])
    with pytest.raises(sw.DataError, match=r"000001\.npy is cut off"):
        World(url, 1, 33)


def test_eight_readers_share_one_cache_and_killing_one_harms_none(tmp_path, bucket, cache):
    code = """
import json, multiprocessing, os, signal, sys
import shardwright as sw
from shardwright.loaders.pinning import PinnedFile
context = multiprocessing.get_context("fork")
downloading, results = context.Event(), context.SimpleQueue()

def hang(file, target):
    target.write(b"half a shard")
    downloading.set()
    signal.pause()

def read(rank):
    if rank == 0:
        PinnedFile.download = hang
    loader = sw.TokenLoader(sys.argv[1], 1, 5, rank, 8)
    results.put(None)
    results.put([loader.next_batch()[0].ravel().tolist() for _ in range(loader.batches_per_epoch)])

sw.open(sys.argv[1]), sw.TokenLoader
readers = [context.Process(target=read, args=(rank,)) for rank in range(8)]
readers[0].start()
assert downloading.wait(120)
for reader in readers[1:]:
    reader.start()
assert [results.get() for _ in readers] == [None] * 8  # all are open, and need the shard that rank 0 holds
os.kill(readers[0].pid, signal.SIGKILL)
for reader in readers:
    reader.join()
assert [reader.exitcode for reader in readers] == [-signal.SIGKILL] + [0] * 7
print(json.dumps([results.get() for _ in readers[1:]]))
"""
    url = token_shards(tmp_path, bucket, 24)
    read = run_python(code, url, environment={"SHARDWRIGHT_CACHE_SIZE": str(16 * SHARD_BYTES)})
    assert sorted(flat(read)) == [token for token in range(2360) if token % 40 >= 5]
    assert len(cached_files(cache)) <= 16


@pytest.mark.parametrize(
    "format", ["parquet", "jsonl", "hf", "litdata", "webdataset", "mds", "megatron", "npy", "llmc"]
)
def test_rows_fetch_only_the_chunks_they_need(tmp_path, bucket, cache, format):
    save(tmp_path / "out", format, [documents([number, 1]) for number in range(5)])
    rows = sw.open(upload(tmp_path / "out", f"{bucket}/data"))
    assert (len(rows), cached_files(cache)) == (5, [])
    assert list(rows[3]["input_ids"]) == [3, 1]
    assert {name.partition(".")[0] for name in cached_files(cache)} == {
        rows._split.chunks[3].shard.location.name.partition(".")[0]
    }
    assert [record["input_ids"][0] for record in rows] == [0, 1, 2, 3, 4]


def test_rows_serve_forked_and_spawned_torch_workers(tmp_path, bucket):
    code = """
import json, sys
import shardwright as sw
import torch
seen = []
for path, start in ((sys.argv[1], "fork"), (sys.argv[2], "fork"), (sys.argv[2], "spawn")):
    rows = sw.open(path)
    rows[0]  # the parent has open files and connections when the workers start
    sampler = sw.RowSampler(rows, 4, seed=1)
    loader = torch.utils.data.DataLoader(rows, batch_sampler=sampler, num_workers=2, multiprocessing_context=start)
    batches = []
    for batch in loader:
        batches.append(batch["n"].tolist())
        if len(batches) == 3:
            state = sampler.state_dict(consumed=3)
    sampler.load_state_dict(state)
    seen.append([batches, list(sampler)])
x, y = sw.TokenLoader(sys.argv[3], 1, 2, tensors="torch").next_batch()
assert x.dtype == y.dtype == torch.long and (x.tolist(), y.tolist()) == ([[0, 1]], [[1, 2]])
print(json.dumps(seen))
"""
    save(tmp_path / "out", "parquet", [pa.table({"n": part}) for part in counting([10] * 4, dtype="int64")])
    url, plain = upload(tmp_path / "out", f"{bucket}/data"), plain_npy(tmp_path / "tokens", [9])
    expected = list(sw.RowSampler(40, 4, seed=1))
    environment = {"SHARDWRIGHT_CACHE_SIZE": "1000"}  # so that the spawned workers download too
    assert run_python(code, tmp_path / "out", url, plain, environment=environment) == [[expected, expected[3:]]] * 3
