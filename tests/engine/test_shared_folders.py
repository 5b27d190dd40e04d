"""Outputs that several runs of a script fill, or that another tool began."""

import io
import json
import shutil
import tarfile

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from shardwright.engine.output import folders
from support.building import manifest_of, quick_build, tree, write_jsonl
from support.s3 import upload


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def out(request, tmp_path):
    return locate(tmp_path / "out" if request.param == "disk" else f"{request.getfixturevalue('bucket')}/out")


def put(folder, out):
    shutil.copytree(folder, out.url) if out.is_local else upload(folder, out.url)


def contents(out):
    return {name: (out / name).read() for name in out.walk()}


def raw(folder, name, numbers):
    """Every such input has a file of the same name, as saved datasets have."""
    write_jsonl(folder / name / "data.jsonl", [{"n": n} for n in numbers])
    return name


def add(folder, inputs, start, out="out", mode="append", **keys):
    output = {"path": str(out), "format": "webdataset", "filename": "shard-{index:03d}.tar"}
    output |= {"mode": mode, "start_index": start}
    return quick_build(folder, inputs=inputs, chunk={"rows": 2}, output=output, **keys)


def unchanged(record):
    return record


def tar_numbers(out):
    return sorted(int(name[6:9]) for name in out.walk() if name.endswith(".tar"))


@pytest.mark.slow
def test_later_runs_add_other_inputs_from_their_own_numbers_with_the_earlier_ones_gone(tmp_path, out, capfd):
    steps = {"steps": [{"map": {"function": unchanged}}]}
    add(tmp_path, raw(tmp_path, "a", range(3)), 0, out, "replace", **steps)
    first = {name: data for name, data in contents(out).items() if name.endswith(".tar")}
    shutil.rmtree(tmp_path / "a")
    add(tmp_path, [raw(tmp_path, "b", [3, 4]), raw(tmp_path, "c", [5])], 100, out, **steps)
    assert "warning" not in capfd.readouterr().err
    out.with_name("out.work").remove()
    add(tmp_path, raw(tmp_path, "d", [6]), 50, out, **steps)
    write_jsonl(tmp_path / "c" / "more.jsonl", [{"n": 7}])
    add(tmp_path, ["b", "c"], 100, out, **steps)

    assert tar_numbers(out) == [0, 1, 50, 100, 101, 102]
    after = contents(out)
    assert first.items() <= after.items()
    assert [row["n"] for row in sw.open(out.url)] == list(range(8))
    assert sum(each["nsamples"] for each in json.loads(after["shardindex.json"])["shardlist"]) == 8
    verify(out, 1)
    for inputs, start in (("d", 50), (["b", "c"], 100), ("d", 200)):  # a run that is repeated adds nothing
        assert (add(tmp_path, inputs, start, out, **steps).chunks_built, contents(out)) == (0, after)


@pytest.mark.parametrize(
    ("inputs", "start", "keys", "message"),
    [
        ("b", 10, {}, "changed since being appended.*set output.start_index to 12 or more"),
        ("b", 11, {}, "has a chunk number 11 already: start at 12 or later"),
        ("b", 9, {}, "has a chunk number 10 already"),
        ("b", 20, {"seed": 1}, r"another recipe \(seed changed\)"),
        ({"path": "b", "steps": ["drop_nonfinite"]}, 20, {}, r"another recipe \(inputs changed\)"),
        ("*/data.jsonl", 20, {}, r"a/data\.jsonl was appended to .* before, as data\.jsonl"),
    ],
)
def test_a_run_that_would_overwrite_or_repeat_is_refused(tmp_path, inputs, start, keys, message):
    before = tree(add(tmp_path, raw(tmp_path, "a", range(3)), 10).path)
    raw(tmp_path, "b", range(3, 6))
    with pytest.raises(sw.ShardwrightError, match=message):
        add(tmp_path, inputs, start, **keys)
    assert tree(tmp_path / "out") == before


def test_a_file_edited_in_place_and_a_replace_that_looks_like_an_append_are_warned_of(tmp_path, capfd):
    add(tmp_path, raw(tmp_path, "a", range(2)), 0)
    add(tmp_path, raw(tmp_path, "a", range(3)), 10)
    assert "data.jsonl: appended before under the same name" in capfd.readouterr().err
    for start, warned in ((0, False), (10, True), (10, False)):
        add(tmp_path, "a", start, "other", "replace")
        assert ("deletes the chunks in" in capfd.readouterr().err) == warned


