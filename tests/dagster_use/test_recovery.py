"""The ways back from a failure, in this process. test_ui.py takes the main ones in a browser."""

from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest

import shardwright as sw
from shardwright.pipelines import recipe_definitions
from support.building import manifest_of, write_jsonl
from support.orchestration import facts, failure, in_threads, materializations, materialize, small_recipe

pytestmark = pytest.mark.slow

LATER_STAGES = ["docs/pieces", "docs/chunk_plan", "docs/chunks", "docs/index"]


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as fresh:
        yield fresh


@pytest.fixture
def definitions(tmp_path):
    with ThreadPoolExecutor(1) as threads:
        yield lambda **keys: recipe_definitions(in_threads(small_recipe(tmp_path, **keys), threads))


def test_a_stage_that_is_run_alone_goes_on_from_a_mended_file(tmp_path, definitions, instance):
    """The fault is found only when planning, so no stage reads the file again and sees that it has changed."""
    defs = definitions(on_bad_record="skip", max_rejected=0)
    (tmp_path / "raw/torn.jsonl").write_text("{\n")
    assert "torn.jsonl" in failure(materialize(defs, instance=instance))
    assert "torn.jsonl" in failure(materialize(defs, "docs/chunk_plan", instance=instance))
    write_jsonl(tmp_path / "raw/torn.jsonl", [{"n": 40, "text": "mended"}])
    result = materialize(defs, "docs/chunk_plan", instance=instance)
    assert result.success and facts(result, "docs/raw_inputs")["files"] == 21
    assert [facts(result, "docs/pieces")[name] for name in ("built", "reused")] == [1, 20]


def test_later_stages_go_on_from_a_mended_recipe(tmp_path, definitions):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/torn.jsonl").write_text("{\n")
    assert "torn.jsonl" in failure(materialize(definitions()))
    assert facts(materialize(definitions(on_bad_record="skip"), *LATER_STAGES), "docs/index")["rejected"] == 1


def test_a_run_that_listed_the_inputs_itself_does_not_chase_a_changing_file(tmp_path, definitions):
    (tmp_path / "steps.py").write_text(
        "import os\ndef append(record):\n"
        "    with open(os.path.dirname(__file__) + '/raw/19.jsonl', 'a') as file:\n        file.write('{}\\n')\n"
        "    return record\n"
    )
    result = materialize(definitions(steps=[{"map": {"function": "steps:append"}}]))
    assert "changed while the build was using it" in failure(result)
    assert len(materializations(result, "docs/raw_inputs")) == 1


def test_index_does_what_the_graph_shows_as_done_for_older_inputs(tmp_path, definitions, instance):
    defs = definitions(shuffle=False)
    whole_job = defs.resolve_job_def("build_docs")
    assert whole_job.execute_in_process(instance=instance, partition_key="03").success  # it does the others too
    write_jsonl(tmp_path / "raw/later.jsonl", [{"n": 40, "text": "later"}])
    assert materialize(defs, "docs/raw_inputs", instance=instance).success
    result = materialize(defs, "docs/index", instance=instance)
    assert facts(result, "docs/index")["dagster/row_count"] == 41
    assert [facts(result, "docs/chunks")[name] for name in ("built", "reused")] == [1, 20]


def test_stages_left_with_older_inputs_do_not_replace_a_newer_dataset(tmp_path, definitions):
    defs, backfill = definitions(output={"mode": "replace"}), {"dagster/backfill": "abcdefgh"}
    assert materialize(defs, "docs/raw_inputs", tags=backfill).success
    write_jsonl(tmp_path / "raw/later.jsonl", [{"n": 40, "text": "later"}])
    assert materialize(defs).success
    result = materialize(defs, *LATER_STAGES, tags=backfill)
    assert facts(result, "docs/index")["dagster/row_count"] == len(sw.open(tmp_path / "out")) == 41


def test_the_repair_job_mends_an_earlier_append(tmp_path, definitions):
    defs = definitions(shuffle=False, output={"mode": "append"})
    assert materialize(defs).success
    first = tmp_path / "out" / manifest_of(tmp_path / "out")["chunks"][0]["file"]
    whole = first.read_bytes()
    first.chmod(0o644)
    first.write_bytes(b"x" * first.stat().st_size)
    result = materialize(defs, "docs/raw_inputs", "docs/index")
    (checksums,) = [each for each in result.get_asset_check_evaluations() if not each.passed]
    assert first.name in checksums.description and "repair_docs" in checksums.description
    assert defs.resolve_job_def("repair_docs").execute_in_process().success
    assert first.read_bytes() == whole
