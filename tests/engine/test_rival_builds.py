"""Real processes that publish at the same moment, with nothing but compare-and-swap between them."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from support import rival
from support.building import tree

pytestmark = pytest.mark.slow


def race(folder, output, mode, fault, firsts):
    """How many tries each build took."""
    environment = os.environ | {"PYTHONPATH": str(Path(rival.__file__).parents[1])}
    with ExitStack() as stack:
        rivals = []
        for first in firsts:
            command = [sys.executable, "-m", rival.__name__, output, mode, fault, str(len(firsts)), str(first)]
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE)
            rivals.append(stack.enter_context(process))
            stack.callback(process.kill)
        tries = [process.communicate(timeout=250)[0] for process in rivals]
        assert [process.returncode for process in rivals] == [0] * len(rivals)
    return sorted(map(int, tries))


@pytest.mark.parametrize("fault", ["no flock", "flock locks nothing", "no lease"])
def test_of_appends_at_one_moment_one_wins_and_the_others_are_told(tmp_path, request, fault):
    output = f"{request.getfixturevalue('bucket')}/out" if fault == "no lease" else str(tmp_path / "out")
    tries = race(tmp_path, output, "append", fault, range(0, 3 * rival.ROWS, rival.ROWS))
    assert tries[0] == 1 < tries[1]
    assert sorted(row["n"] for row in sw.open(output)) == list(range(3 * rival.ROWS))
    verify(locate(output), 1)
    assert len(json.loads((locate(output) / "index.json").read())["chunks"]) == 6


@pytest.mark.parametrize("mode", ["versions", "replace", "append"])
def test_without_flock_equal_builds_all_succeed(tmp_path, mode):
    assert race(tmp_path, "out", mode, "no flock", [0, 0]) == [1, 1]
    assert [row["n"] for row in sw.open(tmp_path / "out")] == list(range(rival.ROWS))
    folder = tmp_path / "out" / ("latest" if mode == "versions" else "")
    assert sorted(tree(folder)) == ["chunk-00000.bin", "chunk-00001.bin", "index.json", "manifest.json"]
