"""Token shards in which each token is its own place in the stream, and readers of whole worlds."""

import json
import os
import struct
import subprocess
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

import shardwright as sw


def counting(sizes, first=0, dtype="uint16"):
    return [np.arange(*edges, dtype=dtype) for edges in pairwise(accumulate(sizes, initial=first))]


def plain_npy(folder, sizes, first=0, name="web_train_{:06d}.npy", number=0, dtype="uint16"):
    """Another writer's shards, with no manifest."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, tokens in enumerate(counting(sizes, first, dtype), number):
        np.save(Path(folder) / name.format(index), tokens)
    return folder


def plain_llmc(folder, sizes, first=0, name="web_train_{:06d}.bin", number=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, tokens in enumerate(counting(sizes, first), number):
        header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
        (Path(folder) / name.format(index)).write_bytes(header + tokens.tobytes())
    return folder


def build_tokens(raw, out, files, format="npy", chunk=100, mode="versions", **recipe):
    """Build from one raw file for each range of tokens, in documents of ten."""
    Path(raw).mkdir(exist_ok=True)
    for number, tokens in enumerate(files):
        lines = (json.dumps({"input_ids": list(tokens[at : at + 10])}) + "\n" for at in range(0, len(tokens), 10))
        (Path(raw) / f"{number}.jsonl").write_text("".join(lines))
    output = {"path": str(out), "format": format, "mode": mode}
    return sw.build(sw.Recipe(inputs=str(raw), chunk={"tokens": chunk}, output=output, run={"workers": 1}, **recipe))


class World:
    """Every rank's loader, stepped together."""

    def __init__(self, path, batch_size, seq_len, world_size=1, **options):
        self.ranks = [
            sw.TokenLoader(path, batch_size, seq_len, rank, world_size, **options) for rank in range(world_size)
        ]

    def take(self, count):
        """Global batches of `x`, as lists. In data that counts, each `y` is its `x` plus one."""
        batches = []
        for _ in range(count):
            x, y = map(np.concatenate, zip(*(loader.next_batch() for loader in self.ranks), strict=True))
            assert np.array_equal(y, x + 1)
            batches.append(x.tolist())
        return batches

    def state(self):
        (text,) = {json.dumps(loader.state_dict()) for loader in self.ranks}
        return json.loads(text)

    def resumed(self, state):
        for loader in self.ranks:
            loader.load_state_dict(state)
        return self


def flat(batches):
    return np.ravel(batches).tolist()


def cached_files(cache):
    return sorted(path.name for path in Path(cache).glob("shard-*/files/*") if path.is_file())


def start_python(code, *arguments, environment=None, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | (environment or {}), stdout=subprocess.PIPE, text=True, **options)


def run_python(code, *arguments, environment=None):
    """The JSON that a child prints."""
    with start_python(code, *arguments, environment=environment) as child:
        output = child.stdout.read()
    assert child.returncode == 0
    return json.loads(output)
