import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support.building import tree

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "process_hf_dataset.py"
TEXTS = [f"{n} squared is {n * n}." for n in range(2000)]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def packed(folder):
    from datasets import load_from_disk

    return list(load_from_disk(folder)["input_ids"])


def documents(folder):
    tokens = [token for row in packed(folder) for token in row]
    return "".join(map(chr, tokens)).split(chr(256))[:-1]


def test_the_script_packs_every_document_into_one_dataset(example, tmp_path):
    example["made_up"]().save_to_disk(tmp_path / "processed")
    command = [sys.executable, EXAMPLE, "--length", "100", "--workers", "2", "--overwrite"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert documents(tmp_path / "processed") == TEXTS
    lengths = [len(row) for row in packed(tmp_path / "processed")]
    assert max(lengths) == 100
    assert len(lengths) != len(TEXTS)
    assert sum(length < 100 for length in lengths) <= len(TEXTS) // 500


def test_a_shuffle_comes_before_the_function_and_ignores_the_worker_count(example, tmp_path):
    example["made_up"]().save_to_disk(tmp_path / "saved")
    for workers in (1, 3):
        example["process"](str(tmp_path / "saved"), tmp_path / str(workers), shuffle=True, workers=workers)
    assert tree(tmp_path / "1") == tree(tmp_path / "3")
    assert documents(tmp_path / "1") != TEXTS
    assert sorted(documents(tmp_path / "1")) == sorted(TEXTS)


def test_a_debug_sample_follows_the_seed(example, tmp_path):
    samples = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        example["process"](example["made_up"](), tmp_path / name, debug_size=50, seed=seed, workers=1)
        samples.append(documents(tmp_path / name))
    assert samples[0] == samples[1] != samples[2]
    assert len(set(samples[0]) & set(TEXTS)) == len(samples[0]) == 50


# Rebuilds from one state again and again, each time killed one change to the disk later.
KILLER = """
import itertools, json, os, runpy, shutil, signal, sys
from concurrent.futures import ThreadPoolExecutor
import datasets, shardwright.engine.build as building, shardwright as sw

example = runpy.run_path(sys.argv[1])
data = example["made_up"]().select(range(600))
sw.build = lambda recipe: building.build(
    recipe.model_copy(update={"run": recipe.run.model_copy(update={"executor": ThreadPoolExecutor(1)})})
)

def build(length, die_at=None):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes = itertools.count()
    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.link", "ctypes.dlsym") and next(changes) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)
    example["process"](data, "now/out", length=length)
    os._exit(0)

def state():
    rows = list(datasets.load_from_disk("now/out", keep_in_memory=True)["input_ids"])
    return len(rows[0]), sum(map(len, rows))

assert build(64) == 0
os.rename("now", "old")
for point in itertools.count():
    shutil.rmtree("now", ignore_errors=True)
    shutil.copytree("old", "now", symlinks=True)
    status = build(32, point)
    print(json.dumps([status, *state()]), flush=True)
    if status != -signal.SIGKILL:
        break
"""


def test_a_rebuild_killed_at_any_point_leaves_a_whole_result(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", KILLER, EXAMPLE], cwd=tmp_path, timeout=500)
    statuses, lengths, totals = zip(*map(json.loads, printed.splitlines()), strict=True)
    assert set(totals) == {sum(len(text) + 1 for text in TEXTS[:600])}
    assert lengths.count(64) > 5
    assert list(lengths) == sorted(lengths, reverse=True)
    assert (statuses[-1], lengths[-1]) == (0, 32)
