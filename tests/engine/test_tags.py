import pytest
from click.testing import CliRunner

import shardwright as sw
from shardwright.cli import command_line
from support.building import quick_build


def command(*arguments):
    return CliRunner().invoke(command_line, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def out(request, tmp_path):
    return f"{request.getfixturevalue('bucket') if request.param == 's3' else tmp_path}/out"


def test_gc_spares_a_tagged_version_and_the_tag_opens(out, tmp_path):
    first, second, third = (quick_build(tmp_path, inputs=[{"n": n}], output={"path": out}).path for n in range(3))
    tag = command("tag", first, "v1.0").strip()
    assert tag == f"{out}/versions/tag-v1.0" == command("tag", first, "v1.0").strip()
    with pytest.raises(sw.DataError, match="remove it first"):
        command("tag", out, "v1.0")
    assert command("tag", out) == f"v1.0 {first.rpartition('/')[2]}\n"

    printed = command("gc", out)
    assert second in printed and "removed 1 version" in printed
    assert (list(sw.open(tag)), command("path", tag).strip(), command("path", out).strip()) == (
        [{"n": 0}],
        first,
        third,
    )
    command("tag", out, "v1.0", "--remove")
    assert list(sw.open(first)) == [{"n": 0}]
    assert f"removed {first}" in command("gc", out)


def test_wrong_calls(tmp_path):
    quick_build(tmp_path, inputs=[{"n": 1}])
    quick_build(tmp_path, inputs=[{"n": 1}], output={"path": "flat", "mode": "replace"})
    for arguments, message in [
        (("out", "a/b"), "cannot be a tag"),
        (("out", "v1", "--remove"), "has no tag 'v1'"),
        (("flat", "v1"), "has no versions to tag"),
    ]:
        with pytest.raises(sw.RecipeError, match=message):
            command("tag", tmp_path / arguments[0], *arguments[1:])


@pytest.mark.parametrize("typed", ["tag-run1", "run-1"])
def test_every_reader_names_the_tag_that_was_mistyped(tmp_path, typed):
    quick_build(tmp_path, inputs=[{"input_ids": [1, 2, 3]}], output={"format": "npy"})
    command("tag", tmp_path / "out", "run-1")
    for read in (
        sw.open,
        lambda path: sw.TokenLoader(path, batch_size=1, seq_len=2),
        lambda path: command("verify", path),
    ):
        with pytest.raises(sw.DataError, match="no such version or tag: did you mean 'tag-run-1'"):
            read(tmp_path / "out" / "versions" / typed)
