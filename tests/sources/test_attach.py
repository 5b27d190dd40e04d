import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright import Recipe, RecipeError
from support.inputs import discover, read, save, scan, shrink, told, with_bad_as_none

ATTACH = {"jpg": "images/{file_name}"}
ROWS = [{"file_name": f"{number}.jpg", "label": number} for number in range(30)]


def picture(number):
    return bytes([number]) * 2000


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture
def raw(tmp_path):
    for number in range(30):
        save(tmp_path / f"raw/images/{number}.jpg", picture(number))
    return tmp_path / "raw"


@pytest.mark.parametrize("name", ["meta.jsonl", "meta.jsonl.gz", "meta.parquet"])
def test_records_get_their_files_in_parts_sized_by_them(raw, monkeypatch, name):
    shrink(monkeypatch, run=1000, part=5000)
    (raw / "images/7.jpg").unlink()
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(ROWS), raw / name)
    else:
        save(raw / name, gzip.compress(lines(ROWS)) if name.endswith("gz") else lines(ROWS))
    records = read(raw, attach=ATTACH, fields=["label", "jpg"])
    assert with_bad_as_none(records) == [None if n == 7 else {"label": n, "jpg": picture(n)} for n in range(30)]
    assert "there is no file 'images/7.jpg'" in records[7].reason
    assert len(scan(raw, attach=ATTACH).parts) > 4
    assert discover(raw, attach=ATTACH).passed_over == []


def test_an_attachment_is_fingerprinted_like_any_input(raw, monkeypatch):
    shrink(monkeypatch, run=1000, part=5000)
    save(raw / "meta.jsonl", lines([*ROWS, {"file_name": "late.jpg"}]))
    before = scan(raw, attach=ATTACH)
    save(raw / "images/0.jpg", picture(99))
    after = scan(raw, attach=ATTACH)
    assert after.digest != before.digest
    assert [one.digest == other.digest for one, other in zip(before.parts, after.parts, strict=True)].count(False) == 1
    assert len(after.depends_on) == 31
    assert after.depends_on[str(raw / "images/0.jpg")] != before.depends_on[str(raw / "images/0.jpg")]
    assert after.depends_on[str(raw / "images/late.jpg")] == ""


def test_a_line_that_is_bad_already_keeps_its_row(raw):
    records = read(save(raw / "meta.jsonl", b"broken\n" + lines(ROWS[1:2])), attach=ATTACH)
    assert with_bad_as_none(records) == [None, ROWS[1] | {"jpg": picture(1)}]


def test_the_recipe_may_name_a_neighbouring_folder_and_format_numbers(raw):
    save(raw / "images/0003.png", b"three")
    path = save(raw / "notes/meta.jsonl", '{"id": 3}')
    assert read(path, attach={"png": "../images/{id:04d}.png"}) == [{"id": 3, "png": b"three"}]


@pytest.mark.parametrize(
    "name", ["../private.bin", "x/../../private.bin", "..\\private.bin", "{raw}/private.bin", "link.jpg", "a\0"]
)
def test_a_record_cannot_name_a_file_outside_the_folder(raw, name):
    (raw / "images/link.jpg").symlink_to(save(raw / "private.bin", b"private"))
    (record,) = read(save(raw / "meta.jsonl", lines([{"file_name": name.format(raw=raw)}])), attach=ATTACH)
    assert "leaves its folder" in record.reason


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"filename": "1.jpg"}, "did you mean 'filename'"),
        ({"file_name": None}, "holds no file name"),
        ({"file_name": "."}, "there is no file"),
        ({"file_name": "x" * 300}, "too long"),
    ],
)
def test_a_record_that_names_no_file_is_bad(raw, row, reason):
    assert reason in read(save(raw / "meta.jsonl", lines([row])), attach=ATTACH)[0].reason


@pytest.mark.parametrize("name", ["meta.jsonl", "meta.parquet"])
def test_files_may_be_optional_and_come_in_lists(raw, name):
    rows = [
        {"pages": ["1.jpg", "2.jpg"], "mask": 3},
        {"pages": [], "mask": 99},
        {"pages": ["4.jpg"], "mask": None},
        {"pages": ["5.jpg", "gone.jpg"], "mask": 3},
    ]
    pq.write_table(pa.Table.from_pylist(rows), raw / name) if "parquet" in name else save(raw / name, lines(rows))
    attach = {"pages": "images/{pages}", "mask": {"path": "images/{mask}.jpg", "optional": True}}
    records, before = read(raw / name, attach=attach), scan(raw / name, attach=attach)
    assert with_bad_as_none(records) == [
        {"pages": [picture(1), picture(2)], "mask": picture(3)},
        {"pages": [], "mask": None},
        {"pages": [picture(4)], "mask": None},
        None,
    ]
    assert "there is no file 'images/gone.jpg'" in records[3].reason
    assert before.depends_on[str(raw / "images/99.jpg")] == ""
    for changed in ("99.jpg", "2.jpg"):
        save(raw / "images" / changed, b"new")
        assert before.digest != (before := scan(raw / name, attach=attach)).digest


def test_an_optional_file_that_no_record_has_gets_a_warning_and_a_wrong_key_an_error(raw):
    path = save(raw / "meta.jsonl", lines(ROWS[:2]))
    assert told(path, attach={"jpg": {"path": "images/{file_name}", "optional": True}}) == []
    (warning,) = told(path, attach={"jpg": {"path": "images/{filename}", "optional": True}})
    assert "no record has a file for 'jpg'" in warning
    with pytest.raises(RecipeError, match=r"^inputs.0..attach.jpg: unknown key .optinal.: did you mean .optional.\?$"):
        Recipe(inputs={"path": path, "attach": {"jpg": {"path": "{a}", "optinal": True}}}, output={"path": "out"})


def test_an_absolute_path_is_taken_if_it_lies_in_the_folder(raw, tmp_path):
    (tmp_path / "alias").symlink_to(raw)
    save(raw / "images-2/1.jpg", b"private")
    paths = ["raw/images/1.jpg", "alias/images/2.jpg", "raw/images-2/1.jpg", "raw/images/../images-2/1.jpg"]
    records = read(save(raw / "m.jsonl", lines({"file_name": f"{tmp_path}/{each}"} for each in paths)), attach=ATTACH)
    assert [record["jpg"] for record in records[:2]] == [picture(1), picture(2)]
    assert all("leaves its folder" in record.reason for record in records[2:])
