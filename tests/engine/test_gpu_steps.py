"""Steps with `gpus`, in real processes. The GPUs are only names in CUDA_VISIBLE_DEVICES."""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

import shardwright as sw
from support.building import TOKENIZER, quick_build, tree, write_jsonl, write_recipe
from support.clusters import is_running

MODEL = """
import json, os, pathlib, random, time

def note(step):
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(json.dumps([step, os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]]) + "\\n")

def meet(step, workers):
    note(step)
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        calls = map(json.loads, pathlib.Path(os.environ["CALLS"]).read_text().splitlines())
        if len({pid for name, pid, _ in calls if name == step}) >= workers:
            return
        time.sleep(0.02)

def passing(record, step, workers=1):
    meet(step, workers)
    return record

def noisy(record):
    note("noisy")
    return record | {"score": random.random()}

def slow(record, step):
    note(step)
    time.sleep(0.04)
    return record

def doubled(batch):
    return batch | {"twice": [2 * n for n in batch["n"]]}

def above(record, n):
    return record["n"] > n

def dying_once(record):
    if record["n"] == 5 and not os.path.exists(mark := os.environ["CALLS"] + ".died"):
        open(mark, "w").close()
        os._exit(1)
    return record

def picky(record, n):
    if record["n"] == n and not os.path.exists(os.environ["CALLS"] + ".mended"):
        raise ValueError("no")
    return record

class Box:
    pass

def boxed(record):
    return record | {"box": Box()}

def unboxed(record):
    return {"n": record["n"]}
"""


