"""What people do in a notebook, and with scripts that were written for LitData."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pytest

import shardwright as sw
from support.building import manifest_of, quick_build, quick_recipe, tree
from support.pictures import shown


def test_plan_build_open_and_look(tmp_path):
    rows = [{"n": None if n == 1 else 2**60 + n, "text": str(n), "vector": np.full(2, n)} for n in range(5)]
    with ThreadPoolExecutor(1) as threads:
        recipe = quick_recipe(tmp_path, threads, inputs=rows, chunk={"rows": 2})
        assert "this is a first build" in str(sw.plan(recipe)) and not list(tmp_path.iterdir())
        result = sw.build(recipe)
        assert (sw.plan(recipe).chunks_to_build, sw.plan(recipe).chunks_to_reuse) == (0, 3)
    frame = sw.open(result).to_pandas()
    assert frame["n"].tolist() == [2**60, pd.NA, 2**60 + 2, 2**60 + 3, 2**60 + 4]
    assert np.stack(frame["vector"]).tolist() == [[n, n] for n in range(5)]
    assert [sw.open(result).to_pandas(limit)["text"].tolist() for limit in (0, 3)] == [[], ["0", "1", "2"]]


def test_an_empty_split_and_a_token_stream_as_frames(tmp_path):
    keys = {"splits": {"train": {"rows": 9}, "val": "rest"}, "output": {"format": "npy"}}
    result = quick_build(tmp_path, inputs=[{"input_ids": [1, 2]}, {"input_ids": [3]}], **keys)
    assert sw.open(result).to_pandas()["input_ids"][0].tolist() == [1, 2, 3]
    assert sw.open(result, "val").to_pandas().empty


@pytest.mark.slow
def test_a_dataset_dict_keeps_its_splits(tmp_path):
    given = {"train.100": [1, 2, 3], "test": [4]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"n": own}) for name, own in given.items()})
    for inputs in (splits, [splits], {"path": splits, "fields": "n"}):
        result = quick_build(tmp_path, inputs=inputs, output={"format": "hf"})
        assert {name: list(each["n"]) for name, each in datasets.load_from_disk(result.path).items()} == given
    assert sw.convert(splits, tmp_path / "converted", format="hf", workers=1).digest == result.digest
    assert list(sw.open(quick_build(tmp_path, inputs={"path": splits, "split": "test"}))) == [{"n": 4}]
    with pytest.raises(sw.RecipeError, match="pick one with `split`"):
        quick_build(tmp_path, inputs=splits, splits={"val": {"rows": 1}, "train": "rest"})


def test_vectors_are_plain_lists_in_parquet_when_asked(tmp_path):
    import torch

    rows = [{"vector": np.full(3, n, "float32"), "grid": torch.ones(n, 2), "maybe": None} for n in range(3)]
    rows[2]["maybe"] = np.arange(2)
    result = quick_build(tmp_path, inputs=rows, chunk={"rows": 2}, output={"arrays": "lists"})
    vectors = np.stack(pd.read_parquet(f"{result.path}/train", columns=["vector"])["vector"])
    assert (vectors.dtype, vectors.tolist()) == ("float32", [[n] * 3 for n in range(3)])
    found = datasets.Dataset.from_parquet(f"{result.path}/train/shard-00001.parquet", cache_dir=str(tmp_path / "cache"))
    assert found.features["vector"] == datasets.List(datasets.Value("float32"))
    assert found[0] == {"vector": [2] * 3, "grid": [[1, 1]] * 2, "maybe": [0, 1]}
    assert repr(list(sw.open(result))) == repr(rows) and repr(sw.open(result)[1]) == repr(rows[1])
    with pytest.raises(sw.DataError, match="rank 1 and of rank 2"):
        quick_build(tmp_path, inputs=[np.ones(1), np.ones((1, 1))], chunk={"rows": 1}, output={"arrays": "lists"})
    cast = quick_build(tmp_path, inputs=rows, steps=[{"cast": {"fields": {"vector": "list<float16>"}}}])
    assert sw.open(cast)[2]["vector"] == [2, 2, 2]


# Our own versions of the two examples that LitData's README starts its users with.
SCRIPT = """
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
import shardwright as ld
from shardwright import TokensLoader, optimize


def noise(index):
    colours = np.random.randint(0, 256, (16, 16, 3), dtype=np.uint8)
    return {"index": index, "image": ld.Image(array=colours, quality=95, format="jpeg"), "class": np.random.randint(10)}


class Letters:
    def encode(self, text):
        return torch.tensor([*text.encode(), 0], dtype=torch.int)


def documents(path, tokenizer=None):
    with open(path) as lines:
        for line in lines:
            yield tokenizer.encode(json.loads(line)["text"])


if __name__ == "__main__":
    ld.optimize(fn=noise, inputs=list(range(20)), output_dir="images", num_workers=1, chunk_bytes="64MB")
    optimize(
        fn=partial(documents, tokenizer=Letters()),
        inputs=[str(path) for path in sorted(Path("raw").rglob("*.jsonl"))],
        output_dir="tokens",
        chunk_size=4 * 2,
        num_workers=1,
        item_loader=TokensLoader(),
    )
"""


@pytest.mark.slow
def test_litdatas_first_examples_run_with_only_the_import_changed(tmp_path):
    import litdata
    import torch

    for name, texts in {"1": ["abc", "def"], "2": ["ghijklm"]}.items():
        (tmp_path / "raw").mkdir(exist_ok=True)
        (tmp_path / f"raw/{name}.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in texts))
    (tmp_path / "make.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "make.py"], cwd=tmp_path, check=True)

    assert json.loads(tree(tmp_path / "images")["index.json"])["config"]["data_format"] == ["json", "image", "json"]
    assert {(row["image"].suffix, shown(row["image"])[:2]) for row in sw.open(tmp_path / "images")} == {
        ("jpg", ("RGB", (16, 16)))
    }
    assert (sw.StreamingDataset, sw.StreamingDataLoader) == (litdata.StreamingDataset, litdata.StreamingDataLoader)
    blocks = sw.StreamingDataset(str(tmp_path / "tokens"), item_loader=sw.TokensLoader(block_size=4))
    (batch,) = sw.StreamingDataLoader(blocks, batch_size=4)
    assert (batch.dtype, bytes(batch.flatten().tolist())) == (torch.int32, b"abc\0def\0ghijklm\0")
    assert [chunk["tokens"] for chunk in manifest_of(tmp_path / "tokens")["chunks"]] == [8, 8]
    assert sw.open(tmp_path / "tokens")[2]["input_ids"].dtype == torch.int32


@pytest.mark.slow
def test_tokens_keep_their_type_under_litdatas_own_loader(tmp_path):
    import litdata

    def optimize(fn):
        return sw.optimize(fn, [4], tmp_path / "out", item_loader=litdata.TokensLoader(), num_workers=1)

    result = optimize(lambda n: {"tokens": np.arange(n, dtype="uint16")})
    (block,) = litdata.StreamingDataset(result.path, item_loader=litdata.TokensLoader(block_size=4))
    assert (block.dtype, block.tolist()) == (np.uint16, [0, 1, 2, 3])
    with pytest.raises(sw.DataError, match="arrays that are not flat"):
        quick_build(
            tmp_path,
            inputs=[{"input_ids": np.ones((2, 2), int)}],
            output={"path": "b", "format": "litdata", "dtype": "auto"},
        )
    with pytest.raises(sw.RecipeError, match="cannot honour `item_loader`"):
        sw.optimize(str, [1], tmp_path / "out", item_loader="parquet")
