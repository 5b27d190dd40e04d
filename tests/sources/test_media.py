import pytest

from shardwright import sources
from shardwright.core.errors import DataError
from support.inputs import discover, read, save, with_bad_as_none


def folder(path, files):
    for name, content in files.items():
        save(path / name, content)
    return path


def test_a_record_is_a_media_file_with_its_sidecars(tmp_path):
    files = {
        "cat/2.JPG": b"\xff\xd8two",
        "cat/2.txt": "é\r\nb".encode("utf-16"),
        "cat/2.JPG.json": '{"id": 18446744073709551616}',
        "cat/10.v1.png": b"ten",
        "cat/10.v1.wav": b"sound",
        "cat/10.v1.cls": "3\n",
        "cat/orphan.txt": "no picture",
        "README.md": "about",
    }
    assert read(folder(tmp_path, files)) == [
        {"__key__": "cat/2", "jpg": b"\xff\xd8two", "json": {"id": 2**64}, "txt": "é\nb"},
        {"__key__": "cat/10.v1", "cls": 3, "png": b"ten", "wav": b"sound"},
    ]
    assert discover(tmp_path).passed_over == ["README.md", "cat/orphan.txt"]


def test_a_glob_of_media_files_brings_their_sidecars(tmp_path):
    folder(tmp_path, {"a/1.jpg": b"x", "a/1.txt": "one", "a/2.png": b"y", "a/2.txt": "two"})
    assert read(tmp_path / "*/*.jpg") == [{"__key__": "a/1", "jpg": b"x", "txt": "one"}]


def test_a_sidecar_is_part_of_the_fingerprint(tmp_path):
    digests = set()
    for caption in ("one", "two"):
        (file,) = discover(folder(tmp_path, {"1.jpg": b"x", "1.txt": caption})).files
        assert list(file.companions) == [str(tmp_path / "1.txt")]
        digests.add(sources.scan(file).parts[0].digest)
    assert len(digests) == 2


def test_a_bad_member_makes_a_bad_record_that_names_it(tmp_path):
    files = {"1.jpg": b"", "2.jpg": b"x", "2.json": "{", "3.jpg": b"x", "3.cls": "cat", "4.jpg": b"x"}
    records = read(folder(tmp_path, files))
    assert with_bad_as_none(records) == [None, None, None, {"__key__": "4", "jpg": b"x"}]
    assert [record.reason.partition(":")[0] for record in records[:3]] == ["1.jpg", "2.json", "3.cls"]


def test_two_files_for_one_field_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"1.jpg.txt and 1.txt"):
        discover(folder(tmp_path, {"1.jpg": b"x", "1.txt": "a", "1.jpg.txt": "b"}))
