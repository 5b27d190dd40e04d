"""Mode `append` stores a digest of the steps' code. Those of the first release must still match."""

import importlib
import json
import sys

import pytest

import shardwright as sw
from support.building import manifest_of

# Never change this: the digests below are what the first release stored for it.
CODE = """\
import functools
import threading

from shardwright import DataError, TokenLoader, build

LOCK = threading.Lock()


@functools.lru_cache
def doubled(n):
    with LOCK:
        return 2 * n if (DataError, TokenLoader, build) else 0


def one(n):
    return {"n": doubled(n)}


def many(n):
    yield one(n)
"""
STORED = {"one": "069762d2a9e3c838a66b35ce876a0660", "many": "9e803a03cc30971c20fd56d2f15a53db"}


@pytest.fixture
def append(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(code, name, items):
        (tmp_path / "first.py").write_text(code)
        function = getattr(importlib.import_module("first"), name)
        try:
            return sw.optimize(function, items, tmp_path / "out", chunk_size=2, mode="append", num_workers=1)
        finally:
            del sys.modules["first"]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_what_the_first_release_optimized_takes_appends_of_the_same_code_only(tmp_path, append, name):
    manifest = manifest_of(append(CODE, name, [1, 2]).path)
    assert manifest["inputs"][0]["file"] == "46e52d5711edcc2bc025dfd0ff208ae2"
    manifest["history"][0]["steps"] = STORED[name]
    (tmp_path / "out" / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(sw.RecipeError, match="the steps' code"):
        append(CODE.replace("2 * n", "3 * n"), name, [3])
    assert append(CODE, name, [3]).rows == 3
    assert append(CODE + "def unused(): pass", name, [4]).rows == 4
