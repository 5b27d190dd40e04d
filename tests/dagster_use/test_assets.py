import base64
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import dagster as dg
import pytest

import shardwright as sw
from shardwright.assets import checks, pictures
from shardwright.assets.stages import PARTITION_KEYS
from shardwright.pipelines import recipe_definitions
from shardwright.resources import Compute, Storage
from support import tracing
from support.building import TOKENIZER, build_json, jsonl_chunks, manifest_of, tree, write_jsonl, write_recipe
from support.clusters import dask_cluster
from support.orchestration import FRAGILE, facts, failure, in_threads, materializations, materialize, small_recipe
from support.s3 import download, upload

STAGES = ["raw_inputs", "pieces", "chunk_plan", "chunks", "index"]


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as fresh:
        yield fresh


def built_directly(folder, **keys):
    return tree(sw.build(small_recipe(folder / "direct", **keys), workers=2).path)


def rows_of(table):
    return [record.data for record in table.records]


def verdicts(result):
    return {each.check_name: each.passed for each in result.get_asset_check_evaluations()}


@pytest.mark.slow
def test_partitions_run_singly_in_reverse_give_the_bytes_of_a_direct_build(tmp_path, threads, instance):
    defs = recipe_definitions(in_threads(small_recipe(tmp_path), threads))
    for stage in STAGES:
        for partition in reversed(PARTITION_KEYS) if stage in ("pieces", "chunks") else [None]:
            assert materialize(defs, f"docs/{stage}", partition=partition, instance=instance).success
    assert tree(tmp_path / "out/latest") == built_directly(tmp_path)


@pytest.mark.slow
def test_a_gpu_step_fails_the_first_asset_without_a_gpu_and_runs_with_one(tmp_path, threads, monkeypatch):
    (tmp_path / "model.py").write_text(
        "import os\ndef seen(_):\n    return {'gpu': os.environ['CUDA_VISIBLE_DEVICES']}"
    )
    recipe = small_recipe(tmp_path, steps=[{"map": {"function": "model:seen", "gpus": 2}}])
    defs = recipe_definitions(in_threads(recipe, threads))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    refused = materialize(defs)
    assert "step seen: `gpus: 2` cannot be met: this machine has 1 GPU" in failure(refused)
    assert not refused.get_asset_materialization_events()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    assert materialize(defs).success
    assert list(sw.open(tmp_path / "out")) == [{"gpu": "4,5"}] * 40


@pytest.mark.slow
def test_index_refuses_and_names_the_missing_chunks_after_one_partition(tmp_path):
    defs = recipe_definitions(small_recipe(tmp_path))
    assert materialize(defs, "docs/raw_inputs", "docs/pieces", "docs/chunk_plan").success
    assert facts(materialize(defs, "docs/chunks", partition="03"), "docs/chunks")["built"] == 2
    message = failure(materialize(defs, "docs/index"))
    assert "chunk 0 of train" in message and "chunk 3 of" not in message
    assert "partitions 00, 01, 02, 04, 05" in message
    assert not (tmp_path / "out/latest").exists()


@pytest.mark.slow
def test_a_stage_run_too_early_says_what_comes_first(tmp_path):
    defs = recipe_definitions(small_recipe(tmp_path))
    assert "materialize raw_inputs first" in failure(materialize(defs, "docs/pieces"))
    assert materialize(defs, "docs/raw_inputs", "docs/pieces", partition="03").success
    assert "Materialize `pieces` partitions 00, 01, 02, 04" in failure(materialize(defs, "docs/chunk_plan"))


@pytest.mark.slow
def test_a_failed_range_leaves_its_finished_partitions_green(tmp_path, instance):
    (tmp_path / "steps.py").write_text(FRAGILE)
    defs = recipe_definitions(small_recipe(tmp_path, steps=[{"map": {"function": "steps:fragile"}}]))
    result = materialize(defs, instance=instance)
    assert "19.jsonl" in failure(result) and "not yet" in failure(result)
    failed = set(PARTITION_KEYS) - instance.get_materialized_partitions(dg.AssetKey(["docs", "pieces"]))
    assert failed in ({"03"}, {"02", "03"})  # the piece before the failing one may still have been in flight

    (tmp_path / "mended").touch()
    retried = facts(materialize(defs, "docs/pieces", partition="03"), "docs/pieces")
    assert (retried["built"], retried["reused"]) == (1, 1)
    assert materialize(defs, "docs/chunk_plan", "docs/chunks", "docs/index").success


