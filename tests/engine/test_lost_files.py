"""Publishing loses nothing: not the user's files, not a version that `gc` should keep, not a late input."""

import gzip
import os
import shlex
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from shardwright.engine.cache import checksummed
from shardwright.engine.gc import collect
from shardwright.engine.output import destination_of, swapping
from support.building import COMMAND, manifest_of, quick_build, tree, write_jsonl, write_recipe
from support.needs import need, unshare


def add(folder, name, numbers):
    write_jsonl(folder / "raw" / f"{name}.jsonl", [{"n": n} for n in numbers])


def numbers_in(path):
    return [row["n"] for row in sw.open(path)]


def users_files(out):
    ours = {"manifest.json", *(entry["file"] for entry in manifest_of(out)["chunks"])}
    return {name: data.decode() for name, data in tree(out).items() if name not in ours}


@pytest.mark.parametrize("mode", ["replace", "append"])
def test_files_written_into_the_output_during_builds_are_all_kept(tmp_path, mode):
    keys, out, stop = {"output": {"mode": mode}, "chunk": {"rows": 1}}, tmp_path / "out", threading.Event()
    add(tmp_path, "0", range(5))
    quick_build(tmp_path, **keys)

    def write():
        count = 0
        while not stop.wait(0.002):
            (out / f"{count}.txt").write_text(str(count))
            count += 1
        return count

    with ThreadPoolExecutor(1) as threads:
        written = threads.submit(write)
        try:
            for name in "123":
                add(tmp_path, name, range(5))
                quick_build(tmp_path, **keys)
        finally:
            stop.set()
    assert users_files(out) == {f"{count}.txt": str(count) for count in range(written.result())}


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("exchange", [True, False])
def test_every_kind_of_change_just_around_the_swap_is_kept(tmp_path, monkeypatch, hard_links, exchange):
    out, move = tmp_path / "out", swapping._move_into_place
    add(tmp_path, "a", range(3))
    quick_build(tmp_path, output={"mode": "replace"})
    for name in ("edited", "saved", "deleted", "draft"):
        (out / name).write_text("old")

    def move_among_changes(new, target):
        (out / "edited").write_text("new")
        (out / "saving").write_text("new")
        (out / "saving").replace(out / "saved")
        (out / "deleted").unlink()
        (out / "logs" / "empty").mkdir(parents=True)
        (out / "draft").rename(out / "logs" / "final")
        (out / "link").symlink_to("logs")
        (out / "twice").write_text("before")
        move(new, target)
        (out / "twice").write_text("after")

    monkeypatch.setattr(swapping, "_move_into_place", move_among_changes)
    if not hard_links:
        monkeypatch.setattr("shardwright.core.storage.local._link", lambda *_: False)
    if not exchange:
        monkeypatch.setattr(swapping, "_exchange", lambda *_: False)
    add(tmp_path, "b", range(3))
    quick_build(tmp_path, output={"mode": "replace"})
    (earlier,) = out.glob("twice.before-*")
    kept = {"edited": "new", "saved": "new", "logs/final": "old", "twice": "after", earlier.name: "before"}
    assert users_files(out) == kept
    assert (os.readlink(out / "link"), (out / "logs" / "empty").is_dir()) == ("logs", True)


def test_replace_says_before_any_work_that_it_overwrites_appends(tmp_path, capfd):
    for n in (1, 2):
        quick_build(tmp_path, inputs=[{"n": n}], output={"mode": "append"})
    assert "overwrites" not in capfd.readouterr().err
    with pytest.raises(sw.ShardwrightError):
        quick_build(tmp_path, inputs="missing", output={"mode": "replace"})
    assert "mode `replace` overwrites the 2 rows that 2 appends put in" in capfd.readouterr().err
    assert numbers_in(tmp_path / "out") == [1, 2]
    for warned in (True, False):
        assert quick_build(tmp_path, inputs=[{"n": 3}], output={"mode": "replace"}).rows == 1
        assert ("overwrites" in capfd.readouterr().err) == warned


@pytest.mark.parametrize("target", ["run-7", "unmounted/disk", "versions/1.0", f"../other/versions/{'a' * 20}"])
def test_a_users_own_latest_link_is_left_alone(tmp_path, target):
    add(tmp_path, "a", range(3))
    (tmp_path / "out" / "run-7").mkdir(parents=True)
    (tmp_path / "out" / "latest").symlink_to(target)
    with pytest.raises(sw.RecipeError, match="latest is not Shardwright's"):
        quick_build(tmp_path)
    assert os.readlink(tmp_path / "out" / "latest") == target


@pytest.mark.parametrize("name", ["manifest.json", "head", "journal", "staging/notes"])
def test_a_users_folder_in_the_place_of_the_cache_is_left_alone(tmp_path, name):
    add(tmp_path, "a", range(3))
    write_jsonl(tmp_path / "out.work" / name, [{"mine": 1}])
    with pytest.raises(sw.RecipeError, match=r"out\.work, which already holds"):
        quick_build(tmp_path, output={"mode": "replace"})
    assert tree(tmp_path / "out.work") == {name: b'{"mine": 1}\n'}


def test_a_users_manifest_in_our_cache_is_left_alone(tmp_path):
    quick_build(tmp_path, inputs=[{"n": 1}], output={"mode": "replace"})
    mine = write_jsonl(tmp_path / "out.work" / "manifest.json", [{"mine": 1}])
    quick_build(tmp_path, inputs=[{"n": 2}], output={"mode": "replace"})
    assert mine.read_text() == '{"mine": 1}\n'


