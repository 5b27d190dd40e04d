"""A file's name can neither steer the terminal nor begin a line of its own."""

import ast
import logging
import pickle
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.assets.steps import attempt
from shardwright.core.progress import Progress
from support.building import TOKENIZER, quick_build, shardwright, write_jsonl, write_recipe

NAME = "a\x1b[2J\nforged\r\x9b\u202e é"
SHOWN = r"a\x1b[2J\nforged\r\x9b\u202e é"


def assert_escaped(text):
    assert SHOWN in text
    assert all(line.isprintable() and not line.startswith("forged") for line in text.split("\n"))


def said(*arguments, **options):
    done = shardwright(*arguments, **options)
    return done.stdout + done.stderr


@pytest.mark.slow
def test_an_error_is_escaped_in_python_in_the_command_and_in_dagster(tmp_path):
    write_jsonl(file := tmp_path / f"raw/{NAME}.jsonl", [{"n": 1}])
    file.write_text(file.read_text() + "{broken\n")
    with pytest.raises(sw.DataError) as caught:
        quick_build(tmp_path)
    assert_escaped(str(caught.value))
    assert_escaped(said("build", write_recipe(tmp_path), status=1))
    assert_escaped(attempt(lambda: quick_build(tmp_path)).description)


def test_a_traceback_keeps_its_lines(tmp_path):
    write_jsonl(tmp_path / f"raw/{NAME}.jsonl", [{"n": 1}])
    (tmp_path / "broken.py").write_text("1 / 0\n")
    for function, place in [(lambda record: 1 / 0, SHOWN), ("broken:function", "steps[0]")]:
        with pytest.raises(sw.ShardwrightError) as caught:
            quick_build(tmp_path, steps=[{"map": {"function": function}}])
        first, *rest = str(caught.value).split("\n")
        assert place in first
        assert rest[-1] == "ZeroDivisionError: division by zero"


@pytest.mark.slow
def test_what_the_commands_print_is_escaped(tmp_path):
    folder = tmp_path / NAME
    write_jsonl(folder / "raw/b.jsonl", [{"n": 1}])
    old = quick_build(folder).path
    write_jsonl(folder / f"raw/{NAME}.jsonl", [{"n": 2}])
    assert_escaped(said("plan", write_recipe(folder)))
    new = quick_build(folder).path
    assert_escaped(said("diff", old, new))
    assert_escaped(said("inspect", new))
    assert_escaped(said("gc", folder / "out", "--dry-run"))
    Path(new).chmod(0o755)
    Path(new, NAME).touch()
    assert_escaped(said("verify", new))
    assert_escaped(said("build", folder / "missing.yaml", status=2))
    assert_escaped(said("build", "recipe.yaml", NAME, status=2))
    assert shardwright("path", folder / "out").stdout.startswith(f"{tmp_path}/a\x1b[2J\nforged")  # for scripts


def test_notes_and_warnings_are_escaped_on_the_terminal_and_in_a_log(capsys, caplog):
    caplog.set_level(logging.INFO)
    for progress in (Progress(), Progress(logging.getLogger("a log"))):
        progress.note(NAME, "second line")
        progress.warn(NAME)
    assert capsys.readouterr().err == f"{SHOWN}\nsecond line\nwarning: {SHOWN}\n"
    assert caplog.messages == [f"{SHOWN}\nsecond line", SHOWN]


@pytest.mark.parametrize("kind", [sw.RecipeError, sw.DataError, sw.BuildError, sw.StorageError])
def test_an_error_keeps_its_lines_through_pickling_and_wrapping(kind):
    error = pickle.loads(pickle.dumps(kind(NAME, "second line")))
    assert str(kind(*error.at("place"))) == f"place: {SHOWN}\nsecond line"


@pytest.mark.slow
def test_no_message_is_written_with_a_line_break_which_would_be_shown_escaped():
    found = []
    for file in Path(sw.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(("Error", ".note", ".warn")):
                parts = (part for each in call.args if not isinstance(each, ast.Starred) for part in ast.walk(each))
                if any(isinstance(part, ast.Constant) and "\n" in str(part.value) for part in parts):
                    found.append(f"{file}:{call.lineno}")
    assert not found, "give each line as an argument of its own"


def test_a_path_is_not_taken_for_a_samplers_rows():
    with pytest.raises(sw.RecipeError, match=r"rows is a path.*sw\.open"):
        sw.RowSampler("shards", batch_size=1)


def test_a_wrong_member_of_a_list_is_not_also_called_an_empty_list():
    with pytest.raises(sw.RecipeError, match="gopher") as raised:
        sw.Recipe(inputs="raw", steps=[{"quality": {"rules": ["gofer"]}}], output={"path": "out"})
    assert "at least 1" not in str(raised.value)


def test_a_misspelled_dedup_field_names_the_records_fields(tmp_path):
    steps = [{"tokenize": {"tokenizer": str(TOKENIZER)}}]
    with pytest.raises(sw.DataError, match=r"`dedup` needs the field 'link'.*the record has 'url'"):
        quick_build(tmp_path, inputs=[{"url": "a", "text": "b"}], steps=steps, dedup={"field": "link"})


@pytest.mark.parametrize("format", ["npy", "megatron", "mds", "litdata"])
def test_ids_that_the_output_dtype_cannot_hold_name_that_option(tmp_path, format):
    with pytest.raises(sw.DataError, match=r"from 1 to 70000, which do not fit uint16: set a wider output\.dtype"):
        quick_build(tmp_path, inputs=[{"input_ids": [1, 70_000]}], output={"format": format, "dtype": "uint16"})


def test_a_null_key_is_not_called_misspelled(tmp_path):
    with pytest.raises(sw.DataError, match=r"row 2: .*`dedup` needs the field 'url', which is missing or null"):
        quick_build(tmp_path, inputs=[{"url": "a"}, {"url": None}], dedup={"field": "url"})
