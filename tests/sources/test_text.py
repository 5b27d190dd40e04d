import gzip
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.inputs import read, save, scan, shrink, with_bad_as_none

TEXT = "One\u2028still\x0cone\n  two \n\n \t\nthree\n"
EXPECTED = {
    "file": [TEXT],
    "line": ["One\u2028still\x0cone", "  two ", "three"],
    "paragraph": ["One\u2028still\x0cone\n  two ", "three"],
}


@pytest.mark.parametrize("by", EXPECTED)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_the_same_however_it_was_saved(tmp_path, by, end, encoding):
    data = TEXT.replace("\n", end).encode(encoding)
    for path in (save(tmp_path / "a.txt", data), save(tmp_path / "a.txt.gz", gzip.compress(data))):
        assert read(path, by=by) == [{"text": text} for text in EXPECTED[by]]


@pytest.mark.parametrize(("by", "rows"), [("file", [0]), ("line", [1, 1, 0, 1]), ("paragraph", [1, 0, 1])])
def test_invalid_bytes_spoil_only_their_record(tmp_path, by, rows):
    records = read(save(tmp_path / "a.txt", b"a\n\nb\ncaf\xe9\n\nc"), by=by)
    assert [int(record is not None) for record in with_bad_as_none(records)] == rows
    assert records[rows.index(0)].reason.startswith("line 4 is not valid UTF-8")


@pytest.mark.parametrize("by", ["line", "paragraph"])
def test_a_large_file_is_many_parts(tmp_path, monkeypatch, by):
    shrink(monkeypatch)
    assert len(scan(save(tmp_path / "a.txt", TEXT * 50), by=by).parts) > 4


@settings(max_examples=200)
@given(st.text("ab \n\r"), st.integers(1, 9))
def test_paragraphs_do_not_depend_on_where_reads_end(tmp_path, text, run):
    marked = re.sub(r"(?m)^ +$", "", re.sub(r"\r\n?", "\n", text))
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, run, 10)
        records = read(save(tmp_path / "a.txt", text), by="paragraph")
    assert [record["text"] for record in records] == re.findall(r".+(?:\n.+)*", marked)
