"""`dagster dev` with the project's workspace.yaml, in a real browser."""

import os

import dagster as dg
import pytest

import shardwright as sw
from shardwright.assets.stages import PARTITION_KEYS
from support.browser import chromium, click, text_of
from support.building import tree, write_jsonl
from support.orchestration import FRAGILE, TOP, environment, eventually, facts_of, serving, small_recipe, unused_port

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

    def launch(self, path, partitions, how_many):
        """Materialize what a page shows, as a person would."""
        earlier = self.instance.get_runs_count()
        self.visit(path)
        self.click("Materialize( all)?…")
        eventually(lambda: click(self.browser, partitions) and how_many in text_of(self.browser), 180)
        self.click("Launch .*")
        eventually(lambda: self.instance.get_runs_count() > earlier)
        self.browser.get("about:blank")  # an open page keeps the server busy

    def materialize_all(self, group, partitions="All"):
        """How the backfill ended."""
        self.launch(f"/locations/shardwright/asset-groups/{group}", partitions, "16 partitions selected")
        eventually(lambda: self.instance.get_backfills()[0].status.name.startswith(("COMPLETED", "FAILED")))
        return self.instance.get_backfills()[0].status.name

    def has_planted_markup(self):
        return self.browser.execute_script("""return Boolean(document.querySelector('img[src="/planted"]'))""")


@pytest.fixture
def site(tmp_path):
    recipes = tmp_path / "recipes"
    write_jsonl(recipes / "notes/a.jsonl", [{"text": MARKUP}, {"text": "plain"}])
    (recipes / "notes" / "**torn**.jsonl").write_text("{\n")
    small_recipe(recipes, "notes.yaml", inputs="notes", on_bad_record="skip", output={"path": "notes-out"})
    (recipes / "steps.py").write_text(FRAGILE)
    small_recipe(recipes, "docs.yaml", steps=[{"map": {"function": "steps:fragile"}}])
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


def test_a_person_builds_inspects_and_retries_in_the_browser(site):
    site.visit("/assets/broken/index", "Broken recipe", "unknown key", MARKUP)
    site.click("Skip")  # Dagster's greeting
    assert not site.has_planted_markup()

    assert site.materialize_all("notes") == "COMPLETED_SUCCESS"
    site.visit("/assets/notes/index?view=events", "digest", "samples", MARKUP)
    assert not site.has_planted_markup()
    site.visit("/assets/notes/chunk_plan?view=events", "rejected records", "**torn**.jsonl")
    site.click(".Show Markdown.")
    drawn = """return document.querySelector('img[alt^="Records by length"]')?.naturalWidth"""
    eventually(lambda: site.browser.execute_script(drawn), 180)

    pieces = dg.AssetKey(["docs", "pieces"])
    assert site.materialize_all("docs") == "COMPLETED_FAILED"
    failed = set(PARTITION_KEYS) - site.instance.get_materialized_partitions(pieces)
    assert failed in ({"03"}, {"02", "03"})  # the piece before the failing one may still have been in flight
    (site.folder / "mended").touch()
    site.launch("/assets/docs/pieces", "Failed", f"{len(failed)} partition")
    eventually(lambda: site.instance.get_runs(limit=1)[0].is_finished)
    records = site.instance.fetch_materializations(pieces, limit=100).records
    assert len(records) == 16
    retried = {each.partition_key: facts_of(each.asset_materialization) for each in records[: len(failed)]}
    assert retried.keys() == failed and retried["03"]["built in the run"] == 1

    assert site.materialize_all("docs", "Failed and missing") == "COMPLETED_SUCCESS"
    direct = sw.build(sw.Recipe.from_file(site.folder / "docs.yaml", {"output.path": "direct"}))
    assert tree(site.folder / "out/latest") == tree(direct.path)
