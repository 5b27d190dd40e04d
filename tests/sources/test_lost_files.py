"""Files that would go missing, or come twice."""

import os

import pytest

import shardwright as sw
from shardwright.cli.starter import write_recipe
from shardwright.core.errors import DataError, RecipeError
from support.building import built_from, quick_build, tree, write_jsonl
from support.inputs import discover, read, save, told


@pytest.fixture(autouse=True)
def raw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_jsonl(tmp_path / "raw/a.jsonl", [{"a": 1}]).parent


def names(path, **keys):
    return [file.name for file in discover(path, **keys).files]


@pytest.mark.parametrize("path", ["raw", "raw/**/*.jsonl"])
@pytest.mark.parametrize(("link", "target"), [("b.jsonl", "disk/b.jsonl"), ("more", "disk"), ("v1.2", "disk")])
def test_a_broken_link_stops_the_build_and_the_output_stays(tmp_path, raw, path, link, target):
    write_jsonl(tmp_path / "disk/b.jsonl", [{"a": 2}])
    (raw / link).symlink_to(tmp_path / target)
    keys = {"inputs": path, "output": {"mode": "replace"}}
    assert quick_build(tmp_path, **keys).rows == 2
    before = tree("out")
    os.rename("disk", "unmounted")
    with pytest.raises(DataError, match=f"raw/{link} is a link to .*{target}, which is not there"):
        quick_build(tmp_path, **keys)
    assert tree("out") == before
    os.rename("unmounted", "disk")
    assert quick_build(tmp_path, **keys).rows == 2


def test_a_broken_link_to_what_would_not_be_read_stops_nothing(raw):
    for name in ("README", "sheet.xlsx", ".#a.jsonl"):
        (raw / name).symlink_to("nowhere")
    assert discover("raw").passed_over == ["README", "sheet.xlsx"]
    assert told("raw/**/*.jsonl")[0].endswith("README, sheet.xlsx")
    (raw / "more").symlink_to("nowhere")
    assert names("raw/*.jsonl") == ["a.jsonl"]
    with pytest.raises(RecipeError, match="raw/more is a link to nowhere"):
        discover("raw/more/b.jsonl")


@pytest.mark.parametrize("path", ["images", "images/*.jpg"])
def test_a_broken_link_to_a_sidecar(tmp_path, path):
    save(tmp_path / "images/1.jpg", "x").with_suffix(".txt").symlink_to("nowhere")
    with pytest.raises(DataError, match=r"1\.txt is a link"):
        discover(path)


def test_a_link_to_an_empty_mount_point_gets_a_word(tmp_path, raw):
    (tmp_path / "disk").mkdir()
    (raw / "more").symlink_to(tmp_path / "disk")
    (warning,) = told("raw")
    assert "empty folder" in warning and warning.endswith("more")


def test_one_file_under_two_names_gets_a_word(raw):
    (raw / "b.jsonl").symlink_to("a.jsonl")
    assert "a.jsonl is b.jsonl" in told("raw")[0]


@pytest.mark.parametrize("mode", ["versions", "replace"])
def test_an_earlier_output_is_read_once_and_gets_a_word(tmp_path, raw, mode):
    save(raw / "b.jsonl", "broken\n")
    for number in (2, 3):
        write_jsonl(raw / "c.jsonl", [{"a": number}])
        quick_build(tmp_path, output={"path": "data/out", "format": "jsonl", "mode": mode}, on_bad_record="skip")
    for path in ("data/**/*.jsonl", "data/out/**/*.jsonl", *(["data/out/*"] if mode == "versions" else [])):
        assert (read(path), told(path)) == ([{"a": 1}, {"a": 3}], [])
    write_jsonl(tmp_path / "data/new.jsonl", [{"a": 4}])
    assert read("data/**/*.jsonl") == [{"a": 4}, {"a": 1}, {"a": 3}]
    assert "is from an earlier build" in told("data/**/*.jsonl")[0]
    assert (read("data/*.jsonl"), told("data/*.jsonl")) == ([{"a": 4}], [])
    assert read("data/**/rejected.jsonl")[0]["file"] == "b.jsonl"
    if mode == "versions":
        assert len(read("data/out/versions/*/train/*.jsonl")) == 4


