"""The real client against the Hub on the loopback interface."""

import json
import re

import pytest
from click.testing import CliRunner

import shardwright as sw
from shardwright.cli import command_line
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from support.building import TOKENIZER, manifest_of, quick_build, tree, write_jsonl
from support.loading import run_python
from support.tracing import traced

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # the client's own

REPO, URL = "lab/set", "hf://datasets/lab/set"
RECORDS = [{"n": n, "text": f"Net number {n} is mended."} for n in range(12)]


@pytest.fixture(autouse=True)
def logged_in(hub, monkeypatch):
    hub.token, hub.page_size, hub.quota = "hf_only_for_tests", 100, 10_000
    monkeypatch.setenv("HF_TOKEN", hub.token)


def built(folder, records=RECORDS, **keys):
    write_jsonl(folder / "raw" / "a.jsonl", records)
    return quick_build(folder, **{"chunk": {"rows": 2}} | keys)


def on_hub(hub, branch="main"):
    return hub.commits[REPO, hub.branches[REPO, branch]]


def without_card(files):
    return {name: data for name, data in files.items() if name != "README.md"}


def test_token_shards_arrive_in_one_commit_and_load(hub, tmp_path):
    steps = [{"tokenize": {"tokenizer": str(TOKENIZER)}}]
    result = built(tmp_path, steps=steps, chunk={"tokens": 40}, output={"format": "npy"})
    done = CliRunner().invoke(command_line, ["push", str(tmp_path / "out"), URL])
    assert done.stdout == f"{URL}@{hub.branches[REPO, 'main']}\n"
    assert [without_card(files) for files in hub.commits.values()] == [{}, tree(result)]
    assert on_hub(hub)["README.md"].decode() == CliRunner().invoke(command_line, ["card", result.path, URL]).stdout
    assert hub.public == set()
    there, here = (sw.TokenLoader(place, 2, 8) for place in (done.stdout.strip(), result.path))
    assert [there.next_batch()[0].tolist() for _ in range(6)] == [here.next_batch()[0].tolist() for _ in range(6)]


@pytest.mark.slow
def test_the_cards_own_code_loads_each_format_that_datasets_reads(hub, tmp_path):
    outputs = {
        "parquet": {"filename": "part-{index}.parquet"},  # by name, part-10 would come before part-2
        "jsonl": {"compression": "gzip"},
        "hf": {},
        "webdataset": {},
    }
    splits, programs = {"held-out": {"rows": 1}, "train": "rest"}, []
    for name, options in outputs.items():
        output = {"path": name, "format": name, "origins": True} | options
        result = built(tmp_path, splits=splits, chunk={"rows": 1}, output=output)
        if name == "jsonl":
            hub.commit("lab/jsonl", {"train/mine.jsonl.gz": b"not a shard"})
        sw.push(result, f"hf://datasets/lab/{name}" + "/in/folder" * (name == "hf"))
        readme = hub.commits[f"lab/{name}", hub.branches[f"lab/{name}", "main"]]["README.md"].decode()
        programs.append(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    code = """
import json, sys, datasets
datasets.config.USE_PARQUET_EXPORT = False  # that would ask another host
found = []
for program in sys.argv[1:]:
    exec(program)
    found.append([row.get("json", row) for row in rows])
print(json.dumps([found, list(load_dataset("lab/parquet", split="held_out"))]))
"""
    assert run_python(code, *programs) == [[RECORDS[1:]] * 4, RECORDS[:1]]


def test_a_second_push_sends_only_what_changed_and_removes_only_our_files(hub, tmp_path):
    mine = {"notes.txt": b"mine", "train/extra.bin": b"mine too", ".gitignore": b"*.parquet\n*.json\n"}
    hub.commit(REPO, mine | {"README.md": b"---\nlicense: mit\n---\nMy words.\n"})
    first = sw.push(built(tmp_path), URL)
    assert sw.push(tmp_path / "out", URL) == first
    hub.commit(REPO, on_hub(hub) | {"README.md": on_hub(hub)["README.md"] + b"More words.\n"})
    hub.uploads.clear()

    second = built(tmp_path, RECORDS[:7])
    sw.push(second, URL)
    assert hub.uploads == [tree(second)["train/shard-00003.parquet"]]
    assert without_card(on_hub(hub)) == tree(second) | mine
    readme = on_hub(hub)["README.md"].decode()
    assert all(readme.count(part) == 1 for part in ("license: mit", "My words.", "More words.", "7 rows"))
    assert "12 rows" not in readme
    assert (len(sw.open(first)), len(sw.open(URL))) == (12, 7)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/shard-00001.parquet", b"mine", "holds train/shard-00001.parquet, which Shardwright did not"),
        ("manifest.json", b"{}", "holds manifest.json, which Shardwright did not"),
        ("README.md", b"---\nconfigs: [{config_name: default}]\n---\n", "config 'default' that Shardwright did not"),
        ("README.md", b"---\n[\n---\n", "README.md of lab/set cannot be read"),
    ],
)
def test_what_is_not_ours_is_never_overwritten(hub, tmp_path, name, content, message):
    hub.commit(REPO, {name: content})
    with pytest.raises(sw.DataError, match=message):
        sw.push(built(tmp_path), URL)
    assert (on_hub(hub), hub.uploads) == ({name: content}, [])


