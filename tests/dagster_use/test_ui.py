"""`dagster dev` with the project's workspace.yaml, in a real browser."""

import os
import re
from functools import partial

import dagster as dg
import pytest
import yaml

import shardwright as sw
from support.browser import chromium, click, flip_switch, text_of
from support.building import TOKENIZER, manifest_of, quick_build, tree, write_jsonl
from support.orchestration import TOP, environment, eventually, facts_of, serving, small_recipe, unused_port

pytestmark = pytest.mark.slow

MARKUP = '<img src="/planted" id="planted"> ![x](/planted) **not bold** ```'

# The daemon moves a backfill on by one asset every 30 s, and has no setting for that.
IMPATIENT_DAEMON = """
import sys
if "dagster._daemon" in sys.orig_argv:
    import dagster._daemon.controller
    dagster._daemon.controller.DEFAULT_DAEMON_INTERVAL_SECONDS = 3
"""


class Site:
    def __init__(self, folder, url, browser, instance):
        self.folder, self.url, self.browser, self.instance = folder, url, browser, instance

    def visit(self, path, *texts):
        self.browser.get(self.url + path)
        self.wait_for(*texts)

    def wait_for(self, *texts):
        eventually(lambda: all(text in text_of(self.browser) for text in texts), 180)

    def click(self, *labels):
        for label in labels:
            eventually(lambda label=label: click(self.browser, label), 180)

    def launch(self, *labels):
        """Click through to a launch, and wait for the end of its first run."""
        earlier = self.instance.get_runs_count()
        self.click(*labels)
        eventually(lambda: self.instance.get_runs_count() > earlier)
        self.browser.get("about:blank")  # an open page keeps the server busy
        return eventually(lambda: (run := self.instance.get_runs()[-earlier - 1]).is_finished and run)

    def materialize_all(self, group, partitions):
        self.visit(f"/locations/shardwright/asset-groups/{group}")
        self.click("Materialize all…")
        chosen = re.compile(r"Partition selection\s+[1-9]")
        eventually(lambda: click(self.browser, partitions) and chosen.search(text_of(self.browser)), 180)
        return self.launch("Launch .*")

    def after_the_backfill(self):
        """The last run."""
        eventually(lambda: self.instance.get_backfills()[0].status.name.startswith(("COMPLETED", "FAILED")))
        return self.instance.get_runs(limit=1)[0]

    def chart_is_drawn(self):
        return self.browser.execute_script("""return document.querySelector('img[alt="chart"]')?.naturalWidth""")

    def facts(self, key):
        event = self.instance.get_latest_materialization_event(dg.AssetKey.from_user_string(key))
        return facts_of(event.asset_materialization)

    def has_planted_markup(self):
        return self.browser.execute_script("""return Boolean(document.querySelector('img[src="/planted"]'))""")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("ui")
    recipes = tmp_path / "recipes"
    texts = [f"{MARKUP}\nsecond line", "one", "two", "two", "three", "three", "three", "", "four"]
    write_jsonl(recipes / "notes/a.jsonl", [{"text": text} for text in texts])
    (recipes / "notes" / "**torn**.jsonl").write_text("{\n")
    (recipes / "steps.py").write_text("def has_text(record):\n    return bool(record['text'])\n")
    steps = [{"filter": {"function": "steps:has_text"}}, {"tokenize": {"tokenizer": str(TOKENIZER)}}]
    notes = {"steps": steps, "dedup": {"field": "text"}, "splits": {"val": {"rows": 2}, "train": "rest"}}
    notes |= {"on_bad_record": "skip", "shuffle": False, "output": {"path": "notes-out", "format": "parquet"}}
    small_recipe(recipes, "notes.yaml", inputs="notes", **notes)
    small_recipe(recipes, "docs.yaml")
    small_recipe(recipes, "broken.yaml", **{MARKUP: 1})
    (tmp_path / "startup").mkdir()
    (tmp_path / "startup/sitecustomize.py").write_text(IMPATIENT_DAEMON)
    python_path = os.pathsep.join(filter(None, [str(tmp_path / "startup"), os.environ.get("PYTHONPATH")]))
    env, port = environment(tmp_path, SHARDWRIGHT_RECIPES=recipes, PYTHONPATH=python_path), unused_port()
    command = ["dagster", "dev", "-w", TOP / "workspace.yaml", "-h", "127.0.0.1", "-p", port]
    with chromium(tmp_path / "profile") as browser, serving(*command, cwd=tmp_path, env=env):
        eventually(lambda: "Serving dagster-webserver" in (tmp_path / "dagster.log").read_text())
        with dg.DagsterInstance.from_config(env["DAGSTER_HOME"]) as instance:
            yield Site(recipes, f"http://127.0.0.1:{port}", browser, instance)


