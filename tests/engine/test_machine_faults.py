"""Under `skip`, a fault that does not happen again in a fresh process costs no record."""

import io
import json
import time
from pathlib import Path

import pytest
from PIL import Image

import shardwright as sw
from support.building import build_json, quick_build, tree, write_jsonl, write_recipe

pytestmark = pytest.mark.slow

CODE = """
import functools, os, pathlib, sqlite3, subprocess

HERE = pathlib.Path(__file__).parent
calls = []


def first_time(name):
    try:
        os.mkdir(HERE / name)
    except FileExistsError:
        return False
    return True


def worn_out(n):
    calls.append(n)
    if len(calls) > 10 and (calls[0] == "broken" or first_time("gpu")):
        calls[0] = "broken"
        raise RuntimeError("CUDA error: unspecified launch failure")


def always_wearing_out(n):
    if n % 3:  # the others pass even in a broken process
        calls.append(n)
        assert len(calls) < 9, "CUDA error"


def locked(n):
    if n % 10 == 3 and first_time(f"lock-{n}"):
        raise sqlite3.OperationalError("database is locked")


def killed_child(n):
    if n == 0 and first_time("child"):
        subprocess.run("kill -9 $$", shell=True, check=True)


def poisonous_at(bad, n):
    if n in bad:
        calls.append("broken")
    if calls:
        raise RuntimeError("CUDA error: device-side assert triggered")


poisonous = functools.partial(poisonous_at, [10, 11, 30])
poisonous_sixth = functools.partial(poisonous_at, [5])
poisonous_pair = functools.partial(poisonous_at, [0, 1])
poisonous_start = functools.partial(poisonous_at, range(10))


def gone_for_good(n):
    if n == 10:
        first_time("down")
    if (HERE / "down").exists() and not (HERE / "mended").exists():
        raise RuntimeError("the server is down")


def slow_to_start(n):
    if n < 5 and not (HERE / "up").exists():
        raise RuntimeError("the server is starting")
    first_time("up")


def picky(n):
    if n == 7 and not (HERE / "mended").exists():
        raise ValueError("no seven")


def each(record, fault):
    globals()[fault](n := record.pop("n"))
    return {"n": n}


def yielding(record, fault):
    yield each(record, fault)


def keeping(record, fault):
    return bool(each(record, fault))


def batched(batch, fault):
    return {"n": [each({"n": n}, fault)["n"] for n in batch.pop("n")]}
"""
STEPS = {
    "map": ("map", {"function": "faulty:each"}),
    "flat_map": ("flat_map", {"function": "faulty:yielding"}),
    "filter": ("filter", {"function": "faulty:keeping"}),
    "batch": ("map", {"function": "faulty:batched", "batch": "dict", "batch_size": 8, "aligned": True}),
}


@pytest.fixture(autouse=True)
def _project(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(40)])
    (tmp_path / "faulty.py").write_text(CODE)


def skipping(fault, step="map", **more):
    kind, options = STEPS[step]
    return {"steps": [{kind: options | {"kwargs": {"fault": fault}} | more}], "on_bad_record": "skip"}


def numbers(path):
    return [record["n"] for record in sw.open(path)]


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        *(("worn_out", step) for step in STEPS),
        ("always_wearing_out", "map"),
        ("locked", "map"),
        ("killed_child", "map"),
    ],
)
def test_a_fault_of_the_machine_costs_no_record(tmp_path, fault, step):
    result = quick_build(tmp_path, **skipping(fault, step))
    assert (result.rejected, numbers(result.path)) == (0, list(range(40)))


@pytest.mark.parametrize("step", ["map", "batch"])
def test_a_record_that_breaks_its_process_costs_only_itself_in_real_workers(tmp_path, step):
    result = build_json(write_recipe(tmp_path, **skipping("poisonous", step)), "--workers", 2)
    assert numbers(result["path"]) == [n for n in range(40) if n not in (10, 11, 30)]


@pytest.mark.parametrize(
    ("fault", "step", "bad"), [("poisonous_sixth", "batch", [5]), ("poisonous_pair", "map", [0, 1])]
)
def test_a_record_that_breaks_its_process_before_any_has_passed_costs_only_itself(tmp_path, fault, step, bad):
    assert numbers(quick_build(tmp_path, **skipping(fault, step)).path) == [n for n in range(40) if n not in bad]


def test_a_good_record_after_many_that_break_their_processes_is_not_rejected_in_silence(tmp_path):
    with pytest.raises(sw.DataError, match=r"row 11: .* failed here, and later did not"):
        quick_build(tmp_path, **skipping("poisonous_start"))


def test_a_fault_that_spares_no_record_stops_the_build_and_nothing_is_lost(tmp_path):
    with pytest.raises(
        sw.DataError, match=r"row 10: .* handled this record before, and now raises RuntimeError: the s"
    ):
        quick_build(tmp_path, **skipping("gone_for_good"))
    (tmp_path / "mended").mkdir()
    assert numbers(quick_build(tmp_path, **skipping("gone_for_good")).path) == list(range(40))


