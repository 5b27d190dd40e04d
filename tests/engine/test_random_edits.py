"""Random edits to the inputs, steps, functions and recipe, with kills in between, give a clean build's bytes."""

import random
import shutil
import subprocess
import sys

import pytest

import shardwright as sw
from shardwright.core.storage import locate
from shardwright.engine.gc import collect
from support import killing
from support.building import TOKENIZER, quick_build, tree, write_jsonl, write_recipe

CODE = """
import time
from helpers import weight

LIMIT = {limit}


def score(record, rng, file):
    time.sleep(0.001)
    return record | {{"score": weight(record["text"]) + int(rng.integers(3)), "from": file}}


def good(record, shift=0):
    time.sleep(0.001)
    return (record["n"] + shift) % 5 < LIMIT


def twice(record):
    yield record
    if record["n"] % {every} == 0:
        yield record | {{"text": record["text"] + "!"}}


def sized(batch):
    time.sleep(0.004)
    return batch | {{"size": [len(batch["n"])] * len(batch["n"])}}


def odd(batch):
    time.sleep(0.004)
    return [n % 7 != 3 for n in batch["n"]]


def mutating(record):
    record["meta"]["seen"] += 1
    return record
"""


class Project:
    def __init__(self, folder, chance, checkpoint):
        self.folder, self.chance, self.checkpoint = folder, chance, checkpoint
        self.steps = [self.new_step() for _ in range(3)]
        self.last = []
        self.keys = {"on_bad_record": "skip", "chunk": {"rows": 7}}
        self.given = {"path": "raw"}
        shutil.copy(TOKENIZER, folder)
        for edit in (self.edit_functions, self.edit_helper, *[self.write_file] * 4):
            edit()

    def new_step(self):
        chance = self.chance
        batch = {"batch": "dict", "batch_size": chance.choice([2, 5, 16]), "aligned": chance.random() < 0.6}
        return chance.choice(
            [
                {"map": {"function": "mine:score"}},
                {"map": {"function": "mine:mutating"}},
                {"filter": {"function": "mine:good", "kwargs": {"shift": chance.randrange(3)}}},
                {"flat_map": {"function": "mine:twice"}},
                {"map": {"function": "mine:sized", **batch}},
                {"filter": {"function": "mine:odd", **batch}},
                {"cast": {"fields": {"n": chance.choice(["int16", "int32"])}}},
            ]
        )

    def write_file(self):
        chance = self.chance
        texts = (f"the river {chance.randrange(30)}" for _ in range(chance.randint(5, 14)))
        records = [{"n": n, "text": text, "meta": {"seen": 0}} for n, text in enumerate(texts)]
        path = write_jsonl(self.folder / "raw" / f"{chance.randrange(8)}.jsonl", records)
        if chance.random() < 0.3:
            path.write_text(path.read_text() + "{broken\n")

    def remove_file(self):
        if len(files := sorted((self.folder / "raw").iterdir())) > 2:
            self.chance.choice(files).unlink()

    def edit_functions(self):
        code = CODE.format(limit=self.chance.choice([4, 5]), every=self.chance.randint(2, 3))
        (self.folder / "mine.py").write_text(code)

    def edit_helper(self):
        (self.folder / "helpers.py").write_text(f"def weight(text): return len(text) * {self.chance.randint(1, 3)}")

    def edit_steps(self):
        place = self.chance.randrange(len(self.steps) + 1)
        self.steps[place : place + self.chance.randint(0, 1)] = [self.new_step()] * (len(self.steps) < 5)

    def toggle_tokenizer(self):
        self.last = [] if self.last else [{"tokenize": {"tokenizer": "tokenizer.json"}}]

    def edit_recipe(self):
        by = self.chance.choice([None, "text"])
        choices = {
            "seed": [0, 1],
            "shuffle": [False, True],
            "dedup": [None, {"field": "text"}],
            "splits": [None, {"val": {"fraction": 0.3, "by": by}, "train": "rest"}],
        }
        key = self.chance.choice(list(choices))
        self.keys[key] = self.chance.choice(choices[key])

    def edit_input(self):
        self.given = {"path": "raw"} | self.chance.choice([{}, {}, {"limit": 15}, {"sample": 20}])

    def collect(self):
        collect(locate(self.folder / "out"), keep=1, dry_run=False)

    def edit(self):
        edits = [self.write_file, self.remove_file, self.edit_functions, self.edit_helper, self.edit_input]
        edits += [self.edit_steps] * 3 + [self.edit_recipe] * 2 + [self.toggle_tokenizer, self.collect]
        self.chance.choice(edits)()

    def recipe(self, checkpoint, **more):
        steps = [
            {kind: own | {"checkpoint": checkpoint}} for step in self.steps + self.last for kind, own in step.items()
        ]
        return self.keys | {"inputs": self.given, "steps": steps} | more

    def kill_a_build(self):
        """Returns whether it had the work left to do that it was to be killed at."""
        pattern = self.chance.choice([r"/checkpoints/|\.blocks$", r"\.blocks$", r"\.ledger$", "/receipts/|/plans/"])
        moment = [pattern, "1", self.chance.choice(["before", "after"])]
        recipe = write_recipe(self.folder, **self.recipe(self.checkpoint))
        done = subprocess.run(
            [sys.executable, killing.__file__, *moment, "build", recipe, "--workers", "2"],
            capture_output=True,
            timeout=120,
        )
        assert done.returncode in (0, -9), done.stderr
        return done.returncode == -9

    def check(self):
        clean = quick_build(self.folder, **self.recipe(False, output={"path": "clean"}))
        result = quick_build(self.folder, **self.recipe(self.checkpoint))
        assert tree(result.path) == tree(clean.path)
        assert len(sw.open(result.path)) > 0
        locate(self.folder / "clean").remove()


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [True, False, None])
@pytest.mark.parametrize("seed", range(2))
def test_any_edits_and_kills_give_a_clean_builds_bytes(tmp_path, seed, checkpoint):
    project = Project(tmp_path, random.Random(f"{seed} {checkpoint}"), checkpoint)
    assert project.kill_a_build()
    for _ in range(14):
        project.check()
        project.edit()
        if project.chance.random() < 0.2:
            project.kill_a_build()
            project.edit()
    project.check()
    assert any(tmp_path.glob("out/.work/checkpoints/[!.]*")) == (checkpoint is not False)
