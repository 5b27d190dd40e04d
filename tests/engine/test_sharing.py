"""A slow step on one large or small file is shared among the workers, and nothing but the time tells."""

import gzip
import json
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import shardwright as sw
from shardwright.core.storage import locate
from shardwright.engine.gc import collect
from shardwright.engine.pieces import keeping, sharing, staging
from shardwright.steps import per_record
from support import killing
from support.building import TOKENIZER, build_json, quick_build, quick_recipe, tree, write_jsonl, write_recipe
from support.crawls import response
from support.inputs import save, shrink

CODE = """
import os
import sys
import time


def slow(record):
    with open(os.environ["CALLS"], "a") as log:
        log.write(f"{record['n']} {os.getpid()}\\n")
    time.sleep(float(os.environ["SECONDS"]))
    return record


def lazy(record):
    sys.path.insert(0, os.path.join(os.path.dirname(os.environ["CALLS"]), "lib"))
    import late_factor

    del sys.path[0]
    if record["n"] == int(os.environ["FAIL_AT"]):
        raise ValueError("not today")
    return record | {"factor": late_factor.FACTOR}


def noisy(record, rng, index):
    if record["n"] % 37 == 5:
        return None
    return record | {"noise": int(rng.integers(100)), "index": index, "half": record["n"] / 2 if index % 7 else 1}


def several(record):
    return [record] * (record["n"] % 3)


def most(record):
    return record["n"] % 5 > 0


def by_batch(batch, rng):
    return batch | {"first": [batch["n"][0]] * len(batch["n"]), "draw": rng.integers(9, size=len(batch["n"])).tolist()}


def shorter(table):
    return table[: len(table) // 2 + 1]


def above_mean(batch):
    return [n * len(batch["n"]) >= sum(batch["n"]) for n in batch["n"]]
"""
STEPS = [
    {"map": {"function": "steps:noisy"}},
    {"flat_map": {"function": "steps:several"}},
    {"filter": {"function": "steps:most", "checkpoint": False}},
    {"map": {"function": "steps:by_batch", "batch": "dict", "batch_size": 7, "aligned": True}},
    {"map": {"function": "steps:shorter", "batch": "arrow", "batch_size": 16}},
    {"filter": {"function": "steps:above_mean", "batch": "dict", "batch_size": 5}},
    {"tokenize": {"tokenizer": str(TOKENIZER), "keep": True}},
    {"select": {"fields": ["n", "text"]}},
]
SLOW = {"map": {"function": "steps:slow"}}


