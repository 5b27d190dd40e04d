"""After a change to one step, the slow steps before it do not run again, and no byte tells that they did not."""

import json
import os
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from shardwright.engine.inputs import grouping
from support.building import TOKENIZER, manifest_of, quick_build, shardwright, tree, write_jsonl, write_recipe

CODE = """
import os
import time

LIMIT = 3


def called(name):
    with open(os.environ["CALLS"], "a") as log:
        log.write(name + "\\n")


def classify(record):
    called("classify")
    time.sleep(0.005)
    return record | {"score": len(record["text"]) % 7}


def judge(record):
    called("judge")
    time.sleep(0.005)
    return record["n"] % 3 > 0


def at_least(record, score=0):
    return record["score"] >= max(score, LIMIT - 3)


def same(record):
    return record
"""
SLOW = {"map": {"function": "scoring:classify"}}
TOKENIZE = {"tokenize": {"tokenizer": "tokenizer.json"}}


def at_least(score):
    return {"filter": {"function": "scoring:at_least", "kwargs": {"score": score}}}


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Two files of ten records. Calling this gives the calls of the slow functions since it was last called."""
    for name in "ab":
        records = [{"n": n, "text": f"the {name} river " + "x" * n, "url": f"u{n % 8}"} for n in range(10)]
        write_jsonl(tmp_path / "raw" / f"{name}.jsonl", records)
    (tmp_path / "scoring.py").write_text(CODE)
    shutil.copy(TOKENIZER, tmp_path)
    monkeypatch.setenv("CALLS", str(log := tmp_path / "calls"))

    def since():
        lines = log.read_text().split() if log.exists() else []
        log.write_text("")
        return len(lines)

    return since


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def assert_clean(folder, result, **keys):
    assert tree(result.path) == tree(quick_build(folder, **keys, output={"path": "clean"}).path)


def checkpoints(folder):
    return list((folder / "out" / ".work").glob("checkpoints/*"))


def fewer_merges(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][10:]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


CHANGES = {
    "a threshold": {"steps": [SLOW, at_least(4), TOKENIZE]},
    "a step less": {"steps": [SLOW]},
    "a step more": {"steps": [SLOW, at_least(2), TOKENIZE, {"select": {"fields": ["input_ids"]}}]},
    "the slow step's name": {"steps": [{"map": SLOW["map"] | {"name": "classifier"}}, at_least(3), TOKENIZE]},
    "dedup": {"dedup": {"field": "url"}},
    "dedup on the text": {"dedup": {"field": "text"}},
    "a split's field": {"splits": {"val": {"fraction": 0.5, "by": "url"}, "train": "rest"}},
    "skipping": {"on_bad_record": "skip"},
    "the tokenizer": fewer_merges,
    "another function": lambda folder: edit(folder / "scoring.py", '"score"] >=', '"score"] >'),
    "another function's constant": lambda folder: edit(folder / "scoring.py", "LIMIT = 3", "LIMIT = 7"),
    "an unused function": lambda folder: edit(folder / "scoring.py", "LIMIT =", "import re\ndef new(): re\nLIMIT ="),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_does_not_run_the_slow_step_again(tmp_path, calls, change):
    keys = {"steps": [SLOW, at_least(2), TOKENIZE]}
    quick_build(tmp_path, **keys)
    assert calls() == 20
    keys |= change if isinstance(change, dict) else change(tmp_path) or {}
    result = quick_build(tmp_path, **keys)
    assert calls() == 0
    assert_clean(tmp_path, result, **keys)


@pytest.mark.parametrize(
    "steps", [[SLOW], [{"tokenize": TOKENIZE["tokenize"]}, {"filter": {"function": "scoring:judge"}}]]
)
def test_a_new_dedup_field_does_not_run_a_slow_last_step_again(tmp_path, calls, steps):
    quick_build(tmp_path, steps=steps)
    calls()
    result = quick_build(tmp_path, steps=steps, dedup={"field": "text"})
    assert calls() == 0
    assert_clean(tmp_path, result, steps=steps, dedup={"field": "text"})


def test_a_checkpoint_after_the_tokenizer_can_still_be_deduplicated_by_the_text(tmp_path, calls):
    shutil.copy(tmp_path / "raw" / "a.jsonl", tmp_path / "raw" / "c.jsonl")
    steps = [TOKENIZE, {"map": {"function": "scoring:same", "checkpoint": True}}]
    assert [quick_build(tmp_path, steps=steps, **keys).rows for keys in ({}, {"dedup": {"field": "text"}})] == [30, 20]


@pytest.mark.parametrize(
    ("old", "new"), [("% 7", "% 5"), ('name + "\\n"', 'name + " "'), ("import os\n", "import os\nos.getpid()\n")]
)
def test_a_change_to_what_the_slow_step_uses_runs_it_again(tmp_path, calls, old, new):
    quick_build(tmp_path, steps=[SLOW, at_least(2)])
    edit(tmp_path / "scoring.py", old, new)
    calls()
    quick_build(tmp_path, steps=[SLOW, at_least(2)])
    assert calls() == 20


def test_checkpoint_overrides_the_builds_choice(tmp_path, calls):
    never = {"map": SLOW["map"] | {"checkpoint": False}}
    first = quick_build(tmp_path, steps=[never])
    assert (calls(), checkpoints(tmp_path)) == (20, [])
    assert quick_build(tmp_path, steps=[SLOW]).path == first.path
    quick_build(tmp_path, steps=[never, {"select": {"fields": ["n"], "checkpoint": True}}])
    assert (calls(), len(checkpoints(tmp_path))) == (20, 2)


@pytest.mark.slow
def test_cheap_steps_and_a_last_tokenizer_store_nothing_more(tmp_path, calls):
    write_jsonl(tmp_path / "many.jsonl", [{"text": "the river", "n": n} for n in range(60_000)])
    steps = [{"map": {"function": "scoring:same"}}, {"select": {"fields": ["text"]}}, TOKENIZE]
    quick_build(tmp_path, inputs="many.jsonl", steps=steps)
    assert checkpoints(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("batch", [{}, {"batch": "dict", "batch_size": 4}, {"batch": "dict", "aligned": True}])
def test_a_slow_filter_keeps_only_a_mask(tmp_path, calls, batch):
    write_jsonl(tmp_path / "raw" / "c.jsonl", [{"n": n, "text": os.urandom(5000).hex()} for n in range(10)])
    with open(tmp_path / "scoring.py", "a") as stream:
        stream.write("def judge_all(batch): return [judge({'n': n}) for n in batch['n']]")
    step = {"filter": {"function": "scoring:judge_all" if batch else "scoring:judge", **batch}}
    quick_build(tmp_path, steps=[step])
    assert calls() == 30
    assert 0 < sum(path.stat().st_size for path in checkpoints(tmp_path)) < 1000
    steps = [
        step,
        {"map": {"function": lambda frame: frame.assign(size=len(frame)), "batch": "pandas", "batch_size": 4}},
    ]
    result = quick_build(tmp_path, steps=steps)
    assert (calls(), result.rows) == (0, 18)
    assert_clean(tmp_path, result, steps=steps)


def test_a_filter_cannot_change_a_record(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"meta": {"tags": ["a"]}}])
    result = quick_build(tmp_path, steps=[{"filter": {"function": lambda record: record["meta"]["tags"].pop()}}])
    assert list(sw.open(result.path)) == [{"meta": {"tags": ["a"]}}]


RAGGED = [{"a": 1}, {"b": "x", "a": 1.5}, {"a": None, "c": {"k": [1, 2.5]}}, {"c": {}}, {"a": "text"}]


@pytest.mark.slow
@pytest.mark.parametrize("run", [{}, {"memory": "100"}])
@pytest.mark.parametrize("sample", [None, "all"])
@pytest.mark.parametrize("source", ["jsonl", "memory", "parquet"])
def test_a_function_sees_each_record_as_it_was_read(tmp_path, source, sample, run):
    records = RAGGED if source != "parquet" else [{"a": 1}, {"b": "x", "a": 1.5}]
    write_jsonl(tmp_path / "jsonl" / "a.jsonl", records)
    (tmp_path / "parquet").mkdir()
    for number, record in enumerate(records[:2]):
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / "parquet" / f"{number}.parquet")
    given = {"path": records if source == "memory" else source, "sample": sample}
    kept = {"map": {"function": lambda record: record, "checkpoint": True}}
    for field in ("first", "replayed"):
        shown = {"map": {"function": lambda record, field: {field: repr(record)}, "kwargs": {"field": field}}}
        result = quick_build(tmp_path, inputs=given, steps=[kept, shown], run=run)
        assert sorted(row[field] for row in sw.open(result.path)) == sorted(map(repr, records))


@pytest.mark.parametrize("seed", range(4))
def test_a_samples_fields_are_in_the_order_of_its_input(tmp_path, seed):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"id": 0, "title": "t", "text": "x"}] + [{"id": 1, "text": "y"}] * 9)
    steps = [{"filter": {"function": lambda record: True}}, {"rename": {"fields": {"id": "n"}}}]
    result = quick_build(tmp_path, inputs={"path": "raw", "sample": "all"}, steps=steps, seed=seed)
    assert list(manifest_of(result.path)["schema"]) == ["n", "title", "text"]


def test_a_checkpoint_keeps_arrow_types_and_the_types_to_go_back_to(tmp_path):
    (tmp_path / "raw").mkdir()
    pq.write_table(pa.table({"x": pa.array([0.5, 1.5], pa.float32())}), tmp_path / "raw" / "a.parquet")
    for kept in ({"map": {"function": lambda record: record}}, {"select": {"fields": ["x"]}}):
        step = {kind: options | {"checkpoint": True} for kind, options in kept.items()}
        quick_build(tmp_path, steps=[step])
        result = quick_build(tmp_path, steps=[step, {"rename": {"fields": {"x": "y"}}}])
        assert manifest_of(result.path)["schema"] == {"y": "float32"}


def test_results_that_hold_the_users_classes_are_not_kept_and_the_build_says_so(tmp_path, capsys):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])

    class Scored:
        pass

    steps = [
        {"map": {"function": lambda record: Scored(), "checkpoint": True, "name": "wrap"}},
        {"map": {"function": lambda item: {"ours": isinstance(item, Scored)}, "checkpoint": False}},
    ]
    assert list(sw.open(quick_build(tmp_path, steps=steps).path)) == [{"ours": True}]
    assert checkpoints(tmp_path) == []
    assert "the results of step wrap cannot be kept" in capsys.readouterr().err


@pytest.mark.parametrize("place", [0, -1, -50, None])
def test_a_damaged_checkpoint_costs_only_its_own_work(tmp_path, calls, place):
    quick_build(tmp_path, steps=[SLOW])
    victim = min(checkpoints(tmp_path))
    data = bytearray(victim.read_bytes())
    if place is not None:
        data[place] ^= 1
    victim.write_bytes(data[:10] if place is None else data)
    calls()
    result = quick_build(tmp_path, steps=[SLOW, at_least(2)])
    assert calls() == 10
    assert_clean(tmp_path, result, steps=[SLOW, at_least(2)])


@pytest.mark.slow
def test_an_aligned_step_after_a_slow_one_leaves_its_groups_of_files_alone(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(grouping, "ENOUGH_PIECES", 10)
    for number in range(40):
        write_jsonl(tmp_path / "raw" / f"small-{number}.jsonl", [{"n": number, "text": "x"}])
    quick_build(tmp_path, steps=[SLOW])
    calls()
    for size in (4, 32):
        steps = [SLOW, {"map": {"function": "scoring:same", "batch": "dict", "batch_size": size, "aligned": True}}]
        assert (quick_build(tmp_path, steps=steps).rows, calls()) == (60, 0)


def test_outputs_that_share_a_cache_share_the_slow_step(tmp_path, calls, capsys):
    for score in (2, 4):
        quick_build(tmp_path, steps=[SLOW, at_least(score)], output={"path": f"out-{score}"}, run={"work": "work"})
    assert calls() == 20
    assert "step at_least runs on 20 records: option kwargs.score: 2 -> 4" in capsys.readouterr().err


@pytest.mark.slow
def test_plan_and_build_say_which_step_runs_again_and_why(tmp_path, calls):
    def lines(steps, command="plan"):
        done = shardwright(command, write_recipe(tmp_path, steps=steps, dedup={"field": "url"}))
        assert "keys" not in done.stdout + done.stderr
        return [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("step ")]

    slow = {"map": SLOW["map"] | {"name": "classifier", "depends_on": "words.txt"}}
    (tmp_path / "words.txt").write_text("one")
    assert lines([slow, at_least(2), TOKENIZE], "build") == []
    assert (
        lines([slow, at_least(4), TOKENIZE])
        == lines([slow, at_least(4), TOKENIZE], "build")
        == [
            "step at_least runs on 20 records: option kwargs.score: 2 -> 4",
            "step tokenize runs on 20 records: a step before it has changed",
        ]
    )
    steps = [slow, at_least(4), TOKENIZE]
    fewer_merges(tmp_path)
    assert lines(steps)[-1] == "step tokenize runs on 20 records: tokenizer changed"
    edit(tmp_path / "scoring.py", 'name + "\\n"', 'name + " "')
    (tmp_path / "words.txt").write_text("two")
    assert (
        lines(steps, "build")[0]
        == "step classifier runs on 20 records: function scoring.called, file words.txt changed"
    )
    write_jsonl(tmp_path / "raw" / "c.jsonl", [{"text": "new", "url": "new"}])
    assert lines(steps)[0] == "step classifier runs on 1 record: the data is new or has changed"
    counts = manifest_of(tmp_path / "out" / "latest")["counts"]
    assert [each.get("name", each["step"]) for each in counts] == [
        "read",
        "classifier",
        "at_least",
        "tokenize",
        "dedup",
    ]


def test_a_new_library_is_named_as_the_reason(tmp_path, capsys, monkeypatch):
    from shardwright.core.usercode import libraries

    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 4}])
    steps = [{"map": {"function": lambda record: {"n": pa.scalar(record["n"]).as_py()}, "name": "copy"}}]
    quick_build(tmp_path, steps=steps)
    installed = libraries.versions
    monkeypatch.setattr(libraries, "versions", lambda modules: installed(modules) | {"pyarrow": "pyarrow-99"})
    quick_build(tmp_path, steps=steps)
    assert f"step copy runs on 1 record: pyarrow: pyarrow-{pa.__version__} -> pyarrow-99" in capsys.readouterr().err


LATE = {
    "in the function": "def f(record):\n sys.path.insert(0, LIB)\n import helper\n return {'n': helper.n()}",
    "in setup": "def load():\n sys.path.insert(0, LIB)\n from helper import n\n return n\n"
    "def f(record, state): return {'n': state()}",
    "by a computed name": "def f(record):\n sys.path.append(LIB)\n"
    " return {'n': importlib.import_module('HELPER'.lower()).n()}",
    "by a library": "def f(record):\n sys.path.append(LIB)\n return {'n': pickle.loads(b'chelper\\nn\\n.')()}",
}


@pytest.fixture
def late_project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 0}])
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "helper.py").write_text("import deeper\ndef n(): return deeper.N")

    path = sys.path[:]

    def write(code, value):
        monkeypatch.setattr(sys, "path", path[:])  # these builds run their functions in this process
        head = "import importlib, os, pickle, sys\nLIB = os.path.join(os.path.dirname(__file__), 'lib')\n"
        (tmp_path / "mine.py").write_text(head + code)
        (tmp_path / "lib" / "deeper.py").write_text(f"N = {value}")
        os.utime(tmp_path / "lib" / "deeper.py", (1, 1))  # the same size and time, so a .pyc would pass for fresh
        return [{"map": {"function": "mine:f"} | ({"setup": "mine:load"} if "load()" in code else {})}]

    yield write
    for name in ("helper", "deeper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("code", LATE.values(), ids=LATE)
def test_a_module_that_is_imported_only_at_run_time_counts(tmp_path, late_project, code, capsys):
    results = [quick_build(tmp_path, steps=late_project(code, value)) for value in (1, 1, 2, 2, 1)]
    assert [sw.open(each.path)[0]["n"] for each in results] == [1, 1, 2, 2, 1]
    assert [each.pieces_built for each in results] == [1, 0, 1, 0, 0]
    assert f"module {tmp_path}/lib/deeper.py changed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_module_imported_at_run_time_counts_in_real_workers_and_in_a_copied_project(
    tmp_path, late_project, tmp_path_factory
):
    def built(folder):
        return sw.open(shardwright("build", folder / "recipe.yaml", cwd=tmp_path).stdout.strip())[0]["n"]

    for value in (1, 2):
        write_recipe(tmp_path, steps=late_project(LATE["in setup"], value))
        assert built(tmp_path) == value
    copy = Path(shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "project", symlinks=True))
    (copy / "lib" / "deeper.py").write_text("N = 33")
    assert built(copy) == 33


OPTIONAL = """
def f(record):
    sys.path.insert(0, LIB)
    try:
        import helper
        return {"n": helper.n()}
    except Exception:
        return {"n": 0}
