"""Tar and zip archives as inputs."""

import gzip
import io
import json
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from shardwright import sources
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records import values
from shardwright.core.storage import locate
from shardwright.core.storage.names import suffix
from shardwright.sources import BadRecord, InputFile, tar
from shardwright.sources import zip as zip_source
from shardwright.sources.registry import source_for
from shardwright.sources.shared import archive, compression
from support.building import jsonl_chunks, quick_build
from support.exact import exactly, mutations

KINDS = ["tar", "tar.gz", "tgz", "tar.xz", "zip"]


def pack(folder, kind, members, tar_format=tarfile.PAX_FORMAT):
    path = folder / f"data.{kind}"
    members = list(members.items() if isinstance(members, dict) else members)
    if kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
            for name, data in members:
                packed.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return path
    mode = {"tar": "w", "tar.xz": "w:xz"}.get(kind, "w:gz")
    with tarfile.open(path, mode, format=tar_format) as packed:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            packed.addfile(info, io.BytesIO(data))
    return path


def input_file(path, **options):
    return InputFile(path.name, locate(path), locate(path).stat(), source_for(suffix(path.name))(**options))


def read(path, **options):
    file, found = input_file(path, **options), []
    for part in sources.scan(file).parts:
        before = len(found)
        for block in sources.read(file, part):
            if isinstance(block, BadRecord):
                found.append(block)
            else:
                found += block if isinstance(block, list) else values.to_records(block)
        assert part.rows in (None, len(found) - before)
    return found


def saved(save, *args, **kwargs):
    save(buffer := io.BytesIO(), *args, **kwargs)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_members_with_one_key_are_one_record(kind, tmp_path):
    grid = np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    members = {"./v1.0/a.JPG": b"\xff", "./v1.0/a.txt": "é".encode(), "./v1.0/a.cls": b"3\n", "b.json": b'{"n": 1}'}
    members |= {"b.x.npy": saved(np.save, grid), "b.npz": saved(np.savez_compressed, mel=grid), "c": b"plain"}
    path = pack(tmp_path, kind, members)
    assert exactly(read(path)) == exactly(
        [
            {"__key__": "v1.0/a", "jpg": b"\xff", "txt": "é", "cls": 3},
            {"__key__": "b", "json": {"n": 1}, "x.npy": grid, "npz": {"mel": grid}},
            {"__key__": "c", "data": b"plain"},
        ]
    )
    assert read(path, decode=False, include="*.cls") == [{"__key__": "v1.0/a", "cls": b"3\n"}]
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_are_read_in_every_dialect(tar_format, tmp_path):
    key = "é" * 60 + "/" + "k" * 90
    assert read(pack(tmp_path, "tar", {f"{key}.txt": b"a"}, tar_format)) == [{"__key__": key, "txt": "a"}]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("apart", [False, True])
def test_parts_hold_whole_samples_even_if_members_lie_apart(kind, apart, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "PART_BYTES", 20)
    monkeypatch.setattr(tar, "PART_BYTES", 20)
    members = [(f"{n}.{each}", b"%d" % n) for n in range(40) for each in ("cls", "txt")]
    members.insert(10, ("README.md", b"about"))
    path = pack(tmp_path, kind, sorted(members, key=lambda member: member[0][-3:]) if apart else members)
    assert read(path) == [{"__key__": str(n), "cls": n, "txt": str(n)} for n in range(40)]
    assert (len(sources.scan(input_file(path)).parts) > 1) == (kind in ("tar", "zip"))