def test_rejections_from_before_any_record_passed_are_checked_afterwards(tmp_path):
    with pytest.raises(sw.DataError, match=r"row 1: .* failed here, and later did not.*--repair"):
        quick_build(tmp_path, **skipping("slow_to_start"))
    assert numbers(quick_build(tmp_path, repair=True, **skipping("slow_to_start")).path) == list(range(40))


def test_without_room_for_a_second_process_the_first_one_decides(tmp_path):
    with open(tmp_path / "faulty.py", "a") as stream:
        stream.write("def load():\n assert first_time('memory'), 'out of memory'")
    assert quick_build(tmp_path, **skipping("picky", setup="faulty:load")).rejected == 1


def test_a_function_that_needs_what_only_its_own_process_has_can_still_skip(tmp_path, monkeypatch):
    monkeypatch.setattr("colorsys.START", 7, raising=False)
    step = {"map": {"function": lambda record: {"n": 1 / (record["n"] - __import__("colorsys").START)}}}
    path = Path(quick_build(tmp_path, steps=[step], on_bad_record="skip").path)
    (line,) = map(json.loads, (path / "rejected.jsonl").read_text().splitlines())
    assert (line["row"], "ZeroDivisionError" in line["reason"]) == (8, True)


def test_repair_tries_rejected_records_again_past_every_checkpoint(tmp_path):
    keys = skipping("picky", checkpoint=True)
    keys["steps"].append({"filter": {"function": lambda record: record["n"] != 9, "checkpoint": True}})
    assert quick_build(tmp_path, **keys).rejected == 1
    (tmp_path / "mended").mkdir()
    assert quick_build(tmp_path, **keys).rejected == 1
    repaired = quick_build(tmp_path, repair=True, **keys)
    assert numbers(repaired.path) == [n for n in range(40) if n != 9]
    assert tree(repaired.path) == tree(quick_build(tmp_path, **keys, output={"path": "clean"}).path)
    assert quick_build(tmp_path, **keys).path == repaired.path


def test_a_later_edit_does_not_undo_a_repair(tmp_path):
    quick_build(tmp_path, **skipping("picky", checkpoint=True))
    (tmp_path / "mended").mkdir()
    keys = skipping("picky")
    quick_build(tmp_path, repair=True, **keys)
    keys["steps"].append({"select": {"fields": ["n"]}})
    assert quick_build(tmp_path, **keys).rejected == 0


def test_a_new_file_that_is_rejected_whole_gets_a_warning_however_small(tmp_path, capsys):
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"n": 7}] * 2)
    quick_build(tmp_path, max_rejected=1, **skipping("picky"))
    assert f"every record was rejected by step each in piece 1 ({tmp_path}/raw/b.jsonl)" in capsys.readouterr().err


def test_many_rejections_get_a_warning_and_max_rejected_stops_the_build(tmp_path, capsys):
    quick_build(tmp_path, **skipping("picky"))
    assert "warning: 1 of 40 records were rejected (2.5%)" in capsys.readouterr().err
    with pytest.raises(sw.DataError, match=r"`max_rejected` is 0\.02\. The first is a\.jsonl, row 8: .*no seven"):
        quick_build(tmp_path, max_rejected=0.02, **skipping("picky"))
    assert quick_build(tmp_path, max_rejected=0.025, **skipping("picky")).pieces_built == 0
    assert "warning" not in capsys.readouterr().err


def test_an_image_that_is_cut_anywhere_is_a_bad_record(tmp_path):
    whole = io.BytesIO()
    Image.effect_noise((32, 32), 50).save(whole, "JPEG")
    cuts = [len(whole.getvalue()), *range(1, len(whole.getvalue()) - 40, 41)]
    (tmp_path / "images").mkdir()
    for cut in cuts:
        (tmp_path / "images" / f"{len(whole.getvalue()) - cut}.jpg").write_bytes(whole.getvalue()[:cut])
    decode = {"map": {"function": lambda record: {"size": len(Image.open(io.BytesIO(record["jpg"])).tobytes())}}}
    result = quick_build(tmp_path, inputs="images", steps=[decode], on_bad_record="skip")
    reasons = [json.loads(line)["reason"] for line in (Path(result.path) / "rejected.jsonl").read_text().splitlines()]
    assert (result.rows, len(reasons)) == (1, len(cuts) - 1)
    assert any("Truncated File Read" in reason for reason in reasons)


def test_no_set_up_counts_against_the_time_out_not_even_that_of_the_second_process(tmp_path):
    recipe = sw.Recipe(
        inputs=[{"n": n} for n in (1, 0, 2)],
        steps=[{"map": {"function": lambda record: {"n": 2 // record["n"]}, "setup": lambda: time.sleep(2.5)}}],
        on_bad_record="skip",
        output={"path": str(tmp_path / "out")},
        run={"workers": 1, "timeout": 2, "retries": 0},
    )
    assert list(sw.open(sw.build(recipe))) == [{"n": 2}, {"n": 1}]
