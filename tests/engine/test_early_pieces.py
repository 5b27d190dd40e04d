"""Files that are parsed as soon as they are hashed, because together they exceed the memory."""

import json
import subprocess
import sys

import pytest

from shardwright.core.storage import locate
from shardwright.engine.gc import collect
from support.building import tree, write_jsonl, write_recipe
from support.corpus import documents, write_corpus

pytestmark = pytest.mark.slow

FILES = 40
SMALL_MEMORY = {"memory": "100kB", "workers": 2}
ROWS = {"chunk": {"rows": 70}}
HELD_OUT = {"shuffle": True, "splits": {"val": {"rows": 10}, "train": "rest"}}
TOKENS = {
    "steps": [{"tokenize": {"tokenizer": "tokenizer.json"}}],
    "chunk": {"tokens": 5000},
    "output": {"format": "npy", "origins": True},
}

# The real command, with parts so small that these files have several. It notes each file that it hashes or parses.
WATCHED = """
import os, sys, time
from shardwright import cli, sources
from shardwright.engine.inputs import grouping
from shardwright.sources.shared import lines

sources.base.PART_BYTES = grouping.PART_BYTES = 12_000
lines.RUN_BYTES = 1000
grouping.ENOUGH_PIECES = 4
DRIVER = os.getpid()

def noting(what, function):
    def noted(file, *arguments):
        written = len(os.listdir("out/.work/receipts")) if os.path.isdir("out/.work/receipts") else 0
        with open("events", "a") as log:
            print(what, file.name, written, file=log)
        if os.environ.get("KILL_AT") == f"{what} {file.name}":
            os.kill(DRIVER, 9)
        time.sleep(0.01)  # a plan runs on a thread, which needs its chance
        return function(file, *arguments)
    return noted

sources.scan, sources.read = noting("hash", sources.scan), noting("parse", sources.read)
cli.main()
"""


@pytest.fixture
def folder(tmp_path):
    write_corpus(tmp_path, files=0)
    for number in range(FILES):
        write_file(tmp_path, number, 80)
    (tmp_path / "watched.py").write_text(WATCHED)
    return tmp_path


def write_file(folder, number, records):
    return write_jsonl(folder / "raw" / f"{number:02d}.jsonl", documents(f"part-{number}", records))


