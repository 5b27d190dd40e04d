import codecs
import gzip
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.core.errors import DataError
from shardwright.core.records import values
from shardwright.sources import BadRecord
from shardwright.sources.shared import json_arrays
from support.inputs import read, save, scan, shrink, with_bad_as_none

RECORDS = [{"n": number, "text": f"é\u2028\u2029\x85 {number}\r\n"} for number in range(30)]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
MESSY = {
    "mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "marks of joined files": CLEAN.replace('{"n": 1', '\ufeff{"n": 1'),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-16 in gzip": gzip.compress(CLEAN.encode("utf-16")),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-32 unmarked": CLEAN.encode("utf-32-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "blank lines": "\n \t\n" + CLEAN.replace("\n", "\n\n  \n ") + "\n\n",
    "no last newline": CLEAN[:-1],
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(2**62, 2**70) | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
OBJECTS = st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=6)


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize("form", MESSY)
def test_a_messy_file_has_the_clean_files_records(tmp_path, monkeypatch, form, suffix):
    shrink(monkeypatch, run=101)
    assert read(save(tmp_path / f"a.{suffix}", MESSY[form])) == RECORDS


@pytest.mark.parametrize(
    "value",
    ["2024-01-02", "007", "null", "NaN", 2**53 + 1, 2**64 - 1, 2**64, -(2**63) - 1, 10**40, 0.1, 5e-324, 1e22, -0.0],
)
def test_no_value_changes(tmp_path, value):
    record = {"a": value, "deep": [1.5, {"b": value}], "none": None}
    for name, text in [("a.jsonl", json.dumps(record)), ("a.json", json.dumps([record], indent=1))]:
        assert repr(read(save(tmp_path / name, text))) == repr([record])


def test_the_rules_for_nan_and_duplicate_keys(tmp_path):
    (record,) = read(save(tmp_path / "a.jsonl", '{"a": NaN, "b": -Infinity, "c": 1, "c": 2}'))
    assert math.isnan(record.pop("a"))
    assert record == {"b": -math.inf, "c": 2}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"a": 1', "is not valid JSON"),
        (b'{"a": 1} {"a": 2}', "is not valid JSON: extra data at column 10"),
        (b'{"a": "\\ud83d"}', "lone surrogate \\ud83d"),
        (b'{"\\udc00": 1}', "lone surrogate \\udc00"),
        (b'{"a": "caf\xe9"}', "is not valid UTF-8"),
        (b'{"a": 1e999}', "too large"),
        (b'{"a": %s}' % (b"9" * 5000), "too large"),
        (b"[1]", "holds an array"),
        (b"null", "holds null"),
        (b"\0\0\0", "is not valid JSON"),
        (b'{"a":' * 60 + b"1" + b"}" * 60, "nested more than 48"),
        (b'{"a":' + b"[" * 100_000, "nested more than 48"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_bad_line_takes_one_row_and_names_its_line(tmp_path, monkeypatch, line, reason):
    shrink(monkeypatch)
    records = read(save(tmp_path / "a.jsonl", CLEAN.encode() + b"\n\r\n" + line + b"\n" + CLEAN.encode()))
    assert with_bad_as_none(records) == [*RECORDS, None, *RECORDS]
    assert records[30].reason.startswith("line 33 ")
    assert reason in records[30].reason


def test_whatever_is_shallow_enough_to_read_can_be_stored(tmp_path):
    deepest = '{"a":' * (values.MAX_DEPTH + 1) + "1" + "}" * (values.MAX_DEPTH + 1)
    good, bad = read(save(tmp_path / "a.jsonl", f'{deepest}\n{{"a":{deepest}}}'))
    assert values.to_records(values.to_table([good])) == [json.loads(deepest)]
    assert isinstance(bad, BadRecord)


def test_encoding_names_what_no_mark_does(tmp_path):
    path = save(tmp_path / "a.jsonl", b'{"a": "\x80 caf\xe9"}\n{"a": "\x81"}\n')
    assert with_bad_as_none(read(path, encoding="cp1252")) == [{"a": "€ café"}, None]


def test_appending_keeps_the_earlier_parts(tmp_path, monkeypatch):
    shrink(monkeypatch)
    before = scan(save(tmp_path / "a.jsonl", CLEAN)).parts
    after = scan(save(tmp_path / "a.jsonl", CLEAN * 2)).parts
    assert len(before) > 3
    assert after[: len(before) - 1] == before[:-1]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (json.dumps(RECORDS), {}),
        (json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode("utf-16"), {}),
        ("".join(json.dumps(record, indent=1) for record in RECORDS), {}),
        (json.dumps(RECORDS[:9]) + "\n[]\n" + json.dumps(RECORDS[9:]), {}),
        (json.dumps({"before": [1, {}], "a": {"b": RECORDS}, "after": "]"}), {"records": "a.b"}),
    ],
    ids=["array", "windows", "pretty objects", "joined arrays", "wrapped"],
)
def test_documents(tmp_path, monkeypatch, text, keys):
    shrink(monkeypatch, run=7)
    assert read(save(tmp_path / "a.json", text), **keys) == RECORDS


