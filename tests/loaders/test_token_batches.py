import json
import pickle
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.loaders import token_batches, token_source
from support.building import quick_build
from support.loading import World, counting, flat, plain_llmc, plain_npy, run_python
from support.shards import documents, save

SIZES = st.lists(st.integers(0, 90), min_size=1, max_size=6)
SEEDS = st.none() | st.integers(0, 9)


def usual_loader(shards, batch_size, seq_len, world_size):
    """Rank 0 of a loader that leaves a shard once less than a global batch and one token remain in it."""
    stride = batch_size * seq_len * world_size
    while True:
        for shard in shards:
            offset = 0
            while len(shard) - offset >= stride + 1:
                yield shard[offset : offset + batch_size * seq_len].reshape(batch_size, seq_len).tolist()
                offset += stride


@pytest.mark.slow
@settings(max_examples=60)
@given(SIZES, st.integers(1, 3), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), SEEDS, st.data())
def test_stopping_anywhere_and_resuming_continues_the_unbroken_run(
    sizes, batch_size, seq_len, world_size, accumulation, seed, data
):
    tails = data.draw(st.sampled_from(["carry", "drop"]))
    sequences = batch_size * world_size
    assume((sum(sizes) if tails == "carry" else max(sizes)) > sequences * seq_len)
    options = {"seed": seed, "tails": tails, "tokens_per_step": sequences * seq_len * accumulation}

    def any_world(**more):
        ranks = data.draw(st.sampled_from([ranks for ranks in range(1, 4) if sequences % ranks == 0]))
        return World(folder, sequences // ranks, seq_len, ranks, **options, **more)

    with tempfile.TemporaryDirectory() as folder:
        plain_npy(folder, sizes)
        unbroken = World(folder, batch_size, seq_len, world_size, **options)
        epoch = unbroken.ranks[0].batches_per_epoch
        first, second = (data.draw(st.integers(0, epoch + 2)) for _ in range(2))
        expected = unbroken.take(first + second + epoch + 1)

        world = World(folder, batch_size, seq_len, world_size, **options)
        batches = world.take(first)
        world = any_world().resumed(world.state())
        batches += world.take(second)
        world = any_world().resumed(world.state())
        assert batches + world.take(epoch + 1) == expected
        assert world.state() == unbroken.state()

        step = (first + second) // accumulation
        assert any_world(start_step=step).take(epoch) == expected[step * accumulation :][:epoch]


@settings(max_examples=40)
@given(SIZES, st.integers(1, 3), st.integers(1, 5), st.integers(1, 3), SEEDS)
def test_ranks_are_disjoint_and_cover_all_but_the_last_incomplete_batch(sizes, batch_size, seq_len, world_size, seed):
    stride = batch_size * seq_len * world_size
    assume(sum(sizes) > stride)
    with tempfile.TemporaryDirectory() as folder:
        world = World(plain_npy(folder, sizes), batch_size, seq_len, world_size, seed=seed)
        batches = (sum(sizes) - 1) // stride
        assert (world.ranks[0].batches_per_epoch, world.ranks[0].total_tokens) == (batches, sum(sizes))
        epoch = world.take(batches)
        assert world.ranks[0].epoch == 1
        if seed is None:
            assert flat(epoch) == list(range(batches * stride))
            assert world.take(1) == epoch[:1]
        assert len(set(flat(epoch))) == batches * stride
        assert all(row == list(range(row[0], row[0] + seq_len)) for batch in epoch for row in batch)
        assert all(row[0] % seq_len == 0 for batch in epoch for row in batch)


@pytest.mark.slow
@settings(max_examples=40)
@given(SIZES, st.integers(1, 3), st.integers(1, 5), st.integers(1, 3))
def test_dropping_tails_gives_the_usual_loaders_batches(sizes, batch_size, seq_len, world_size):
    assume(max(sizes) > batch_size * seq_len * world_size)
    with tempfile.TemporaryDirectory() as folder:
        world = World(plain_npy(folder, sizes), batch_size, seq_len, world_size, tails="drop")
        usual = usual_loader(counting(sizes), batch_size, seq_len, world_size)
        epoch = world.ranks[0].batches_per_epoch
        batches = world.take(2 * epoch + 1)
        for batch in batches:
            assert batch[:batch_size] == next(usual)
            assert flat(batch) == list(range(batch[0][0], batch[0][0] + np.size(batch)))
        shuffled = World(folder, batch_size, seq_len, world_size, tails="drop", seed=1).take(epoch)
        assert sorted(flat(shuffled)) == flat(batches[:epoch])


def test_a_seed_reshuffles_each_epoch_and_its_order_never_changes(tmp_path):
    plain_npy(tmp_path / "data", [20, 3, 18])
    first, second = np.reshape(World(tmp_path / "data", 5, 4, seed=0).take(4), (2, 10, 4))[:, :, 0] // 4
    assert first.tolist() == [7, 8, 1, 0, 6, 5, 4, 3, 2, 9]
    assert sorted(second) == sorted(first) and second.tolist() != first.tolist()
    assert flat(World(tmp_path / "data", 5, 4, seed=1).take(2))[::4] != list(first * 4)


@pytest.mark.slow
def test_resuming_is_exact_across_windows_and_plans(tmp_path, monkeypatch):
    monkeypatch.setattr(token_source, "_WINDOW_TOKENS", 400)
    monkeypatch.setattr(token_batches, "_PLANNED_SEQUENCES", 14)
    folder = plain_npy(tmp_path / "data", [7] * 300 + [1])
    expected = World(folder, 6, 2, seed=3).take(175)
    assert sorted(flat(expected)) == list(range(2100))
    assert World(folder, 2, 2, 3, seed=3, start_step=61).take(100) == expected[61:161]


@pytest.mark.parametrize(
    ("format", "dtype"), [("npy", "uint16"), ("npy", "int64"), ("llmc", "uint32"), ("megatron", "int32")]
)
def test_reads_each_token_format_with_its_manifest(tmp_path, format, dtype):
    first = 0 if dtype == "uint16" else 100_000
    chunks = [
        documents(part[:2].tolist(), part[2:].tolist(), dtype=dtype) for part in counting([30, 4, 27, 13], first, dtype)
    ]
    save(tmp_path / "out", format, {"train": chunks[:3], "val": chunks[3:]}, dtype=dtype)
    assert flat(World(tmp_path / "out", 2, 3, 2).take(5)) == list(range(first, first + 60))
    assert flat(World(tmp_path / "out", 2, 3, split="val").take(2)) == list(range(first + 61, first + 73))


@pytest.mark.parametrize(("write", "suffix"), [(plain_npy, "npy"), (plain_llmc, "bin")])
@pytest.mark.filterwarnings("ignore:.*no split is known by the name of retrieval_holdout")
def test_picks_another_writers_shards_by_split_name_and_ignores_sidecars(tmp_path, write, suffix):
    folder = tmp_path / "val_and_train"
    write(folder, [9], 1000, name=f"retrieval_val_{{}}.{suffix}")
    write(folder, [4] * 11, name=f"retrieval_train_{{}}.{suffix}", number=1)
    write(folder, [9], 2000, name=f"retrieval_holdout_{{}}.{suffix}", number=12)
    for sidecar in (
        f"retrieval_train_1.{suffix}.sha256",
        f"retrieval_train_12.{suffix}.tmp",
        "train.csv",
        "manifest.json",
    ):
        (folder / sidecar).write_text("{}")
    np.save(folder / "train_lengths.npy", np.arange(3))
    world = World(folder, 1, 1)
    assert flat(world.take(44)) == [*range(43), 0]
    assert flat(World(folder, 2, 4, split="val").take(1)) == list(range(1000, 1008))
    assert flat(World(folder, 2, 4, split="holdout").take(1)) == list(range(2000, 2008))


def test_reads_big_endian_tokens(tmp_path):
    assert flat(World(plain_npy(tmp_path / "data", [300, 301], dtype=">u2"), 2, 100).take(3)) == list(range(600))


@pytest.mark.parametrize("seed", [None, 1])
def test_batches_are_separate_contiguous_int64(tmp_path, seed):
    loader = sw.TokenLoader(plain_npy(tmp_path / "data", [99], dtype="int64"), 2, 4, seed=seed)
    (x, y), (later, _) = next(iter(loader)), loader.next_batch()
    for array in (x, y):
        assert (array.dtype, array.shape, array.flags.c_contiguous, array.flags.writeable) == (
            np.int64,
            (2, 4),
            True,
            True,
        )
    assert not np.shares_memory(x, y) and not np.shares_memory(x, later)


def test_reset_returns_to_start_step_even_after_a_state(tmp_path):
    folder = plain_npy(tmp_path / "data", [50, 50])
    loader = sw.TokenLoader(folder, 2, 3, start_step=2, tokens_per_step=18)
    assert loader.next_batch()[0][0, 0] == 36
    loader.load_state_dict(sw.TokenLoader(folder, 2, 3, start_step=1).state_dict())
    assert loader.next_batch()[0][0, 0] == 6
    loader.reset()
    assert loader.next_batch()[0][0, 0] == 36


def test_a_very_late_step_is_reached_at_once(tmp_path):
    loader = sw.TokenLoader(plain_npy(tmp_path / "data", [101]), 2, 5, start_step=10**30 + 3)
    assert (loader.epoch, loader.next_batch()[0][0, 0]) == (10**29, 30)


def test_opening_takes_no_memory_for_the_files_that_the_data_was_built_from(tmp_path):
    path = Path(quick_build(tmp_path, inputs=[{"input_ids": list(range(9))}], output={"format": "npy"}).path)
    sw.TokenLoader(path, 1, 4)
    keys = json.loads((path / "manifest.json").read_text())
    size = (path / "manifest.json").write_text(json.dumps(keys | {"inputs": keys["inputs"] * 20_000}, indent=1))
    tracemalloc.start()
    try:
        sw.TokenLoader(path, 1, 4)
        assert tracemalloc.get_traced_memory()[1] < 2 * size
    finally:
        tracemalloc.stop()


def test_the_state_is_small_json_and_never_changes(tmp_path):
    loader = sw.TokenLoader(plain_npy(tmp_path / "data", [50, 51]), np.int64(2), np.int32(5), start_step=np.int64(13))
    state = json.loads(json.dumps(loader.state_dict()))
    assert state == {
        "version": 1,
        "data": "3e2a918c12922906601ceb4e2a6a5efa",
        "seq_len": 5,
        "seed": None,
        "tails": "carry",
        "position": 26,
    }


def test_a_state_carries_on_in_a_copy_of_the_data_and_with_a_larger_batch(tmp_path):
    world = World(plain_npy(tmp_path / "here", [30, 31]), 1, 5)
    world.take(3)
    larger = World(plain_npy(tmp_path / "there", [30, 31]), 2, 5, 2).resumed(world.state())
    assert flat(larger.take(3)) == [*range(15, 55), *range(20)]
    world.take(7)
    assert flat(larger.resumed(world.state()).take(1)) == list(range(20))


def test_a_loader_pickles_at_its_position(tmp_path):
    loader = sw.TokenLoader(plain_npy(tmp_path / "data", [50, 50]), 2, 3, seed=1)
    loader.next_batch()
    assert np.array_equal(pickle.loads(pickle.dumps(loader)).next_batch(), loader.next_batch())


@pytest.mark.slow
def test_a_pass_over_large_shards_takes_little_memory_and_no_heavy_import(tmp_path):
    for number in range(2):
        np.lib.format.open_memmap(tmp_path / f"train_{number}.npy", "w+", np.uint16, (100_000_000,))
    code = """
import json, sys
import shardwright as sw
loader = sw.TokenLoader(sys.argv[1], 64, 1024)
for _ in range(loader.batches_per_epoch):
    loader.next_batch()
sw.open, sw.RowSampler
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([loader.epoch, peak * 1024, sorted({"torch", "pandas", "dagster"} & set(sys.modules))]))
"""
    epoch, peak, heavy = run_python(code, tmp_path)
    assert (epoch, heavy) == (1, [])
    assert peak < 150e6