def test_a_folder_packed_by_tar_itself_is_read(tmp_path):
    for name in ("in/a.txt", "in/b.txt", "in/a.jpg", "in/b.jpg", "in/._a.jpg", "in/.git/config"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    subprocess.run(["tar", "-czf", "in.tgz", "-C", "in", "."], cwd=tmp_path, check=True)
    assert sorted(read(tmp_path / "in.tgz"), key=lambda record: record["__key__"]) == [
        {"__key__": key, "txt": f"in/{key}.txt", "jpg": f"in/{key}.jpg".encode()} for key in "ab"
    ]


def test_tars_joined_with_cat_lose_nothing_even_if_keys_repeat(tmp_path):
    path = pack(tmp_path, "tar", {"0.txt": b"a", "0.cls": b"1", "1.txt": b"b", "1.cls": b"2"})
    once = read(path)
    path.write_bytes(path.read_bytes() * 2)
    assert read(path) == once * 2


@pytest.mark.parametrize("names", [["a.txt", "a.txt"], ["a.jpg", "b.jpg", "a.jpg", "a.txt"], ["a.jpg", "a.JPG"]])
def test_members_that_cannot_be_told_apart_are_refused(names, tmp_path):
    with pytest.raises(DataError, match=r"data\.tar.*'a'"):
        read(pack(tmp_path, "tar", [(name, b"") for name in names]))


def test_dots_in_names_are_settled_by_key_ends(tmp_path):
    path = pack(tmp_path, "zip", {f"photo 10.{n}.jpg": b"" for n in range(300)})
    with pytest.raises(DataError, match="key_ends: last_dot"):
        read(path)
    assert read(path, key_ends="last_dot") == [{"__key__": f"photo 10.{n}", "jpg": b""} for n in range(300)]


def test_what_is_not_data_is_passed_over_and_reported(tmp_path):
    names = ["README.md", "x/LICENSE", "__MACOSX/a.txt", "__meta__", "license.txt", "license.jpg", "notes.md"]
    assert [each["__key__"] for each in read(pack(tmp_path, "zip", dict.fromkeys(names, b"")))] == ["license", "notes"]
    assert sources.scan(input_file(tmp_path / "data.zip")).warnings == ["not read: 'README.md' and 1 more"]


@pytest.mark.parametrize("kind", ["tgz", "zip"])
def test_a_guess_about_a_member_is_reported(kind, tmp_path):
    path = pack(tmp_path, kind, {"a.csv": b"a,b\n1,2\n", "b.csv": b"Scores\n\na,b\n3,4\n"})
    (warning,) = sources.scan(input_file(path)).warnings
    assert warning.startswith("b.csv: left out line 1 ('Scores')")
    assert read(path) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


@pytest.mark.parametrize("kind", ["tar", "tgz", "zip"])
def test_a_text_member_has_the_limit_of_a_text(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_RECORD_BYTES", 10)
    path = pack(tmp_path, kind, {"a.txt": b"one\ntwo\nthree\n", "b.txt": b"four"})
    bad, good = read(path)
    assert "'a.txt' takes 14 bytes, and the limit for one text is 10" in bad.reason
    assert good == {"__key__": "b", "txt": "four"}
    assert "`contents: text` and `options: {by: line}`" in bad.reason
    assert len(read(path, contents="text", options={"by": "line"})) == 4
    assert read(path, decode=False)[0]["txt"] == b"one\ntwo\nthree\n"


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("name", ["../a.txt", "/a.txt", "b/../../a.txt", "..\\a.txt", "C:/a.txt", "../.a.txt"])
def test_a_name_that_leaves_the_archive_is_a_bad_record(kind, name, tmp_path):
    bad, good = read(pack(tmp_path, kind, {name: b"", "z.txt": b""}))
    assert bad == BadRecord(f"member {name!r} has a name that points outside the archive")
    assert good == {"__key__": "z", "txt": ""}


@pytest.mark.parametrize("link", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_is_never_followed(link, tmp_path):
    (tmp_path / "private").write_text("private")
    info = tarfile.TarInfo("a.txt")
    info.type, info.linkname = link, str(tmp_path / "private")
    with tarfile.open(tmp_path / "data.tar", "w") as packed:
        packed.addfile(info)
    (bad,) = read(tmp_path / "data.tar")
    assert "is a link" in bad.reason


HUGE_ARRAY = saved(np.save, np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }")


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.txt", b"\xff"), ("a.json", b'{"a": "\\ud800"}'), ("a.cls", b"x"), ("a.npz", b"PK"), ("a.npy", HUGE_ARRAY)],
)
def test_a_member_that_cannot_be_decoded_is_a_bad_record(name, data, tmp_path):
    bad, good = read(pack(tmp_path, "tar", {name: data, "b.jpg": b""}))
    assert f"member {name!r} cannot be decoded" in bad.reason
    assert good == {"__key__": "b", "jpg": b""}


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_files_of_records_are_read_as_they_would_be_unpacked(kind, tmp_path):
    members = {
        "README.md": b"#",
        "a.jsonl": b'{"n": 1}\nnope\n',
        "b.jsonl.gz": gzip.compress(b'{"n": 2}'),
        "c.csv": b"n\n3\n",
    }
    first, bad, *others = read(pack(tmp_path, kind, members))
    assert [first, *others] == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert bad.reason.startswith("a.jsonl: line 2")
    assert read(pack(tmp_path, kind, {"a.json": json.dumps([{"n": 1}, {"n": 2}]).encode()})) == [{"n": 1}, {"n": 2}]


def test_contents_and_options_say_how_members_are_read(tmp_path):
    path = pack(tmp_path, "zip", {"a.txt": b"x\ny\n", "b.txt": b"z"})
    assert read(path) == [{"__key__": "a", "txt": "x\ny\n"}, {"__key__": "b", "txt": "z"}]
    assert [each["text"] for each in read(path, contents="text", options={"by": "line"})] == ["x", "y", "z"]
    with pytest.raises(RecipeError, match="`contents`"):
        read(path, options={"by": "line"})


def test_records_beside_other_files_need_a_choice(tmp_path):
    path = pack(tmp_path, "zip", {"a.jpg": b"", "labels.csv": b"n\n1\n"})
    with pytest.raises(RecipeError, match=r"labels\.csv.*`include`"):
        read(path)
    assert read(path, include="*.csv") == [{"n": 1}]


def test_a_cut_off_member_fails_with_both_names(tmp_path):
    with pytest.raises(DataError, match=r"data\.tar.*a\.jsonl\.gz is cut off"):
        read(pack(tmp_path, "tar", {"a.jsonl.gz": gzip.compress(b'{"n": 1}')[:-5]}))


@pytest.mark.parametrize("members", [{"a.txt": b"a" * 512, "é" * 80 + ".txt": b"b", "c.txt": b""}, {"a.jsonl": b"{}"}])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_tar_cut_anywhere_fails_by_name_even_between_members(members, compress, tmp_path):
    path = pack(tmp_path, "tar", members)
    with tarfile.open(path) as packed:
        packed.getmembers()
        end = packed.offset + 1024
    data = path.read_bytes()
    for size in range(0, end, 128):
        path.write_bytes(compress(data[:size]))
        with pytest.raises(DataError, match=r"data\.tar.*cut off"):
            read(path)


@pytest.mark.parametrize("kind", ["tar.gz", "tar.xz", "zip"])
def test_a_compressed_archive_cut_anywhere_fails_by_name(kind, tmp_path):
    path = pack(tmp_path, kind, {"a.txt": b"a", "b.txt": b"b"})
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(DataError, match=path.name):
            read(path)


def test_a_zip_cut_after_a_zip_inside_it_does_not_pass_for_that_one(tmp_path):
    path = tmp_path / "data.zip"
    with zipfile.ZipFile(path, "w") as packed:
        packed.writestr("a.npz", saved(np.savez, x=np.zeros(1)))
        packed.writestr("b.txt", "b" * 500)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(DataError, match=r"data\.zip.*cut off"):
        read(path)


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_an_archive_that_expands_past_the_limit_is_refused(kind, tmp_path, monkeypatch):
    for module in (compression, zip_source):
        monkeypatch.setattr(module, "FREE_BYTES", 10_000)
        monkeypatch.setattr(module, "MAX_EXPANSION", 100)
    with pytest.raises(DataError, match="expands to more than 100 times"):
        read(pack(tmp_path, kind, {"a.bin": bytes(1_000_000)}))


def test_a_header_cannot_claim_a_huge_name(tmp_path):
    with pytest.raises(DataError, match=r"data\.tar.*the limit"):
        read(pack(tmp_path, "tar", {"a" * 2_000_000: b""}))


def with_right_checksums(data, whole):
    """Lets damage past the first line of defence."""
    blocks = [bytearray(data[start : start + 512]) for start in range(0, len(data), 512)]
    for number, block in enumerate(blocks):
        if whole[number * 512 + 257 :].startswith(b"ustar"):
            block[148:156] = b" " * 8
            block[148:156] = b"%06o\0 " % sum(block)
    return b"".join(blocks)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_damage_anywhere_gives_records_or_an_error_with_the_name(kind, tmp_path):
    members = {"é" * 60 + ".json": b'{"a": 1}', "b.npy": saved(np.save, np.ones(2)), "b.npz": saved(np.savez, x=[1])}
    path, refused = pack(tmp_path, kind, members), 0
    whole = path.read_bytes()
    for data in mutations(whole, 500):
        path.write_bytes(with_right_checksums(data, whole) if kind == "tar" else data)
        try:
            found = read(path)
        except DataError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert all(isinstance(each, BadRecord) or "__key__" in each for each in found)
    assert refused > 30


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_skip_lists_a_bad_sample_and_never_covers_a_cut_off_archive(kind, tmp_path):
    (tmp_path / "raw").mkdir()
    path = pack(tmp_path / "raw", kind, {"a.txt": b"a", "b.txt": b"\xff", "a.cls": b"1"})
    result = quick_build(tmp_path, on_bad_record="skip", output={"format": "jsonl"})
    assert jsonl_chunks(result.path) == {"train": [[{"__key__": "a", "txt": "a", "cls": 1}]]}
    assert "b.txt" in Path(result.path, "rejected.jsonl").read_text()

    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(DataError, match=f"{path.name}.*cut off"):
        quick_build(tmp_path, on_bad_record="skip", output={"format": "jsonl"})


def test_tars_without_an_index_are_resharded_with_the_very_same_members(tmp_path):
    members = {
        f"{n}.{each}": data for n in range(5) for each, data in [("json", b"{ }"), ("txt", b"\xff"), ("jpg", b"J")]
    }
    (tmp_path / "raw").mkdir()
    pack(tmp_path / "raw", "tar", members)
    inputs = {"path": "raw", "format": "webdataset", "decode": False}
    result = quick_build(tmp_path, inputs=inputs, chunk={"rows": 2}, output={"format": "webdataset"})
    found = {}
    for path in Path(result.path).glob("*.tar"):
        with tarfile.open(path) as packed:
            found |= {each.name: packed.extractfile(each).read() for each in packed}
    assert found == members
