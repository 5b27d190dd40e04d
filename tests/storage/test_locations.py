"""The contract of a location, on a disk and on S3 alike."""

import io
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardwright.core.storage import locate


@pytest.fixture(
    params=["tmp_path", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bucket", "secure_bucket"))]
)
def root(request):
    return locate(request.getfixturevalue(request.param))


def test_a_missing_file_is_told_apart(root):
    (root / "folder/file").write(b"1")
    for missing in (root / "nothing", root / "no/thing", root / "folder/fi"):
        assert missing.stat() is None
        assert missing.children() == []
        assert missing.walk() == {}
        missing.remove()
        for read in (missing.read, missing.open, lambda: missing.read(3, 3)):  # noqa: B023
            with pytest.raises(FileNotFoundError, match=missing.name):
                read()
        with pytest.raises(FileNotFoundError):
            (root / "copy").copy_from(missing)
    assert (root / "folder").stat() is None
    assert root.stat() is None
    assert list(root.walk()) == ["folder/file"]


@pytest.mark.parametrize("content", [b"", b"0123456789"])
def test_ranges_are_slices(root, content):
    (file := root / "file").write(content)
    for start, stop in [(0, None), (3, None), (0, 1), (2, 5), (4, 4), (8, 99), (10, None), (20, 30)]:
        assert file.read(start, stop) == content[start:stop]
    assert file.stat().size == len(content)
    assert b"".join(file.blocks()) == content


def test_a_stream_seeks_and_reads_like_a_file(root):
    rng = random.Random(0)
    content = rng.randbytes(3_000_000)
    (root / "file").write(content)
    with (root / "file").open() as stream:
        model = io.BytesIO(content)
        for _ in range(30):
            move = rng.choice([(rng.randrange(len(content)), 0), (0, 1), (-rng.randrange(1000), 2)])
            count = rng.choice([0, 1, 5000, 700_000, -1])
            assert stream.seek(*move) == model.seek(*move)
            assert stream.read(count) == model.read(count)
            assert stream.readline() == model.readline()
        with pytest.raises(OSError):
            stream.seek(-len(content) - 1, os.SEEK_END)


def test_listings_and_stamps_follow_every_write(root):
    names = ["a/1", "a/b/2", "a-b", "odd name+%20#?é[1]*", "skipped/3"]
    for name in names:
        (root / name).write(b"old")
    before = root.walk()
    assert sorted(before) == sorted(names)
    assert {name: (root / name).stat().stamp for name in names} == {k: v.stamp for k, v in before.items()}
    assert root.children() == ["a", "a-b", "odd name+%20#?é[1]*", "skipped"]
    assert sorted(root.walk(lambda name: name in ("skipped", "a/b", "a-b"))) == ["a/1", names[3]]

    (root / "a/1").write(b"new")
    assert [name for name, status in root.walk().items() if status.stamp != before[name].stamp] == ["a/1"]


def test_removing_a_folder_spares_names_that_start_alike(root):
    for name in ("a/1", "a/b/2", "ab", "a.work/3"):
        (root / name).write(b"1")
    (root / "a").remove()
    (root / "ab").remove()
    assert list(root.walk()) == ["a.work/3"]
    assert root.children() == ["a.work"]


def test_put_and_copy(root, tmp_path_factory):
    with (root / "first").scratch() as scratch:
        with open(scratch, "wb") as stream:
            stream.write(b"content")
        (root / "first +é").put(scratch)
        assert not os.path.exists(scratch)
    (root / "second").copy_from(root / "first +é")
    (outside := locate(tmp_path_factory.mktemp("outside") / "file")).copy_from(root / "second")
    (root / "third").copy_from(outside)
    assert pickle.loads(pickle.dumps(root / "third")).read() == b"content"


def test_racing_updates_lose_nothing(root):
    counter = root / "counter"
    assert counter.update(lambda _: None) is None
    with ThreadPoolExecutor(6) as threads:
        seen = threads.map(lambda _: counter.update(lambda old: b"%d" % (int(old or 0) + 1)), range(24))
        assert sorted(map(int, seen)) == list(range(1, 25))
    assert counter.update(lambda _: None) == b"24"


def test_a_walk_goes_on_from_any_name(root):
    names = ["a-b", "a/1", "a/b/2", "b +é", "c"]
    for name in names:
        (root / "in" / name).write(b"1")
    (root / "inner").write(b"1")
    order = [name for name, _ in (root / "in").walk_from(None)]  # SeaweedFS puts a folder before `a-b`, and AWS after
    assert sorted(order) == names
    for start, after in enumerate(order, 1):
        assert [name for name, _ in (root / "in").walk_from(after)] == order[start:]


def test_an_update_is_exact_however_old_the_memory_is(root):
    (root / "folder/other").write(b"1")
    remembered = (root / "folder").remembering()
    assert remembered.children() == ["other"]
    for behind_its_back, expected in [(b"5", b"6"), (b"8", b"9"), (None, b"1")]:
        (root / "folder/counter").write(behind_its_back) if behind_its_back else (root / "folder/counter").remove()
        assert (remembered / "counter").update(lambda old: b"%d" % (int(old or 0) + 1)) == expected
    (root / "folder/counter").write(b"2")
    assert (remembered / "counter").update(lambda _: None) == b"2"
