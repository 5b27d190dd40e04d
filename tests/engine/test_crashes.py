import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import killing
from support.building import build_json, quick_build, quick_build_of, shardwright, tree, write_jsonl
from support.corpus import documents, token_job, token_keys

pytestmark = pytest.mark.slow


def clean_tree(folder):
    return tree(quick_build(folder, **token_keys(output={"format": "npy", "path": "clean"})).path)


def kill_build(recipe, pattern, nth, moment):
    command = [sys.executable, killing.__file__, pattern, str(nth), moment, "build", recipe, "--workers", "2"]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == -9


@pytest.mark.parametrize(
    ("pattern", "nth", "moment"),
    [
        ("/snapshots/", 1, "before"),
        (r"\.blocks$", 2, "after"),
        (r"\.ledger$", 2, "after"),
        ("/plans/", 1, "before"),
        (r"\.work/chunks/", 2, "before"),
        ("/receipts/", 2, "after"),
        ("/staging/", 3, "after"),
        ("/versions/", 1, "after"),
        ("/latest$", 1, "before"),
    ],
)
def test_a_rerun_after_a_kill_has_a_clean_builds_bytes_and_redoes_nothing(tmp_path, pattern, nth, moment):
    recipe = token_job(tmp_path)
    kill_build(recipe, pattern, nth, moment)
    work, expected = tmp_path / "out" / ".work", clean_tree(tmp_path)
    assert not os.path.lexists(tmp_path / "out" / "latest")
    assert all(tree(version) == expected for version in (tmp_path / "out").glob("versions/*"))
    assert all(hashlib.sha256(path.read_bytes()).hexdigest() == path.name for path in work.glob("chunks/[!.]*"))
    pieces, chunks = len(list(work.glob("pieces/*.ledger"))), len(list(work.glob("receipts/[!.]*")))

    result = quick_build_of(recipe)
    assert tree(tmp_path / "out" / "latest") == expected
    assert (result.pieces_reused, result.chunks_reused) == (pieces, chunks)


@pytest.mark.parametrize("mode", ["versions", "replace", "append"])
def test_a_killed_rebuild_leaves_the_old_dataset_whole(tmp_path, mode):
    recipe = token_job(tmp_path, output={"format": "npy", "mode": mode})
    before = quick_build_of(recipe).path
    old = tree(before)
    write_jsonl(tmp_path / "raw" / "part-9.jsonl", documents("added", 50))
    kill_build(recipe, r"/staging/.*manifest\.json", 1, "after")
    assert shardwright("path", tmp_path / "out").stdout.strip() == before
    assert tree(before) == old
    result = build_json(recipe)
    assert (result["pieces_built"], result["chunks_built"]) == (0, 0)
    assert tree(result["path"]) != old


def test_a_killed_workers_piece_is_tried_again(tmp_path):
    recipe = token_job(tmp_path)
    result = build_json(recipe, "--workers", 2, env=os.environ | {"DIE_AT": "part-3/7"}, cwd=tmp_path)
    assert Path(tmp_path / "died").exists()
    assert tree(result["path"]) == clean_tree(tmp_path)
