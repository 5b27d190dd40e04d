"""The sensor and the schedule under the real daemon."""

import dagster as dg
import pytest

from support.building import manifest_of, write_jsonl
from support.orchestration import dagster, environment, eventually, serving, small_recipe

pytestmark = pytest.mark.slow

DEFINITIONS = """
import dagster as dg
from shardwright.pipelines import recipe_definitions

defs = dg.Definitions.merge(
    recipe_definitions("watched/docs.yaml", quiet_seconds=1), recipe_definitions("timed/timed.yaml")
)
"""


def test_the_daemon_builds_on_a_change_and_on_schedule(tmp_path):
    def runs(job, **filters):
        return instance.get_runs(dg.RunsFilter(job_name=job, **filters))

    def settled_after(count):
        """The sensor has seen its newest run succeed, and started no other."""
        found = runs("build_docs")
        assert len(found) <= count and not any(run.is_failure for run in found)
        log = (tmp_path / "dagster-daemon.log").read_text()
        return len(found) == count and f"no input has changed since run {found[0].run_id}" in log

    def rows(name):
        return sum(chunk["rows"] for chunk in manifest_of(tmp_path / name / "out/latest")["chunks"])

    small_recipe(tmp_path / "watched")
    small_recipe(tmp_path / "timed", "timed.yaml", run={"workers": 1, "schedule": "* * * * *"})
    (tmp_path / "defs.py").write_text(DEFINITIONS)
    options = {"cwd": tmp_path, "env": environment(tmp_path)}
    dagster("sensor", "start", "-f", "defs.py", "docs_sensor", **options)
    with (
        dg.DagsterInstance.from_config(options["env"]["DAGSTER_HOME"]) as instance,
        serving("dagster-daemon", "run", "-f", "defs.py", **options),
    ):
        eventually(lambda: settled_after(1))
        assert rows("watched") == 40
        write_jsonl(tmp_path / "watched/raw/later.jsonl", [{"n": 40, "text": "later"}])
        eventually(lambda: settled_after(2))
        assert rows("watched") == 41

        timed = eventually(lambda: runs("build_timed", statuses=[dg.DagsterRunStatus.SUCCESS]))
        assert timed[0].tags["dagster/schedule_name"] == "timed_schedule" and rows("timed") == 40
