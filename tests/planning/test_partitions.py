"""The plan is the same in any partitions, and a killed one keeps those that were finished."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.core import digests
from shardwright.core.frozen import frozen
from shardwright.core.records import schemas
from shardwright.core.records.offsets import offsets_of
from shardwright.core.records.token_fields import TokenFields
from shardwright.core.storage import locate
from shardwright.engine.build import open_build
from shardwright.engine.cache import checksummed
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.gathering import block_and_row
from shardwright.engine.cache.ledger import Ledger, StepCounts
from shardwright.engine.chain import KEY_USERS, KeyedPart
from shardwright.engine.gc import collect
from shardwright.engine.inputs import drawing, raw_inputs
from shardwright.engine.inputs.snapshot import Piece, ScannedFile, Snapshot
from shardwright.engine.partitions import ROW_BYTES, sorting
from shardwright.engine.pieces import pieces, staging
from shardwright.engine.plan import packing, replan
from shardwright.engine.stage import Build
from support import reference, whole_plan
from support.building import folder_in_memory, jsonl_chunks, quick_build, quick_recipe, tree, write_jsonl, write_recipe

SCHEMA = schemas.to_text(pa.schema([("input_ids", pa.list_(pa.uint16()))]))
SMALL_WINDOW = 7
KEYS = {
    "all different": lambda chance, n: chance.integers(0, 2**64, (n, 2), np.uint64),
    "one for all": lambda chance, n: np.full((n, 2), 2**63, np.uint64),
    "a few, one of them common": lambda chance, n: chance.integers(0, 2**64, (40, 2), np.uint64)[
        chance.zipf(1.3, n) % 40
    ],
    "alike but for the last bits": lambda chance, n: chance.integers(2**64 - 9, 2**64, (n, 2), np.uint64),
}


@frozen
class InPartitionsOf(Build):
    rows: int = 1

    @property
    def window_bytes(self):
        return self.rows * ROW_BYTES


def made_up(cache, chance, keys, ids):
    """The ledgers of three inputs, in pieces and blocks of any size. Also all their columns, joined."""
    sizes = [[int(chance.choice([0, 1, 9, 25])) for _ in range(chance.integers(0, 4))] + [5] for _ in range(3)]
    total = sum(map(sum, sizes))
    tokens = chance.choice([0, 1, 3, 8, 40], total, p=[0.2, 0.2, 0.3, 0.2, 0.1])
    whole = {"id": KEYS[ids](chance, total)[:, 0], "key": KEYS[keys](chance, total), "tokens": tokens}
    whole |= {"size": tokens * 2 + 4, "input": np.repeat(range(3), list(map(sum, sizes)))}
    made, start = [], 0
    for input, rows in ((input, rows) for input, own in enumerate(sizes) for rows in own):
        key, own = digests.of_json(len(made)), {name: column[start : start + rows] for name, column in whole.items()}
        blocks = [StoredBlock(key, 0, 0, n, digests.of_json(key, n)) for n in (rows // 3, rows - rows // 3) if n]
        columns = own | {"key:text": own["key"], "file": np.zeros(rows, np.uint8), "row": np.arange(rows)}
        counts = [StepCounts(rows, rows).totals(str)] * (1 + len(KEY_USERS))
        staged, stored = ({SCHEMA: 0}, columns) if rows else ({}, {})
        Ledger(counts, blocks, [], [], staged, TokenFields(), stored).save(cache, key)
        made.append(Piece(key, (KeyedPart(key, input, 0, 0, 0, rows, 0, ""),)))
        start += rows
    return Snapshot("", 0, [ScannedFile(0, "", None, mock.Mock(digest=""))], made, {}), whole


def chunks_of(plan, cache):
    """In the form that `whole_plan` gives."""
    starts = offsets_of([block.rows for block in plan.blocks])
    for chunk in plan.chunks:
        rows = []
        for window in (plan.windows[number] for number in chunk.windows):
            own = window.load(cache).between(*window.rows_of(chunk))
            block, row = block_and_row(own.address)
            spans = [[None] * len(row)] * 2 if own.edges is None else [own.start.tolist(), own.length.tolist()]
            segments = list(zip((starts[block] + row).tolist(), *spans, strict=True))
            rows += [segments[a:b] for a, b in pairwise(range(len(own) + 1) if own.edges is None else own.edges)]
        yield chunk.split, rows, chunk.size, chunk.rows, chunk.skip, chunk.tokens


def one_of(*values):
    return st.sampled_from(values)


recipes = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 3),
        "dedup": one_of(None, {"field": "text"}),
        "splits": one_of(
            {"train": "rest"},
            {"val": {"fraction": 0.3}, "test": {"rows": 4}, "train": "rest"},
            {"train": "rest", "val": {"fraction": 0.4, "by": "text"}},
            {"val": {"inputs": ["b"]}, "test": {"rows": 9}, "train": "rest"},
        ),
        "mix": st.none()
        | st.fixed_dictionaries(
            {"by": one_of("rows", "tokens"), "exhausted": one_of("stop", "repeat"), "total": one_of(None, 31, 300)}
        ),
        "shuffle": st.booleans(),
        "pack": st.none()
        | st.fixed_dictionaries(
            {
                "length": one_of(4, 16),
                "strategy": one_of("concat", "best_fit"),
                "overlong": one_of("split", "drop", "truncate"),
                "pad_id": one_of(None, 0),
            }
        ),
        "chunk": one_of({"rows": 2}, {"rows": 30}, {"count": 3}, {"tokens": 17}, {"tokens": 200}, {"bytes": 150}),
        "output": one_of({"format": "parquet"}, {"format": "megatron"}, {"format": "npy"}),
    }
)


@pytest.mark.slow
@settings(max_examples=60)
@given(recipes, one_of(*KEYS), one_of(*KEYS), one_of(3, 10, 30), one_of(2, 3, 512), st.integers(0, 2**32))
def test_any_partitions_give_the_plan_of_one_process(keys, key_kind, id_kind, rows, fan_out, seed):
    format = keys["output"]["format"]
    if format == "npy" and keys["pack"]:
        keys["pack"]["pad_id"] = 0
    if keys["mix"] and keys["mix"]["exhausted"] == "repeat":  # which does not go with counted splits
        keys["splits"] = {name: split for name, split in keys["splits"].items() if name != "test"}
    weights = {"a": 3, "b": 1, "c": 1} if keys["mix"] else {}
    if keys["mix"] and "inputs" in keys["splits"].get("val", {}):
        keys["mix"]["splits"] = [name for name in keys["splits"] if name != "val"]
        del weights["b"]
    inputs = [{"path": "raw", "name": name, "weight": weights.get(name)} for name in "abc"]
    with (
        folder_in_memory() as folder,
        ThreadPoolExecutor(1) as threads,
        mock.patch.object(sorting, "FAN_OUT", fan_out),
        mock.patch.object(packing, "WINDOW", SMALL_WINDOW),
        open_build(recipe := quick_recipe(folder, threads, inputs=inputs, **keys)) as build,
    ):
        snapshot, whole = made_up(build.cache, np.random.default_rng(seed), key_kind, id_kind)
        token_bytes = (2, 0) if format != "parquet" else (6, 4) if recipe.pack else None
        nothing = whole["key"][:0]
        expected, figures = whole_plan.plan(recipe, whole, nothing, token_bytes, format == "npy", SMALL_WINDOW)
        mixed = {"abc"[each[0]] for report in figures["mix"].values() for each in report}
        plans = []
        for size in (rows, 10**6):
            sized = InPartitionsOf(**vars(build), rows=size)
            if not expected or mixed != set(weights):
                with pytest.raises(sw.DataError, match=r"nothing to write|no record left to mix"):
                    replan(sized, snapshot, afresh=True)
                return
            with mock.patch("shardwright.engine.plan.scattered"):  # these ledgers have no records behind them
                plans.append(plan := replan(sized, snapshot, afresh=True))
            assert list(chunks_of(plan, build.cache)) == expected
        counts = {each["step"]: each["figures"] for each in plans[0].counts}
        assert counts.get("pack", {}) == figures["pack"]
        assert figures["mix"] == {
            name: [(each["input"], each[recipe.mix.by], each["passes"], each["repeated_rows"]) for each in report]
            for name, report in counts.get("mix", {}).items()
        }
        # So that another memory budget rewrites no chunk.
        assert [chunk.key for chunk in plans[0].chunks] == [chunk.key for chunk in plans[1].chunks]
        assert (plans[0].counts, plans[0].warnings) == (plans[1].counts, plans[1].warnings)


def write_inputs(folder, files=6, rows=500):
    for number in range(files):
        records = [{"n": (n := number * rows + row) % 2100, "input_ids": [n % 999] * (n % 7)} for row in range(rows)]
        write_jsonl(Path(folder) / "raw" / "ab"[number % 2] / f"{number}.jsonl", records)


EVERYTHING = {
    "inputs": [{"path": "raw/a", "name": "a", "weight": 3}, {"path": "raw/b", "name": "b", "weight": 1}],
    "dedup": {"field": "n"},
    "mix": {"by": "tokens", "exhausted": "repeat"},
    "shuffle": True,
    "pack": {"length": 16},
    "chunk": {"rows": 200},
}
TINY = {"memory": 1000}
"""The least budget: partitions of 512 rows."""


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["local", "dask"])
def test_workers_plan_the_same_dataset_as_the_driver_alone(tmp_path, executor):
    write_inputs(tmp_path)
    alone = quick_build(tmp_path, **EVERYTHING)
    run = TINY | {"executor": executor, "workers": 2}
    shared = sw.build(write_recipe(tmp_path, **EVERYTHING, output={"path": "shared"}, run=run))
    assert tree(shared.path) == tree(alone.path)
    assert not any((tmp_path / "shared" / ".work" / "scattered").iterdir())


def test_a_small_plan_is_one_file_and_no_task(tmp_path):
    write_inputs(tmp_path)
    with mock.patch.object(Build, "run", autospec=True, side_effect=Build.run) as run:
        quick_build(tmp_path, **EVERYTHING)
    assert not {"ledgers", "dedup", "splits", "mix", "shuffle", "pack", "plan"} & {
        c.args[1] for c in run.call_args_list
    }
    assert [each.is_file() for each in (tmp_path / "out" / ".work" / "plans").iterdir()] == [True]
    assert not (tmp_path / "out" / ".work" / "scattered").exists()


KILLED_IN_THE_SHUFFLE = """
import os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import shardwright as sw
from shardwright.engine.plan import choosing