def step(function, verb="map", **options):
    return {verb: {"function": f"model:{function}", **options}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    for file in range(8):
        write_jsonl(tmp_path / f"raw/{file}.jsonl", ({"n": file * 3 + n} for n in range(3)))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return tmp_path


def workers_of(folder):
    """For each step, what each of its processes saw."""
    seen = defaultdict(dict)
    for name, pid, devices in map(json.loads, (folder / "calls").read_text().splitlines()):
        seen[name][pid] = devices
    return seen


def checkpoints(folder):
    return sorted(folder.rglob("checkpoints/*"))


@pytest.mark.slow
def test_each_step_gets_all_the_gpus_and_those_around_it_all_the_cores(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    sizes = {"before": (0, 2), "half": (0.5, 4), "one": (1, 2), "two": (2, 1), "after": (0, 2)}
    steps = [step("passing", gpus=gpus, kwargs={"step": name, "workers": n}) for name, (gpus, n) in sizes.items()]
    steps[1]["map"] |= {"setup": "model:note", "setup_kwargs": {"step": "setup"}}
    assert sw.build(write_recipe(folder, steps=steps), workers=2).rows == 24

    seen = workers_of(folder)
    assert sorted(seen["half"].values()) == ["3", "3", "5", "5"]
    assert sorted(seen["one"].values()) == ["3", "5"]
    assert list(seen["two"].values()) == ["3,5"]
    assert list(seen["before"].values()) == ["3, 5"] * 2
    assert seen["after"] == seen["before"]
    assert seen["setup"] == seen["half"]
    assert (folder / "calls").read_text().count("setup") == 4
    assert not any(is_running(pid) for each in seen.values() for pid in each)


@pytest.mark.slow
def test_one_small_file_is_shared_among_the_gpus_and_among_the_cores(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    records = [{"n": n} for n in range(80)]
    sizes = {"before": 0, "model": 1, "after": 0}
    steps = [step("slow", gpus=gpus, kwargs={"step": name}) for name, gpus in sizes.items()]
    recipe = write_recipe(folder, inputs=str(write_jsonl(folder / "one.jsonl", records)), steps=steps)
    assert list(sw.open(sw.build(recipe, workers=2))) == records
    seen = workers_of(folder)
    assert sorted(seen["model"].values()) == ["0", "1"]
    assert len(seen["before"]) == len(seen["after"]) == 2
    assert len((folder / "calls").read_text().splitlines()) == 3 * 80
    assert not list(folder.rglob("shares/*"))


@pytest.mark.slow
def test_gpus_change_no_byte_even_past_a_dead_worker(folder):
    def built(gpus):
        own = [step("dying_once", gpus=gpus)]
        steps = [
            step("above", "filter", kwargs={"n": 1}, name="first"),
            step("above", "filter", kwargs={"n": 3}, gpus=gpus),
            step("doubled", batch="dict", batch_size=4, aligned=True, gpus=gpus),
        ]
        inputs = [{"path": "raw/[0-3].jsonl", "steps": own}, {"path": "raw/[4-7].jsonl", "sample": 7}]
        return tree(quick_build(folder, inputs=inputs, steps=steps, shuffle=True, output={"path": f"out{gpus}"}).path)

    assert built(1) == built(0)
    assert (folder / "calls.died").exists()


@pytest.mark.slow
def test_results_are_kept_so_a_later_change_needs_no_gpu_and_keeps_the_scores(folder, monkeypatch):
    def scores(n, gpus):
        steps = [step("noisy", gpus=gpus), step("above", "filter", kwargs={"n": n}, checkpoint=False)]
        return {record["n"]: record["score"] for record in sw.open(quick_build(folder, steps=steps))}

    first = scores(9, 1)
    assert len(checkpoints(folder)) == 8  # no hand-over is left
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert scores(-1, 0.5).items() > first.items()

    (folder / "calls").unlink()
    write_jsonl(folder / "raw/0.jsonl", [{"n": 100}])
    with pytest.raises(sw.RecipeError, match="step noisy: `gpus: 1` cannot be met"):
        scores(9, 1)
    assert not (folder / "calls").exists()


@pytest.mark.slow
def test_a_damaged_checkpoint_is_made_again_on_a_gpu(folder):
    quick_build(folder, steps=[step("noisy", gpus=1)])
    (folder / "calls").unlink()
    with open(checkpoints(folder)[0], "r+b") as stream:
        stream.write(b"damage")
    assert quick_build(folder, steps=[step("noisy", gpus=1), {"select": {"fields": ["n"]}}]).rows == 24
    assert len((folder / "calls").read_text().splitlines()) == 3
    assert os.getpid() not in workers_of(folder)["noisy"]


@pytest.mark.slow
def test_a_repair_tries_rejected_records_again_and_comes_to_an_end(folder):
    steps = [step("picky", kwargs={"n": 1}, name="before"), step("picky", kwargs={"n": 7}, gpus=1)]
    keys = {"steps": steps, "on_bad_record": "skip"}
    assert quick_build(folder, repair=True, **keys).rejected == 2
    (folder / "calls.mended").touch()
    assert quick_build(folder, repair=True, **keys).rows == 24


@pytest.mark.slow
def test_what_cannot_be_stored_is_a_warning_before_the_step_and_an_error_after_it(folder, capfd):
    assert quick_build(folder, steps=[step("boxed"), step("unboxed", gpus=1)]).rows == 24
    assert "step unboxed gets cannot be stored" in capfd.readouterr().err
    with pytest.raises(sw.DataError, match=r"step boxed has `gpus`, so its results must be kept, but .*Box"):
        quick_build(folder, steps=[step("boxed", gpus=1), step("unboxed")], output={"path": "other"})


@pytest.mark.parametrize(
    ("visible", "listed", "gpus", "message"),
    [
        ("", 4, 0.5, "0 GPUs (CUDA_VISIBLE_DEVICES is '')"),
        ("0,0,-1,1", 4, 2, "1 GPU (CUDA_VISIBLE_DEVICES is '0,0,-1,1')"),
        (None, 2, 3, "2 GPUs (according to `nvidia-smi -L`)"),
        (None, None, 1, "0 GPUs (nvidia-smi does not run"),
    ],
)
def test_too_few_gpus_are_refused_before_an_input_is_read(folder, monkeypatch, visible, listed, gpus, message):
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if listed:
        lines = [f"echo 'GPU {n}: NVIDIA A100 (UUID: GPU-{n})'" for n in range(listed)]
        Path(folder, "nvidia-smi").write_text("\n".join(["#!/bin/sh", *lines]))
        Path(folder, "nvidia-smi").chmod(0o755)
    Path(folder, "cut.parquet").write_bytes(b"PAR1")  # reading it would give another error
    with pytest.raises(sw.RecipeError) as caught:
        quick_build(folder, inputs="cut.parquet", steps=[step("noisy", gpus=gpus)])
    assert f"step noisy: `gpus: {gpus}` cannot be met: this machine has {message}" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"gpus": 1.5}, "whole number"), ({"gpus": -1}, "gpus"), ({"gpus": 1, "checkpoint": False}, "always kept")],
)
def test_options_that_cannot_work_are_refused(folder, options, message):
    with pytest.raises(sw.RecipeError, match=message):
        quick_build(folder, steps=[step("noisy", **options)])


def test_a_step_that_reads_whole_files_cannot_follow(folder):
    few_shot = {"few_shot": {"task": "multiple_choice", "shots": 1, "tokenizer": str(TOKENIZER), "max_length": 64}}
    with pytest.raises(sw.RecipeError, match="step few_shot reads whole files, so it cannot come after step noisy"):
        quick_build(folder, steps=[step("noisy", gpus=1), few_shot])