def test_one_object_is_one_record(tmp_path):
    assert read(save(tmp_path / "a.json", '{"data": [{"a": 1}]}\n')) == [{"data": [{"a": 1}]}]
    with pytest.raises(DataError, match=r"a.json has no key 'date'.*did you mean 'data'"):
        read(tmp_path / "a.json", records="date")


def test_a_bad_element_is_one_bad_record_and_bad_syntax_is_fatal(tmp_path):
    records = read(save(tmp_path / "a.json", b'[{"a": 1},\n5,\n{"a": "\xff"},\n{"a": 2}]'))
    assert with_bad_as_none(records) == [{"a": 1}, None, None, {"a": 2}]
    assert [record.reason[:6] for record in records[1:3]] == ["line 2", "line 3"]
    with pytest.raises(DataError, match=r"a.json: line 2 is not valid JSON"):
        read(save(tmp_path / "a.json", '[{"a": 1}\n{"a": 2}]'))


def test_an_array_cut_anywhere_fails_by_name(tmp_path):
    text = json.dumps([{"a": [1.5e10, True, None], "b": "é\\"}] * 2)
    for length in range(1, len(text)):
        with pytest.raises(DataError, match=r"a\.json"):
            read(save(tmp_path / "a.json", text[:length]))


@pytest.mark.parametrize("text", [json.dumps(RECORDS), json.dumps(RECORDS, indent=1), '{\n  "a": 1\n}'], ids=len)
def test_a_document_named_jsonl_says_what_to_set(tmp_path, text):
    with pytest.raises(DataError, match="`format: json`"):
        read(save(tmp_path / "a.jsonl", text))


def test_a_long_value_is_tried_a_logarithmic_number_of_times(tmp_path, monkeypatch):
    shrink(monkeypatch)
    lengths, skim = [], json_arrays._SKIMMER.raw_decode
    monkeypatch.setattr(
        json_arrays._SKIMMER, "raw_decode", lambda text, at: lengths.append(len(text)) or skim(text, at)
    )
    assert read(save(tmp_path / "a.json", json.dumps([{"a": "x" * 100_000}]))) == [{"a": "x" * 100_000}]
    assert sum(lengths) < 400_000


@pytest.mark.slow
@settings(max_examples=120)
@given(OBJECTS, st.integers(1, 40), st.booleans())
def test_any_records_come_back_as_the_standard_library_wrote_them(tmp_path, records, run, escaped):
    lines = "\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, run, 40)
        assert repr(read(save(tmp_path / "a.jsonl", lines))) == repr(records)
        assert repr(read(save(tmp_path / "a.json", json.dumps(records, ensure_ascii=escaped)))) == repr(records)


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([b'{"a":1}', b"\n", b"\r", b" ", b"\t", b"\x0b", b"\x1c", b"x", b"\xff"])),
    st.integers(1, 9),
)
def test_rows_are_the_lines_that_are_not_blank_wherever_reads_end(tmp_path, pieces, run):
    data = b'{"a":0}\n' + b"".join(pieces)
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, run, 12)
        records = read(save(tmp_path / "a.jsonl", data))
    numbers = [number for number, line in enumerate(data.splitlines(), 1) if line.strip()]
    for number, record in zip(numbers, records, strict=True):
        assert isinstance(record, dict) or record.reason.startswith(f"line {number} ")
