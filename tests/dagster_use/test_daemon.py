"""The sensor and the schedule under the real daemon."""

import dagster as dg
import pytest

from support.building import manifest_of, write_jsonl
from support.orchestration import dagster, environment, eventually, kill_with_children, serving, small_recipe

pytestmark = pytest.mark.slow

DEFINITIONS = """
import dagster as dg
from shardwright.pipelines import recipe_definitions

defs = dg.Definitions.merge(
    recipe_definitions("watched/docs.yaml", quiet_seconds=1), recipe_definitions("timed/timed.yaml")
)
"""

GATE = """
import os, time

def gate(record):
    while os.path.exists(os.path.dirname(__file__) + "/closed"):
        open(os.path.dirname(__file__) + "/waiting", "w").close()
        time.sleep(1)
    return record
"""


def test_the_daemon_builds_on_a_change_and_on_schedule_after_it_was_killed(tmp_path):
    def runs(job, **filters):
        return instance.get_runs(dg.RunsFilter(job_name=job, **filters))

    def settled_after(count):
        """The sensor has seen its newest run succeed, and started no other."""
        found = runs("build_docs")
        assert len(found) <= count and not any(run.is_failure for run in found[:-1])
        log = (tmp_path / "dagster-daemon.log").read_text()
        return len(found) == count and f"no input has changed since run {found[0].run_id}" in log

    def rows(name):
        return sum(chunk["rows"] for chunk in manifest_of(tmp_path / name / "out/latest")["chunks"])

    small_recipe(tmp_path / "watched", steps=[{"map": {"function": "steps:gate"}}])
    (tmp_path / "watched/steps.py").write_text(GATE)
    (tmp_path / "watched/closed").touch()
    (tmp_path / "defs.py").write_text(DEFINITIONS)
    options = {"cwd": tmp_path, "env": environment(tmp_path)}
    dagster("sensor", "start", "-f", "defs.py", "docs_sensor", **options)
    with dg.DagsterInstance.from_config(options["env"]["DAGSTER_HOME"]) as instance:
        with serving("dagster-daemon", "run", "-f", "defs.py", **options) as daemon:
            eventually((tmp_path / "watched/waiting").exists)
            kill_with_children(daemon)
        (killed,) = runs("build_docs", statuses=[dg.DagsterRunStatus.STARTED])
        assert "shardwright/alive_at" in killed.tags
        (tmp_path / "watched/closed").unlink()
        small_recipe(tmp_path / "timed", "timed.yaml", run={"workers": 1, "schedule": "* * * * *"})
        write_jsonl(tmp_path / "watched/raw/later.jsonl", [{"n": 40, "text": "later"}])
        with serving("dagster-daemon", "run", "-f", "defs.py", **options):
            eventually(lambda: settled_after(2))
            assert rows("watched") == 41 and instance.get_run_by_id(killed.run_id).is_failure

            timed = eventually(lambda: runs("build_timed", statuses=[dg.DagsterRunStatus.SUCCESS]))
            assert timed[0].tags["dagster/schedule_name"] == "timed_schedule" and rows("timed") == 40
