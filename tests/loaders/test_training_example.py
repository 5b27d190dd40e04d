import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TOP = Path(__file__).parents[2]


def train(folder, name, world_size, steps, kill_after=None):
    """What rank 0 reports of each step."""
    command = [sys.executable, TOP / "examples/train_resumable.py", "--steps", str(steps), "--checkpoint", f"{name}.pt"]
    command += ["--rendezvous", f"file://{folder}/{name}-{steps}.rendezvous"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "WORLD_SIZE": str(world_size)}
    ranks = [
        subprocess.Popen(command, cwd=folder, env=environment | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(world_size)
    ]
    reports = []
    try:
        for line in ranks[0].stdout:
            reports.append(json.loads(line))
            if len(reports) == kill_after:
                return reports
        assert [rank.wait() for rank in ranks] == [0] * world_size
        return reports
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def test_a_killed_run_resumes_with_the_unbroken_runs_losses_and_on_one_rank_its_batches(tmp_path):
    killed = train(tmp_path, "killed", 2, 10**6, kill_after=7)
    shutil.copy(tmp_path / "killed.pt", tmp_path / "alone.pt")
    # However far the killed run got, the others go on from there, over more than one epoch.
    alone = train(tmp_path, "alone", 1, 10**6, kill_after=15)
    start = alone[0]["step"]
    resumed, unbroken = train(tmp_path, "killed", 2, start + 15), train(tmp_path, "unbroken", 2, start + 15)

    assert start >= 5 and resumed[-1]["read"]["sums"]["epochs"] > resumed[0]["read"]["sums"]["epochs"] + 1
    assert (killed, resumed) == (unbroken[:7], unbroken[start:])
    assert [step["batches"] for step in alone] == [step["batches"] for step in resumed]
    assert [step["loss"] for step in alone] == pytest.approx([step["loss"] for step in resumed], rel=1e-3)
    assert unbroken[-1]["loss"] < unbroken[0]["loss"] / 2
    # A step is 16 sequences of 32 tokens. The sums get a quarter of them, and from step 10 on a half.
    assert [step["read"]["sums"]["tokens"] // 32 for step in unbroken[8:12]] == [36, 40, 48, 56]
