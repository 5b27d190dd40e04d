"""Run the benchmarks, and print their tables with the versions and the hardware.

    .venv/bin/python benchmarks/run.py CORPUS WORK [JOB ...]

CORPUS is a folder of about 100 MB of JSON Lines with a `text` field. WORK needs about 50 GB, and for
`beyond_memory` 2.5 times the memory. Results gather in WORK/results.json, so jobs can be run one at a time, and
WORK/speed.svg charts the comparisons.
"""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import comparisons
import curation
import duplicates
import planning
import scale
import tracing
from chart import chart
from inputs import Inputs
from measuring import QUIET, Measure

PEERS = ["tiktoken", "tokenizers", "gigatoken", "litdata", "datasets", "webdataset", "torch", "pyarrow", "dagster"]
DATATROVE = ["datatrove==0.10.1", "humanize", "loguru"]
COMPARISONS = [*comparisons.JOBS, *curation.COMPARISONS, *duplicates.COMPARISONS]
FIGURES = [*scale.JOBS, *planning.JOBS, *curation.FIGURES, *duplicates.FIGURES, *tracing.FIGURES]


def install_datatrove():
    """In a folder of its own, like transformers: it needs the 0.x line of tokenizers."""
    target = comparisons.TOOLS / "datatrove"
    if not target.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, *DATATROVE], check=True
        )


def machine():
    model = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = ", ".join([*(f"{name} {version(name)}" for name in PEERS), DATATROVE[0].replace("==", " ")])
    hardware = f"{model.partition(': ')[2]}, {os.cpu_count()} cores, {memory:.0f} GiB"
    return f"{hardware}. Python {platform.python_version()}, {versions}."


def tables(results):
    yield "| Job | Ours | Against | Theirs | Ours is | Bare I/O |\n|---|---|---|---|---|---|"
    for row in (row for job in COMPARISONS for row in results.get(job.__name__, [])):
        mine, theirs = Measure(**row["ours"]), Measure(**row["theirs"])
        bare = f"{row['io']:.2f} s" if "io" in row else ""
        yield f"| {row['job']} | {mine} | {row['against']} | {theirs} | {theirs.seconds / mine.seconds:.2f}× | {bare} |"
    yield "\n| What | Measured |\n|---|---|"
    yield from (f"| {what} | {figure} |" for job in FIGURES for what, figure in results.get(job.__name__, []))


def main():
    jobs = {job.__name__: job for job in (*COMPARISONS, *FIGURES)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"Default: all of {', '.join(jobs)}.")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.jobs) - jobs.keys():
        parser.error(f"no job is called {min(unknown)}")

    os.environ.update(QUIET)
    install_datatrove()
    inputs = Inputs(arguments.corpus.resolve(), arguments.work.resolve())
    inputs.work.mkdir(parents=True, exist_ok=True)
    stored = inputs.work / "results.json"
    for name in arguments.jobs or jobs:
        print(name, file=sys.stderr)
        rows = list(jobs[name](inputs, arguments.runs))
        results = json.loads(stored.read_text()) if stored.exists() else {}
        stored.write_text(json.dumps(results | {name: rows}, default=dataclasses.asdict, indent=1))
    results = json.loads(stored.read_text())
    (inputs.work / "speed.svg").write_text(
        chart([results[job.__name__][0] for job in COMPARISONS if job.__name__ in results])
    )
    print(machine(), "", *tables(results), sep="\n")


if __name__ == "__main__":
    main()