@pytest.mark.slow
def test_a_backfill_keeps_to_its_own_snapshot(tmp_path, threads):
    defs, backfill = recipe_definitions(in_threads(small_recipe(tmp_path), threads)), {"dagster/backfill": "abcdefgh"}
    assert materialize(defs, "docs/raw_inputs", tags=backfill).success
    write_jsonl(tmp_path / "raw/later.jsonl", [{"n": 40, "text": "later"}])
    assert facts(materialize(defs, "docs/raw_inputs"), "docs/raw_inputs")["files"] == 21
    rest = [f"docs/{stage}" for stage in STAGES[1:]]
    assert facts(materialize(defs, *rest, tags=backfill), "docs/index")["dagster/row_count"] == 40
    assert facts(materialize(defs, *rest), "docs/index")["dagster/row_count"] == 41


@pytest.mark.slow
def test_versions_follow_the_digests_and_old_definitions_never_build_old_code(tmp_path):
    def versions(result, kind):
        return [materializations(result, f"docs/{stage}")[0].tags[f"dagster/{kind}_version"] for stage in STAGES]

    def code_versions():
        graph = recipe_definitions(recipe).resolve_asset_graph()
        return [graph.get(dg.AssetKey(["docs", stage])).code_version for stage in STAGES]

    (tmp_path / "steps.py").write_text("def mark(record):\n    return record | {'mark': 1}\n")
    steps = [{"map": {"function": "steps:mark"}}]
    recipe = small_recipe(tmp_path, steps=steps)
    defs = recipe_definitions(recipe)
    first, again = materialize(defs), materialize(defs)
    assert versions(first, "data") == versions(again, "data")
    assert versions(first, "data")[-1] == manifest_of(tmp_path / "out/latest")["digest"]
    assert versions(first, "code") == (original := code_versions())
    for key in ("docs/pieces", "docs/chunks"):
        assert [facts(run, key)[fact] for run in (first, again) for fact in ("built", "reused")] == [20, 0, 0, 20]

    small_recipe(tmp_path, steps=steps, chunk={"rows": 8})
    assert [old == new for old, new in zip(original, code_versions(), strict=True)] == [0, 1, 0, 0, 0]
    (tmp_path / "steps.py").write_text("def mark(record):\n    return record | {'mark': 2}\n")
    assert not set(code_versions()) & set(original)
    assert not set(versions(materialize(defs), "data")) & set(versions(first, "data"))
    chunks = jsonl_chunks(tmp_path / "out/latest")["train"]
    assert [[record["mark"] for record in chunk] for chunk in chunks] == [[2] * 8] * 5


@pytest.mark.slow
def test_materializations_describe_the_build(tmp_path):
    steps = [{"tokenize": {"tokenizer": str(TOKENIZER), "field": "text"}}]
    recipe = small_recipe(tmp_path, steps=steps, shuffle=False, on_bad_record="skip")
    (tmp_path / "raw/torn.jsonl").write_text('{"text": \n')
    result = materialize(recipe_definitions(recipe))
    plan, index = facts(result, "docs/chunk_plan"), facts(result, "docs/index")
    counts = [(row["step"], row["in"], row["out"], row["rejected"]) for row in rows_of(index["counts"])]
    assert counts[:2] == [("read", "41", "40", "1"), ("tokenize", "40", "40", "0")]
    assert [column.name for column in index["dagster/column_schema"].columns] == ["n", "input_ids"]
    assert index["sample 2 of train"].endswith("\n` (decoded): record 1 record 1  `")
    assert [(row["file"], row["row"]) for row in rows_of(plan["rejected records"])] == [("torn.jsonl", "1")]
    assert len(bars(index["chunk sizes"])) == 20 and len(bars(plan["record lengths"])) > 3
    assert result.success and verdicts(result) == {"complete": True, "checksums": True, "rejected_share": False}
    assert verdicts(materialize(recipe_definitions(recipe, max_rejected=0.03)))["rejected_share"]


def bars(markdown):
    image = ElementTree.fromstring(base64.b64decode(re.search(r"data:image/svg\+xml;base64,(.*)\)", markdown)[1]))
    return [int(foot) - int(top) for foot, top in re.findall(r"(\d+)V(\d+)", image[0].get("d"))]


