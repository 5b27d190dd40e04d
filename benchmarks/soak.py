"""Builds under random kills, and tiny builds with too many workers. Any broken promise is an assertion.

.venv/bin/python benchmarks/soak.py WORK [--kills 200] [--tiny 100] [--seed 0]
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
import yaml

import shardwright as sw
from shardwright.core.progress import Progress
from shardwright.core.storage import locate
from shardwright.engine.build import open_build, run_stages
from shardwright.formats import FORMATS

MARK = "SHARDWRIGHT_SOAK"


class Silent(Progress):
    def note(self, *lines):
        pass


def add_file(folder, number, rows):
    chance = random.Random(number)
    lines = (json.dumps({"input_ids": chance.choices(range(50_000), k=chance.randint(1, 30))}) for _ in range(rows))
    (folder / "raw").mkdir(parents=True, exist_ok=True)
    (folder / "raw" / f"{number}.jsonl").write_text("\n".join(lines) + "\n")


def build_here(keys):
    with (
        ThreadPoolExecutor(1) as threads,
        open_build(sw.Recipe(**keys, run={"executor": threads}), progress=Silent()) as builder,
    ):
        return run_stages(builder)


def start(folder, keys, workers):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(keys))
    command = [sys.executable, "-m", "shardwright", "build", folder / "recipe.yaml", "--workers", str(workers)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return psutil.Popen(command, env=os.environ | {MARK: str(folder)}, **quiet)


def assert_no_child_is_left(folder):
    def survivors():
        return [
            each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(MARK) == str(folder)
        ]

    deadline = time.monotonic() + 20
    while survivors():
        assert time.monotonic() < deadline, f"left running: {survivors()}"
        time.sleep(0.02)


def visible(out, mode):
    """What a reader sees: each file's checksum."""
    folder = out / "latest" if mode == "versions" else out
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in locate(folder).walk()}


def killed_build(folder, chance, format_name, mode, durations):
    """Returns what a reader saw after the kill, or None if the build was over before it."""

    def keys(out):
        output = {"path": str(folder / out), "format": format_name, "mode": mode}
        return {"inputs": str(folder / "raw"), "shuffle": shuffle, "chunk": {"rows": 40}, "output": output}

    shuffle = chance.random() < 0.7
    for number in range(4):
        add_file(folder, number, 50)
    if chance.random() < 0.8:  # otherwise it is a first build that is killed
        for out in ("out", "clean"):
            build_here(keys(out))
    old = visible(folder / "out", mode)
    for number in range(4, 12):
        add_file(folder, number, 50)
    build_here(keys("clean"))
    new = visible(folder / "clean", mode)

    # Kills are spread over the work, which begins when the build announces itself, and not over start-up.
    running = folder / ("out/.work" if mode == "versions" else "out.work") / "running"
    process = start(folder, keys("out"), chance.choice([1, 2, 3]))
    while process.poll() is None and not locate(running).children():
        time.sleep(0.001)
    began, longest = time.monotonic(), durations.get((format_name, mode))
    with suppress(psutil.TimeoutExpired):
        process.wait(chance.uniform(0, longest) if longest else 120)
    if process.poll() is not None:
        assert visible(folder / "out", mode) == new
        durations[format_name, mode] = time.monotonic() - began if longest is None else longest
        return None
    for victim in [process, *process.children()] if chance.random() < 0.5 else [process]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    process.wait()
    assert_no_child_is_left(folder)

    seen = visible(folder / "out", mode)
    assert seen in (old, new), f"{folder}: a reader saw a partial dataset"
    result = build_here(keys("out"))
    assert visible(folder / "out", mode) == new, f"{folder}: the rerun differs from a clean build"
    if seen == new:
        return "after publishing"
    return (
        "while staging pieces"
        if result.pieces_built
        else "while writing chunks"
        if result.chunks_built
        else "while publishing"
    )


def tiny_build(folder, chance):
    rows = chance.randint(1, 3)
    add_file(folder, 0, rows)
    output = {"path": str(folder / "out"), "format": chance.choice(list(FORMATS.builtin))}
    keys = {"inputs": str(folder / "raw"), "shuffle": chance.random() < 0.5, "chunk": {"rows": 1}, "output": output}
    assert start(folder, keys, chance.randint(4, 8)).wait(120) == 0
    assert_no_child_is_left(folder)
    assert len(sw.open(folder / "out")) == rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--tiny", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, folder = random.Random(arguments.seed), arguments.work.resolve() / "round"
    cases = list(product(FORMATS.builtin, ["versions", "replace", "append"]))
    chance.shuffle(cases)
    outcomes, durations = Counter(), {}
    while outcomes.total() < arguments.kills:
        locate(folder).remove()
        if outcome := killed_build(folder, chance, *cases[outcomes.total() % len(cases)], durations):
            outcomes[outcome] += 1
    for _ in range(arguments.tiny):
        locate(folder).remove()
        tiny_build(folder, chance)
    print(json.dumps({"killed": outcomes, "tiny_builds": arguments.tiny}))


if __name__ == "__main__":
    main()
