"""TokenLoader beside a loader that loads each shard whole into int64.

    python benchmarks/loader.py WORK_DIR [--shards 4] [--shard-tokens 100000000]

Each run is a process of its own, and the two loaders take turns. Figures are medians, with the shards in the
page cache and imports left out. Both follow `tails="drop"`, and their batches are compared in full.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash


class WholeShardLoader:
    """The usual way, at its best: numpy alone, one conversion, and a restart that loads only the shard it needs."""

    def __init__(self, folder, batch_size, seq_len, start_step, shard_batches):
        self.files, self.shape = sorted(folder.glob("*.npy")), (batch_size, seq_len)
        self.shard, batch = divmod(start_step, shard_batches)
        self.tokens = np.load(self.files[self.shard]).astype(np.int64)
        self.offset = batch * batch_size * seq_len

    def next_batch(self):
        size = self.shape[0] * self.shape[1]
        if self.offset + size + 1 > len(self.tokens):
            self.shard, self.offset = (self.shard + 1) % len(self.files), 0
            self.tokens = np.load(self.files[self.shard]).astype(np.int64)
        run = self.tokens[self.offset : self.offset + size + 1]
        self.offset += size
        return run[:-1].reshape(self.shape), run[1:].reshape(self.shape)


def memory_mb(kind):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) * 1024 / 1e6


def measure(who, folder, arguments):
    batch_size, seq_len = arguments.batch_size, arguments.seq_len
    shard_batches = (arguments.shard_tokens - 1) // (batch_size * seq_len)
    steps = shard_batches * arguments.shards
    if who == "ours":
        from shardwright import TokenLoader

    def opened(step):
        if who == "ours":
            return TokenLoader(folder, batch_size, seq_len, start_step=step, tails="drop")
        return WholeShardLoader(folder, batch_size, seq_len, step, shard_batches)

    began = time.perf_counter()
    late_batch = opened(steps - shard_batches // 2 - 1).next_batch()
    first_batch_seconds = time.perf_counter() - began
    digest = xxhash.xxh3_128(b"".join(late_batch))
    del late_batch

    began = time.perf_counter()
    loader = opened(0)
    times = [time.perf_counter()]
    for _ in range(steps):
        loader.next_batch()
        times.append(time.perf_counter())
    waits = [after - before for before, after in pairwise(times)]

    # A second pass, untimed, for the content and the memory.
    del loader
    loader, own_memory = opened(0), 0.0
    for step in range(steps):
        for array in loader.next_batch():
            digest.update(array)
        if step % shard_batches == 0 or step % 256 == 0:
            own_memory = max(own_memory, memory_mb("RssAnon"))
    return {
        "digest": digest.hexdigest(),
        "tokens_per_second": steps * batch_size * seq_len / (times[-1] - began),
        "first_batch_ms": first_batch_seconds * 1e3,
        "own_memory_mb": own_memory,
        "peak_resident_mb": memory_mb("VmHWM"),
        "usual_wait_ms": statistics.median(waits) * 1e3,
        "longest_wait_at_shard_end_ms": max(waits[shard_batches::shard_batches]) * 1e3,
    }


def make_shards(folder, arguments):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(arguments.shards):
        path = folder / f"shard_train_{number:06d}.npy"
        if not path.exists():
            np.save(path, np.random.default_rng(number).integers(0, 50257, arguments.shard_tokens, np.uint16))
        path.read_bytes()  # into the page cache, for both alike


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--shard-tokens", type=int, default=100_000_000)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=("ours", "peer"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.shards < 2 or arguments.shard_tokens <= arguments.batch_size * arguments.seq_len:
        parser.error("it takes at least two shards, each of more than one batch")
    folder = arguments.work / f"loader-{arguments.shards}x{arguments.shard_tokens}"
    if arguments.only:
        print(json.dumps(measure(arguments.only, folder, arguments)))
        return

    make_shards(folder, arguments)
    runs = {"ours": [], "peer": []}
    for _ in range(arguments.runs):
        for who, results in runs.items():
            results.append(json.loads(subprocess.check_output([sys.executable, *sys.argv, "--only", who])))
    if len({result.pop("digest") for results in runs.values() for result in results}) != 1:
        raise SystemExit("the two loaders gave different batches")
    ours, peer = (
        {name: round(statistics.median(result[name] for result in results), 3) for name in results[0]}
        for results in runs.values()
    )
    figures = {name: getattr(arguments, name) for name in ("shards", "shard_tokens", "batch_size", "seq_len", "runs")}
    figures |= {"ours": ours, "peer": peer}
    figures["times_the_tokens_per_second"] = round(ours["tokens_per_second"] / peer["tokens_per_second"], 2)
    figures["times_sooner_first_batch"] = round(peer["first_batch_ms"] / ours["first_batch_ms"], 2)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