@pytest.fixture(scope="module")
def site(server):
    server.visit("/assets/broken/index")
    server.click("Skip")  # Dagster's greeting
    return server


def test_a_broken_recipe_shows_its_error_and_a_failed_sensor(site):
    site.visit("/assets/broken/index", "Broken recipe", "unknown key", MARKUP)
    assert not site.has_planted_markup()
    site.visit("/locations/shardwright/sensors/broken_sensor", "broken_sensor")
    eventually(lambda: flip_switch(site.browser), 180)
    (sensor,) = eventually(site.instance.all_instigator_state)
    ticks = partial(site.instance.get_ticks, sensor.instigator_origin_id, sensor.selector_id)
    failed = eventually(lambda: [tick for tick in ticks() if tick.status.name == "FAILURE"])
    assert "unknown key" in failed[0].error.to_string()
    site.visit("/locations/shardwright/sensors/broken_sensor", "Failure")
    eventually(lambda: flip_switch(site.browser), 180)


def test_one_run_builds_a_dataset_that_is_shown_checked_and_repaired(site):
    site.visit("/assets/notes/index")
    assert site.launch("Build the recipe in one run", "Launch Run").is_success
    assert site.instance.get_runs_count(dg.RunsFilter(job_name="build_notes")) == 1
    site.visit("/assets/notes/index", f"{MARKUP}\nsecond line")
    eventually(site.chart_is_drawn, 180)
    assert not site.has_planted_markup()
    words = " ".join(text_of(site.browser).split())
    assert re.search(r"split rows tokens chunks size train 3 \d+ 2 .* val 2 \d+ 1 ", words)
    assert "step in out dropped rejected read 10 9 0 1 has_text 9 8 1 0 tokenize 8 8 0 0 dedup 8 5 3 0" in words
    site.visit("/assets/notes/chunk_plan", "rejected records", "**torn**.jsonl")
    eventually(site.chart_is_drawn, 180)

    latest = site.folder / "notes-out/latest"
    whole, first = tree(latest), manifest_of(latest)["chunks"][0]["file"]
    (latest / first).chmod(0o644)
    (latest / first).write_bytes(bytes(len(whole[first])))
    site.visit("/assets/notes/index")
    assert site.launch("Materialize").is_failure
    site.visit("/assets/notes/index?view=checks&checkDetail=checksums", first)
    assert site.launch("launch the job repair_notes", "Launch Run").is_success
    assert tree(latest) == whole


def test_each_way_back_from_a_broken_line_finishes_the_build(site):
    def tear(number):
        (site.folder / f"raw/{number}.jsonl").write_text('{"n": 0, "text": "whole"}\n{"n": \n')

    def mend(number):
        write_jsonl(
            site.folder / f"raw/{number}.jsonl", [{"n": 0, "text": "whole"}, {"n": 1, "text": f"mend {number}"}]
        )

    def assert_finished():
        direct = quick_build(site.folder, **(keys | {"output": {"path": "direct", "format": "jsonl"}}))
        assert tree(site.folder / "out/latest") == tree(direct.path)
        assert site.facts("docs/index")["digest"] == direct.digest

    keys = yaml.safe_load((site.folder / "docs.yaml").read_text())
    del keys["run"]
    tear(19)
    site.materialize_all("docs", "All")
    failed = site.after_the_backfill()
    site.visit("/assets/docs/pieces", "Failed in", "19.jsonl, row 2")
    mend(19)
    site.visit(f"/runs/{failed.run_id}")
    assert site.launch(r"Re-execute all \(\*\)", "Confirm").is_success
    assert_finished()
    assert site.facts("docs/pieces")["reused"] >= 18

    for number, partitions in [(3, "Failed"), (4, "Failed and missing")]:
        tear(number)
        site.materialize_all("docs", "All")
        assert site.after_the_backfill().is_failure
        mend(number)
        site.materialize_all("docs", partitions)
        assert site.after_the_backfill().is_success
        assert_finished()
        assert [site.facts("docs/pieces")[name] for name in ("built", "reused")] == [1, 0 if number > 3 else 1]


def test_a_backfill_that_is_overtaken_shows_the_newer_dataset(site):
    site.materialize_all("docs", "All")
    write_jsonl(site.folder / "raw/later.jsonl", [{"n": 40, "text": "later"}])
    newer = sw.build(site.folder / "docs.yaml")
    assert site.after_the_backfill().is_success
    site.visit("/assets/docs/index", "This is the newest dataset", newer.path)
    assert site.facts("docs/index")["dagster/row_count"] == 41