def test_a_series_is_repaired_without_the_inputs_of_the_others(tmp_path):
    dedup = {"dedup": {"field": "n"}}
    for name, numbers, start in (("a", range(3), 0), ("b", range(2, 6), 10), ("c", range(5, 8), 20)):
        whole = tree(add(tmp_path, raw(tmp_path, name, numbers), start, **dedup).path)
    shutil.rmtree(tmp_path / "out.work")
    for name in ("shard-011.tar", "shardindex.json"):
        (tmp_path / "out" / name).unlink()
    with pytest.raises(sw.DataError, match=r"shard-011\.tar damaged, and the inputs given do not make"):
        add(tmp_path, "c", 20, repair=True, **dedup)
    assert tree(add(tmp_path, "b", 10, repair=True, **dedup).path) == whole


def test_shards_are_added_after_another_tools(tmp_path, out, capfd):
    import webdataset

    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "shardindex.json").write_text("their own")
    for number in range(2):
        with webdataset.TarWriter(str(theirs / f"shard-{number:03d}.tar")) as tar:
            tar.write({"__key__": f"theirs{number}", "json": {"n": number}})
    put(theirs, out)
    raw(tmp_path, "a", [2, 3, 4])
    for start, mode, message in (
        (2, "replace", "To add to its shards, use"),
        (0, "append", "a start_index past them"),
        (1, "append", r"holds shard-001\.tar, which Shardwright did not write.*later output.start_index"),
    ):
        with pytest.raises(sw.ShardwrightError, match=message):
            add(tmp_path, "a", start, out, mode)
        assert contents(out) == tree(theirs)

    capfd.readouterr()
    add(tmp_path, "a", 2, out)
    assert "holds 2 shards of another tool's" in capfd.readouterr().err
    add(tmp_path, raw(tmp_path, "b", [5]), 4, out)
    after = contents(out)
    assert tree(theirs).items() <= after.items()
    tars = [tarfile.open(fileobj=io.BytesIO(after[f"shard-{n:03d}.tar"])) for n in tar_numbers(out)]  # noqa: SIM115
    assert [json.load(tar.extractfile(member))["n"] for tar in tars for member in tar] == list(range(6))
    with pytest.warns(UserWarning, match="also holds 2 shards of another tool's"):
        assert len(sw.open(out.url)) == 4
    verify(out, 1)


def overwrite(folder, out, data, **options):
    output = {"path": str(out), "format": "hf", "mode": "replace", "overwrite": True} | options
    return quick_build(folder, inputs=data, output=output)


@pytest.mark.parametrize("splits", [False, True])
def test_overwrite_replaces_what_save_to_disk_wrote_and_nothing_else(tmp_path, out, splits, monkeypatch):
    import datasets

    old, new = datasets.Dataset.from_dict({"old": range(4)}), [{"new": 1}]
    (datasets.DatasetDict(train=old, test=old) if splits else old).save_to_disk(tmp_path / "saved")
    (tmp_path / "saved" / "notes.arrow").write_text("mine")
    put(tmp_path / "saved", out)
    with pytest.raises(sw.RecipeError, match="use mode `replace` and `overwrite: true`"):
        overwrite(tmp_path, out, new, overwrite=False)
    with pytest.raises(sw.ShardwrightError):
        overwrite(tmp_path, out, "missing")
    assert contents(out) == tree(tmp_path / "saved")

    if not out.is_local:  # there the old indexes go first, so a build that breaks off leaves no dataset to recognise
        with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
            patched.setattr(folders, "ThreadPoolExecutor", lambda _: 1 / 0)
            overwrite(tmp_path, out, new)
    overwrite(tmp_path, out, new)
    ours = contents(locate(overwrite(tmp_path, "fresh", new, overwrite=False).path))
    assert contents(out) == ours | {"notes.arrow": b"mine"}


def test_overwrite_takes_a_dataset_loaded_from_the_same_folder_and_no_other_kind_of_folder(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"n": range(4)}).save_to_disk(tmp_path / "saved")
    result = overwrite(tmp_path, "saved", datasets.load_from_disk(tmp_path / "saved").select([3, 1]))
    assert list(datasets.load_from_disk(result.path)["n"]) == [3, 1]
    assert "overwrite" not in manifest_of(result.path)["recipe"]["output"]
    with pytest.raises(sw.RecipeError, match="left alone"):
        overwrite(tmp_path, raw(tmp_path, "a", [1]), [{"n": 1}])
    with pytest.raises(sw.RecipeError, match="`overwrite` goes with `mode: replace`"):
        overwrite(tmp_path, "saved", [{"n": 1}], mode="append")
