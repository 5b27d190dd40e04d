import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

import shardwright as sw
from shardwright.cli import command_line
from shardwright.core import progress
from support.building import COMMAND, quick_build, shardwright, tree, write_jsonl, write_recipe
from support.corpus import documents, token_job, token_keys


def run(*arguments):
    result = CliRunner().invoke(command_line, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("code", ["import shardwright", "import shardwright.cli"])
def test_importing_and_help_load_nothing_heavy(code):
    heavy = "{'dagster', 'torch', 'datasets', 'pyarrow', 'numpy', 'pydantic', 'pandas'}"
    subprocess.run([sys.executable, "-c", f"{code}; import sys; assert not {heavy} & set(sys.modules)"], check=True)


def test_every_command_and_option_has_help():
    for command in command_line.commands.values():
        assert command.help
        assert all(parameter.help for parameter in command.params if parameter.param_type_name == "option")


@pytest.mark.slow
def test_json_is_all_that_standard_output_holds(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}, {"n": 2}])
    (tmp_path / "noisy.py").write_text(
        "import os\nprint('importing')\ndef f(r):\n    os.write(1, b'from C')\n    return r\n"
    )
    recipe = write_recipe(tmp_path, steps=[{"map": {"function": "noisy:f"}}])
    done = shardwright("build", recipe, "--json", "--set", "chunk.rows=1")
    result = json.loads(done.stdout)
    assert (result["rows"], result["chunks_built"], result["path"]) == (2, 2, str((tmp_path / "out/latest").resolve()))
    assert all(part in done.stderr for part in ("importing", "from C", "2 chunks (2 rows"))
    assert "\x1b" not in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_records_rate_and_time_left(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*COMMAND, "build", token_job(tmp_path)], stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that the other side has closed
            while True:
                shown += os.read(ours, 4096)
    assert process.returncode == 0
    assert all(part in shown for part in (b"240 of 240 records, ", b"/s", b"0:00:00"))


def test_a_log_gets_plain_lines_with_rate_and_time_left(capsys, monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", iter([0, 1, 20]).__next__)
    with progress.Progress().stage("pieces", 3000, "records") as advance:
        advance(500)
        advance(500)
    assert capsys.readouterr() == ("", "pieces: 1,000 of 3,000 records, 50/s, 40 s left\n")


def test_a_slow_step_gets_a_longer_unit_of_time():
    rates = [None, 12, 0.4, 0.05, 1 / 7200]
    assert list(map(progress.pace, rates)) == ["starting", "12/s", "24/min", "180/h", "0.5/h"]


@pytest.mark.slow
def test_plan_predicts_the_build_and_writes_nothing(tmp_path):
    recipe = token_job(tmp_path)
    assert "pieces: 6 to build, 0 to reuse\nchunks: not known" in shardwright("plan", recipe).stdout
    assert not (tmp_path / "out").exists()
    quick_build(tmp_path, **token_keys())
    before = tree(tmp_path)
    assert "nothing to build" in shardwright("plan", recipe).stdout
    expected = json.loads(shardwright("plan", recipe, "--json", "--set", "seed=1").stdout)
    assert tree(tmp_path) == before
    result = quick_build(tmp_path, **token_keys(seed=1))
    assert (expected["reasons"], expected["pieces_to_build"]) == (["recipe.seed: 0 -> 1"], 0)
    assert (expected["chunks_to_build"], expected["chunks_to_reuse"]) == (result.chunks_built, result.chunks_reused)
    write_jsonl(tmp_path / "raw" / "new.jsonl", documents("new", 5))
    assert shardwright("plan", recipe).stdout.splitlines()[1:5] == [
        "1 input added: new.jsonl",
        "step is_long runs on 5 records: the data is new or has changed",
        "step tokenize runs on 5 records: the data is new or has changed",
        "pieces: 1 to build, 6 to reuse",
    ]


def test_path_inspect_and_diff(tmp_path):
    token_job(tmp_path)
    first = quick_build(tmp_path, **token_keys(shuffle=False))
    out = tmp_path / "out"
    assert run("path", out) == run("path", out / "latest") == run("path", first.path) == first.path + "\n"
    shown = run("inspect", out, "--tokenizer", tmp_path / "tokenizer.json")
    text = next(each["text"] for each in documents("part-0", 40) if len(each["text"]) > 30)
    assert all(part in shown for part in ("val: 1 chunk", "2,000 tokens", "is_long: 240 ->", "left out: id", text[:20]))
    assert json.loads(run("inspect", out, "--json"))["digest"] == first.digest

    assert run("diff", first.path, out).startswith("identical")
    write_jsonl(tmp_path / "raw" / "part-0.jsonl", documents("other", 5))
    quick_build(tmp_path, **token_keys())
    differences = run("diff", first.path, out)
    assert all(
        part in differences for part in ("recipe.shuffle: false -> true", "1 input changed: part-0.jsonl", "rows.train")
    )


@pytest.mark.parametrize("command", [["path"], ["inspect"], ["verify"], ["gc"], ["diff", "."]])
def test_a_recipe_in_place_of_an_output_is_a_wrong_call(tmp_path, command):
    result = CliRunner().invoke(command_line, [*command, str(write_recipe(tmp_path))])
    assert result.exit_code == 2
    assert "is a recipe: give the folder that its output.path names" in result.stderr


def test_the_list_of_commands_cuts_no_line_short():
    assert "..." not in run("--help").partition("Commands:")[2]


def test_init_says_what_its_recipe_skips_and_what_comes_next(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n{broken\n')
    result = CliRunner().invoke(command_line, ["init", "a.jsonl", "--recipe", "my data.yaml"])
    assert result.stdout == "my data.yaml\n"
    assert "warning: 1 of the 2 records looked at cannot be read, and the recipe skips them" in result.stderr
    assert "shardwright build 'my data.yaml'" in result.stderr


@pytest.mark.slow
def test_splits_converted_into_folders_of_their_names_open_as_one_dataset(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(3)])
    built = quick_build(tmp_path, splits={"val": {"rows": 1}, "train": "rest"})
    for split in ("train", "val"):
        sw.convert(built.path, tmp_path / "new" / split, format="litdata", split=split, workers=1)
    assert list(sw.open(tmp_path / "new", split="val")) == [{"n": 0}]
    assert list(sw.open(tmp_path / "new", split="train")) == [{"n": 1}, {"n": 2}]


def test_inspect_keeps_control_characters_off_the_terminal(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"\x1b[2J": "\x1b[31m\x9b red"}])
    assert not {"\x1b", "\x9b"} & set(run("inspect", quick_build(tmp_path).path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["build", "absent.yaml"], 2, "absent.yaml: cannot read the recipe"),
        (["build", "r.yaml", "--set", "seed"], 2, "not KEY=VALUE"),
        (["build", "."], 2, "a folder, not a recipe; `shardwright init`"),
        (["convert", "a", "b", "--format", "npy", "--rows", "1", "--tokens", "1"], 2, "either `rows` or `tokens`"),
        (["biuld"], 2, "No such command"),
        (["verify", "."], 1, "holds no finished dataset"),
    ],
)
def test_wrong_calls(tmp_path, arguments, status, message):
    assert message in shardwright(*arguments, status=status, cwd=tmp_path).stderr