class Watched:
    def __init__(self, folder, status=0, **keys):
        (folder / "events").write_text("")
        command = [sys.executable, "watched.py", "build", write_recipe(folder, **keys), "--json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, start_new_session=True)
        assert done.returncode == status, done.stderr
        self.said, self.result = done.stderr, status or json.loads(done.stdout)
        self.events = [line.split() for line in (folder / "events").read_text().splitlines()]

    def count(self, what):
        return sum(each[0] == what for each in self.events)

    @property
    def most_waiting(self):
        """The most files that were ever hashed and not yet parsed, which is what the file cache must hold."""
        waiting, most = set(), 0
        for what, name, _ in self.events:
            (waiting.add if what == "hash" else waiting.discard)(name)
            most = max(most, len(waiting))
        return most

    @property
    def chunks_at_last_hash(self):
        return [int(written) for what, _, written in self.events if what == "hash"][-1]


def assert_as_in_two_passes(folder, built, keys):
    plain = Watched(folder, **keys | {"output": keys.get("output", {}) | {"path": "plain"}})
    assert plain.most_waiting == plain.count("hash")
    assert tree(built.result["path"]) == tree(plain.result["path"])
    return plain


@pytest.mark.parametrize("keys", [TOKENS, ROWS | {"shuffle": True, "dedup": {"field": "text"}}])
def test_each_file_is_parsed_right_after_it_is_hashed(folder, keys):
    built = Watched(folder, **keys, run=SMALL_MEMORY)
    assert built.most_waiting <= FILES // 3 and "parsed while they are being hashed" in built.said
    plain = assert_as_in_two_passes(folder, built, keys)
    assert (built.count("hash"), built.count("parse")) == (FILES, plain.count("parse"))
    assert built.result | {"path": ""} == plain.result | {"path": ""}
    assert not Watched(folder, **keys, run=SMALL_MEMORY).events


def test_chunks_are_written_and_pieces_freed_before_the_last_file_is_hashed(folder):
    built = Watched(folder, **ROWS, run=SMALL_MEMORY | {"keep_pieces": False})
    assert built.chunks_at_last_hash >= built.result["chunks_built"] // 4
    assert len(list(folder.glob("out/.work/chunks/*"))) <= built.result["chunks_built"] + 2
    assert not list(folder.glob("out/.work/pieces/*.blocks")) and not list(folder.glob("out/.work/scattered/*"))
    assert built.count("parse") == assert_as_in_two_passes(folder, built, ROWS).count("parse")


@pytest.mark.parametrize(("small", "goes_on"), [([0, 5, 7], True), (range(5, 15), False), ([0, 1], False)])
def test_small_files_that_may_share_a_piece_are_never_parsed_twice(folder, small, goes_on):
    for number in small:
        write_file(folder, number, 2)
    built = Watched(folder, **ROWS, run=SMALL_MEMORY)
    assert (built.most_waiting <= FILES // 3) == goes_on
    assert ("being hashed" in built.said) == (0 not in small or goes_on)
    plain = assert_as_in_two_passes(folder, built, ROWS)
    assert (built.count("parse"), built.result["pieces_built"]) == (plain.count("parse"), plain.result["pieces_built"])


def test_only_the_new_files_are_read(folder):
    for number in range(FILES // 2, FILES, 4):
        (folder / "raw" / f"{number:02d}.jsonl").unlink()
    first = Watched(folder, **ROWS, run=SMALL_MEMORY)
    new = {write_file(folder, n, 80).name for n in (*range(FILES // 2, FILES, 4), *range(FILES, FILES + 30))}
    built = Watched(folder, **ROWS, run=SMALL_MEMORY)
    assert {name for _, name, _ in built.events} == new and built.most_waiting <= FILES // 3
    assert built.result["pieces_reused"] == first.result["pieces_built"]
    assert_as_in_two_passes(folder, built, ROWS)


def test_a_doubtful_file_is_told_of_before_the_rest_are_parsed(folder):
    write_jsonl(folder / "raw" / "03.jsonl", [{"statistic": "x" * 300}] * 80)
    built = Watched(folder, **ROWS, run=SMALL_MEMORY)
    assert built.most_waiting >= FILES - 3 and built.said.count("no field in common") == 1


def test_a_bad_record_ends_the_build_before_the_other_files_are_read(folder):
    with open(folder / "raw" / "02.jsonl", "a") as stream:
        stream.write("{broken\n")
    (folder / "raw" / "notes.xyz").write_text("no data")
    failed = Watched(folder, 1, **ROWS, run=SMALL_MEMORY)
    assert "02.jsonl, row 81" in failed.said and failed.count("hash") < FILES // 2
    assert "1 file not read: notes.xyz" in failed.said


def test_a_kill_loses_no_finished_piece(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KILL_AT", "hash 25.jsonl")
        Watched(folder, -9, **TOKENS, run=SMALL_MEMORY)
    done = len(list(folder.glob("out/.work/pieces/*.ledger")))
    built = Watched(folder, **TOKENS, run=SMALL_MEMORY)
    assert built.result["pieces_reused"] == done > FILES // 2
    assert_as_in_two_passes(folder, built, TOKENS)


def test_gc_after_a_kill_spares_most_pieces_and_later_leaves_what_a_plain_build_does(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KILL_AT", "hash 25.jsonl")
        Watched(folder, -9, **ROWS, run=SMALL_MEMORY)
    done = len(list(folder.glob("out/.work/pieces/*.ledger")))
    collect(locate(folder / "out"), keep=1, dry_run=False)
    built = Watched(folder, **ROWS, run=SMALL_MEMORY)
    assert built.result["pieces_reused"] >= 0.8 * done > 0
    assert_as_in_two_passes(folder, built, ROWS)
    collect(locate(folder / "out"), keep=1, dry_run=False)
    assert len(list(folder.glob("out/.work/snapshots/*"))) == 1 and not list(folder.glob("out/.work/pins/*"))


@pytest.mark.parametrize(
    ("before", "after", "news"),
    [
        ({"output": {"mode": "replace"}}, {"output": {"mode": "replace", "start_index": 9}}, "deletes the chunks"),
        ({}, {"steps": TOKENS["steps"]}, "step tokenize runs on"),
        (HELD_OUT, HELD_OUT, "records may move between splits"),
    ],
)
def test_what_a_rebuild_has_to_tell_comes_before_any_parsing(folder, monkeypatch, before, after, news):
    Watched(folder, **ROWS | before)
    for number in range(FILES):
        write_file(folder, number, 81)
    monkeypatch.setenv("KILL_AT", "parse 00.jsonl")
    assert news in Watched(folder, -9, **ROWS | after, run=SMALL_MEMORY).said


@pytest.mark.parametrize(
    "keys",
    [
        {"inputs": ["raw/[0-2]*", {"path": "raw/30.jsonl", "steps": [{"mask_pii": {}}]}]},
        {"exclude": {"field": "id", "values": "listed.txt"}},
        {"output": {"mode": "append"}},
        {"inputs": [{"path": "raw", "sample": 100}]},
    ],
)
def test_a_recipe_that_needs_the_whole_snapshot_hashes_first(folder, keys):
    (folder / "listed.txt").write_text("part-3/7\n")
    built = Watched(folder, **ROWS | keys, run=SMALL_MEMORY)
    assert built.events == sorted(built.events, key=lambda each: each[0] != "hash") and "being hashed" not in built.said