def version_of(folder, number):
    return Path(quick_build(folder, inputs=[{"n": number}]).path).name


def order_in(out):
    return [folder.name for folder in destination_of(locate(out), "versions").versions()]


def test_gc_keeps_the_versions_that_were_latest_last_whatever_happens_to_the_files(tmp_path):
    names = [version_of(tmp_path, number) for number in (0, 1, 2, 3, 0, 4)]
    expected = [names[number] for number in (5, 0, 3, 2, 1)]
    assert order_in(tmp_path / "out") == expected

    copy = tmp_path / "copy"
    shutil.copytree(tmp_path / "out", copy, symlinks=True, copy_function=shutil.copy)
    shutil.rmtree(copy / ".work")
    for name in expected:
        (copy / "versions" / name / "manifest.json").chmod(0o644)
        (copy / "versions" / name / "manifest.json").touch()
    collect(locate(copy), keep=3, dry_run=False)
    assert sorted(os.listdir(copy / "versions")) == sorted(expected[:3])


def test_gc_reads_the_receipts_of_the_first_release(tmp_path):
    version_of(tmp_path, 0)
    old = locate(tmp_path / "out" / ".work" / "receipts" / ("0" * 32))
    checksummed.write(old, {"files": {}, "tokens": None, "details": {}, "schema": None})
    collect(locate(tmp_path / "out"), keep=1, dry_run=False)
    assert not old.is_file()


def test_a_rollback_by_hand_counts_as_having_been_latest(tmp_path):
    first, second, third = (version_of(tmp_path, number) for number in range(3))
    (tmp_path / "out" / "latest").unlink()
    (tmp_path / "out" / "latest").symlink_to(tmp_path / "out" / "versions" / first)
    assert order_in(tmp_path / "out") == [first, third, second]
    assert [version_of(tmp_path, 3), first, third, second] == order_in(tmp_path / "out")


def test_versions_without_a_history_are_ordered_by_age_which_the_next_build_writes_down(tmp_path):
    out, names = tmp_path / "out", [version_of(tmp_path, number) for number in range(4)]
    (out / ".latest-history").unlink()
    for age, name in enumerate(reversed(names)):  # which leaves the change times in the opposite order
        os.utime(out / "versions" / name / "manifest.json", (0, 1000 - age))
    assert order_in(out) == names[::-1]
    version_of(tmp_path, 3)
    (out / "versions" / names[0] / "manifest.json").touch()
    assert order_in(out) == names[::-1]


@pytest.mark.parametrize(
    ("name", "empty", "filled"),
    [
        ("b.jsonl", b"", b'{"n": 7}\n'),
        ("b.jsonl", b"\n", b'{"n": 7}\n'),
        ("b.json", b"[]", b'[{"n": 7}]'),
        ("b.csv", b"n\n", b"n\n7\n"),
        ("b.jsonl.gz", gzip.compress(b""), gzip.compress(b'{"n": 7}\n')),
    ],
    ids=["no bytes", "a blank line", "an empty array", "a header", "compressed"],
)
def test_a_file_without_records_may_be_filled_or_removed_after_an_append(tmp_path, name, empty, filled):
    keys, raw = {"output": {"mode": "append"}}, tmp_path / "raw"
    add(tmp_path, "a", [0])
    (raw / name).write_bytes(empty)
    quick_build(tmp_path, **keys)
    (raw / f"gone-{name}").write_bytes(empty)
    quick_build(tmp_path, **keys)
    (raw / f"gone-{name}").unlink()
    (raw / name).write_bytes(filled)
    for _ in range(2):
        assert numbers_in(quick_build(tmp_path, **keys).path) == [0, 7]

    before = tree(tmp_path / "out")
    shutil.rmtree(tmp_path / "out.work")
    shutil.rmtree(tmp_path / "out" / "train")
    assert tree(quick_build(tmp_path, repair=True, **keys).path) == before
    (raw / name).write_bytes(empty)
    with pytest.raises(sw.DataError, match="changed since"):
        quick_build(tmp_path, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "mount"), [("replace", "-t tmpfs tmpfs"), ("replace", "--bind volume"), ("append", "--bind volume")]
)
def test_the_output_may_be_a_mount_point(tmp_path, mode, mount):
    keys = {"output": {"mode": mode}, "chunk": {"rows": 2}}
    add(tmp_path, "a", range(6))
    write_jsonl(tmp_path / "b.jsonl", [{"n": 9}])
    build = shlex.join([*COMMAND, "build", str(write_recipe(tmp_path, **keys)), "--workers", "1"])
    change = "cp b.jsonl raw/" if mode == "append" else "cp b.jsonl raw/a.jsonl"
    script = f"""
        mkdir out volume; mount {mount} out; mkdir out/lost+found
        {build}; echo -n mine > out/notes; {change}; {build}; cp -r out seen
    """
    need("mount namespace")
    subprocess.run([*unshare("mount"), "bash", "-ec", script], cwd=tmp_path, check=True)
    assert numbers_in(tmp_path / "seen") == ([0, 1, 2, 3, 4, 5, 9] if mode == "append" else [9])
    assert sorted(os.listdir(tmp_path / "seen")) == ["lost+found", "manifest.json", "notes", "train"]
    assert users_files(tmp_path / "seen") == {"notes": "mine"}
    verify(locate(tmp_path / "seen"), 1)
