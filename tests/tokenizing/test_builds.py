"""The steps in whole builds, and the examples."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import shardwright as sw
from support.needs import need
from support.tokenizing import ROOT, SMALL, SMOL, hub_file, library_encoder, old_line_environment

pytestmark = pytest.mark.slow


def test_the_bundled_example_holds_the_tokens_of_its_prose_on_both_lines(tmp_path, monkeypatch):
    example = ROOT / "pipelines" / "example"
    monkeypatch.setenv("SHARDWRIGHT_EXAMPLE_OUTPUT", str(tmp_path / "new"))
    result = sw.build(example / "example.yaml", workers=2)

    records = [json.loads(line) for file in example.glob("raw/*") for line in file.read_bytes().splitlines()]
    prose = [record for record in records if record["title"] not in ("Buy glue", "Prices", "Untitled", "Gauge", "Note")]
    shards = sorted((tmp_path / result.path).glob("*.npy"), key=lambda file: file.name[-10:])
    tokens = np.concatenate(list(map(np.load, shards)))
    documents = np.split(tokens, np.flatnonzero(tokens == 0)[1:])
    assert Counter(tuple(each[1:].tolist()) for each in documents) == Counter(
        tuple(library_encoder(SMALL)(record["text"])) for record in prose
    )

    monkeypatch.setenv("SHARDWRIGHT_EXAMPLE_OUTPUT", str(tmp_path / "old"))
    program = "import sys, shardwright; print(shardwright.build(sys.argv[1], workers=1).digest)"
    command = [sys.executable, "-c", program, example / "example.yaml"]
    assert subprocess.check_output(command, env=old_line_environment(), text=True).strip() == result.digest


def test_the_examples_tokenizer_is_what_its_script_makes(tmp_path):
    shutil.copytree(ROOT / "pipelines" / "example" / "raw", tmp_path / "pipelines" / "example" / "raw")
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts" / "train_example_tokenizer.py", tmp_path / "scripts")
    subprocess.run([sys.executable, script], env=old_line_environment(), check=True)
    assert (tmp_path / "pipelines" / "example" / "tokenizer.json").read_bytes() == SMALL.read_bytes()


def write_questions(path, numbers):
    records = ({"query": f"Is {n} odd?", "choices": ["no", "yes"], "gold": n % 2} for n in numbers)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def build_questions(folder, output, workers, **options):
    step = {"few_shot": {"task": "multiple_choice", "shots": 3, "tokenizer": SMALL, **options}}
    recipe = sw.Recipe(inputs=folder / "raw", steps=[step], chunk={"rows": 16}, output={"path": folder / output})
    result = sw.build(recipe, workers=workers)
    return result, [list(map(int, re.findall(r"\d+", row["prompt"]))) for row in sw.open(result.path)]


def test_shots_come_from_the_records_own_file_on_any_number_of_workers(tmp_path):
    (tmp_path / "raw").mkdir()
    for hundred in range(3):
        write_questions(tmp_path / "raw" / f"{hundred}.jsonl", range(100 * hundred, 100 * hundred + 20))
    one, prompts = build_questions(tmp_path, "one", 1)
    assert len(prompts) == 60
    assert all(len(set(numbers)) == 4 and len({n // 100 for n in numbers}) == 1 for numbers in prompts)
    assert build_questions(tmp_path, "three", 3)[0].digest == one.digest


def test_a_changed_pool_is_never_served_stale(tmp_path):
    (tmp_path / "raw").mkdir()
    write_questions(tmp_path / "raw" / "test.jsonl", [0, 1])
    for pool in ([10, 11, 12], [20, 21, 22]):
        write_questions(tmp_path / "pool.jsonl", pool)
        _, prompts = build_questions(tmp_path, "out", 1, pool=tmp_path / "pool.jsonl")
        assert [sorted(numbers) for numbers in prompts] == [[0, *pool], [1, *pool]]


def test_the_chat_example(tmp_path):
    need("hub")
    script = ROOT / "examples" / "chat_fine_tuning.py"
    printed = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)

    encode = library_encoder(hub_file(SMOL))
    expected = [
        sum(len(encode(message["content"])) + 1 for message in messages if message["role"] == "assistant")
        for messages in runpy.run_path(str(script))["CONVERSATIONS"]
    ]
    assert list(map(int, re.findall(r"(\d+) trained on", printed))) == expected


def test_the_scoring_example_does_far_better_than_chance(tmp_path):
    need("hub")
    command = [sys.executable, ROOT / "examples" / "few_shot_scoring.py"]
    environment = old_line_environment() | {"OMP_NUM_THREADS": "1"}  # torch's threads spin on a busy machine
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert re.fullmatch(r"distilbert/distilgpt2: [678] of 8 right\n", printed)
