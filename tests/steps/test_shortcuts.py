import functools
import inspect
import json
import os
import subprocess
import sys
import time
import weakref

import pyarrow as pa
import pytest

import shardwright as sw
from shardwright import shortcuts
from shardwright.core import gc_pause
from support.building import jsonl_chunks, manifest_of, tree, write_jsonl, write_recipe


def square(index):
    return {"index": index, "square": index * index}


def count_up(stop, start=0):
    yield from ({"n": n} for n in range(start, stop))


class Counter:
    def __call__(self, stop):
        yield from count_up(stop)


def rows(folder):
    return list(sw.open(folder))


def sizes(folder):
    return [chunk["rows"] for chunk in manifest_of(folder)["chunks"]]


@pytest.mark.slow
def test_optimize_takes_litdatas_arguments_in_their_order_and_litdata_reads_the_result(tmp_path):
    import litdata

    theirs, ours = (inspect.signature(each.optimize).parameters for each in (litdata, sw))
    assert list(ours) == [*theirs, "depends_on"]
    for workers in (1, 3):
        sw.optimize(square, list(range(100)), tmp_path / str(workers), chunk_size=16, num_workers=workers)
    assert tree(tmp_path / "1") == tree(tmp_path / "3")
    assert sizes(tmp_path / "1") == [16] * 6 + [4]
    assert list(litdata.StreamingDataset(str(tmp_path / "1"))) == [square(n) for n in range(100)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [count_up, functools.partial(count_up, start=0), lambda stop: count_up(stop), Counter(), Counter().__call__],
    ids=["generator", "partial", "lambda", "object", "method"],
)
def test_a_function_may_yield(tmp_path, fn):
    result = sw.optimize(fn, [2, 0, 3], tmp_path / "out", chunk_size=2, num_workers=1)
    assert [row["n"] for row in rows(result.path)] == [0, 1, 0, 1, 2]
    assert sizes(result.path) == [2, 2, 1]


@pytest.mark.slow
def test_a_returned_list_is_one_record_even_if_a_generator_made_it(tmp_path):
    result = sw.optimize(lambda n: sorted(each for each in (n, 0)), [1, 2], tmp_path / "out", num_workers=1)
    assert rows(result.path) == [[0, 1], [0, 2]]


@pytest.mark.slow
def test_a_function_that_returns_gets_a_piece_for_each_of_a_few_items(tmp_path):
    result = sw.optimize(square, range(10), tmp_path / "out", chunk_size=4, num_workers=1, compression="zstd")
    assert (result.pieces_built, result.chunks_built, rows(result.path)) == (10, 3, [square(n) for n in range(10)])


@pytest.mark.slow
def test_optimize_keeps_no_second_copy_of_a_quick_functions_records(tmp_path):
    sw.optimize(lambda n: {"data": bytes([n]) * 500_000}, range(64), tmp_path / "out", chunk_size=16, num_workers=2)
    sizes_by_inode = {path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()}
    assert 64 * 500_000 < sum(sizes_by_inode.values()) < 1.2 * 64 * 500_000


@pytest.mark.slow
def test_another_chunk_size_does_not_run_a_slow_function_again(tmp_path):
    def slow(index):
        time.sleep(0.02)
        return {"index": index, "called_at": time.time_ns()}

    first = rows(sw.optimize(slow, range(10), tmp_path / "out", chunk_size=4, num_workers=1))
    assert rows(sw.optimize(slow, range(10), tmp_path / "out", chunk_size=3, num_workers=1)) == first
    assert sizes(tmp_path / "out") == [3, 3, 3, 1]


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_build_lets_go_of_data_in_memory_as_it_returns(tmp_path, shuffle):
    table = pa.table({"n": range(100)})
    is_held = weakref.ref(table)
    with gc_pause.paused():
        sw.convert(table, tmp_path / "out", format="jsonl", rows=30, shuffle=shuffle, workers=1)
        del table
        assert is_held() is None


@pytest.mark.slow
def test_batch_size_fast_dev_run_and_verbose_are_honoured(tmp_path, capfd):
    options = {"batch_size": 3, "fast_dev_run": 2, "verbose": False, "chunk_bytes": "1MB", "storage_options": {}}
    result = sw.optimize(lambda group: {"group": group}, range(100), tmp_path / "out", num_workers=1, **options)
    assert rows(result.path) == [{"group": [0, 1, 2]}, {"group": [3, 4, 5]}]
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_append_adds_chunks_and_overwrite_replaces_them(tmp_path):
    build = functools.partial(sw.optimize, square, output_dir=tmp_path / "out", chunk_size=4, num_workers=1)
    build(range(5), mode="append")
    assert rows(build(range(5, 8), mode="append").path) == [square(n) for n in range(8)]
    assert rows(build(range(2), mode="overwrite").path) == [square(0), square(1)]


@pytest.mark.slow
def test_append_follows_a_first_call_that_named_no_mode(tmp_path):
    build = functools.partial(sw.optimize, square, output_dir=tmp_path / "out", chunk_size=4, num_workers=1)
    build(range(5))
    assert rows(build(range(5, 8), mode="append").path) == [square(n) for n in range(8)]