def test_a_push_that_breaks_off_shows_nothing_and_resumes(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.uploading.pushing._BATCH_BYTES", 1)
    sw.push(built(tmp_path, RECORDS[::-1]), URL)
    before, result = on_hub(hub), built(tmp_path)
    shards = [data for name, data in tree(result).items() if name.endswith(".parquet")]
    hub.uploads.clear()
    hub.refuse_upload(shards[3])
    with pytest.raises(sw.StorageError, match=r"cannot push to .*shard-00003"):
        sw.push(result, URL)
    assert (on_hub(hub), hub.uploads) == (before, shards[:3])
    sw.push(result, URL)
    assert (without_card(on_hub(hub)), hub.uploads) == (tree(result), shards)


def test_rate_limits_are_waited_out(hub, tmp_path, monkeypatch):
    result, waits = built(tmp_path), []
    monkeypatch.setattr("time.sleep", lambda seconds: (waits.append(seconds), hub.move_clock(seconds)))
    hub.quota = 2
    for part in ("/repos/create", "/tree/", "/preupload/", "/objects/batch", "/commit/"):
        hub.limit_rate(part)
    sw.push(result, URL)
    assert (without_card(on_hub(hub)), hub.pending_faults) == (tree(result), [])
    assert len(waits) == sum(status == 429 for _, _, status in hub.requests) and max(waits) > 250


def test_a_commit_by_someone_else_meanwhile_is_kept(hub, tmp_path):
    count = hub.count

    def commit_first(path):
        if "/commit/" in path and not on_hub(hub):
            hub.commit(REPO, {"README.md": b"Just written."})
        return count(path)

    hub.count = commit_first
    sw.push(result := built(tmp_path), URL)
    assert without_card(on_hub(hub)) == tree(result) and b"Just written." in on_hub(hub)["README.md"]


def test_a_commit_whose_reply_is_lost_is_not_made_twice(hub, tmp_path):
    hub.lose_reply_to_commit()
    assert sw.push(built(tmp_path), URL) == f"{URL}@{hub.branches[REPO, 'main']}"
    assert (len(hub.commits), hub.pending_faults) == (2, [])


def test_the_evaluation_items_that_a_report_quotes_stay_behind(hub, tmp_path):
    (tmp_path / "e.txt").write_text(question := "What is the capital of France?")
    step = {"decontaminate": {"against": "e.txt", "report": True}}
    result = built(tmp_path, [*RECORDS, RECORDS[0] | {"text": question}], steps=[step])
    assert b"capital of France" in tree(result)["dropped.jsonl"]
    sw.push(result, URL)
    assert not any(b"capital of France" in content for content in on_hub(hub).values())
    assert json.loads(on_hub(hub)["manifest.json"])["withheld"] == ["dropped.jsonl"]


@pytest.mark.slow
def test_rejected_records_stay_behind_unless_asked_for(hub, tmp_path):
    result = built(
        tmp_path, [*RECORDS, {"n": 12}], dedup={"field": "text"}, on_bad_record="skip", output={"origins": True}
    )
    sw.push(result, URL, with_rejected=True)
    assert without_card(on_hub(hub)) == tree(result) and "rejected.jsonl" in tree(result)
    address = sw.push(result, URL)
    assert "rejected.jsonl" not in on_hub(hub)
    assert verify(locate(address), 1).endswith(f"digest {result.digest}")
    assert traced(address, "--file", "a.jsonl", "--record", 3)[0]["output_row"] == 2


def test_only_a_new_repository_is_made_public(hub, tmp_path, capsys):
    sw.push(result := built(tmp_path), URL)
    sw.push(result, URL, public=True)
    assert "lab/set exists and is private" in capsys.readouterr().err
    sw.push(result, f"{URL}-open", public=True)
    assert hub.public == {"lab/set-open"}


def test_a_branch_is_pushed_to_alone(hub, tmp_path):
    for branch in ("main", "next"):
        hub.commit(REPO, {}, branch)
    sw.push(result := built(tmp_path), f"{URL}@next")
    assert (on_hub(hub), without_card(on_hub(hub, "next"))) == ({}, tree(result))
    with pytest.raises(sw.StorageError, match="no such branch"):
        sw.push(result, f"{URL}@nxet")


def test_a_damaged_shard_is_not_published(hub, tmp_path):
    result = built(tmp_path, output={"mode": "replace"})
    shard = tmp_path / "out" / manifest_of(result)["chunks"][2]["file"]
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(sw.DataError, match=r"shard-00002\.parquet is missing or damaged"):
        sw.push(result, URL)
    assert on_hub(hub) == {}


def test_wrong_calls_are_refused_before_anything_is_made(hub, tmp_path, monkeypatch):
    result = built(tmp_path)
    with pytest.raises(sw.RecipeError, match="write it as hf://datasets/OWNER/NAME"):
        sw.push(result, REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    with pytest.raises(sw.StorageError, match="set HF_TOKEN"):
        sw.push(result, URL)
    monkeypatch.setattr("shardwright.uploading.pushing.MOST_FILES_IN_A_FOLDER", 5)
    with pytest.raises(sw.RecipeError, match="5 files in a folder, and this is 6"):
        sw.push(result, URL)
    assert hub.commits == {}


@pytest.mark.slow
def test_a_dataset_on_s3_is_pushed_from_there(hub, bucket, tmp_path):
    sw.push(built(tmp_path, output={"path": f"{bucket}/out"}), URL)
    assert list(sw.open(URL)) == RECORDS
