"""Turn a folder of saved Hugging Face datasets of log-mel features into shuffled WebDataset tars.

    python examples/features_to_webdataset.py [FOLDER] [--rows 1000] [--start-index 0] [--workers 2]

Samples whose features hold NaN or an infinity are dropped before the shards are cut, so every tar
but the last is full, and `dropped.jsonl` names them. Run it again with another FOLDER and a later
--start-index to add tars to the same output.

Without FOLDER, a few made-up datasets are saved in `features` first.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import shardwright as sw


def save_made_up_features(folder: str) -> str:
    """Three datasets of 20 samples, of which one each is spoiled."""
    import datasets

    features = datasets.Features(
        input_features=datasets.Array2D((80, 30), "float32"), labels=datasets.List(datasets.Value("int32"))
    )
    for number, spoiler in enumerate([np.nan, np.inf, -np.inf]):
        mels = np.random.default_rng(number).standard_normal((20, 80, 30), np.float32)
        mels[7, 3, 5] = spoiler
        columns = {"input_features": mels, "labels": [[number, row, *range(row % 5)] for row in range(20)]}
        datasets.Dataset.from_dict(columns, features).save_to_disk(f"{folder}/part-{number}")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Turn saved datasets of features into WebDataset tars.")
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--rows", type=int, default=1000, help="samples in each tar")
    parser.add_argument("--start-index", type=int, default=0, help="the number of the first tar")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    recipe = sw.Recipe(
        name="features",
        inputs=arguments.folder or save_made_up_features("features"),
        steps=[{"drop_nonfinite": {"fields": ["input_features"], "report": True}}],
        shuffle=True,
        seed=42,
        chunk={"rows": arguments.rows},
        output={
            "path": "shards/features",
            "format": "webdataset",
            "mode": "append",
            "key_template": "sample_{shard:05d}_{row:04d}",
            "filename": "shard-{index:05d}.tar",
            "start_index": arguments.start_index,
            "members": {"input.npz": ["input_features"], "labels.npz": ["labels"]},
        },
    )
    result = sw.build(recipe, workers=arguments.workers)

    manifest = json.loads(Path(result.path, "manifest.json").read_text())
    (count,) = (count for count in manifest["counts"] if count["step"] == "drop_nonfinite")
    dropped = count["rows_in"] - count["rows_out"]
    print(f"{result.rows} samples in {len(manifest['chunks'])} tars at {result.path}; {dropped} dropped")


if __name__ == "__main__":
    main()
