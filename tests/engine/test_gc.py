import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardwright.core.storage import locate
from shardwright.engine.build import open_build
from shardwright.engine.chunks import chunks
from shardwright.engine.gc import collect
from shardwright.engine.inputs import raw_inputs
from shardwright.engine.pieces import pieces
from shardwright.engine.plan import chunk_plan
from shardwright.engine.publish import index
from support.building import quick_build, quick_recipe, tree, write_jsonl


def adding(amount, path="out", mode="versions", **keys):
    step = {"function": lambda record, amount: {"n": record["n"] + amount}, "kwargs": {"amount": amount}}
    steps = [{"map": step | {"checkpoint": True}}]
    return {"steps": steps, "output": {"path": path, "mode": mode}, "run": {"work": "work"}} | keys


def gc(folder, keep=1):
    return collect(locate(folder), keep=keep, dry_run=False)


def cached(folder):
    return {kind: len(list(folder.glob(f"work/{kind}/*"))) for kind in ("checkpoints", "pieces", "chunks", "snapshots")}


def of_builds(count):
    return {"checkpoints": count, "pieces": 2 * count, "chunks": count, "snapshots": count}


@pytest.fixture(autouse=True)
def _raw(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}, {"n": 2}])


def test_what_a_kept_versions_recipe_would_reuse_stays(tmp_path):
    for amount in (1, 2, 3):
        quick_build(tmp_path, **adding(amount))
    gc(tmp_path / "out", keep=2)
    assert cached(tmp_path) == of_builds(2)
    assert [quick_build(tmp_path, **adding(amount, shuffle=True)).pieces_built for amount in (2, 1)] == [0, 1]


def test_every_version_of_another_output_keeps_its_work(tmp_path):
    for keys in (adding(1, "other"), adding(2, "other"), adding(3), adding(4)):
        quick_build(tmp_path, **keys)
    gc(tmp_path / "out")
    assert cached(tmp_path) == of_builds(3)
    assert len(list(tmp_path.glob("other/versions/*"))) == 2


def test_another_outputs_running_build_is_not_disturbed(tmp_path):
    for amount in (1, 2):
        quick_build(tmp_path, **adding(amount))
    with ThreadPoolExecutor(1) as threads, open_build(quick_recipe(tmp_path, threads, **adding(7, "other"))) as build:
        snapshot = raw_inputs(build)
        for stage in (pieces, chunk_plan, chunks):
            stage(build, snapshot)
            before = tree(tmp_path / "work")
            assert "the cache was left as it is" in gc(tmp_path / "out")[-2]
            assert "nothing was removed" in gc(tmp_path / "work")[0]
            assert before.items() <= tree(tmp_path / "work").items()
        assert index(build, snapshot).manifest.rows == 2
    assert len(list(tmp_path.glob("out/versions/*"))) == 1


@pytest.mark.parametrize("mode", ["versions", "replace"])
@pytest.mark.parametrize("target", ["out", "work"])
def test_what_a_deleted_output_left_is_cleared(tmp_path, mode, target):
    quick_build(tmp_path, **adding(1))
    quick_build(tmp_path, **adding(2, "gone", mode))
    gc(tmp_path / target)
    assert cached(tmp_path) == of_builds(2)
    locate(tmp_path / "gone").remove()
    assert f"removed the cached work of {tmp_path}/gone, which has been deleted" in gc(tmp_path / target)
    assert cached(tmp_path) == of_builds(1)
    locate(tmp_path / "out").remove()
    gc(tmp_path / "work")
    assert cached(tmp_path) == of_builds(0)


@pytest.mark.parametrize("mode", ["versions", "replace"])
def test_an_output_whose_first_build_has_not_finished_is_not_taken_for_deleted(tmp_path, mode):
    quick_build(tmp_path, **adding(1))
    keys = adding(2, "other", mode)
    with ThreadPoolExecutor(1) as threads, open_build(quick_recipe(tmp_path, threads, **keys)) as build:
        pieces(build, raw_inputs(build))
    gc(tmp_path / "out")
    assert quick_build(tmp_path, **keys).pieces_built == 0


def test_an_output_on_another_machine_is_not_taken_for_deleted(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "elsewhere")
        quick_build(tmp_path, **adding(1, "their-disk/out", "replace"))
    shutil.rmtree(tmp_path / "their-disk")
    gc(tmp_path / "work")
    assert cached(tmp_path) == of_builds(1)


def test_an_output_that_moved_with_its_cache_is_not_taken_for_deleted(tmp_path):
    shutil.copytree(tmp_path / "raw", tmp_path / "old" / "raw")
    quick_build(tmp_path / "old", **adding(1))
    (tmp_path / "old").rename(tmp_path / "new")
    gc(tmp_path / "new" / "work")
    assert cached(tmp_path / "new") == of_builds(1)


@pytest.mark.slow
def test_the_cache_grows_in_step_with_the_appends(tmp_path):
    sizes = []
    for number in range(24):
        write_jsonl(tmp_path / "raw" / f"b{number:02d}.jsonl", [{"n": number}])
        quick_build(tmp_path, output={"format": "litdata", "mode": "append"}, run={"work": "work"})
        sizes.append(sum(map(len, tree(tmp_path / "work").values())))
    assert sizes[23] - sizes[15] < 1.05 * (sizes[15] - sizes[7])
