"""Usage: log_mels_tarwriter.py FOLDER OUT. Saved datasets to tars of 50 samples, on a pool."""

import io
import multiprocessing
import sys
from pathlib import Path

import datasets
import numpy as np
from webdataset import TarWriter

folder, out = Path(sys.argv[1]), Path(sys.argv[2])
parts = [datasets.load_from_disk(str(path)) for path in sorted(folder.iterdir())]
dataset = datasets.concatenate_datasets(parts).shuffle(seed=0, keep_in_memory=True).with_format("numpy")


def compressed(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def write_shard(start):
    with TarWriter(str(out / f"shard-{start // 50:05d}.tar")) as tar:
        for number in range(start, min(start + 50, len(dataset))):
            sample = dataset[number]
            if np.isfinite(sample["input_features"]).all():
                members = {"input.npz": "input_features", "labels.npz": "labels"}
                tar.write({"__key__": str(number)} | {m: compressed(**{f: sample[f]}) for m, f in members.items()})


if __name__ == "__main__":
    out.mkdir()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(write_shard, range(0, len(dataset), 50), chunksize=1)
