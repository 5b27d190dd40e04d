"""Writes tests/compatibility/additions-1.1.tar.xz: what release 1.1 stores that the first release did not."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import shardwright as sw
from support.building import TOKENIZER, quick_build, shardwright, write_jsonl
from support.pictures import encoded, picture
from support.stored import without_caches_or_owners

MEDIA_FORMATS = ["parquet", "jsonl", "hf", "litdata", "webdataset", "mds"]
WEIGHTS = {0: {"web": 3, "books": 1}, 2: {"web": 1, "books": 1}}


def page(number, words=60):
    return {"url": f"u{number}", "text": " ".join(f"w{number}x{n}" for n in range(words))}


def corpus_keys():
    """Never change these: the stored outputs were built with them."""
    return {
        "inputs": [{"name": "web", "path": "raw"}],
        "exclude": {"field": "url", "values": "takedowns.txt"},
        "steps": [{"tokenize": {"tokenizer": "tokenizer.json", "eos": "<|endoftext|>"}}],
        "dedup": [{"field": "url"}, {"field": "text", "near": True}],
        "chunk": {"rows": 2},
        "output": {"path": "web", "format": "megatron", "mode": "append", "origins": True},
    }


def media_record(number):
    sound = sw.Audio(array=[0.0, 0.5], sampling_rate=8000)
    return {"drawn": picture(number), "photo": sw.Image(bytes=encoded(number, "jpeg")), "sound": sound}


def described(record):
    """The same for any version of an encoder."""
    return [record["drawn"].to_pil().tobytes().hex(), record["photo"].bytes.hex(), record["sound"].bytes.hex()]


def mixed_loader(folder):
    sources = {"web": folder / "web", "books": folder / "books" / "versions" / "tag-kept"}
    return sw.MixedLoader(sources, WEIGHTS, batch_size=2, seq_len=8, seed=1)


def mixed_sampler():
    return sw.RowSampler({"a": 20, "b": 7}, 4, weights={"a": 2, "b": 1}, seed=1)


def make(folder):
    (folder / "tokenizer.json").write_bytes(TOKENIZER.read_bytes())
    (folder / "takedowns.txt").write_text("")
    write_jsonl(folder / "raw" / "a.jsonl", [page(0), page(1), page(1, 59) | {"url": "copy"}, page(2), page(3)])
    quick_build(folder, **corpus_keys())
    (folder / "takedowns.txt").write_text("u2\n")
    write_jsonl(folder / "raw" / "b.jsonl", [page(4)])
    quick_build(folder, **corpus_keys())
    quick_build(folder, inputs=[page(9)], steps=corpus_keys()["steps"], output={"path": "books", "format": "npy"})
    shardwright("tag", folder / "books", "kept")
    for name in MEDIA_FORMATS:
        output = {"path": f"media-{name}", "format": name}
        quick_build(folder, inputs=range(2), steps=[{"map": {"function": media_record}}], output=output)

    loader, sampler = mixed_loader(folder), mixed_sampler()
    loader.next_batch()
    next(batches := iter(sampler))
    expected = {
        "mixed": {"state": loader.state_dict(), "next": [loader.next_batch()[0].tolist() for _ in range(3)]},
        "sampler": {"state": sampler.state_dict(), "next": [next(batches) for _ in range(3)]},
        "media": [described(each) for each in sw.open(folder / "media-parquet")],
    }
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    archive = Path(__file__).parents[1] / "compatibility" / "additions-1.1.tar.xz"
    with tempfile.TemporaryDirectory() as name:
        make(Path(name))
        with tarfile.open(archive, "x:xz") as tar:
            tar.add(name, ".", filter=without_caches_or_owners)
