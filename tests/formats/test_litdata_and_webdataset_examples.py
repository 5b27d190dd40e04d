"""The two examples, run as a user would and read by each format's own loader."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.building import manifest_of, shardwright, tree
from support.exact import exactly

EXAMPLES = Path(__file__).parents[2] / "examples"
SHAPE = (8, 4)

pytestmark = pytest.mark.slow


def run(folder, *arguments):
    folder.mkdir(exist_ok=True)
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_tensors(folder, workers):
    run(folder, EXAMPLES / "tensors_to_litdata.py", "--workers", workers, "--shape", *SHAPE)
    return folder / "shards/tensors"


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    return write_tensors(tmp_path_factory.mktemp("tensors"), 2)


def chunk_sizes(folder):
    return [chunk["chunk_size"] for chunk in json.loads((folder / "index.json").read_text())["chunks"]]


@pytest.mark.parametrize("workers", [1, 5])
def test_tensors_make_seven_chunks_of_64_on_any_number_of_workers(workers, tensors, tmp_path):
    assert chunk_sizes(tensors) == [64] * 7
    assert tree(write_tensors(tmp_path, workers)) == tree(tensors)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_every_shuffled_batch_of_tensors_comes_from_one_chunk(tensors):
    import torch
    from litdata import StreamingDataLoader, StreamingDataset

    made = (torch.rand(SHAPE, generator=torch.Generator().manual_seed(row)) for row in range(448))
    rows = {tensor.numpy().tobytes(): row for row, tensor in enumerate(made)}
    loader = StreamingDataLoader(StreamingDataset(str(tensors), shuffle=True), batch_size=64, num_workers=1)
    batches = [[rows[tensor.numpy().tobytes()] for tensor in batch] for batch in loader]
    assert sorted(map(sorted, batches)) == [list(range(start, start + 64)) for start in range(0, 448, 64)]
    assert batches != sorted(map(sorted, batches))


UNEVEN = f"""
import litdata, torch

def activations(index):
    return torch.rand({SHAPE}, generator=torch.Generator().manual_seed(index))

if __name__ == "__main__":
    litdata.optimize(activations, list(range(448)), "uneven", chunk_size=64, num_workers=2, start_method="fork",
                     keep_data_ordered=True, reorder_files=False)
"""


def test_one_command_makes_the_same_chunks_of_litdatas_uneven_ones(tensors, tmp_path, monkeypatch):
    for name in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / "uneven.py").write_text(UNEVEN)
    run(tmp_path, "uneven.py")
    assert chunk_sizes(tmp_path / "uneven") == [64, 64, 64, 32] * 2

    shardwright("convert", "uneven", "even", "--format", "litdata", "--rows", 64, cwd=tmp_path)
    assert tree(tmp_path / "even") | {"manifest.json": None} == tree(tensors) | {"manifest.json": None}


def test_features_become_full_shuffled_tars_without_the_spoiled_samples(tmp_path):
    import datasets
    import webdataset

    folder = tmp_path / "shards/features"

    def build(*arguments):
        printed = run(tmp_path, EXAMPLES / "features_to_webdataset.py", "--rows", 16, *arguments)
        tars = sorted(map(str, folder.glob("*.tar")))
        return printed, list(webdataset.WebDataset(tars, shardshuffle=False).decode())

    printed, samples = build("--start-index", 7)
    assert "57 samples in 4 tars" in printed
    assert "3 dropped" in printed
    dropped = map(json.loads, (folder / "dropped.jsonl").read_text().splitlines())
    assert [(each["file"][:6], each["row"]) for each in dropped] == [(f"part-{n}", 8) for n in range(3)]
    chunks = [(chunk["file"], chunk["rows"]) for chunk in manifest_of(folder)["chunks"]]
    assert chunks == [("shard-00007.tar", 16), ("shard-00008.tar", 16), ("shard-00009.tar", 16), ("shard-00010.tar", 9)]

    saved = [datasets.load_from_disk(tmp_path / f"features/part-{number}") for number in range(3)]
    places = [tuple(sample["labels.npz"]["labels"][:2].tolist()) for sample in samples]
    assert places != sorted(places) == [(number, row) for number in range(3) for row in range(20) if row != 7]
    for sample, (number, row) in zip(samples, places, strict=True):
        original = saved[number][row]
        assert exactly(sample["input.npz"]) == exactly({"input_features": np.float32(original["input_features"])})
        assert exactly(sample["labels.npz"]) == exactly({"labels": np.int32(original["labels"])})

    saved[0].select(range(5)).save_to_disk(tmp_path / "more/part-0")
    shutil.rmtree(tmp_path / "features")
    printed, both = build("more", "--start-index", 20, "--workers", 1)
    assert "62 samples in 5 tars" in printed
    assert exactly(both[:57]) == exactly(samples)
    assert len({sample["__key__"] for sample in both}) == 62
    assert both[-1]["__key__"] == "sample_00020_0004"