@pytest.mark.slow
def test_mixing_and_packing_show_what_they_drop(tmp_path, threads):
    keys = {
        "inputs": [{"path": "raw/0.jsonl", "weight": 1}, {"path": "raw/1?.jsonl", "weight": 1}],
        "steps": [{"tokenize": {"tokenizer": str(TOKENIZER), "field": "text"}}],
        "mix": {"by": "rows", "total": 12, "exhausted": "repeat"},
        "pack": {"length": 4096},
    }
    result = materialize(recipe_definitions(in_threads(small_recipe(tmp_path, **keys), threads)))
    dropped = {row["step"]: row["dropped"] for row in rows_of(facts(result, "docs/index")["counts"])}
    assert (dropped["mix"], dropped["pack"]) == ("14", "0 tokens")  # 6 of 20 are taken, and 2 three times each


@pytest.mark.slow
def test_each_input_shows_its_tokens_reasons_epochs_and_examples_as_text(tmp_path, threads):
    markup = "<img src=x> **short**"
    tracing.write_corpus(tmp_path)
    write_jsonl(tmp_path / "books" / "0.jsonl", [{"text": markup}, {"text": "long enough to stay in the data"}])
    inputs = [each | {"weight": 1} for each in tracing.INPUTS]
    keys = {"steps": [tracing.IS_LONG, tracing.TOKENIZE], "mix": {"total": 6, "exhausted": "repeat"}}
    result = materialize(
        recipe_definitions(in_threads(write_recipe(tmp_path, "docs.yaml", inputs=inputs, **keys), threads))
    )
    plan, index = facts(result, "docs/chunk_plan"), facts(result, "docs/index")
    tokens = str(len(tracing.tokens_of("long enough to stay in the data")))
    own = [(row["step"], row["out"], row["tokens out"]) for row in rows_of(index["counts by input"])[3:]]
    assert own == [("read", "2", ""), ("is_long", "1", ""), ("tokenize", "1", tokens)]
    assert list(rows_of(index["reasons for drops"])[-1].values()) == ["is_long", "books", "filtered out", "1"]
    assert list(rows_of(index["mix"])[-1].values()) == ["train", "books", "3 rows", "50.0%", "3"]
    assert len(bars(index["record lengths of books"])) == 1
    example = rows_of(plan["dropped records"])[-1]
    assert (example["record"], example["text"]) == ("0.jsonl (books), row 1", f'{{"text": "{markup}"}}')


def test_pictures_are_to_scale_and_stay_small():
    full, also_full, tail = bars(pictures.chunk_sizes([100, 100, 25]))
    assert full == also_full == 4 * tail
    assert len(pictures.chunk_sizes(range(10**9, 10**9 + 320_000))) < 1000  # or Dagster asks for a click
    assert len(pictures.record_lengths("tokens", [2**n for n in range(33)], [1] * 31 + [10**12])) < 1000


@pytest.mark.slow
def test_checks_find_damage_and_read_everything_when_run_alone(tmp_path, monkeypatch):
    def check():
        job = dg.define_asset_job("checking", dg.AssetSelection.all_asset_checks())
        alone = dg.Definitions.merge(defs, dg.Definitions(jobs=[job])).resolve_job_def("checking")
        return alone.execute_in_process(raise_on_error=False)

    def checked(result):
        return next(e.metadata["checked"].value for e in result.get_asset_check_evaluations() if "sum" in e.check_name)

    monkeypatch.setattr(checks, "SPOT_CHECK_BYTES", 1)
    defs = recipe_definitions(small_recipe(tmp_path))
    assert checked(materialize(defs)) == 1
    chunk = tmp_path / "out/latest" / manifest_of(tmp_path / "out/latest")["chunks"][7]["file"]
    chunk.chmod(0o644)
    chunk.write_bytes(chunk.read_bytes().replace(b"record", b"Record"))
    result = check()
    assert not result.success and checked(result) == 20
    assert verdicts(result) == {"complete": True, "checksums": False, "rejected_share": True}
    chunk.write_bytes(b"")
    assert not verdicts(check())["complete"]


