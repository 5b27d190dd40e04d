"""The plan at sizes that no one process could hold. Every function yields (what, figure) pairs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import Side, alternate, ours, program

FIRST_RELEASE = "c16ae1e"
FILE_ROWS = 500_000


def _planned(inputs, records, *options):
    arguments = [inputs.work / "ledgers", str(records), *options]
    side = Side(program("large_plan", "plan", *arguments), arguments[0])
    side.clear()
    subprocess.run(program("large_plan", "make", *arguments), check=True)
    found = side.run()
    side.clear()
    return found


def plan_memory(inputs, runs):
    for millions in (30, 300):
        found = _planned(inputs, millions * 10**6, "dedup")
        yield f"Planning {millions} million records with dedup and shuffle", str(found)


def plan_speed(inputs, runs):
    """The first release is timed by its own benchmark, which leaves out starting up and reading the ledgers."""
    (old := inputs.work / "first-release").mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
    command = [sys.executable, old / "benchmarks/programs/large_plan.py", str(10**8)]
    before = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(old / "src")}))
    now = _planned(inputs, 10**8)
    yield "Planning 100 million shuffled records", f"{now}: {before['seconds'] / now.seconds:.1f}× the first release"
    yield "The same in the first release", f"{before['seconds']:.2f} s, {before['megabytes']:,.0f} MB"


def _small_records(inputs, records):
    """Parquet files in two folders. A record has up to 32 tokens, and one in ten repeats another's `id`."""

    def make(folder):
        for number in range(records // FILE_ROWS):
            chance = np.random.default_rng(number)
            names = np.arange(number * FILE_ROWS, (number + 1) * FILE_ROWS)
            names[::10] = chance.integers(0, records // 10, FILE_ROWS // 10) * 10 + 1
            offsets = np.cumsum([0, *chance.integers(1, 33, FILE_ROWS)]).astype(np.int32)
            tokens = pa.ListArray.from_arrays(offsets, chance.integers(0, 50_000, offsets[-1], np.uint16))
            (path := folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            table = pa.table({"id": pa.array(names).cast(pa.string()), "input_ids": tokens})
            pq.write_table(table, path / f"{number:03d}.parquet", row_group_size=100_000, use_dictionary=False)

    return inputs.once(f"small-records-{records}", make)


def many_records(inputs, runs):
    def side(millions):
        folder = _small_records(inputs, millions * 10**6)
        return ours(
            inputs.work / f"ours-{millions}",
            inputs=[{"path": str(folder / name), "name": name, "weight": w} for name, w in [("a", 3), ("b", 2)]],
            dedup={"field": "id"},
            mix={"by": "tokens", "exhausted": "repeat"},
            shuffle=True,
            pack={"length": 2048},
            chunk={"tokens": "50M"},
            output={"format": "megatron", "dtype": "uint16"},
            run={"memory": "1GB"},
        )

    sides = {"few": side(5), "many": side(50)}
    few, many = alternate(sides, runs).values()
    yield "5 million small records: dedup, mix, shuffle and pack with `memory: 1GB`", str(few)
    yield "50 million small records, the same", f"{many}: {many.seconds / few.seconds:.1f} times as long"
    for each in sides.values():
        each.clear()


JOBS = [plan_memory, plan_speed, many_records]
