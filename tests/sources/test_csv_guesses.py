"""Each guess about a CSV file is told, and each piece of advice leads to the result that it promises."""

import re

import pytest
import yaml

import shardwright as sw
from shardwright.cli.starter import write_recipe
from shardwright.core.errors import DataError
from shardwright.sources import BadRecord
from support.building import shardwright
from support.inputs import read, save, scan, shrink

SPOKEN = ["Plain.", '"Come in, she said.', "Plain too.", 'And sit."', "Last."]
BARE_QUOTES = "id\tsentence\tvotes\n" + "".join(f"{n}\t{text}\t2\n" for n, text in enumerate(SPOKEN))
PROMPTS = ["Hello, how are you", "Please, help me", "Thanks, bye"]
CLIPS = "c-01|It rains|It rains\nc-02|In 1450.|In fourteen fifty.\nc-03|The end.|The end.\n"


def messages(path, **keys):
    try:
        bad = [record.reason for record in read(path, **keys) if isinstance(record, BadRecord)]
        return [*scan(path, **keys).warnings, *bad]
    except DataError as error:
        return [str(error)]


def advice(message, condition):
    """The option that a message gives after these words. Names for `columns` are a, b, c."""
    clause = re.search(rf"{condition}[^;`]*?(?:(\d+) columns in )?`([^`]+)`", message)
    return {"columns": list("abc"[: int(clause[1])])} if clause[1] else yaml.safe_load(clause[2])


def column(name, values):
    return [{name: value} for value in values]


@pytest.mark.parametrize(
    ("text", "condition", "expected"),
    [
        (BARE_QUOTES, "ordinary characters", [{"id": n, "sentence": s, "votes": 2} for n, s in enumerate(SPOKEN)]),
        ('a,b\n1,"x\ny,z"\n', "do span lines", [{"a": 1, "b": "x\ny,z"}]),
        ('a,b\n1,"x\ny",z\n', "ordinary characters", [{"a": "1", "b": '"x'}, {"a": 'y"', "b": "z"}]),
        ('text\n"x\ny"\n', "ordinary characters", column("text", ['"x', 'y"'])),
        ("\n".join(["User prompt", *PROMPTS]), "single column", column("User prompt", PROMPTS)),
        ("\n".join(["prompt", *PROMPTS]), "single column", column("prompt", PROMPTS)),
        ("A b\nc\td\te\nf\tg\th\n", "single column", column("A b", ["c\td\te", "f\tg\th"])),
        ("text\na\nb\nc\nd, e\n", "one text", column("text", ["a", "b", "c", "d, e"])),
        ("text\na, b\nc, d, e\nf, g, h, i\n", "one text", column("text", ["a, b", "c, d, e", "f, g, h, i"])),
        ("Scores\nby us\n\na,b\n1,2\n", "is the header", [{"a": 1, "b": 2}]),
        ("scores\na,b\n1,2\n", "is the header", [{"a": 1, "b": 2}]),
        ("sep=;\nScores\na;b\n1;2\n", "is the header", [{"a": 1, "b": 2}]),
        ("from,me\na,b,c\n1,2,3\n", "is the header", [{"a": 1, "b": 2, "c": 3}]),
        ("Who,,What,\na,b,c,d\n1,2,3,4\n", "if so", [{"a": 1, "b": 2, "c": 3, "d": 4}]),
        (CLIPS, "there is no header", [dict(zip("abc", line.split("|"), strict=True)) for line in CLIPS.splitlines()]),
        ("1,x\n22,y\n", "there is no header", [{"a": 1, "b": "x"}, {"a": 22, "b": "y"}]),
        ("ham,Hi\nham,Bye\n", "there is no header", [{"a": "ham", "b": "Hi"}, {"a": "ham", "b": "Bye"}]),
        ("1,2\n3,4\n", "there is no header", [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        ("land,2024\nfr,3\n", "is the header", [{"land": "fr", "2024": 3}]),
        ("n: m\n1\n2\nNA\n4\n", "in row 3", column("n: m", ["1", "2", "NA", "4"])),
        ("n\n1\n2\n007\n4\n", "keep it so; or", column("n", [1, 2, 7, 4])),
    ],
    ids=lambda value: repr(value[:20]) if isinstance(value, str) else "",
)
def test_following_the_advice_gives_the_right_records_and_ends_the_warning(tmp_path, text, condition, expected):
    path = save(tmp_path / "a.csv", text)
    keys = advice(messages(path)[0], condition)
    assert read(path, **keys) == expected
    assert messages(path, **keys) == []


@pytest.mark.parametrize(
    "text",
    [
        "id,text\n1,a\n2,b\n",
        'id,text\n1,"a\nb"\n2,"c\nd"\n3,"e\nf, g"\n',
        "col1,col2\n1,2\n",
        "id,mixed\n1,1\n2,x\n3,y\n4,4\n",
        "\n\nsep,b\n1,2\n",
    ],
)
def test_a_plain_file_gets_no_warning(tmp_path, text):
    assert messages(save(tmp_path / "a.csv", text)) == []


def test_a_header_that_comes_again_is_named_and_still_taken_for_the_header(tmp_path):
    (only,) = messages(save(tmp_path / "a.csv", "a,b\nx,y\na,b\nz,w\n"))
    assert only.startswith("row 2 repeats the header")


def test_swallowed_rows_are_found_anywhere_in_a_file(tmp_path, monkeypatch):
    shrink(monkeypatch)
    path = save(tmp_path / "a.tsv", "a\tb\n" + 'x\t"y"\n\n' * 100 + 'x\t"y\nx\ty\nx\ty"\n')
    (warning,) = messages(path)
    assert warning.startswith("quotes join lines 202 to 204 ")
    assert "a.tsv: a quote on line 202 does not close" in messages(path, multiline=False)[0]


@pytest.mark.parametrize(
    ("usual", "odd", "type_name"),
    [("1", "NA", "int64"), ("1", str(10**20), "int64"), ("0.5", "1e999", "float64"), ("true", "?", "bool")],
)
def test_a_column_that_a_few_cells_make_text_names_the_first(tmp_path, monkeypatch, usual, odd, type_name):
    shrink(monkeypatch)
    path = save(tmp_path / "a.csv", "a,b\n" + f"x,{usual}\n" * 70 + f"x,{odd}\nx,\n" * 3)
    (warning,) = messages(path)
    assert warning.startswith(f"column 'b' is text because of {odd!r} in row 71 and 2 more ")
    assert f"`schema: {{b: {type_name}}}`" in warning
    assert messages(path, fields=["a"]) == []


def test_init_keeps_the_first_row_of_a_file_with_no_header(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "raw/metadata.csv", CLIPS)
    (given,) = sw.Recipe.from_file(write_recipe("raw")).inputs
    assert [record["column_1"] for record in read("raw", **given.format_options)] == ["c-01", "c-02", "c-03"]


@pytest.mark.slow
def test_every_build_says_which_title_it_left_out(tmp_path):
    save(tmp_path / "raw/a.csv", "Scores\n\na,b\n1,2\n")
    recipe = save(tmp_path / "recipe.yaml", "inputs: raw\noutput: {path: out}\n")
    for _ in range(2):
        assert "a.csv: left out line 1 ('Scores')" in shardwright("build", recipe).stderr
