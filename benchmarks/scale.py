"""Rebuilds, memory and growth: ours against ours. Every function yields (what, figure) pairs."""

import json
import math
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

from comparisons import require_equal, stream_digest, token_keys
from inputs import GPT2, SMOLLM2
from measuring import PROGRAMS, Side, alternate, bytes_read_by_children, drop_from_file_cache, median, ours

from shardwright.executors.cores import usable_memory


def rebuilds(inputs, runs):
    corpus = inputs.repeated(100)
    side = ours(inputs.work / "ours", **token_keys(corpus))
    extra = corpus / "zzz-more.jsonl"
    more = b"".join(path.read_bytes() for path in sorted(inputs.corpus.glob("*.jsonl")))
    rounds = []
    for _ in range(runs):
        extra.unlink(missing_ok=True)
        cold, unchanged = side.cold(), side.run()
        extra.write_bytes(more)
        rounds.append((cold, unchanged, side.run()))
    extra.unlink()
    side.clear()
    cold, unchanged, grown = map(median, zip(*rounds, strict=True))
    yield "10 GB to token shards, cold", str(cold)
    yield "The same with nothing changed", f"{unchanged}: {unchanged.seconds / cold.seconds:.1%} of cold"
    yield "The same after 1% more input", f"{grown}: {grown.seconds / cold.seconds:.1%} of cold"


def beyond_memory(inputs, runs):
    """An input a quarter larger than the memory. A huge `run.memory` makes the build hash all of it first."""
    corpus = inputs.repeated(math.ceil(1.25 * usable_memory() / 1e8))
    size, manifests = sum(path.stat().st_size for path in corpus.iterdir()), []
    for what, run in [("each file parsed as soon as it is hashed", {}), ("all hashed first", {"memory": 10 * size})]:
        side = ours(inputs.work / "ours", **token_keys(corpus), run=run | {"keep_pieces": False})
        drop_from_file_cache(corpus)
        before, found = bytes_read_by_children(), side.cold()
        read = bytes_read_by_children() - before
        manifests.append((side.out / "latest" / "manifest.json").read_bytes())
        side.clear()
        yield f"{size / 1e9:.0f} GB to token shards, {what}", f"{found}; {read / 1e9:.1f} GB read from the disk"
    shutil.rmtree(corpus)
    require_equal("beyond memory", manifests)


def changed_steps(inputs, runs):
    shutil.copy(PROGRAMS / "scoring.py", inputs.work)

    def side(score=2, tokenizer=GPT2, out="ours"):
        keys = token_keys(inputs.repeated(1), tokenizer)
        slow, cheap = {"function": "scoring:classify"}, {"function": "scoring:at_least", "kwargs": {"score": score}}
        return ours(inputs.work / out, **keys | {"steps": [{"map": slow}, {"filter": cheap}, *keys["steps"]]})

    rounds = [(side().cold(), side(3).run(), side(3, SMOLLM2).run()) for _ in range(runs)]
    side(3, SMOLLM2, "clean").cold()
    require_equal("changed steps", [stream_digest(inputs.work / name) for name in ("ours", "clean")])
    cold, filtered, tokenized = map(median, zip(*rounds, strict=True))
    yield "100 MB through a step of 2 ms a record, a filter and a tokenizer, cold", str(cold)
    yield "The same after changing the filter", f"{filtered}: {filtered.seconds / cold.seconds:.1%} of cold"
    yield "The same after changing the tokenizer", f"{tokenized}: {tokenized.seconds / cold.seconds:.1%} of cold"


def _once(side):
    found = side.cold()
    side.clear()
    return str(found)


def large_shuffle(inputs, runs):
    keys = token_keys(inputs.repeated(100), shuffle=True)
    yield "10 GB to token shards, shuffled", _once(ours(inputs.work / "ours", **keys))


def budgeted_shuffle(inputs, runs):
    keys = {"inputs": str(inputs.repeated(100) / "0[0-3]*"), "shuffle": True, "output": {"format": "hf"}}
    yield (
        "4 GB of text shuffled with `memory: 512MB`",
        _once(ours(inputs.work / "ours", **keys, run={"memory": "512MB"})),
    )