@pytest.mark.slow
def test_resources_move_the_output_and_the_work_and_change_no_byte(tmp_path, monkeypatch):
    (tmp_path / "steps.py").write_text(
        "import os, sys\ndef note(record):\n    assert 'dagster' not in sys.modules\n"
        "    open(os.path.dirname(__file__) + f'/worker-{os.getpid()}', 'w').close()\n    return record\n"
    )
    monkeypatch.chdir(tmp_path)
    keys = {"steps": [{"map": {"function": "steps:note"}}]}
    recipe = small_recipe(tmp_path, **keys, run={"executor": "dask", "address": "tcp://127.0.0.1:1"})
    defs = recipe_definitions(
        recipe, storage=Storage(output="sets", work="caches"), compute=Compute(executor="local", workers=3)
    )
    assert materialize(defs).success
    assert len(list(tmp_path.glob("worker-*"))) == 3
    assert not any(Path(f"/proc/{each.name.partition('-')[2]}").exists() for each in tmp_path.glob("worker-*"))
    assert (tmp_path / "caches/docs").is_dir() and not (tmp_path / "out").exists()
    (tmp_path / "direct").mkdir()
    (tmp_path / "direct/steps.py").write_text((tmp_path / "steps.py").read_text())
    direct = build_json(small_recipe(tmp_path / "direct", **keys))  # a fork of this process would hold Dagster
    assert tree(tmp_path / "sets/docs/latest") == tree(direct["path"])

    wrong = {"resources": {"shardwright_compute": {"config": {"workers": 0}}}}
    assert failure(materialize(defs, run_config=wrong)).startswith("shardwright_compute.workers")


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"shuffle": False}, {"output": {"format": "parquet", "mode": "replace"}}, {"output": {"mode": "append"}}],
    ids=["versions", "replace", "append"],
)
def test_every_kind_of_build_follows_a_new_file(tmp_path, threads, keys):
    defs = recipe_definitions(in_threads(small_recipe(tmp_path, **keys), threads))
    direct = in_threads(small_recipe(tmp_path / "direct", **keys), threads)
    for step in range(3):
        if step == 2:
            for folder in (tmp_path, tmp_path / "direct"):
                write_jsonl(folder / "raw/later.jsonl", [{"n": 40, "text": "later"}])
        result = materialize(defs)
        assert result.success and all(verdicts(result).values())
        assert tree(facts(result, "docs/index")["path"]) == tree(sw.build(direct).path)


@pytest.mark.slow
def test_a_dask_cluster_builds_the_same_dataset_from_a_bucket_into_a_bucket(tmp_path, bucket):
    (tmp_path / "steps.py").write_text(
        "import os\ndef where(record):\n    return record | {'on': os.environ.get('ON', 'this machine')}\n"
    )
    recipe = small_recipe(tmp_path, inputs=f"{bucket}/raw", steps=[{"map": {"function": "steps:where"}}])
    upload(tmp_path / "raw", f"{bucket}/raw")
    with dask_cluster({"ON": "the cluster"}) as (address, _):
        compute = Compute(executor="dask", address=address)
        result = materialize(recipe_definitions(recipe, storage=Storage(output=bucket), compute=compute))
    assert result.success and all(verdicts(result).values())
    index = facts(result, "docs/index")
    assert index["path"].startswith(f"{bucket}/docs/versions/") and not (tmp_path / "out").exists()
    assert "on: the cluster" in index["sample 1 of train"]
    with mock.patch.dict(os.environ, ON="the cluster"):
        assert download(index["path"]) == tree(sw.build(recipe).path)


@pytest.mark.slow
def test_no_credential_reaches_the_event_log(tmp_path):
    (tmp_path / "steps.py").write_text(
        "def fetch(record):\n    raise ValueError('https://ann:hunter' + '2@127.0.0.1/x?sig=hunter' + '2 refused')\n"
    )
    for mode in ("fail", "skip"):
        steps = [{"filter": {"function": "steps:fetch"}}]
        inputs = [{"path": "raw/0.jsonl", "steps": steps}, {"path": "raw/1.jsonl"}]
        with dg.DagsterInstance.ephemeral() as instance:
            defs = recipe_definitions(small_recipe(tmp_path, inputs=inputs, on_bad_record=mode))
            log = dg.serialize_value(instance.all_logs(materialize(defs, instance=instance).run_id))
        assert "https://127.0.0.1/x refused" in log and "hunter2" not in log
