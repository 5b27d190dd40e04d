"""Two benchmarks that use the engine's inner parts, run small, so that a change that breaks them is noticed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.needs import need

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
FIVE_SHOT = """
import sys
from pathlib import Path

from comparisons import few_shot
from inputs import Inputs

for row in few_shot(Inputs(*map(Path, sys.argv[1:])), runs=1):
    print(row["against"])
"""


@pytest.mark.slow
def test_all_sides_of_the_five_shot_benchmark_give_the_same_records(tmp_path):
    need("hub")
    (corpus := tmp_path / "corpus").mkdir()
    texts = (" ".join(f"word{document}x{place}" for place in range(100)) for document in range(100))
    (corpus / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sides = subprocess.check_output([sys.executable, "-c", FIVE_SHOT, corpus, tmp_path], cwd=BENCHMARKS, text=True)
    assert sides.splitlines() == ["datasets.map", "its floor", "its floor, keeping a copy"]


@pytest.mark.slow
def test_the_planner_takes_the_planning_benchmarks_ledgers(tmp_path):
    for action in ("make", "plan"):  # the second fails unless the plan has the right number of rows
        command = [sys.executable, BENCHMARKS / "programs/large_plan.py", action, tmp_path, "5000", "dedup"]
        subprocess.run(command, check=True)