def dedup_mix_pack(inputs, runs):
    for times, label in [(3, "300 MB"), (10, "1 GB")]:
        weighted = [{"path": str(inputs.numbered(times) / name), "weight": w} for name, w in [("a", 1), ("b", 1)]]
        keys = token_keys("", shuffle=True, dedup={"field": "text"}, mix={"by": "tokens"}) | {"inputs": weighted}
        keys["pack"] = {"length": 2048, "strategy": "best_fit", "overlong": "split", "pad_id": 50256}
        yield f"{label} deduplicated, mixed, shuffled and packed", _once(ours(inputs.work / "ours", **keys))


def many_files(inputs, runs, count=100_000, chunks=10_000):
    side = ours(inputs.work / "ours", inputs=str(inputs.small_files(count)), shuffle=True, chunk={"count": chunks})
    cold = side.cold()
    unchanged = median([side.run() for _ in range(runs)])
    side.clear()
    yield f"{count:,} files to {chunks:,} chunks, shuffled", str(cold)
    yield "The same with nothing changed", f"{unchanged}: {unchanged.seconds / cold.seconds:.1%} of cold"


def million_files(inputs, runs):
    yield from many_files(inputs, runs, 1_000_000)


def one_file(inputs, runs, sentences=50_000):
    """Slow steps on an input that is one piece."""
    shutil.copy(PROGRAMS / "scoring.py", inputs.work)
    embed = {"function": "scoring:embed", "batch": "dict", "batch_size": 64, "aligned": True}
    for what, path, step in [
        ("100 MB in one `.gz` through a step of 2 ms a record", inputs.compressed(), {"function": "scoring:classify"}),
        (
            f"{sentences:,} sentences in one file through a batch step of 0.5 ms each",
            inputs.sentences(sentences),
            embed,
        ),
    ]:
        sides = {n: ours(inputs.work / f"ours-{n}", n, inputs=str(path), steps=[{"map": step}]) for n in (1, 2)}
        one, two = alternate(sides, runs).values()
        require_equal(what, [(side.out / "latest" / "manifest.json").read_bytes() for side in sides.values()])
        for side in sides.values():
            side.clear()
        yield what, f"One worker: {one}; two: {two}: {one.seconds / two.seconds:.2f}×"


def dagster_overhead(inputs, runs):
    """What Dagster adds must not grow with the number of chunks."""
    path = inputs.work / "overhead.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in islice(inputs.texts(), 5000)))
    for count in (10, 5000):
        side = ours(inputs.work / "ours", inputs=str(path), shuffle=True, chunk={"count": count})
        command = [Path(sys.executable).with_name("dagster"), "asset", "materialize", "--select", "*"]
        command += ["-m", "shardwright.pipelines.definitions", "--partition-range", "00...15"]
        dagster = Side(command, side.out, {"SHARDWRIGHT_RECIPES": str(side.command[-1])})
        plain, through = map(median, zip(*[(side.cold(), dagster.cold()) for _ in range(runs)], strict=True))
        yield f"What Dagster adds with {count:,} chunks", f"{through.seconds - plain.seconds:.1f} s"
    side.clear()
    empty = Side([*command[:5], "-f", PROGRAMS / "empty_assets.py", *command[-2:]], side.out)
    yield "Dagster alone, with five empty assets", f"{median([empty.cold() for _ in range(runs)]).seconds:.1f} s"


def loader(inputs, runs):
    found = json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("loader.py"), inputs.work]))
    mine, theirs = found["ours"], found["peer"]
    for what, name, scale, unit in [
        ("tokens per second", "tokens_per_second", 1e-6, "million"),
        ("first batch at a late step", "first_batch_ms", 1, "ms"),
        ("own memory", "own_memory_mb", 1, "MB"),
        ("longest wait at a shard's end", "longest_wait_at_shard_end_ms", 1, "ms"),
    ]:
        figures = f"{mine[name] * scale:,.1f} {unit}; loading whole shards: {theirs[name] * scale:,.1f} {unit}"
        yield f"`TokenLoader`, {what}", figures


def mixing(inputs, runs):
    command = [sys.executable, Path(__file__).with_name("mixing.py"), inputs.work, "--runs", str(runs)]
    for who, found in json.loads(subprocess.check_output(command))["loaders"].items():
        yield f"Mixing ten sources: {who}", "; ".join(f"{name.replace('_', ' ')}: {found[name]}" for name in found)


JOBS = [
    rebuilds,
    beyond_memory,
    changed_steps,
    large_shuffle,
    budgeted_shuffle,
    dedup_mix_pack,
    many_files,
    million_files,
    one_file,
    dagster_overhead,
    loader,
    mixing,
]
