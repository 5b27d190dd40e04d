"""Temporary files: a killed process's go with the next build, and a living one's stay."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from shardwright.core.storage.temporary import temporary_path
from support.building import quick_build

HOLDER = """
import sys
from shardwright.core.storage.temporary import temporary_path
with temporary_path() as path:
    open(path, "w").close()
    print(path, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@contextmanager
def holder():
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process, Path(os.fsdecode(process.stdout.readline().strip()))


def test_a_path_goes_with_all_that_was_put_there(folder):
    with pytest.raises(KeyError), temporary_path() as path:
        os.makedirs(os.path.join(path, "inner"))
        assert Path(path).is_relative_to(folder)
        raise KeyError
    assert not list(folder.iterdir())


def test_a_build_removes_only_what_a_killed_process_left(tmp_path, folder):
    (stranger := folder / "shardwright-notes").mkdir()
    (stranger / ".lock").touch()
    with holder() as (_, used), holder() as (killed, abandoned):
        killed.kill()
        killed.wait()
        assert abandoned.exists()
        quick_build(tmp_path, inputs={"path": [{"n": 1}]})
        assert set(folder.iterdir()) == {used.parent, stranger} and used.exists()


def test_a_new_worker_removes_what_a_killed_one_left(folder):
    with holder() as (killed, abandoned):
        killed.kill()
    assert abandoned.exists()
    with holder() as (_, used):
        assert list(folder.iterdir()) == [used.parent]
