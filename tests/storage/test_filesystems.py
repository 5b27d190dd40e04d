"""Inputs behind any URL that fsspec knows."""

import sys
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import shardwright as sw
from shardwright.core.storage import locate
from support.building import quick_build
from support.clusters import run_in_namespace
from support.needs import need


@pytest.mark.slow
def test_on_azurite(tmp_path):
    """Azure's default credentials ask a metadata address, so its client runs only where there is no outside."""
    need("azure")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    cases = Path(__file__).with_name("azure_cases.py")
    done = run_in_namespace([sys.executable, "-m", "pytest", *options, cases], tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_where_files_have_no_version_their_content_tells_a_change(tmp_path):
    files, folder = fsspec.filesystem("memory"), f"/{uuid.uuid4()}"
    for number in (1, 2):
        files.pipe(f"{folder}/in/a.jsonl", b'{"n": %d}' % number)
        assert list(sw.open(quick_build(tmp_path, inputs=f"memory://{folder}").path)) == [{"n": number}]
    assert quick_build(tmp_path, inputs=f"memory://{folder}").pieces_built == 0
    file = locate(f"memory://{folder}/in/a.jsonl")
    assert (file.read(2, 3), file.read(99), file.parent.stat(), file.children()) == (b"n", b"", None, [])


@pytest.mark.parametrize("url", ["unused://bucket/out", "https://127.0.0.1:1/out", "hf://datasets/owner/name"])
@pytest.mark.parametrize("key", ["output.path", "run.work"])
def test_only_disks_and_s3_are_written_to_and_nothing_else_is_even_asked(tmp_path, monkeypatch, key, url):
    class Unused(MemoryFileSystem):
        def __init__(self):
            pytest.fail("it was connected to")

    fsspec.register_implementation("unused", Unused, clobber=True)
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    section, name = key.split(".")
    with pytest.raises(sw.RecipeError, match=f"{key}: {url} is read-only here: build on a disk or on S3"):
        quick_build(tmp_path, inputs=[{"n": 1}], **{section: {name: url}})
    assert not list(tmp_path.iterdir())


def test_an_unknown_scheme_and_a_missing_library_are_named(tmp_path):
    with pytest.raises(sw.RecipeError, match=r"cannot use azz:// URLs: did you mean 'az'\?"):
        quick_build(tmp_path, inputs="azz://bucket/raw")
    fsspec.register_implementation("absent", "absentfs.FileSystem", clobber=True, errtxt="Install absentfs")
    with pytest.raises(sw.RecipeError, match="absent:// URLs need a package that is not installed: Install absentfs"):
        quick_build(tmp_path, inputs="absent://bucket/raw")
