"""Readers that write beside the data, used as the manual says by someone who may not write to a version."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.building import tree

PAGES = Path(__file__).parents[2] / "docs" / "formats"
# The interpreter may be in a folder that only root can enter, so everything is imported before giving root up.
AS_A_USER = """
import os, re, sys, tempfile
lazy, reading, *failing = sys.argv[1:]
exec("\\n".join([*re.findall(r"^(?:import|from) .*", reading, re.MULTILINE), lazy]))
if os.geteuid() == 0:
    nobody = 65534
    os.chown(".", nobody, nobody)
    os.setgroups([]), os.setgid(nobody), os.setuid(nobody)
tempfile.tempdir = os.getcwd()
for code in failing:
    try:
        exec(code, {})
    except PermissionError:
        continue
    sys.exit(f"this could write to the version: {code}")
exec(reading, {})
"""


@pytest.fixture
def folder(monkeypatch):
    """Unlike `tmp_path`, another user can be let into it."""
    with tempfile.TemporaryDirectory() as path:
        monkeypatch.chdir(path)
        yield Path(path)


def block_with(page, text):
    (block,) = (each for each in re.findall(r"```python\n(.*?)```", (PAGES / page).read_text(), re.S) if text in each)
    return block


def read_as_a_user(output, reading, failing, lazy=""):
    before = tree(output / "latest")
    # Whatever the umask was, others may read.
    subprocess.run(["chmod", "-R", "a+rX", output], check=True)
    subprocess.run([sys.executable, "-c", AS_A_USER, lazy, reading, *failing], check=True)
    assert tree(output / "latest") == before


@pytest.mark.slow
def test_datasets_shuffles_filters_and_splits_a_version(folder):
    exec(block_with("hf.md", "sw.build"), {})
    opening = 'import datasets; datasets.load_from_disk("out/latest")["train"]'
    failing = [f"{opening}.{call}" for call in ("shuffle(seed=1)", "filter(bool)", "train_test_split(0.5)")]
    in_memory = f"{opening}.shuffle(seed=1, keep_in_memory=True).filter(bool, keep_in_memory=True)\n"
    read_as_a_user(folder / "out", in_memory + block_with("hf.md", "disable_caching"), failing, lazy=in_memory)


@pytest.mark.slow
def test_megatrons_gpt_dataset_reads_a_version(folder):
    exec(block_with("tokens.md", '"format": "megatron"'), {})
    reading = block_with("tokens.md", "GPTDataset")
    without_a_cache = reading.replace('path_to_cache="megatron-cache",', "")
    lazy = "import megatron.core.datasets.helpers, megatron.core.tokenizers.text.models"
    read_as_a_user(folder / "indexed", reading, [without_a_cache], lazy)
    assert (folder / "megatron-cache").stat().st_uid != 0
    assert len(os.listdir("megatron-cache")) == 4
