import gzip
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import shardwright as sw
from shardwright.cli import command_line
from shardwright.loaders.cache import ShardCache
from support.building import jsonl_chunks, manifest_of, quick_build, quick_recipe, tree, write_jsonl

PAGES = {
    name: [{"url": f"https://{name}.example/{n:02d}", "text": f"Secret {name}{n:02d}."} for n in range(6)]
    for name in "abc"
}
EVERY = [page for pages in PAGES.values() for page in pages]
GONE = PAGES["b"][2]
EXCLUDE = {"field": "url", "values": "takedowns.txt"}


@pytest.fixture(autouse=True)
def _raw(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path / "readers"))
    for name, pages in PAGES.items():
        write_jsonl(tmp_path / "raw" / f"{name}.jsonl", pages)


def keys(folder, listed, **others):
    """A recipe with a checkpoint, which lists these pages."""
    (folder / "takedowns.txt").write_text("".join(f"{page['url']}\n" for page in listed))
    steps = [{"map": {"function": lambda record: record, "checkpoint": True}}]
    output = {"format": "jsonl"} | others.pop("output", {})
    return {"exclude": EXCLUDE, "steps": steps, "chunk": {"rows": 4}, "output": output} | others


def build(folder, listed, **others):
    return quick_build(folder, **keys(folder, listed, **others))


def without(*pages):
    return [page for page in EVERY if page not in pages]


def holding(folder, page=GONE):
    """The files, other than the user's own, that hold a byte of the page."""
    found = {name for name, data in tree(folder).items() if any(each.encode() in data for each in page.values())}
    return sorted(name for name in found if not name.startswith(("raw/", "takedowns")))


