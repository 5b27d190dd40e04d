"""Ray starts only in a network namespace that has nothing but loopback, so its tests run in a child."""

import sys
from pathlib import Path

import pytest

from support.clusters import run_in_namespace


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["test_contract.py", "ray_cases.py"])
def test_on_a_real_ray(tmp_path, suite):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    done = run_in_namespace([sys.executable, "-m", "pytest", *options, Path(__file__).with_name(suite)], tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
