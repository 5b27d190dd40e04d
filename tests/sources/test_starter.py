import json

import pytest

import shardwright as sw
from shardwright.cli import survey
from shardwright.cli.starter import write_recipe
from shardwright.core.errors import DataError, RecipeError
from support.building import built_from, quick_build, shardwright, write_jsonl
from support.inputs import save

CASES = {
    "jsonl": ({"a.jsonl": '{"text": "x"}\n', "README.md": "hi"}, [{"text": "x"}]),
    "lines": ({"a.txt": "x\ny\n"}, [{"text": "x"}, {"text": "y"}]),
    "paragraphs": ({"a.txt": "x\ny\n\nz"}, [{"text": "x\ny"}, {"text": "z"}]),
    "documents": ({f"{n}.txt": "x\n\ny" for n in range(5)}, [{"text": "x\n\ny"}] * 5),
    "wrapped json": ({"a.json": '{"v": [1, 2, 3], "data": [{"a": 1}, {"a": 2}]}'}, [{"a": 1}, {"a": 2}]),
    "array named jsonl": ({"a.jsonl": '[{"a": 1}]'}, [{"a": 1}]),
    "no header": ({"a.csv": "1,2\n"}, [{"column_1": 1, "column_2": 2}]),
    "windows": ({"a.csv": "a;b\r\ncafé;1\r\n".encode("cp1252")}, [{"a": "café", "b": 1}]),
    "clash of files": ({"a.csv": "zip\n123\n", "b.csv": "zip\n012\n"}, [{"zip": "123"}, {"zip": "012"}]),
    "clash of rows": ({"a.jsonl": '{"a": 1}\n{"a": [1]}'}, [{"a": "1"}, {"a": "[1]"}]),
    "huge integer": ({"a.jsonl": json.dumps({"a": 10**30})}, [{"a": str(10**30)}]),
    "empty mapping": ({"a.jsonl": '{"a": {}}'}, [{"a": "{}"}]),
    "keys that vary": ({"a.jsonl": '{"a": {"x": 1}}\n{"a": {"y": 2}}'}, [{"a": {"x": 1}}, {"a": {"y": 2}}]),
    "broken line": ({"a.jsonl": '{"a": 1}\n{"a\n'}, [{"a": 1}]),
    "odd names": (
        {"a.jsonl": '{"x\\nsteps: ${HOME}": 1}\n{"x\\nsteps: ${HOME}": "y"}', "no\nseed: 1.bin2": ""},
        [{"x\nsteps: ${HOME}": "1"}, {"x\nsteps: ${HOME}": "y"}],
    ),
    "sidecars": ({"1.jpg": "x", "1.txt": "one"}, [{"__key__": "1", "jpg": b"x", "txt": "one"}]),
    "table of file names": (
        {"meta.csv": "label,file\n2,1.jpg\n", "img/1.jpg": "x", "img/2.jpg": "y"},
        [{"label": 2, "file": "1.jpg", "jpg": b"x"}],
    ),
    "table of ids": ({"notes/meta.jsonl": '{"id": "a"}', "a.wav": "x"}, [{"id": "a", "wav": b"x"}]),
    "table of lists": (
        {"meta.jsonl": '{"pages": ["1.jpg", "2.png"]}', "img/1.jpg": "x", "img/2.png": "y"},
        [{"pages": ["1.jpg", "2.png"], "image": [b"x", b"y"]}],
    ),
    "classes of unknown files": (
        {"all/train/a/1.jpg": "x", "all/train/b/1.jpg": "y"},
        [{"__key__": "a/1", "jpg": b"x", "label": 0}, {"__key__": "b/1", "jpg": b"y", "label": 1}],
    ),
    "unrelated table": (
        {"log.csv": "a\nb\n", "1.png": "x", "2.png": "y"},
        [{"__key__": "1", "png": b"x"}, {"__key__": "2", "png": b"y"}],
    ),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_the_recipe_builds_as_it_stands(tmp_path, case):
    files, records = CASES[case]
    for name, content in files.items():
        save(tmp_path / "raw" / name, content)
    assert write_recipe("raw") == "raw.yaml"
    assert built_from("raw.yaml") == records


@pytest.mark.parametrize("folder", ["my data: #1", "${HOME}", "2024", "no", "données [v2]", "m²"])
def test_any_path_works_from_a_recipe_in_another_folder(tmp_path, folder):
    write_jsonl(tmp_path / folder / "a.jsonl", [{"a": 1}])
    (tmp_path / "recipes").mkdir()
    assert built_from(write_recipe(f"{folder}/*.jsonl", "recipes/r.yaml")) == [{"a": 1}]
    assert built_from(write_recipe(folder)) == [{"a": 1}]


def test_the_input_is_named_after_its_folder(tmp_path):
    write_jsonl(tmp_path / "web pages/a.jsonl", [{"a": 1}])
    (given,) = sw.Recipe.from_file(write_recipe("web pages/*.jsonl", "other.yaml")).inputs
    assert given.name == "web_pages"


def test_a_recipe_for_the_current_folder_builds_again(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"a": 1}])
    recipe = write_recipe(".")
    assert built_from(recipe) == built_from(recipe) == [{"a": 1}]


def test_a_dataset_keeps_its_splits(tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"a": 1}, {"a": 2}])
    quick_build(tmp_path, splits={"val": {"rows": 1}, "train": "rest"})
    assert built_from(write_recipe("out")) == [{"a": 2}]
    assert list(sw.open("out-shards", "val")) == [{"a": 1}]


def test_nothing_is_overwritten(tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"a": 1}])
    save(tmp_path / "raw-shards/mine", "mine")
    recipe = tmp_path / write_recipe("raw")
    assert sw.Recipe.from_file(recipe).output.path == "raw-shards-2"
    save(recipe, "mine")
    with pytest.raises(RecipeError, match="exists already"):
        write_recipe("raw")
    assert recipe.read_text() == "mine"


def test_the_comments_say_what_was_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 30)
    write_jsonl(tmp_path / "raw/a.jsonl", [{"url": "u", "content": "c"}] * 3)
    save(tmp_path / "raw/b.xlsx", "")
    text = (tmp_path / write_recipe("raw")).read_text()
    for remark in ("a sample of", "#   content: string", "# Not read: b.xlsx", "field: content"):
        assert remark in text


def test_no_recipe_is_written_for_data_that_cannot_be_read(tmp_path):
    save(tmp_path / "raw/a.jsonl", "prose\n")
    with pytest.raises(DataError, match=r"a\.jsonl: line 1"):
        write_recipe("raw")
    assert not (tmp_path / "raw.yaml").exists()


@pytest.mark.slow
def test_the_commands(tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"a": 1}])
    shardwright("init", "raw")
    assert json.loads(shardwright("build", "raw.yaml", "--json").stdout)["rows"] == 1
