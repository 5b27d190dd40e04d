import subprocess
import sys

import dagster as dg
import pytest
from markdown_it import MarkdownIt

from shardwright import RecipeError
from shardwright.assets.metadata import text_block, verbatim
from shardwright.pipelines import recipe_definitions
from shardwright.pipelines.recipes import folder_definitions
from support.orchestration import failure, materializations, materialize, small_recipe


def description(defs, name):
    return defs.resolve_asset_graph().get(dg.AssetKey([name, "index"])).description


def test_a_recipe_is_a_chain_of_five_assets_with_a_job_a_sensor_and_a_schedule(tmp_path):
    defs = recipe_definitions(small_recipe(tmp_path, run={"schedule": "0 3 * * *"}), deps=["export"])
    dg.Definitions.validate_loadable(defs)
    graph, above = defs.resolve_asset_graph(), dg.AssetKey("export")
    for stage in ("raw_inputs", "pieces", "chunk_plan", "chunks", "index"):
        node = graph.get(dg.AssetKey(["docs", stage]))
        keys = node.partitions_def and node.partitions_def.get_partition_keys()
        assert keys == ([f"{n:02d}" for n in range(16)] if stage in ("pieces", "chunks") else None)
        parents = {above, dg.AssetKey(["docs", "pieces"])} if stage == "chunks" else {above}
        assert (node.group_name, node.parent_keys) == ("docs", parents)
        above = node.key
    assert defs.resolve_sensor_def("docs_sensor").job_name == "build_docs"
    assert defs.resolve_schedule_def("docs_schedule").cron_schedule == "0 3 * * *"
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_recipes_merge_and_build_in_one_run(tmp_path):
    defs = dg.Definitions.merge(*(recipe_definitions(small_recipe(tmp_path / n, f"{n}.yaml")) for n in "ab"))
    assert not defs.schedules
    assert materialize(defs).success
    assert (tmp_path / "a/out/latest").is_dir() and (tmp_path / "b/out/latest").is_dir()


@pytest.mark.parametrize(
    ("given", "name"),
    [("web-text v1.2", "web_text_v1_2"), ("2024", "2024"), ("class", "class"), ("café/x", "caf__x")],
)
def test_names_become_valid_in_dagster(tmp_path, given, name):
    defs = recipe_definitions(small_recipe(tmp_path, name=given, run={"schedule": "@daily"}))
    dg.Definitions.validate_loadable(defs)
    assert description(defs, name).startswith("The published dataset")


@pytest.mark.slow
def test_broken_recipes_are_reported_and_hide_no_other(tmp_path):
    small_recipe(tmp_path, "good.yml")
    small_recipe(tmp_path, "typo.yaml", name="named", shufle=True)
    small_recipe(tmp_path, "code.yaml", steps=[{"map": {"function": "absent:f"}}])
    small_recipe(tmp_path, "cron.yaml", run={"schedule": "nightly"})
    small_recipe(tmp_path, "twin-a.yaml")
    small_recipe(tmp_path, "twin_a.yaml")
    small_recipe(tmp_path, "数据.yaml")
    (tmp_path / "torn.yaml").write_text("inputs: [")
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    problems = {
        "named": "did you mean 'shuffle'",
        "code": "no absent.py beside the recipe",
        "cron": "'nightly' is not a cron schedule",
        "twin_a": "give each its own `name`",
        "__": "ASCII letters",
        "torn": "not valid YAML",
    }
    defs = folder_definitions(tmp_path)
    assert defs.resolve_asset_graph().all_group_names == {"good", *problems}
    result = materialize(defs)
    assert materializations(result, "good/index") and not result.success
    failures = {e.step_key: e.step_failure_data.user_failure_data for e in result.get_step_failure_events()}
    for name, problem in problems.items():
        assert problem in description(defs, name) and problem in failures[f"{name}__raw_inputs"].description


def test_an_error_of_any_kind_hides_no_other_recipe(tmp_path):
    small_recipe(tmp_path)
    (tmp_path / "endless.yaml").write_text("inputs: &self [*self]")
    defs = folder_definitions(tmp_path)
    assert description(defs, "endless").startswith("Broken recipe")
    assert description(defs, "docs").startswith("The published dataset")


@pytest.mark.slow
def test_a_recipe_that_breaks_or_is_mended_is_taken_as_it_is_now(tmp_path):
    defs = recipe_definitions(small_recipe(tmp_path, shufle=True))
    small_recipe(tmp_path)
    assert materialize(defs, "docs/raw_inputs").success
    small_recipe(tmp_path, inputs="absent/*.jsonl")
    assert failure(materialize(defs, "docs/raw_inputs")).startswith("no file matches")


def test_wrong_calls_are_clear_errors(tmp_path):
    for path in (tmp_path, tmp_path / "absent.yaml"):
        with pytest.raises(RecipeError, match="SHARDWRIGHT_RECIPES"):
            folder_definitions(path)
    for name in ("max_rejected", "quiet_seconds"):
        with pytest.raises(RecipeError, match=name):
            recipe_definitions("docs.yaml", **{name: -1})


def test_text_in_markdown_stays_text_and_keeps_its_lines():
    text = "```\n![a](http://127.0.0.1/a.png)\r<b>bold</b> `\n\n# title\\\n~~~\n  - indented\n|a|\n|-|"
    opening, inline, _ = MarkdownIt("commonmark").enable("table").parse(verbatim(text))
    assert opening.type == "paragraph_open"
    assert {token.type for token in inline.children[::2]} == {"code_inline"}
    assert {token.type for token in inline.children[1::2]} == {"hardbreak"}
    assert [token.content.replace("\xa0", " ").rstrip() for token in inline.children[::2]] == text.splitlines()
    assert 900 < len(text_block("`long`\n" * 10_000).value) < 1000  # or Dagster asks for a click


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, shardwright.pipelines; assert not {'dagster', 'pyarrow', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
