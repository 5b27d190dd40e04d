import subprocess
import sys
from pathlib import Path


def test_the_public_surface_is_what_was_released_or_has_been_added_since():
    script = Path(__file__).parents[1] / "support" / "surface.py"
    today = set(subprocess.check_output([sys.executable, script], text=True).splitlines())
    recorded = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert recorded - today == set(), "programs written against a release rely on these"
    assert today - recorded == set(), "these would be public for ever: add them to surface.txt, or hide them"
