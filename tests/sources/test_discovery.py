import glob
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.storage import globs, locate
from support.inputs import discover, read, save


def tree(folder, *paths):
    for path in paths:
        save(folder / path, '{"a": 1}\n')
    return folder


def names(path, **keys):
    return [file.name for file in discover(path, **keys).files]


def test_files_are_in_natural_order(tmp_path):
    ordered = ["01.jsonl", "1.jsonl", "2.jsonl", "10.jsonl", "a/2/x.jsonl", "a/10/x.jsonl", "a-b.jsonl"]
    assert names(tree(tmp_path, *reversed(ordered))) == ordered


def test_leftovers_are_passed_over_silently_and_all_else_is_reported(tmp_path):
    leftovers = [".hidden.jsonl", ".git/x.jsonl", "a.jsonl~", "#a.jsonl#", "~$a.csv", "a.jsonl.swp", "_SUCCESS"]
    unread = ["LICENSE", "README.txt", "b.jsonl.part", "dataset_info.json", "logo.png", "notes.md", "sheet.xlsx"]
    tree(tmp_path, "a.jsonl", "B.JSONL", "__MACOSX/a.jsonl", "Thumbs.db", *leftovers, *unread)
    found = discover(tmp_path)
    assert [file.name for file in found.files] == ["B.JSONL", "a.jsonl"]
    assert found.passed_over == unread
    assert found.files[0].source is found.files[1].source


def test_documentation_is_data_when_there_is_nothing_else(tmp_path):
    assert names(tree(tmp_path, "README.md", "guide.rst")) == ["README.md", "guide.rst"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("raw/*.jsonl", ["a.jsonl", "b.JSONL"]),
        ("raw/**/*.jsonl", ["a.jsonl", "b.JSONL", "x/c.jsonl", "x/y/d.jsonl"]),
        ("raw/**.jsonl", ["a.jsonl", "b.JSONL", "x/c.jsonl", "x/y/d.jsonl"]),
        ("raw/x/**", ["c.jsonl", "y/d.jsonl"]),
        ("raw/*/?.jsonl", ["x/c.jsonl"]),
        ("raw/[x-z]", ["x/c.jsonl", "x/y/d.jsonl"]),
        ("r*/a.jsonl", ["raw/a.jsonl"]),
        ("raw/.*.jsonl", [".e.jsonl"]),
    ],
)
def test_a_glob_names_files_from_its_fixed_prefix(tmp_path, pattern, expected):
    tree(tmp_path / "raw", "a.jsonl", "b.JSONL", "x/c.jsonl", "x/y/d.jsonl", ".e.jsonl", "x/.z/f.jsonl")
    assert names(f"{tmp_path}/{pattern}") == expected


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    folders = ["", "a/", "b/", "a/a/", "a/b/", "ab/a/b/", ".h/", "a/.h/"]
    paths = [f"{folder}{name}.x" for folder in folders for name in ("a", "ab", "b", ".h")]
    return tree(tmp_path_factory.mktemp("forest"), *paths)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["**", "*", "a", "a*", "?", "[ab]", "[!a]*", ".h"]), max_size=3),
    st.sampled_from(["*.x", "a*.x", "?.x", ".*.x"]),
)
def test_globs_match_as_pythons_do(forest, folders, last):
    pattern = globs.Glob([*folders, last])
    found = {name for name in locate(forest).walk(pattern.skips) if pattern.match(name)}
    assert found == set(glob.glob("/".join([*folders, last]), root_dir=forest, recursive=True))


def test_a_path_that_exists_is_no_glob(tmp_path):
    tree(tmp_path, "a[1].jsonl", "a1.jsonl", "set [v2]/b.jsonl")
    assert names(tmp_path / "a[1].jsonl") == ["a[1].jsonl"]
    assert names(tmp_path / "set [v2]") == ["b.jsonl"]
    assert names(tmp_path / "set [v2]/*.jsonl") == ["b.jsonl"]


@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl", "/*"])
def test_the_builds_own_output_is_never_an_input(tmp_path, pattern):
    raw = tree(tmp_path / "raw", "a.jsonl", "out/train/0.jsonl", "out.work/p.jsonl", "outer/b.jsonl")
    (tmp_path / "link").symlink_to(raw)
    (raw / "shortcut").symlink_to(raw / "out")
    exclude = [locate(tmp_path / "link/out"), locate(raw / "out.work")]
    assert names(f"{raw}{pattern}", exclude=exclude) == ["a.jsonl", "outer/b.jsonl"]
    with pytest.raises(RecipeError, match="own output"):
        discover(raw / "out/train", exclude)


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("raw/*.csv", {}, r"no file matches .*raw/\*.csv"),
        ("raw/a.jsnl", {}, "there is no file or folder at .*did you mean 'a.jsonl'"),
        ("empty", {}, "holds no files"),
        ("odd", {}, "a.dat.*`format`"),
        ("odd/a.dat", {}, "a.dat.*`format`"),
        ("pipe", {}, "a pipe or a device"),
        ("raw", {"format": "jsnl"}, "did you mean 'jsonl'"),
        ("raw", {"encodng": "latin-1"}, "did you mean 'encoding'"),
        ("raw", {"encoding": "ansi-ish"}, "not an encoding"),
        ("raw", {"split": "train"}, "needs a saved dataset"),
        ("raw", {"schema": {"a": "strng"}}, "did you mean 'string'"),
        ("raw", {"attach": {"jpg": "x.jpg"}}, "must name a field"),
    ],
)
def test_a_wrong_input_is_explained(tmp_path, path, keys, message):
    tree(tmp_path, "raw/a.jsonl", "odd/a.dat", "empty/.keep")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RecipeError, match=message):
        discover(tmp_path / path, **keys)


def test_format_picks_its_own_suffix_or_else_takes_every_file(tmp_path):
    tree(tmp_path, "mixed/a.jsonl", "mixed/b.csv", "odd/part-1", "odd/part-2.log", "odd/README.md")
    assert names(tmp_path / "mixed", format="jsonl") == ["a.jsonl"]
    assert names(tmp_path / "mixed/*", format="jsonl") == ["a.jsonl", "b.csv"]
    assert read(tmp_path / "odd", format="jsonl") == [{"a": 1}] * 2


def test_each_format_in_a_folder_gets_the_options_that_it_knows(tmp_path):
    save(tree(tmp_path, "a.jsonl") / "b.csv", "a:b\n2:3\n")
    assert read(tmp_path, delimiter=":") == [{"a": 1}, {"a": 2, "b": 3}]


def test_a_few_pictures_beside_the_data_are_not_read(tmp_path):
    assert names(tree(tmp_path, "plots/a.jsonl", "plots/a.png") / "plots") == ["a.jsonl"]


def test_media_beside_a_table_is_ambiguous(tmp_path):
    tree(tmp_path, "1.jpg", "2.jpg", "metadata.jsonl")
    with pytest.raises(DataError, match=r"metadata.jsonl.*`format: media`.*`attach`.*`format: jsonl`"):
        discover(tmp_path)


def test_a_name_that_is_not_text_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="not valid UTF-8"):
        discover(tree(tmp_path, os.fsdecode(b"caf\xe9.jsonl")))