@pytest.mark.parametrize("name", shortcuts._UNSUPPORTED)
def test_an_argument_that_cannot_be_honoured_is_an_error(tmp_path, name):
    with pytest.raises(sw.RecipeError, match=f"cannot honour `{name}`"):
        sw.optimize(square, [1], tmp_path / "out", **{name: "given"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "raw/*.txt"}, "needs a sequence"),
        ({"inputs": iter([1])}, "read only once"),
        ({"fn": None}, "needs a function"),
        ({"chunk_size": 1, "chunk_bytes": 1}, "not both"),
        ({"chunk_size": 0}, "greater than 0"),
        ({"mode": "add"}, "'append', 'overwrite' or None"),
        ({"batch_size": 0}, "number of inputs"),
    ],
)
def test_a_wrong_call_is_explained(tmp_path, options, message):
    with pytest.raises(sw.RecipeError, match=message):
        sw.optimize(**{"fn": square, "inputs": [1], "output_dir": tmp_path / "out", "num_workers": 1} | options)


@pytest.mark.slow
def test_a_failure_shows_the_row_and_the_users_traceback(tmp_path):
    with pytest.raises(sw.DataError, match=r"(?s)inputs\[0\], row 3: map function <lambda> raised Zero.*1 / n"):
        sw.optimize(lambda n: 1 / n, [2, 1, 0], tmp_path / "out", chunk_size=2, num_workers=1)
    assert not (tmp_path / "out" / "manifest.json").exists()


SCRIPT = """
import dataclasses, glob, json, sys, time
import shardwright as sw
import helpers

STARTED = time.time()
STOP = {"a", "the", "of"}

def words(path):
    with open(path) as file:
        return {"words": helpers.join([word for word in file.read().split() if word not in STOP])}

result = sw.optimize(words, sorted(glob.glob("raw/*.txt")), "out", chunk_size=1, num_workers=WORKERS)
print(json.dumps([result.chunks_built, [row["words"] for row in sw.open("out")]]))
"""


@pytest.mark.slow
def test_a_script_rebuilds_what_changed_and_nothing_else(tmp_path):
    def run(workers, script=SCRIPT):
        (tmp_path / "make.py").write_text(script.replace("WORKERS", str(workers)))
        settings = os.environ | {"PYTHONHASHSEED": str(workers), "PYTHONDONTWRITEBYTECODE": "1"}
        return json.loads(subprocess.check_output([sys.executable, "make.py"], cwd=tmp_path, env=settings))

    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "1.txt").write_text("the red fox")
    (tmp_path / "raw" / "2.txt").write_text("a dog")
    (tmp_path / "helpers.py").write_text("def join(words): return ' '.join(words)")
    assert run(1) == [2, ["red fox", "dog"]]
    assert run(2) == [0, ["red fox", "dog"]]
    (tmp_path / "raw" / "2.txt").write_text("a cat")
    assert run(1) == [1, ["red fox", "cat"]]
    (tmp_path / "helpers.py").write_text("def join(words): return '-'.join(words)")
    assert run(1)[1] == ["red-fox", "cat"]
    assert run(1, SCRIPT.replace('"the", ', ""))[1] == ["the-red-fox", "cat"]


@pytest.mark.slow
def test_convert_rechunks_and_shuffles(tmp_path):
    records = [{"n": n} for n in range(10)]
    write_jsonl(tmp_path / "raw.jsonl", records)
    first = sw.convert(tmp_path / "raw.jsonl", tmp_path / "a", format="litdata", rows=3, workers=1)
    assert (first.path, sizes(first.path), rows(first.path)) == (str(tmp_path / "a"), [3, 3, 3, 1], records)
    second = sw.convert(first.path, tmp_path / "b", format="jsonl", rows=5, shuffle=True, seed=1, workers=1)
    one, two = jsonl_chunks(second.path)["train"]
    assert one + two != records
    assert sorted(one + two, key=str) == records


@pytest.mark.slow
def test_convert_keeps_all_splits_or_picks_one(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(5)])
    built = sw.build(write_recipe(tmp_path, splits={"val": {"rows": 2}, "train": "rest"}), workers=1)
    both = sw.convert(built, tmp_path / "both", format="jsonl", rows=2, workers=1)
    assert jsonl_chunks(both.path) == {"val": [[{"n": 0}, {"n": 1}]], "train": [[{"n": 2}, {"n": 3}], [{"n": 4}]]}
    assert rows(sw.convert(built.path, tmp_path / "new", format="hf", split="val", workers=1).path) == [
        {"n": 0},
        {"n": 1},
    ]


def test_convert_and_its_recipe_take_the_same_arguments():
    assert inspect.signature(sw.convert).parameters == inspect.signature(shortcuts.convert_recipe).parameters


def read_note(name):
    with open(os.path.join("notes", name)) as stream:
        return stream.read()


@pytest.mark.slow
def test_optimize_runs_again_when_a_file_that_it_depends_on_is_edited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("notes")
    for text, pieces in [("old", 1), ("old", 0), ("corrected", 1)]:
        (tmp_path / "notes/a.txt").write_text(text)
        result = sw.optimize(read_note, ["a.txt"], "out", num_workers=1, depends_on="notes")
        assert (rows(result), result.pieces_built) == ([text], pieces)
