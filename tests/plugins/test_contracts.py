"""The three contract tests, run over the example plug-in as its author would run them."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

TOP = Path(__file__).parents[2]
PLUGIN = TOP / "examples" / "plugin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(PLUGIN, folder / "source")
    install = ["install", "--quiet", "--no-build-isolation", "--target", folder / "installed", folder / "source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.copy(PLUGIN / "contract_samples.py", folder / "installed")
    return folder / "installed"


def run_contract(kind, member, installed, report):
    """The names of the tests that ran over a member, and of those that did not pass."""
    options = ["-p", "contract_samples", "-p", "no:cacheprovider", "-k", member, f"--junitxml={report}"]
    subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", *options, f"tests/{kind}/test_contract.py"],
        cwd=TOP,
        env=os.environ | {"PYTHONPATH": str(installed)},
    )
    cases = [(case.get("name").partition("[")[0], len(case)) for case in ElementTree.parse(report).iter("testcase")]
    return {name for name, _ in cases}, {name for name, faults in cases if faults}


def contract_tests(kind):
    tree = ast.parse((TOP / "tests" / kind / "test_contract.py").read_text())
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "member", "not_for_it"),
    [
        ("sources", "fortune", {"test_an_ordinary_file_loads_no_other_source_and_no_heavy_library"}),
        ("steps", "count_words", {"test_a_description_shows_no_credential_of_a_url"}),
        ("formats", "arrow_file", {"test_the_formats_own_index_suffices_without_our_manifest"}),
    ],
)
def test_an_installed_member_is_held_to_its_contract(kind, member, not_for_it, installed, tmp_path):
    ran, failed = run_contract(kind, member, installed, tmp_path / "report.xml")
    assert (ran, failed) == (contract_tests(kind) - not_for_it, set())


@pytest.mark.slow
def test_a_member_that_breaks_its_contract_fails(installed, tmp_path):
    module = shutil.copytree(installed, tmp_path / "broken") / "shardwright_quotes.py"
    module.write_text(module.read_text().replace("one_to_one=True", "one_to_one=True, uses_seed=True"))
    _, failed = run_contract("steps", "count_words", module.parent, tmp_path / "report.xml")
    assert failed == {"test_what_it_claims_is_true"}


def test_the_example_imports_only_the_public_surface():
    tree = ast.parse((PLUGIN / "shardwright_quotes.py").read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith("shardwright")} == {"shardwright", "shardwright.plugins"}
