"""MixedLoader beside Mosaic's and LitData's mixing loaders.

    python benchmarks/mixing.py WORK_DIR [--source-tokens 20000000] [--steps 4000]

Ten sources with the weights 1 to 10 are shuffled and mixed in one process, from the page cache. Each loader reads
the same tokens in its own format, and gives int64 batches. Only ours also finds documents' boundaries. Each run is
a process of its own, the loaders take turns, and figures are medians with imports left out.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np

TOP = Path(__file__).parents[1]
WEIGHTS = {f"source-{number}": number + 1 for number in range(10)}
BATCH_SIZE, SEQ_LEN, LATE_STEP = 16, 1024, 1_000_000
EOS, IDS_PER_SOURCE, MEAN_DOCUMENT = 50256, 5000, 700
SHARDS = 4


def ours(folder, format, **options):
    from shardwright import MixedLoader

    def batches(step):
        sources = {name: folder / format / name for name in WEIGHTS}
        loader = MixedLoader(
            sources, WEIGHTS, BATCH_SIZE, SEQ_LEN, seed=1, start_step=step, check_tokenizers=False, **options
        )
        return (batch["input_ids"] if options else batch[0] for batch in loader)

    return batches


def mosaic(folder):
    sys.path.append(str(TOP / "tests"))
    from support.mosaic import _streaming

    streaming = _streaming()

    def batches(step):
        streams = [streaming.Stream(local=str(folder / "mds" / name), proportion=WEIGHTS[name]) for name in WEIGHTS]
        dataset = streaming.StreamingDataset(streams=streams, batch_size=BATCH_SIZE, shuffle=True, shuffle_seed=1)
        if step:
            epoch, batch = divmod(step, len(dataset) // BATCH_SIZE)
            place = {"epoch": epoch, "sample_in_epoch": batch * BATCH_SIZE, "shuffle_seed": 1}
            dataset.load_state_dict(place | {"num_canonical_nodes": 1, "initial_physical_nodes": 1})
        return in_batches(sample["input_ids"] for sample in dataset)

    return batches


def litdata(folder):
    from litdata import CombinedStreamingDataset, StreamingDataset, TokensLoader

    def batches(_):
        datasets = [
            StreamingDataset(str(folder / "litdata" / name), item_loader=TokensLoader(SEQ_LEN + 1), shuffle=True)
            for name in WEIGHTS
        ]
        mix = CombinedStreamingDataset(datasets, weights=list(WEIGHTS.values()), iterate_over_all=False)
        return in_batches(iter(mix))

    return batches


def in_batches(sequences):
    while True:
        yield np.stack(list(islice(sequences, BATCH_SIZE))).astype(np.int64)[:, :-1]


LOADERS = {
    "ours, boundaries from Megatron's index": lambda folder: ours(folder, "megatron", boundaries=True),
    "ours, boundaries from a token in npy": lambda folder: ours(folder, "npy", boundaries=True, eos=EOS),
    "ours, no boundaries": lambda folder: ours(folder, "npy"),
    "Mosaic": mosaic,
    "LitData": litdata,
}


def own_megabytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem"))) * 1024 / 1e6


def measure(who, folder, first_step, steps):
    opened = LOADERS[who](folder)
    imported = own_megabytes()
    began = time.perf_counter()
    if who.startswith("ours"):
        from shardwright.core.manifest import Manifest

        Manifest.model_rebuild()  # which opening would do: pydantic's first use looks through all installed packages
    started = time.perf_counter()
    batches = opened(first_step)
    next(batches)
    first = time.perf_counter()
    if first_step:
        return {"first_batch_at_step_1M_ms": (first - began) * 1e3, "of_which_pydantic_ms": (started - began) * 1e3}

    heads, memory = np.empty((steps, BATCH_SIZE, 2), np.int64), 0.0
    for step in range(steps):
        batch = next(batches)
        heads[step] = batch[:, :2]
        if step % 256 == 0:
            memory = max(memory, own_megabytes())
    seconds = time.perf_counter() - first

    # No document is empty, so one of a sequence's first two tokens is text, and tells its source.
    sources = heads.min(axis=2).ravel() // IDS_PER_SOURCE
    shares = np.array(list(WEIGHTS.values())) / sum(WEIGHTS.values())
    errors = np.cumsum((sources[:, None] == np.arange(len(shares))) - shares, axis=0)
    if batch.shape != (BATCH_SIZE, SEQ_LEN) or np.abs(errors[-1]).max() > 0.1 * len(sources):
        raise SystemExit(f"{who} did not give the mix that was asked for")
    return {
        "million_tokens_per_second": steps * batch.size / seconds / 1e6,
        "first_batch_ms": (first - began) * 1e3,
        "own_memory_mb": memory,
        "of_which_imports_mb": imported,
        "most_sequences_off_a_share": np.abs(errors[BATCH_SIZE - 1 :: BATCH_SIZE]).max(),
    }


def make_sources(folder, count):
    import pyarrow as pa
    import pyarrow.parquet as pq

    import shardwright as sw

    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(WEIGHTS):
        random = np.random.default_rng(number)
        tokens = random.integers(number * IDS_PER_SOURCE, (number + 1) * IDS_PER_SOURCE, count, np.uint16)
        ends = np.cumsum(1 + random.geometric(1 / MEAN_DOCUMENT, count // 100))
        ends = ends[ends <= count]
        tokens[ends - 1] = EOS
        # Mosaic's samples are whole rows, so its copy is cut into sequences beforehand.
        cuts = {"documents": np.append(0, ends), "rows": np.arange(0, count + 1, SEQ_LEN + 1)}
        for kind, edges in cuts.items():
            lists = pa.ListArray.from_arrays(edges.astype(np.int32), tokens)
            pq.write_table(pa.table({"input_ids": lists}), folder / f"{kind}.parquet", use_dictionary=False)
        for format in ("megatron", "npy", "litdata", "mds"):
            raw = folder / ("rows.parquet" if format == "mds" else "documents.parquet")
            output = {"path": str(folder / format / name), "format": format, "dtype": "uint16", "mode": "replace"}
            sw.build(sw.Recipe(inputs=str(raw), chunk={"tokens": count // SHARDS}, output=output, run={"workers": 1}))
    (folder / "done").touch()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--source-tokens", type=int, default=20_000_000)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=LOADERS, help=argparse.SUPPRESS)
    parser.add_argument("--first-step", type=int, default=0, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps * BATCH_SIZE * SEQ_LEN > 4 * arguments.source_tokens:
        parser.error("LitData's mix ends with its first source: take fewer steps, or more tokens")
    folder = arguments.work / f"mixing-{arguments.source_tokens}"
    if arguments.only:
        print(json.dumps(measure(arguments.only, folder, arguments.first_step, arguments.steps)))
        return

    from measuring import QUIET

    if not (folder / "done").exists():
        make_sources(folder, arguments.source_tokens)
    for file in folder.glob("*/source-?/*"):
        file.read_bytes()  # into the page cache, for all alike

    def run(who, first_step):
        python = TOP / ".tools/mosaic/bin/python" if who == "Mosaic" else sys.executable
        command = [python, *sys.argv, "--only", who, "--first-step", str(first_step)]
        return json.loads(subprocess.check_output(command, env=os.environ | QUIET).splitlines()[-1])

    runs = {who: [] for who in LOADERS}
    for _ in range(arguments.runs):
        for who, results in runs.items():
            # LitData's mix has no step past the end of its first source.
            results.append(run(who, 0) | ({} if who == "LitData" else run(who, LATE_STEP)))
    figures = {name: getattr(arguments, name) for name in ("source_tokens", "steps", "runs")}
    figures["loaders"] = {
        who: {name: round(statistics.median(each[name] for each in results), 1) for name in results[0]}
        for who, results in runs.items()
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
