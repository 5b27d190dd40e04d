import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.needs import need

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    figures = json.loads(subprocess.check_output([sys.executable, SOAK, tmp_path, "--kills", "6", "--tiny", "5"]))
    assert sum(figures["killed"].values()) == 6


@pytest.mark.slow
def test_a_short_soak_on_s3(tmp_path):
    need("s3")
    command = [sys.executable, SOAK.with_name("soak_s3.py"), tmp_path, "--kills", "1", "--lanes", "1"]
    figures = json.loads(subprocess.check_output(command))
    assert min(figures["killed"], figures["finished"], figures["failed requests"]) >= 1