def command(*arguments):
    done = CliRunner().invoke(command_line, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.mark.slow
def test_only_the_parts_that_hold_a_match_run_again(tmp_path):
    assert build(tmp_path, [], exclude=None).pieces_built == 3
    for listed, rebuilt in [([], 0), ([GONE], 1), ([GONE, EVERY[0], EVERY[1]], 1), ([EVERY[1], GONE, EVERY[0]], 0)]:
        result = build(tmp_path, listed)
        assert (result.pieces_built, list(sw.open(result))) == (rebuilt, without(*listed))
        read = manifest_of(result)["counts"][0]
        assert (read["rows_in"], read["rows_out"]) == (18, 18 - len(listed))
    fresh = build(tmp_path, listed, output={"path": "fresh"})
    assert tree(fresh) == tree(result)


def test_of_one_large_file_only_the_part_with_the_match_runs_again(tmp_path):
    pages = [page | {"filler": "x" * 1_000_000} for page in EVERY]
    write_jsonl(tmp_path / "large.jsonl", pages)
    options = {"inputs": {"path": "large.jsonl", "fields": ["url", "text"]}}
    assert build(tmp_path, [], **options).pieces_built > 1
    result = build(tmp_path, [EVERY[-2]], **options)
    assert (result.pieces_built, list(sw.open(result))) == (1, without(EVERY[-2]))


def test_a_changed_list_is_matched_without_reading_the_inputs(tmp_path, monkeypatch):
    build(tmp_path, [GONE])
    monkeypatch.setattr("shardwright.sources.read", None)
    assert build(tmp_path, [GONE, {"url": "https://elsewhere.example"}]).rows == 17


def test_other_records_keep_their_splits_and_their_order(tmp_path):
    options = {"shuffle": True, "splits": {"val": {"fraction": 0.4}, "train": "rest"}, "chunk": {"rows": 100}}
    before, after = (jsonl_chunks(build(tmp_path, listed, **options)) for listed in ([], [GONE]))
    assert after == {split: [[page for page in chunk if page != GONE]] for split, (chunk,) in before.items()}


def test_a_dropped_duplicate_does_not_keep_a_listed_page_alive(tmp_path):
    write_jsonl(tmp_path / "raw" / "d.jsonl", [GONE])
    steps = [{"select": {"fields": ["text"]}}]
    assert build(tmp_path, [], steps=steps, dedup={"field": "text"}).rows == 18
    result = build(tmp_path, [GONE], steps=steps, dedup={"field": "text"})
    assert list(sw.open(result)) == [{"text": page["text"]} for page in without(GONE)]


def as_parquet(folder):
    table = pa.Table.from_pylist(EVERY)
    pq.write_table(
        table.cast(pa.schema(dict.fromkeys(GONE, pa.dictionary(pa.int8(), pa.string())))), folder / "x.parquet"
    )
    return str(folder / "x.parquet")


def as_gzip(folder):
    (folder / "x.jsonl.gz").write_bytes(gzip.compress(write_jsonl(folder / "x.jsonl", EVERY).read_bytes()))
    return str(folder / "x.jsonl.gz")


@pytest.mark.parametrize(
    "options",
    [
        lambda raw: {},
        lambda raw: {"output": {"mode": "replace", "format": "hf"}, "shuffle": True, "run": {"work": "work"}},
        lambda raw: {"inputs": as_parquet(raw), "dedup": {"field": "text"}},
        lambda raw: {"inputs": as_gzip(raw)},
        lambda raw: {"inputs": EVERY},
        lambda raw: {
            "inputs": pa.Table.from_pylist(EVERY),
            "steps": [{"select": {"fields": list(GONE), "checkpoint": True}}],
        },
        lambda raw: {"inputs": {"path": "raw", "sample": 18}},
        lambda raw: {"inputs": {"path": as_parquet(raw), "sample": 18}},
        lambda raw: {"inputs": {"path": "raw", "limit": 10}},
    ],
    ids=[
        "versions",
        "replace",
        "dictionaries",
        "gzip",
        "memory",
        "parts of one table",
        "sample",
        "sample of a table",
        "limit",
    ],
)
def test_after_gc_no_byte_of_the_record_is_left(tmp_path, options):
    options = options(tmp_path / "raw")
    before = list(sw.open(build(tmp_path, [], exclude=None, **options)))
    assert any("checkpoints/" in name for name in holding(tmp_path))
    result = build(tmp_path, [GONE], **options)
    assert list(sw.open(result)) == [page for page in before if page != GONE]
    assert "may hold" not in command("gc", tmp_path / "out", "--keep", 1)
    assert holding(tmp_path) == []
    assert build(tmp_path, [GONE], **options | {"chunk": {"rows": 5}}).pieces_built == 0


def test_a_record_is_no_shot_for_the_others_of_its_file(tmp_path):
    write_jsonl(
        tmp_path / "raw" / "x.jsonl",
        [{"url": each["url"], "context": each["text"], "continuation": "x"} for each in EVERY],
    )
    options = {"inputs": "raw/x.jsonl", "steps": [{"few_shot": {"task": "language_modeling", "shots": 16}}]}
    build(tmp_path, [], **options)
    assert build(tmp_path, [GONE], **options).rows == 17
    command("gc", tmp_path / "out")
    assert holding(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("edited", [False, True], ids=["same file", "taken out of the file too"])
def test_a_shared_cache_loses_the_record_and_the_other_output_is_named(tmp_path, edited):
    run = {"work": "work"}
    theirs = {"steps": [{"map": {"function": lambda record: record | {"n": 1}, "checkpoint": True}}], "run": run}
    other = build(tmp_path, [], exclude=None, output={"path": "other"}, **theirs)
    unrelated = {"inputs": str(write_jsonl(tmp_path / "z.jsonl", [{"n": 1}])), "output": {"path": "z"}, "run": run}
    quick_build(tmp_path, **unrelated)
    build(tmp_path, [], run=run)
    if edited:
        write_jsonl(tmp_path / "raw" / "b.jsonl", [page for page in PAGES["b"] if page != GONE])
    build(tmp_path, [GONE], run=run)

    printed = command("gc", tmp_path / "out")
    assert [line.split()[0] for line in printed.splitlines() if "may hold" in line] == [other.path]
    assert all(name.startswith("other/versions/") for name in holding(tmp_path))
    assert list(sw.open(other)) == [page | {"n": 1} for page in EVERY]
    assert quick_build(tmp_path, **unrelated, shuffle=True).pieces_built == 0
    assert build(tmp_path, [GONE], output={"path": "other"}, **theirs).pieces_built == 1
    command("gc", tmp_path / "other")
    assert holding(tmp_path) == []


@pytest.mark.parametrize("has_cache", [True, False])
def test_gc_names_a_tagged_version_and_the_readers_caches(tmp_path, has_cache):
    old = build(tmp_path, [])
    ShardCache.from_environment().hold(
        "0" * 32, 1, lambda folder: shutil.copy(f"{old.path}/train/shard-00002.jsonl", folder)
    )
    command("tag", tmp_path / "out", "paper")
    build(tmp_path, [GONE])
    if not has_cache:
        shutil.rmtree(tmp_path / "out" / ".work")
    printed = command("gc", tmp_path / "out")
    assert f"{old.path} was built without this list" in printed and f"{tmp_path / 'readers'}: empty it" in printed
    assert [name.split("/")[:2] for name in holding(tmp_path)] == [
        ["out", "versions"],
        ["readers", "shard-" + "0" * 32],
    ]

    command("tag", tmp_path / "out", "paper", "--remove")
    command("gc", tmp_path / "out", "--reader-cache", "--dry-run")
    assert holding(tmp_path)
    printed = command("gc", tmp_path / "out", "--reader-cache")
    assert holding(tmp_path) == [] and "may hold" not in printed and "other machines" in printed


def test_examples_name_an_excluded_record_and_do_not_show_it(tmp_path):
    build(tmp_path, [GONE])
    printed = command("inspect", tmp_path / "out", "--dropped", "exclude")
    assert "b.jsonl (inputs[0]), row 3" in printed and GONE["text"] not in printed and "cache" not in printed


def test_a_list_as_people_save_it(tmp_path, capsys):
    rows = [{"meta": {"id": each}} for each in (1, 2.0, " x ", "y", None, True)]
    write_jsonl(tmp_path / "in" / "a.jsonl", rows)
    (tmp_path / "in" / "list.txt").write_bytes("\ufeff1\r\n\r\n 2 \r\nx\r\nY\r\n1\r\nTrue".encode())
    exclude = {"field": "meta.id", "values": "in/list.txt"}
    result = quick_build(tmp_path, inputs="in", exclude=exclude, output={"format": "jsonl"})
    assert list(sw.open(result)) == rows[3:]
    said = capsys.readouterr().err
    assert "lists 3 records; lines that match none: 5, 7" in said and "cannot match 2 records of inputs[0]" in said


def test_mistakes_are_named(tmp_path):
    with pytest.raises(sw.RecipeError, match=r"exclude.values: there is no file .*takedowns\.txt"):
        quick_build(tmp_path, exclude=EXCLUDE)
    with pytest.raises(sw.RecipeError, match="no record has text or a whole number in the field 'uri'"):
        build(tmp_path, [GONE], exclude=EXCLUDE | {"field": "uri"})
    (tmp_path / "takedowns.txt").write_text(GONE["url"], encoding="utf-16")
    with pytest.raises(sw.RecipeError, match="line 1: it is not UTF-8"):
        quick_build(tmp_path, exclude=EXCLUDE)


def test_a_plan_tells_what_a_new_list_would_redo_and_writes_nothing(tmp_path):
    build(tmp_path, [], exclude=None)
    before = tree(tmp_path / "out")
    with ThreadPoolExecutor(1) as threads:
        plan = sw.plan(quick_recipe(tmp_path, threads, **keys(tmp_path, [GONE])))
    assert (plan.pieces_to_build, plan.pieces_to_reuse) == (1, 2) and "exclude" in str(plan)
    assert tree(tmp_path / "out") == before


def test_a_parquet_column_of_uuids_matches_their_usual_spelling(tmp_path):
    ids = [uuid.UUID(int=number << 100) for number in (10, 11)]
    table = pa.table({"url": pa.array([each.bytes for each in ids], pa.uuid()), "text": ["gone", "kept"]})
    pq.write_table(table, tmp_path / "a.parquet")
    built = build(tmp_path, [{"url": ids[0]}], inputs="a.parquet", output={"format": "parquet"})
    assert [row["text"] for row in sw.open(built)] == ["kept"]