def lines(count):
    return "".join(json.dumps({"n": n, "text": f"sentence {n}"}) + "\n" for n in range(count)).encode()


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Calling this gives the record and the process of each call of `slow` since it was last called."""
    (tmp_path / "steps.py").write_text(CODE)
    monkeypatch.setenv("CALLS", str(log := tmp_path / "calls"))
    monkeypatch.setenv("SECONDS", "0")

    def since():
        found = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
        log.write_text("")
        return found

    return since


@pytest.fixture
def always(monkeypatch):
    """Every step counts as slow. Gives the depths at which steps were shared."""
    depths = []
    monkeypatch.setattr(keeping.Judge, "is_cheap", lambda self, seconds: False)
    monkeypatch.setattr(sharing, "SHARES", 12)
    monkeypatch.setattr(
        sharing.SharedStepRun, "_is_worth_sharing", lambda run: run._shares > 1 and not depths.append(run._scope.depth)
    )
    return depths


def shared_build(folder, **keys):
    with ThreadPoolExecutor(1) as threads:
        return sw.build(quick_recipe(folder, threads, run={"workers": 3}, **keys))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(14))
def test_a_shared_chain_gives_the_same_batches_keys_and_bytes(tmp_path, calls, always, monkeypatch, seed):
    chance = random.Random(seed)
    shrink(monkeypatch, run=1500, part=1 << 20)
    monkeypatch.setattr(per_record, "RESULT_BYTES", 900)
    records = [{"n": n, "text": "river " * chance.randint(1, 9)} for n in range(200)]
    if seed % 4 == 0:
        (tmp_path / "raw").mkdir()
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "raw/a.parquet", row_group_size=70)
    else:
        texts = [
            json.dumps(each | ({"extra": {f"k{each['n'] % 2}": 1}} if each["n"] > 120 else {})) for each in records
        ]
        texts[chance.randrange(9, 200)] = "{bad"
        save(tmp_path / "raw/a.jsonl.gz", gzip.compress("\n".join(texts).encode()))
    steps = [STEPS[seed % 7], *chance.sample(STEPS, 2)]
    keys = {"inputs": {"path": "raw", **({"limit": 150} if seed % 5 == 0 else {})}, "steps": steps}
    keys |= {"on_bad_record": "skip", "shuffle": True}
    edges, add = [], staging._Stager.add
    monkeypatch.setattr(staging._Stager, "add", lambda self, batch: edges.append(len(batch)) or add(self, batch))

    alone = quick_build(tmp_path, **keys, output={"path": "alone", "format": "jsonl"})
    assert not always
    expected = edges[:]
    shared = shared_build(tmp_path, **keys, output={"path": "shared", "format": "jsonl"})
    assert always or seed % 7 == 6  # a tokenizer is shared by whole blocks, and there may be too few
    assert edges[-len(expected) :] == expected
    assert tree(shared) == tree(alone)
    one, other = (tmp_path / name / ".work" for name in ("alone", "shared"))
    assert tree(other / "pieces") == tree(one / "pieces")
    assert tree(other / "checkpoints").keys() == tree(one / "checkpoints").keys()
    assert not list(other.glob("shares/*"))


@pytest.mark.slow
@pytest.mark.parametrize("picking", [{}, {"sample": 40}], ids=["whole", "sample"])
@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.warc.gz"])
def test_the_cleaning_of_one_compressed_file_is_shared(tmp_path, always, monkeypatch, name, picking):
    shrink(monkeypatch, run=1500, part=1 << 20)
    pages = [f"<p>Write to ann@river.org about page {n // 2}.</p>" if n % 7 else "<p></p>" for n in range(60)]
    if name.endswith(".zst"):
        content = zstandard.compress("".join(json.dumps({"html": page}) + "\n" for page in pages).encode())
    else:
        content = b"".join(gzip.compress(response(page)) for page in [*pages[:30], b"\xff", *pages[30:]])
    save(tmp_path / "raw" / name, content)
    keys = {"inputs": {"path": "raw"} | picking, "on_bad_record": "skip", "dedup": {"field": "text", "near": True}}
    keys["steps"] = ["extract_text", {"quality": {"rules": "c4", "c4": {"min_sentences": 1}}}, "mask_pii"]

    alone = quick_build(tmp_path, **keys, output={"path": "alone", "format": "jsonl", "origins": True})
    shared = shared_build(tmp_path, **keys, output={"path": "shared", "format": "jsonl", "origins": True})
    # A sample is already divided into many pieces.
    assert len(list(tmp_path.glob("shared/.work/pieces/*"))) > 3 if picking else 1 in always
    assert tree(shared) == tree(alone)


def test_a_cheap_step_is_not_shared_and_runs_once(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(keeping.Judge, "is_cheap", lambda self, seconds: True)
    save(tmp_path / "raw/a.jsonl", lines(300))
    shared_build(tmp_path, steps=[SLOW])
    assert [n for n, _ in calls()] == list(range(300))
    assert not (tmp_path / "out/.work/shares").exists()


def test_shares_outlive_a_failure_and_gc_but_not_damage_or_an_edit(tmp_path, calls, always, monkeypatch):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"n": n} for n in range(120)])
    save(tmp_path / "lib/late_factor.py", "FACTOR = 1")
    monkeypatch.setenv("FAIL_AT", "95")
    steps = [{"map": SLOW["map"] | {"checkpoint": False}}, {"map": {"function": "steps:lazy"}}]
    with pytest.raises(sw.DataError, match=r"row 96.*not today"):
        shared_build(tmp_path, steps=steps)
    assert sorted(n for n, _ in calls()) == list(range(120))

    shares = tmp_path / "out/.work/shares"
    collect(locate(tmp_path / "out"), 1, False)
    first = max(shares.iterdir(), key=lambda folder: len(list(folder.iterdir())))
    damaged = next(first.iterdir())
    damaged.write_bytes(b"x" + damaged.read_bytes()[1:])
    save(tmp_path / "lib/late_factor.py", "FACTOR = 22")
    monkeypatch.setenv("FAIL_AT", "-1")
    assert list(sw.open(quick_build(tmp_path, steps=steps))) == [{"n": n, "factor": 22} for n in range(120)]
    assert len(calls()) == 10
    assert len(list(shares.iterdir())) == 1  # those of the step as it was
    collect(locate(tmp_path / "out"), 1, False)
    assert not list(shares.iterdir())


def test_shares_that_lack_a_hash_are_not_used_by_a_recipe_that_needs_it(tmp_path, always, monkeypatch):
    shrink(monkeypatch, run=1500, part=1 << 20)
    save(tmp_path / "raw/a.jsonl", lines(300))
    keys = {"steps": [{"tokenize": {"tokenizer": str(TOKENIZER)}}], "on_bad_record": "skip"}
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(staging._Stager, "measure", lambda *_: 1 / 0)
        shared_build(tmp_path, **keys)
    assert list(tmp_path.glob("out/.work/shares/*/*"))
    result = shared_build(tmp_path, **keys, dedup={"field": "text"})
    assert (result.rows, result.rejected) == (300, 0)


@pytest.mark.slow
def test_two_workers_share_one_compressed_file_and_a_kill_loses_little(tmp_path, calls, monkeypatch):
    save(tmp_path / "raw/a.jsonl.gz", gzip.compress(lines(256)))
    recipe = write_recipe(tmp_path, steps=[SLOW], shuffle=True)
    monkeypatch.setenv("SECONDS", "0.025")
    command = [sys.executable, killing.__file__, "/shares/", "50", "after", "build", recipe, "--workers", "2"]
    assert subprocess.run(command, capture_output=True).returncode == -9
    before = calls()
    by_process = Counter(process for _, process in before)
    assert len(by_process) == 2 and min(by_process.values()) > 20

    monkeypatch.setenv("SECONDS", "0")
    result = build_json(recipe, "--workers", 1)
    assert 256 <= len(before) + len(calls()) <= 258  # the other worker may have been in a share of two records
    assert result["digest"] == quick_build(tmp_path, steps=[SLOW], shuffle=True, output={"path": "alone"}).digest