@pytest.mark.slow
def test_an_earlier_output_on_an_object_store_is_read_once(tmp_path, raw, bucket):
    for number in (2, 3):
        write_jsonl(raw / "b.jsonl", [{"a": number}])
        quick_build(tmp_path, output={"path": f"{bucket}/data/out", "format": "jsonl"})
    assert read(f"{bucket}/data/**/*.jsonl") == [{"a": 1}, {"a": 3}]


def test_the_log_of_a_table_gets_a_word(tmp_path):
    quick_build(tmp_path)
    save(tmp_path / "table/a.parquet", (tmp_path / "out/latest/train/shard-00000.parquet").read_bytes())
    save(tmp_path / "table/_delta_log/0.json", '{"remove": {"path": "a.parquet"}}')
    assert "Delta" in told("table/*.parquet")[0]


@pytest.mark.parametrize("path", ["raw", "raw/**/*.jsonl"])
def test_a_cache_among_the_inputs_hides_no_file(tmp_path, raw, path):
    write_jsonl(raw / "more/b.jsonl", [{"a": 2}])
    with pytest.raises(RecipeError, match=r"run\.work: .*more holds b\.jsonl.*a folder of its own"):
        quick_build(tmp_path, inputs=path, run={"work": "raw/more"})
    save(raw / "cache/notes.xlsx", "")
    for _ in ("cold", "again"):
        assert list(sw.open(quick_build(tmp_path, inputs=path, run={"work": "raw/cache"}).path)) == [{"a": 1}, {"a": 2}]


def test_a_cache_is_not_taken_for_inputs_without_a_suffix(tmp_path, raw):
    (raw / "a.jsonl").rename(raw / "part-0")
    for _ in ("cold", "again"):
        assert quick_build(tmp_path, inputs={"path": "raw", "format": "jsonl"}, run={"work": "raw/cache"}).rows == 1


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.{py,c}", ["a.py", "b.C"]),
        ("{x,y}/*.py", ["x/c.py", "y/d.py"]),
        ("{a.py,s-{08..09}.txt}", ["a.py", "s-08.txt", "s-09.txt"]),
        ("s-{09..10}.*", ["s-09.txt", "s-10.txt"]),
        ("{a,b}.txt", ["{a,b}.txt"]),
        ("{a,b}.t*", ["{a,b}.txt"]),
    ],
)
def test_braces(raw, pattern, expected):
    for name in ("a.py", "b.C", "e.h", "x/c.py", "y/d.py", "z/e.py", "s-08.txt", "s-09.txt", "s-10.txt", "{a,b}.txt"):
        save(raw / name, "x")
    assert names(f"raw/{pattern}", format="text") == expected


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{a..c}.jsonl", r"names b\.jsonl, c\.jsonl, and no such"),
        ("{0..99999999999}.jsonl", "more than 1,000,000 names"),
        ("{x/a,y/b}.jsonl", "cannot hold a /"),
    ],
)
def test_braces_that_cannot_be_met(pattern, message):
    with pytest.raises(RecipeError, match=message):
        discover(f"raw/{pattern}")


def test_init_on_source_code_reads_the_code(tmp_path):
    code = {"a.py": "import b\n\nb.run()\n", "lib/b.c": "int x;\n"}
    for name, text in (code | {"README.md": "words " * 99, "requirements.txt": "numpy", "Makefile": ""}).items():
        save(tmp_path / "repo" / name, text)
    assert built_from(write_recipe("repo")) == [{"text": text} for text in code.values()]


def test_init_on_data_beside_its_scripts_reads_the_data(raw):
    for name in ("get.sh", "clean.py"):
        save(raw / name, "# a script\n" * 99)
    assert built_from(write_recipe("raw")) == [{"a": 1}]
