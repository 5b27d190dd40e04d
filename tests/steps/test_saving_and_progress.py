"""Batch functions that save their result at a path, or that say how far they are."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import shardwright as sw
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.progress import Progress
from shardwright.engine.build import open_build, run_stages
from shardwright.executors.base import progress_sink
from support.building import manifest_of, quick_build
from support.steps import prepare, run_step

RECORDS = [{"n": n} for n in range(10)]


def saving(function, **options):
    return {"map": {"function": function, "batch": "datasets", "batch_size": 4, "saves": True, **options}}


def above(shard, least):
    return shard.select([place for place, n in enumerate(shard["n"]) if n > least])


def save_above(shard, path, least):
    above(shard, least).save_to_disk(path, num_shards=2 if min(shard["n"]) > least else None)


@pytest.mark.slow
def test_a_function_that_saves_gives_the_shards_of_one_that_returns(tmp_path, monkeypatch):
    import datasets

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    features = datasets.Features(n=datasets.Value("int16"), label=datasets.ClassLabel(names=["even", "odd"]))
    data = datasets.Dataset.from_dict({"n": range(10), "label": [0, 1] * 5}, features)
    steps = [saving(save_above, kwargs={"least": 4}), saving(above, kwargs={"least": 4}, saves=False)]
    saved, returned = (quick_build(tmp_path, inputs=data, steps=[step], output={"format": "hf"}) for step in steps)
    assert manifest_of(saved.path)["chunks"] == manifest_of(returned.path)["chunks"]
    loaded = datasets.load_from_disk(saved.path)
    assert (list(loaded["n"]), loaded.features) == ([5, 6, 7, 8, 9], features)
    assert [name for name in os.listdir(scratch) if name.startswith("shardwright")] == []


@pytest.mark.slow
def test_a_function_that_saves_nothing_or_cannot_take_a_path_is_told_so():
    with pytest.raises(DataError, match=r"saved no `Dataset` at its path: call `save_to_disk\(path\)`"):
        run_step(saving(lambda shard, path: shard), RECORDS)
    with pytest.raises(RecipeError, match="cannot be called with a batch, a path and"):
        prepare(saving(lambda shard: shard))
    with pytest.raises(RecipeError, match="`saves` goes with"):
        prepare({"map": {"function": len, "saves": True}})


class Recorded(Progress):
    def __init__(self, heard):
        super().__init__()
        self.amounts, self._heard = [], heard

    @contextmanager
    def stage(self, name, total, unit):
        def advance(amount):
            if name == "pieces":
                self.amounts.append(amount)
                self._heard.touch()

        yield advance


def waits_to_be_heard(batch, progress, heard):
    with ThreadPoolExecutor(1) as threads:
        threads.submit(progress, 3).result()
    deadline = time.monotonic() + 60
    while not os.path.exists(heard):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return batch


@pytest.mark.slow
def test_the_build_hears_of_progress_while_the_function_runs(tmp_path):
    step = {"function": waits_to_be_heard, "batch": "dict", "kwargs": {"heard": str(tmp_path / "heard")}}
    recipe = sw.Recipe(inputs=RECORDS, steps=[{"map": step}], output={"path": tmp_path / "out"}, run={"workers": 1})
    with open_build(recipe, progress=(progress := Recorded(tmp_path / "heard"))) as build:
        run_stages(build)
    assert progress.amounts == [3, 7]


@pytest.mark.slow
def test_each_record_counts_once_whatever_the_function_says_and_however_often_it_is_tried(tmp_path):
    def eager(batch, progress):
        progress(1000 if 0 in batch["n"] else 1)
        return {"n": [1 / (n - 5) for n in batch["n"]]}

    amounts = []
    with ThreadPoolExecutor(1, initializer=progress_sink.set, initargs=[amounts.append]) as threads:
        steps = [{"map": {"function": eager, "batch": "dict", "batch_size": 4}}]
        result = quick_build(tmp_path, inputs=RECORDS, steps=steps, on_bad_record="skip", run={"executor": threads})
    assert (result.rows, result.rejected) == (9, 1)
    assert amounts == [4, 1, 1, 1, 1, 1, 1, 9]  # the last is the writer's


def test_a_progress_parameter_with_a_default_is_the_functions_own():
    step = {"map": {"function": lambda batch, progress=False: [{"got": progress}], "batch": "dict"}}
    assert run_step(step, RECORDS).records == [{"got": False}]
