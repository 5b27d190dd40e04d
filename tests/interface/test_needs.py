"""What a run says and does on a machine that lacks something."""

import os
import subprocess
import sys

from support.needs import TOP

FILES = {
    "test_some.py": """
import subprocess, sys
from support.needs import need
def test_plain(): pass
def test_page(): need("browser")
def test_child(): subprocess.run([sys.executable, "-S", "-c", "import torch"], check=True)
""",
    "test_tensors.py": "import torch",
    # Hides an installed torch, as PATH below hides the browser.
    "conftest.py": """
import importlib.machinery as m
find = m.PathFinder.find_spec
m.PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
""",
}


def run_tests(folder, which):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    settings = {"PATH": "", "PYTHONPATH": str(TOP / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.needs", "--continue-on-collection-errors"]
    environment = os.environ | settings | {"SHARDWRIGHT_TESTS": which, "PYTEST_ADDOPTS": ""}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_other_tests_run_and_those_left_out_are_listed_with_the_reason(tmp_path):
    done = run_tests(tmp_path, "")
    assert done.returncode == 0, done.stdout
    *listed, total = done.stdout.partition("left out")[2].splitlines()[1:]
    assert [line.strip().partition(". ")[0] for line in listed] == [
        "Because: no CPU build of torch",
        "1 in test_some.py",
        "all in test_tensors.py",
        "Because: no browser",
        "1 in test_some.py",
    ]
    assert total.startswith("1 passed, 3 skipped")


def test_in_ci_nothing_is_left_out(tmp_path):
    done = run_tests(tmp_path, "all")
    assert done.returncode == 1
    assert "2 failed, 1 passed, 1 error" in done.stdout
    assert "No test may be left out here: no browser." in done.stdout
