import json
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    figures = json.loads(subprocess.check_output([sys.executable, SOAK, tmp_path, "--kills", "6", "--tiny", "5"]))
    assert sum(figures["killed"].values()) == 6
