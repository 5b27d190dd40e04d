"""Chunks that are written among the pieces, and `run.keep_pieces: false`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwright as sw
from shardwright.core import manifest
from shardwright.core.storage import locate
from shardwright.engine.chunks import writing
from shardwright.engine.pieces import staging
from support import killing
from support.building import build_json, quick_build, quick_recipe, tree, write_jsonl, write_recipe
from support.clusters import wait_until
from support.corpus import documents, write_corpus

pytestmark = pytest.mark.slow

FILES = 24
KEEPING = {"memory": "100kB"}
FREEING = KEEPING | {"keep_pieces": False}

WATCHING = """
import json, os, time
from pathlib import Path

def setup():
    with open(Path(__file__).with_name("setups"), "a") as log:
        print(os.getpid(), file=log)

def watch(record, state=None):
    if record["id"].endswith("/0"):
        time.sleep(0.03)  # a plan runs on a thread, which needs its chance
        folder = Path(__file__).parent
        seen = [len(list(folder.glob(f"out/.work/{each}"))) for each in ("pieces/*.blocks", "receipts/[!.]*")]
        with open(folder / "seen.jsonl", "a") as log:
            print(json.dumps(seen), file=log)
    return True

def passed_on(record):
    watch(record)
    return record

def doubling(record):
    return [passed_on(record)] * (1 + record["id"].endswith(os.environ["DOUBLED"]))
