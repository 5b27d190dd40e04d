import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pyarrow.feather
import pytest

from support.building import TOKENIZER, build_json, tree, write_recipe
from support.needs import need
from support.tokenizing import old_line_environment

TOP = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def test_the_pretraining_mix(tmp_path):
    need("hub")
    printed = subprocess.check_output(
        [sys.executable, TOP / "examples" / "pretraining_mix.py"], cwd=tmp_path, text=True
    )
    assert all(part in printed for part in ("duplicates dropped: 220", "input 0: 75%", "input 1: 25%", "padding: 0."))


def test_a_hub_model_keeps_the_texts_about_bread(tmp_path):
    need("hub")
    command = [sys.executable, TOP / "examples" / "score_with_model.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=old_line_environment(), text=True)
    assert [line[6:19] for line in printed.splitlines()] == ["Bread is made", "To make bread"]


def test_token_shards_go_to_the_hub_and_each_rank_reads_its_batch_from_there(tmp_path, hub):
    hub.token = "hf_only_for_tests"
    command = [sys.executable, TOP / "examples" / "token_shards.py", "--repo", "lab/tokens", "--tokenizer", TOKENIZER]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"HF_TOKEN": hub.token}, text=True)

    commit, built = hub.branches["lab/tokens", "main"], tmp_path / "shards/tokens/latest"
    assert hub.commits["lab/tokens", commit] == tree(built) | {"README.md": ANY}
    batches = np.load(built / "shard_train_000001.npy")[: 4 * 32].reshape(4, 2, 2, 8)
    assert printed.splitlines() == [
        f"reading hf://datasets/lab/tokens@{commit}",
        *(f"rank {rank}, step 3: {batches[3, rank].tolist()}" for rank in range(2)),
    ]


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(TOP / "examples" / "plugin", folder / "source")
    install = ["install", "--quiet", "--no-build-isolation", "--target", folder / "installed", folder / "source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return os.environ | {"PYTHONPATH": str(folder / "installed")}


def test_an_installed_plugin_adds_a_source_a_step_and_a_format(tmp_path, with_plugin):
    (tmp_path / "quotes.fortune").write_text("Mend the net.\n%\nTides wait for nobody.\n%\n")
    recipe = write_recipe(tmp_path, inputs="quotes.fortune", steps=["count_words"], output={"format": "arrow_file"})
    table = pyarrow.feather.read_table(Path(build_json(recipe, env=with_plugin)["path"], "part-00000.feather"))
    assert table.to_pydict() == {"text": ["Mend the net.", "Tides wait for nobody."], "words": [3, 4]}
