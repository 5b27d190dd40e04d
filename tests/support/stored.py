"""Writes tests/compatibility/stored-v<N>.tar.xz: tiny outputs in every format and mode, and loader states."""

import json
import sys
import tarfile
import tempfile
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import shardwright as sw
from shardwright.core.manifest import FORMAT_VERSION
from shardwright.formats import FORMATS
from support.building import TOKENIZER, quick_build, write_jsonl

MODES = ["versions", "replace", "append"]
TEXTS = [
    "The tide turns.",
    "Salt and rope.",
    "A lamp in fog.",
    "Gulls at dawn.",
    "The tide turns.",
    "Nets to mend.",
    "Cold tea.",
]


def keys(format_name, mode):
    """Never change these: the stored outputs were built with them."""
    return {
        "seed": 7,
        "steps": [{"filter": {"function": "rules:is_kept"}}, {"tokenize": {"tokenizer": "tokenizer.json"}}],
        "dedup": {"field": "text"},
        "splits": {"val": {"rows": 1}, "train": "rest"},
        "shuffle": True,
        "chunk": {"rows": 2},
        "on_bad_record": "skip",
        "output": {"path": f"{format_name}-{mode}", "format": format_name, "mode": mode},
    }


def tokens_in(path, split):
    return [int(token) for row in sw.open(path, split=split) for token in row["input_ids"]]


def make(folder):
    write_jsonl(folder / "raw" / "a.jsonl", [{"n": n, "text": text} for n, text in enumerate([*TEXTS, None])])
    (folder / "rules.py").write_text('def is_kept(record):\n    return record["n"] != 2\n')
    (folder / "tokenizer.json").write_bytes(TOKENIZER.read_bytes())
    for format_name, mode in product(FORMATS.builtin, MODES):
        quick_build(folder, **keys(format_name, mode))
    expected = {split: tokens_in(folder / "npy-append", split) for split in ("val", "train")}
    loader, sampler = sw.TokenLoader(folder / "npy-append", 1, 3, seed=1), sw.RowSampler(50, 4, seed=1)
    loader.next_batch()
    next(batches := iter(sampler))
    expected["loader"] = {"state": loader.state_dict(), "next": [loader.next_batch()[0].tolist() for _ in range(3)]}
    expected["sampler"] = {"state": sampler.state_dict(), "next": list(batches)}
    (folder / "expected.json").write_text(json.dumps(expected))


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
        tar.extractall(folder)
    return folder


def without_caches_or_owners(member):
    if ".work" in member.name or "__pycache__" in member.name:
        return None
    member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
    return member


if __name__ == "__main__":
    archive = Path(__file__).parents[1] / "compatibility" / f"stored-v{FORMAT_VERSION}.tar.xz"
    with tempfile.TemporaryDirectory() as name, tarfile.open(archive, "x:xz") as tar:
        make(Path(name))
        tar.add(name, ".", filter=without_caches_or_owners)