"""
WATCH = {"filter": {"function": "watching:watch", "checkpoint": False}}
TOKENIZE = {"tokenize": {"tokenizer": "tokenizer.json"}}
ROWS = {"steps": [WATCH], "chunk": {"rows": 70}}
TOKENS = {"steps": [WATCH, TOKENIZE], "chunk": {"tokens": 5000}, "output": {"format": "npy"}}
COUNT = {"steps": [{"map": {"function": "watching:passed_on", "checkpoint": False}}], "chunk": {"count": 6}}


@pytest.fixture
def folder(tmp_path):
    write_corpus(tmp_path, files=0)
    for number in range(FILES):
        write_jsonl(tmp_path / "raw" / f"{number:02d}.jsonl", documents(f"part-{number}", 60))
    (tmp_path / "watching.py").write_text(WATCHING)
    return tmp_path


def most_seen(folder):
    """The most staged pieces, and the most chunks, that a step has met since the last call."""
    lines = (folder / "seen.jsonl").read_text().splitlines()
    (folder / "seen.jsonl").unlink()
    return list(map(max, zip(*map(json.loads, lines), strict=True)))


def clean(folder, keys):
    """With the default budget, so small a build writes no chunk early."""
    output = keys.get("output", {}) | {"path": f"clean-{len(list(folder.glob('clean-*')))}"}
    return tree(quick_build(folder, **keys | {"output": output}).path)


@pytest.mark.parametrize(
    "keys",
    [
        ROWS,
        TOKENS,
        TOKENS | {"splits": {"val": {"chunks": 1}, "train": "rest"}, "dedup": {"field": "text"}},
        TOKENS | {"pack": {"length": 64}, "output": {"format": "litdata", "origins": True}},
        ROWS | {"splits": {"val": {"fraction": 0.4}, "train": "rest"}, "output": {"format": "hf"}},
        ROWS | {"splits": {"val": {"rows": 100}, "train": "rest"}, "output": {"format": "webdataset"}},
    ],
)
def test_chunks_are_written_and_pieces_freed_while_later_pieces_run(folder, keys):
    result = quick_build(folder, **keys, run=FREEING)
    staged, written = most_seen(folder)
    assert staged <= FILES * 2 // 3 and written >= result.chunks_built // 3
    assert (result.pieces_built, result.chunks_reused) == (FILES, 0)
    assert not list(folder.glob("out/.work/pieces/*.blocks")) and not list(folder.glob("out/.work/scattered/*"))
    assert tree(result.path) == clean(folder, keys)


def test_a_slow_chunk_holds_up_no_later_one_and_none_is_written_twice(folder, monkeypatch):
    written, real = [], writing.write_chunk

    def write_chunk(cache, writer, planned, *rest):
        if planned.index == 0:
            wait_until(lambda: len(written) >= 5)
        written.append(planned.index)
        return real(cache, writer, planned, *rest)

    with monkeypatch.context() as patched, ThreadPoolExecutor(2) as threads:
        patched.setattr(writing, "write_chunk", write_chunk)
        result = sw.build(quick_recipe(folder, threads, **ROWS, run=FREEING | {"workers": 2}))
    assert written.index(0) >= 5
    assert (sorted(written), result.pieces_built) == (list(range(result.chunks_built)), FILES)
    assert tree(result.path) == clean(folder, ROWS)


def test_a_worker_with_no_piece_left_writes_a_chunk_which_then_holds_up_no_other(folder, monkeypatch):
    for file in sorted(folder.glob("raw/*"))[3:]:
        file.unlink()
    begun, written, write, build = [], [], writing.write_chunk, staging.try_piece

    def try_piece(runner, task):
        if task.number == 2:
            wait_until(lambda: begun, 30)
        return build(runner, task)

    def write_chunk(cache, writer, planned, *rest):
        begun.append(planned.index)
        if planned.index == 0:
            wait_until(lambda: written, 30)
        written.append(planned.index)
        return write(cache, writer, planned, *rest)

    keys = COUNT | {"chunk": {"count": 2}}
    with monkeypatch.context() as patched, ThreadPoolExecutor(2) as threads:
        patched.setattr(staging, "try_piece", try_piece)
        patched.setattr(writing, "write_chunk", write_chunk)
        result = sw.build(quick_recipe(folder, threads, **keys, run=KEEPING | {"workers": 2}))
    assert (begun, written) == ([0, 1], [1, 0])
    assert tree(result.path) == clean(folder, keys)


@pytest.mark.parametrize(
    ("doubled", "rows", "wastes_work"),
    [("/7", [244] * 6, False), (f"part-{FILES - 1}/7", [241] + [240] * 5, True)],
    ids=["in every file", "in the last file"],
)
def test_a_count_of_chunks_is_exact_though_a_step_adds_records(folder, doubled, rows, wastes_work, monkeypatch):
    monkeypatch.setenv("DOUBLED", doubled)
    keys = COUNT | {"steps": [{"flat_map": {"function": "watching:doubling", "checkpoint": False}}]}
    result = quick_build(folder, **keys, run=KEEPING)
    assert [chunk.rows for chunk in manifest.find(locate(result.path))[1].chunks] == rows
    assert (len(list(folder.glob("out/.work/receipts/[!.]*"))) > 6) == wastes_work
    assert tree(result.path) == clean(folder, keys)


SLOW_DISK = """
import os, sys, time
from pathlib import Path
from shardwright.cli import main

def fsync(descriptor, real=os.fsync):
    # The first chunk's sync lasts until two more pieces have begun.
    seen, done = Path("seen.jsonl"), Path("synced")
    if "/chunks/" in os.readlink(f"/proc/self/fd/{descriptor}") and not done.exists():
        before = seen.read_text().count("\\n")
        while seen.read_text().count("\\n") < before + 2:
            time.sleep(0.01)
        done.touch()
    real(descriptor)

