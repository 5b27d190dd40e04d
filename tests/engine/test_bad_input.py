import gzip
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

import shardwright as sw
from support.building import COMMAND, quick_build, shardwright, tree, write_jsonl, write_recipe
from support.corpus import documents, token_job, token_keys
from support.needs import need, unshare


def append(path, text):
    with open(path, "a") as stream:
        stream.write(text)


def cut_gzip(folder):
    (folder / "raw" / "z.jsonl.gz").write_bytes(gzip.compress((folder / "raw" / "part-0.jsonl").read_bytes())[:-20])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "status", "parts"),
    [
        (lambda f: append(f / "raw" / "part-2.jsonl", '{"text": "no end\n'), 1, ["part-2.jsonl, row 41:"]),
        (
            lambda f: append(f / "raw" / "part-2.jsonl", '{"id": "x"}\n'),
            1,
            ["part-2.jsonl, row 41:", "KeyError", "Traceback", "cleaning.py", 'len(record["text"])'],
        ),
        (
            lambda f: write_recipe(
                f, **token_keys(steps=[{"tokenize": {"tokenizer": "tokenizer.json", "field": "body"}}])
            ),
            1,
            [".jsonl, row 1:", "'body'"],
        ),
        (cut_gzip, 1, ["z.jsonl.gz"]),
        (lambda f: write_recipe(f, **token_keys(), inputs="raw/*.parquet"), 2, ["*.parquet"]),
        (
            lambda f: write_recipe(f, **token_keys(shufle=True)),
            2,
            ["recipe.yaml", "'shufle'", "did you mean 'shuffle'"],
        ),
    ],
)
def test_one_clear_message_and_the_old_version_stays(tmp_path, spoil, status, parts):
    recipe = token_job(tmp_path)
    before = quick_build(tmp_path, **token_keys()).path
    old = tree(before)
    spoil(tmp_path)
    done = shardwright("build", recipe, "--json", status=status)
    assert (done.stdout, done.stderr.count("error:")) == ("", 1)
    assert all(part in done.stderr for part in parts), done.stderr
    assert "src/shardwright" not in done.stderr
    assert [str(path) for path in (tmp_path / "out" / "versions").iterdir()] == [before]
    assert tree(tmp_path / "out" / "latest") == old


@pytest.mark.slow
@pytest.mark.parametrize("free_kilobytes", [0, 60, 330])
def test_a_full_disk_is_one_message_and_the_build_goes_on_once_there_is_room(tmp_path, free_kilobytes):
    recipe = token_job(tmp_path)
    write_jsonl(tmp_path / "more.jsonl", documents("more", 1500))
    (tmp_path / "out").mkdir()
    build = shlex.join([*COMMAND, "build", str(recipe)])
    script = f"""
        mount -t tmpfs -o size=4m tmpfs out && {build} > first && mv more.jsonl raw/ || exit 9
        head -c {free_kilobytes}k /dev/zero > out/spare; cat /dev/zero > out/filler 2>/dev/null; rm out/spare
        {build} 2> message; echo $? > status
        realpath out/latest > latest; ls out/versions > versions; cp -rL out/latest kept
        rm out/filler; {build} > /dev/null && cp -rL out/latest finished
    """
    need("mount namespace")
    subprocess.run([*unshare("mount"), "bash", "-c", script], cwd=tmp_path, check=True)
    read = {name: (tmp_path / name).read_text() for name in ("first", "message", "status", "latest", "versions")}
    assert (read["status"], read["latest"], len(read["versions"].split())) == ("1\n", read["first"], 1)
    (message,) = [line for line in read["message"].splitlines() if not line.startswith(("step ", "warning: "))]
    assert "No space left on device" in message
    assert str(tmp_path / "out") in read["message"]
    shardwright("verify", tmp_path / "kept")
    assert tree(tmp_path / "finished") == tree(quick_build(tmp_path, **token_keys()).path)