calls, with_draws = [], choosing._with_draws
def dying(seed, rows):
    calls.append(1)
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return with_draws(seed, rows)
dying.__module__, dying.__qualname__ = choosing.__name__, "_with_draws"
choosing._with_draws = dying
sw.build(sw.Recipe.from_file(sys.argv[1], {"run.executor": ThreadPoolExecutor(1), "run.workers": 1}))
"""


@pytest.mark.slow
def test_a_killed_plan_keeps_its_finished_partitions(tmp_path):
    write_inputs(tmp_path)
    recipe = write_recipe(tmp_path, **EVERYTHING, run=TINY)
    assert subprocess.run([sys.executable, "-c", KILLED_IN_THE_SHUFFLE, recipe]).returncode == -signal.SIGKILL
    (folder,) = (tmp_path / "out" / ".work" / "scattered").iterdir()
    finished = {each.name for each in folder.glob("*-*") if not each.suffix and not each.name.startswith(".")}
    last_pass = max(int(name.split("-")[0]) for name in finished)
    assert f"{last_pass}-0" in finished

    with mock.patch.object(checksummed, "write_object", side_effect=checksummed.write_object) as write:
        resumed = quick_build(tmp_path, **EVERYTHING, run=TINY)
    redone = {call.args[0].name for call in write.call_args_list if call.args[0].parent.url == str(folder)}
    assert not redone & finished
    assert any(name.startswith(f"{last_pass}-") for name in redone)
    assert tree(resumed.path) == tree(quick_build(tmp_path, **EVERYTHING, output={"path": "clean"}).path)


@pytest.mark.slow
def test_a_large_plan_that_is_damaged_is_made_again(tmp_path):
    write_inputs(tmp_path)
    keys = EVERYTHING | {"shuffle": False, "run": TINY}
    first = quick_build(tmp_path, **keys)
    before, work = tree(first.path), tmp_path / "out" / ".work"
    for path in work.glob("plans/*.blocks/*/*/*"):
        path.write_bytes(bytes(path.stat().st_size))
    for path in [*work.glob("receipts/*"), *work.glob("results/*")]:
        path.unlink()
    again = quick_build(tmp_path, **keys)
    assert (again.chunks_built, tree(again.path)) == (first.chunks_built, before)


def test_appends_are_deduplicated_in_partitions(tmp_path):
    keys = {"dedup": {"field": "n"}, "output": {"format": "jsonl", "mode": "append"}, "run": TINY}
    for number in range(3):
        records = [{"n": n % 1500} for n in range(number * 700, number * 700 + 1100)]
        for half in range(2):
            write_jsonl(tmp_path / "raw" / f"{number}-{half}.jsonl", records[half * 550 :][:550])
        result = quick_build(tmp_path, **keys)
    assert [record["n"] for chunk in jsonl_chunks(result.path)["train"] for record in chunk] == list(range(1500))


@pytest.mark.parametrize("sample", [1700, "all"])
def test_a_sample_is_ordered_in_partitions(tmp_path, sample, monkeypatch):
    monkeypatch.setattr(drawing, "AT_ONCE", 700)
    monkeypatch.setattr(sorting, "FAN_OUT", 3)
    drawn = []
    for number in range(5):
        write_jsonl(tmp_path / "raw" / f"{number}.jsonl", [{"n": number * 600 + row} for row in range(600)])
        drawn += [reference.draw(reference.record_id(f"{number}.jsonl", row), "sample") for row in range(600)]
    result = quick_build(tmp_path, inputs={"path": "raw", "sample": sample}, output={"format": "jsonl"}, run=TINY)
    expected = sorted(range(3000), key=drawn.__getitem__)[: None if sample == "all" else sample]
    assert [record["n"] for record in jsonl_chunks(result.path)["train"][0]] == expected
    assert not any((tmp_path / "out" / ".work" / "scattered").iterdir())


SAMPLED = {"inputs": {"path": "raw", "sample": "all"}, "run": TINY}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["_sort", "_route"])
def test_a_run_that_is_overtaken_in_a_sort_takes_the_results_of_the_other(tmp_path, task, capfd):
    """Dagster's partitions of `pieces` run side by side, and each needs the whole sample's order."""
    write_inputs(tmp_path)
    function, overtaken = getattr(sorting, task), []

    def run_pieces():
        with ThreadPoolExecutor(1) as threads, open_build(quick_recipe(tmp_path, threads, **SAMPLED)) as build:
            return pieces(build, raw_inputs(build))

    def slow(*arguments):
        if not overtaken:
            overtaken.append(True)
            run_pieces()
        return function(*arguments)

    slow.__module__, slow.__qualname__ = sorting.__name__, task
    with mock.patch.object(sorting, task, slow):
        assert run_pieces().built and overtaken
    assert "warning" not in capfd.readouterr().err
    assert quick_build(tmp_path, **SAMPLED).digest == quick_build(tmp_path, **SAMPLED, output={"path": "clean"}).digest


@pytest.mark.slow
def test_a_sample_whose_order_is_damaged_is_ordered_again(tmp_path):
    write_inputs(tmp_path)
    with mock.patch.object(staging._Stager, "measure", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        quick_build(tmp_path, **SAMPLED)
    found = list(tmp_path.glob("out/.work/scattered/**/*.blocks"))
    assert found
    for path in found:
        path.write_bytes(b"")
    assert quick_build(tmp_path, **SAMPLED).digest == quick_build(tmp_path, **SAMPLED, output={"path": "clean"}).digest


def test_gc_keeps_only_the_rows_of_the_plan_in_use(tmp_path, capfd):
    write_inputs(tmp_path)
    work = tmp_path / "out" / ".work"

    def build_again(memory):
        for path in [*work.glob("receipts/*"), *work.glob("results/*")]:
            path.unlink()
        quick_build(tmp_path, run={"memory": memory})

    build_again(1000)
    build_again(200_000)
    assert len(list(work.glob("plans/*.blocks/*"))) == 2
    collect(locate(tmp_path / "out"), 1, False)
    assert len(list(work.glob("plans/*.blocks/*"))) == 1
    build_again(200_000)
    assert "warning" not in capfd.readouterr().err