"""


@pytest.mark.parametrize("before", [None, "raise NameError", "import deeper\ndeeper.missing"])
def test_an_import_that_failed_at_run_time_counts(tmp_path, late_project, before):
    helper = tmp_path / "lib" / "helper.py"
    mended = helper.read_text()
    helper.write_text(before) if before else helper.unlink()
    results = [quick_build(tmp_path, steps=late_project(OPTIONAL, 5)) for _ in range(2)]
    helper.write_text(mended)
    results.append(quick_build(tmp_path, steps=late_project(OPTIONAL, 5)))
    assert [(sw.open(each.path)[0]["n"], each.pieces_built) for each in results] == [(0, 1), (0, 0), (5, 1)]


def test_a_module_that_one_step_loaded_counts_for_another_that_reaches_it_indirectly(tmp_path, late_project):
    (tmp_path / "lib" / "helper.py").write_text("def n(): return __import__('DEEPER'.lower()).N")
    for value in (1, 2):
        (step,) = late_project(LATE["in the function"] + "\ndef g(record): return f(record)", value)
        inputs = [{"path": "raw", "steps": [each]} for each in (step, {"map": {"function": "mine:g"}})]
        assert [row["n"] for row in sw.open(quick_build(tmp_path, inputs=inputs).path)] == [value, value]


def test_an_append_warns_of_an_edit_to_a_module_imported_at_run_time(tmp_path, late_project, capsys):
    for value in (1, 2):
        write_jsonl(tmp_path / "raw" / f"b{value}.jsonl", [{"n": 0}])
        quick_build(tmp_path, steps=late_project(LATE["in setup"], value), output={"mode": "append"})
        assert ("deeper.py changed since step f first imported it" in capsys.readouterr().err) == (value == 2)


def test_a_small_cheap_start_does_not_keep_a_slow_part_from_being_kept(tmp_path, calls):
    with open(tmp_path / "scoring.py", "a") as stream:
        stream.write(
            "def late(batch, file):\n return [classify({'text': ''}) for n in batch['n'] if n > 1 and 'b' in file[0]]"
        )
    steps = [{"map": {"function": "scoring:late", "batch": "dict", "batch_size": 2}}]
    quick_build(tmp_path, steps=steps)
    assert calls() == 8
    quick_build(tmp_path, steps=[*steps, at_least(0)])
    assert calls() == 0