os.fsync = fsync  # forked workers inherit it
main()
"""


def test_a_lone_worker_builds_pieces_while_its_chunk_is_synced(folder):
    (folder / "watching.py").write_text(WATCHING.replace("0.03", "0.15"))
    recipe = write_recipe(folder, **ROWS | {"chunk": {"rows": 500}}, run=FREEING)
    command = [sys.executable, "-c", SLOW_DISK, "build", recipe, "--workers", "1", "--json"]
    result = json.loads(subprocess.run(command, cwd=folder, capture_output=True, timeout=60, check=True).stdout)
    assert (folder / "synced").exists()
    assert tree(result["path"]) == clean(folder, ROWS | {"chunk": {"rows": 500}})


@pytest.mark.parametrize("keys", [ROWS, COUNT], ids=["rows", "count"])
def test_by_default_chunks_are_written_early_and_the_pieces_stay(folder, keys):
    result = quick_build(folder, **keys, run=KEEPING)
    assert most_seen(folder)[1] > 0 and result.chunks_reused == 0
    assert len(list(folder.glob("out/.work/pieces/*.blocks"))) == FILES
    assert len(list(folder.glob("out/.work/receipts/[!.]*"))) == result.chunks_built
    assert tree(result.path) == clean(folder, keys)


def test_a_count_of_chunks_after_a_filter_waits_for_the_last_record(folder):
    quick_build(folder, **ROWS | {"chunk": {"count": 5}}, run=KEEPING)
    assert most_seen(folder) == [FILES - 1, 0]


@pytest.mark.parametrize("keys", [{"shuffle": True}, {"chunk": {"count": 5}}, COUNT])
def test_where_every_chunk_waits_for_the_last_record_pieces_are_freed_at_the_end(folder, keys):
    first = quick_build(folder, **ROWS | keys, run=FREEING)
    assert most_seen(folder) == [FILES - 1, 0]
    assert not list(folder.glob("out/.work/pieces/*.blocks"))
    assert tree(first.path) == clean(folder, ROWS | keys)
    keys = ROWS | keys | {"output": {"format": "jsonl"}}
    assert tree(quick_build(folder, **keys, run=FREEING).path) == clean(folder, keys)


def test_a_last_record_that_widens_the_schema_spoils_no_chunk(folder):
    write_jsonl(folder / "raw" / "last.jsonl", [{"id": "last/1", "text": "ferry", "score": 1.5}])
    result = quick_build(folder, **ROWS, run=FREEING)
    assert most_seen(folder)[1] > 0
    assert {tuple(record) for record in sw.open(result)} == {("id", "text", "score")}
    assert tree(result.path) == clean(folder, ROWS)


def test_a_schema_that_keeps_changing_ends_the_guessing(folder):
    for number in range(FILES):
        records = [each | {f"field_{number}": 1} for each in documents(f"part-{number}", 60)]
        write_jsonl(folder / "raw" / f"{number:02d}.jsonl", records)
    result = quick_build(folder, **ROWS, run=FREEING)
    assert len(list(folder.glob("out/.work/chunks/*"))) <= result.chunks_built + 4
    assert tree(result.path) == clean(folder, ROWS)


@pytest.mark.parametrize("run", [FREEING, {"keep_pieces": False}], ids=["many windows", "one window"])
def test_a_new_file_needs_only_the_freed_pieces_of_the_last_chunk(folder, run):
    quick_build(folder, **ROWS, run=run)
    assert quick_build(folder, **ROWS, run=run).pieces_built == 0
    write_jsonl(folder / "raw" / "last.jsonl", documents("last", 30))
    result = quick_build(folder, **ROWS, run=run)
    assert (result.pieces_built, result.chunks_built) == (2, 1)
    assert tree(result.path) == clean(folder, ROWS)


def test_a_new_format_builds_freed_pieces_again_and_frees_them_as_it_goes(folder):
    quick_build(folder, **ROWS, run=FREEING)
    most_seen(folder)
    keys = ROWS | {"output": {"format": "jsonl"}}
    forecast = sw.plan(quick_recipe(folder, "local", **keys, run=FREEING))
    assert forecast.pieces_to_build == FILES and "run.keep_pieces" in str(forecast)
    assert [each.reason for each in forecast.steps_to_run] == ["it has no saved results to reuse"]
    result = quick_build(folder, **keys, run=FREEING)
    assert result.pieces_built == FILES and most_seen(folder)[0] <= FILES // 4
    assert tree(result.path) == clean(folder, keys)


def test_rejected_records_outlast_their_pieces(folder):
    with open(folder / "raw" / "00.jsonl", "a") as stream:
        stream.write("{broken\n" * 10)
    keys = ROWS | {"on_bad_record": "skip", "max_rejected": 0.01}  # the first pieces alone are over that
    quick_build(folder, **keys, run=FREEING)
    write_jsonl(folder / "raw" / "last.jsonl", documents("last", 30))
    result = quick_build(folder, **keys, run=FREEING)
    assert (result.rejected, result.pieces_built) == (10, 2)
    assert tree(result.path) == clean(folder, keys)


def test_a_step_that_gives_other_records_the_second_time_loses_and_repeats_none(folder, capfd):
    (folder / "chancy.py").write_text("import os\ndef noisy(record): return record | {'noise': os.urandom(4).hex()}")
    keys = ROWS | {"steps": [WATCH, {"map": {"function": "chancy:noisy", "checkpoint": False}}]}
    quick_build(folder, **keys, run=FREEING)
    write_jsonl(folder / "raw" / "last.jsonl", documents("last", 30))
    expected = [json.loads(line)["id"] for path in sorted(folder.glob("raw/*")) for line in path.open()]
    assert [record["id"] for record in sw.open(quick_build(folder, **keys, run=FREEING))] == expected
    said = capfd.readouterr().err
    assert "a step gave other records than last time" in said and "damaged" not in said


def test_a_value_that_an_early_chunk_cannot_hold_is_named_as_ever(folder):
    keys = TOKENS | {"steps": [WATCH], "output": {"format": "npy", "dtype": "uint16"}}
    for number in range(FILES):
        records = [{"id": f"{number}/{n}", "input_ids": [70_000 * (number == 2)] * 200} for n in range(40)]
        write_jsonl(folder / "raw" / f"{number:02d}.jsonl", records)
    with pytest.raises(sw.DataError, match=r"values from 0 to 70000.*set a wider output\.dtype"):
        quick_build(folder, **keys, run=FREEING)


def test_early_chunks_do_not_make_workers_set_up_again(folder):
    steps = [{"filter": WATCH["filter"] | {"setup": "watching:setup"}}]
    build_json(write_recipe(folder, **ROWS | {"steps": steps}, run=FREEING), "--workers", 2)
    pids = (folder / "setups").read_text().split()
    assert most_seen(folder)[1] > 0 and len(pids) == len(set(pids))


@pytest.mark.parametrize(("pattern", "nth"), [("/receipts/", 4), (r"\.ledger$", 15), ("/results/", 1)])
def test_a_kill_among_freed_pieces_loses_nothing(folder, pattern, nth):
    recipe = write_recipe(folder, **TOKENS, run=FREEING)
    command = [sys.executable, killing.__file__, pattern, str(nth), "after", "build", recipe, "--workers", "1"]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == -9
    done = len(list(folder.glob("out/.work/pieces/*.ledger")))
    result = build_json(recipe, "--workers", 1)
    assert result["pieces_built"] == FILES - done
    assert tree(result["path"]) == clean(folder, TOKENS)


TELLING_OF_KEYS = """
import os, sys
from shardwright.cli import main
from shardwright.core.storage import s3

def client(real=s3.client):
    print("a client for", os.environ["AWS_ACCESS_KEY_ID"], file=sys.stderr)
    return real()

s3.client = client
main()
"""


def test_no_chunk_is_uploaded_while_a_step_has_other_aws_settings(folder, bucket):
    (folder / "elsewhere.py").write_text(
        "import os, time\nfrom unittest import mock\n"
        "def fetch(record):\n"
        "    if record['id'].endswith('/0'):\n"
        "        with mock.patch.dict(os.environ, AWS_ACCESS_KEY_ID='of-another-store'):\n"
        "            time.sleep(0.1)\n"
        "    return True\n"
    )
    keys = ROWS | {"steps": [{"filter": {"function": "elsewhere:fetch", "checkpoint": False}}]}
    recipe = write_recipe(folder, **keys, output={"path": f"{bucket}/out"}, run=FREEING)
    command = [sys.executable, "-c", TELLING_OF_KEYS, "build", recipe, "--workers", "1"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    assert "a client for" in said and "of-another-store" not in said
    assert len(sw.open(f"{bucket}/out")) == FILES * 60