@pytest.mark.slow
def test_skip_lists_each_record_with_its_file_row_and_reason(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.jsonl").write_text('{"n": 1}\n{"n": 0}\nnot json\n{"n": 2}\n')
    steps = [{"map": {"function": lambda record: {"n": 2 // record["n"]}}}]
    result = quick_build(tmp_path, steps=steps, on_bad_record="skip")
    lines = [json.loads(line) for line in (Path(result.path) / "rejected.jsonl").read_text().splitlines()]
    assert [(line["file"], line["row"], line["step"]) for line in lines] == [
        ("a.jsonl", 2, "map"),
        ("a.jsonl", 3, "read"),
    ]
    assert "ZeroDivisionError" in lines[0]["reason"]
    assert (result.rows, result.rejected) == (2, 2)
    with pytest.raises(sw.DataError, match=r"row 2|row 3"):  # what `skip` cached is not for `fail` to use
        quick_build(tmp_path, steps=steps)


@pytest.mark.slow
@pytest.mark.parametrize("error", [OSError(5, "I/O error"), ConnectionError("reset"), TimeoutError(), MemoryError()])
@pytest.mark.parametrize("wrapped", [False, True])
def test_skip_never_covers_a_fault_of_the_machine(tmp_path, error, wrapped):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}, {"n": 0}])

    def fail(record):
        if record["n"]:
            return record
        if wrapped:
            raise RuntimeError("could not load") from error
        raise error

    with pytest.raises(sw.DataError, match="row 2"):
        quick_build(tmp_path, steps=[{"map": {"function": fail, "cache_key": "1"}}], on_bad_record="skip")


@pytest.mark.parametrize("chunk", [{"rows": 2}, {"bytes": 100}])
def test_an_input_that_changes_under_the_build_fails_it_and_caches_nothing(tmp_path, chunk):
    path = write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}, {"n": 2}])
    original = path.read_bytes()

    def meddle(record):
        if not os.path.exists(f"{path}.done~"):
            open(f"{path}.done~", "w").close()
            path.write_bytes(original.replace(b"1", b"7"))
        return record

    keys = {"steps": [{"map": {"function": meddle, "cache_key": "1"}}], "chunk": chunk}
    with pytest.raises(sw.DataError, match=r"a\.jsonl changed while the build was using it"):
        quick_build(tmp_path, **keys)
    assert not [*tmp_path.glob("out/.work/pieces/*"), *tmp_path.glob("out/.work/receipts/*")]
    assert list(sw.open(quick_build(tmp_path, **keys).path)) == [{"n": 7}, {"n": 2}]


def test_an_empty_result_says_where_the_records_went(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}] * 3)
    with pytest.raises(sw.DataError, match="none of 3 records came through `filter`"):
        quick_build(tmp_path, steps=[{"filter": {"function": lambda record: False}}])
    write_jsonl(tmp_path / "raw" / "a.jsonl", [])
    for chunk in ({"rows": 1}, {"bytes": 1}):
        with pytest.raises(sw.DataError, match="the inputs hold no records"):
            quick_build(tmp_path, chunk=chunk)


@pytest.mark.parametrize("chunk", [{"rows": 1}, {"rows": 5}, {"bytes": 100}])
@pytest.mark.parametrize("value", ["text", 2**53 + 1])
def test_a_clash_between_files_names_the_field_and_both(tmp_path, chunk, value):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 0.5}])
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"n": value}])
    with pytest.raises(sw.DataError) as raised:
        quick_build(tmp_path, chunk=chunk)
    assert all(part in str(raised.value) for part in ("'n'", "a.jsonl", "b.jsonl", "`schema`")), raised.value


def test_tokens_too_wide_for_the_dtype_are_refused(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"input_ids": [1, 70_000]}])
    with pytest.raises(sw.DataError, match="70000, which do not fit uint16"):
        quick_build(tmp_path, output={"format": "npy", "dtype": "uint16"})
