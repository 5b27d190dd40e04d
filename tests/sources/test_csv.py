import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.core.errors import DataError, RecipeError
from shardwright.sources import BadRecord
from shardwright.sources.csv.cells import Dialect
from support.inputs import read, records_of, save, scan, shrink, with_bad_as_none

HEADER = ["id", "text", "score"]
ROWS = [[1, 'say "hi",\n\nthen; go', 0.1], [2, "NA", None], [3, "é\u2028", -2.5]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def written(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue()


CLEAN = written([HEADER, *ROWS])
MESSY = {
    "clean": CLEAN,
    "mark": CLEAN.encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode()),
    "utf-16 with tabs": written([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "semicolons": written([HEADER, *ROWS], delimiter=";"),
    "bars": written([HEADER, *ROWS], delimiter="|"),
    "excel's hint": "sep=:\r\n" + written([HEADER, *ROWS], delimiter=":"),
    "lf": CLEAN.replace("\r\n", "\n"),
    "cr": CLEAN.replace("\r\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\r\n", "\r\r\n \n"),
    "no last newline": CLEAN.rstrip(),
    "all quoted": written([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "title": "Scores\n" + CLEAN,
    "two titles": "Scores of 2024\nby the team\n\n" + CLEAN,
    "padded title": "Scores,,\n,,\n" + CLEAN,
    "title with a comma": "Scores, final\n\n" + CLEAN,
    "title with a comma over semicolons": "Scores, final\n" + written([HEADER, *ROWS], delimiter=";"),
    "empty rows": CLEAN + ",,\r\n,,\r\n",
    "empty columns": CLEAN.replace("\r\n", ",,\r\n"),
    "empty cells below the header": written([HEADER, *([*row, ""] for row in ROWS)]),
    "empty cells in the header": written([[*HEADER, ""], *ROWS]),
    "empty first column": written([["", *row] for row in [HEADER, *ROWS]]),
    "spaces in the header": CLEAN.replace("id,text,score", " id ,text,score "),
    "spaces after commas": 'id, text, score\n1, "say ""hi"",\n\nthen; go", 0.1\n2, NA, \n3,  é\u2028,-2.5',
}


@pytest.mark.parametrize("form", MESSY)
def test_a_messy_file_has_the_clean_files_records(tmp_path, form):
    assert read(save(tmp_path / "a.csv", MESSY[form])) == RECORDS


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "-9007199254740993"], [1, None, -(2**53) - 1]),
        (["1", str(2**64 - 1)], [1, 2**64 - 1]),
        (["1", "0.1", "2.2250738585072011e-308", "0e0"], [1.0, 0.1, 2.2250738585072011e-308, 0.0]),
        (["TRUE", "false", ""], [True, False, None]),
        (["", ""], [None, None]),
        *(
            (cells, cells)
            for cells in [
                ["7", "007"],
                ["1", "NA", "null", "NaN", ""],
                ["+1", "2"],
                ["0.5", "9007199254740993"],
                ["1", str(10**20)],
                ["-1", str(2**63)],
                ["1.5", "1e999"],
                ["1.5", "1e-999"],
                ["1,5", "2,5"],
                ["2024-01-02", "2024-01-03"],
                ["0x10", "1"],
                ["1\n", "2"],
                ["true", "1"],
            ]
        ),
    ],
    ids=str,
)
def test_a_column_is_typed_only_if_no_value_changes(tmp_path, cells, expected):
    records = read(save(tmp_path / "a.csv", written([["n", "x"], *enumerate(cells)])))
    assert repr([record["x"] for record in records]) == repr(expected)


def test_the_last_cell_of_a_file_types_all_its_parts(tmp_path, monkeypatch):
    shrink(monkeypatch)
    text = "a,b\n" + '1,"x\ny"\n' * 200
    before = scan(save(tmp_path / "a.csv", text)).parts
    assert len(before) > 3
    assert scan(save(tmp_path / "a.csv", text + "2,z\n")).parts[0] == before[0]
    assert scan(save(tmp_path / "a.csv", text + "02,z\n")).parts[0].digest != before[0].digest
    assert [record["a"] for record in read(tmp_path / "a.csv")] == ["1"] * 200 + ["02"]


def test_parts_end_where_they_did_in_the_first_release(tmp_path, monkeypatch):
    """The ids that an unaligned batch step gives depend on it."""
    shrink(monkeypatch)
    text = "a,b\n" + "".join(f'{n},"' + "some text\n" * (n * n % 37) + '"\n\n' for n in range(25))
    assert [part.rows for part in scan(save(tmp_path / "a.csv", text)).parts] == [
        5,
        1,
        2,
        2,
        2,
        1,
        2,
        2,
        1,
        1,
        1,
        1,
        2,
        2,
    ]


def test_a_long_cell_beside_an_irregular_row(tmp_path):
    assert read(save(tmp_path / "a.csv", f"a,b\n1,{'x' * 300_000},\n")) == [{"a": 1, "b": "x" * 300_000}]


def test_schema_casts_from_the_text_itself(tmp_path):
    path = save(tmp_path / "a.csv", 'v,n,l\n1.10,007,"[1, 2]"\n,,[]\n1.1,x,[]\n')
    records = read(path, schema={"v": "string", "n": "int8", "l": ["int64"]})
    assert records[:2] == [{"v": "1.10", "n": 7, "l": [1, 2]}, {"v": "", "n": None, "l": []}]
    assert records[2] == BadRecord("field 'n' holds 'x', which does not fit int8")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('text\nplain\n""\n\na; b\n', [{"text": "plain"}, {"text": ""}, {"text": "a; b"}]),
        ('text\na|b\nc\nd\n"e, f"\n', [{"text": text} for text in ("a|b", "c", "d", "e, f")]),
        (",text\n0,a\n1,b\n", [{"column_1": 0, "text": "a"}, {"column_1": 1, "text": "b"}]),
        ("a;b\n1,5;x\n2,5;y\n", [{"a": "1,5", "b": "x"}, {"a": "2,5", "b": "y"}]),
        ('size,what\n5" nail,a"b\n', [{"size": '5" nail', "what": 'a"b'}]),
        ('a,b\r\nx,"1\r\n2"\r\n', [{"a": "x", "b": "1\r\n2"}]),
        ("a,b\n\ufeffx,\0\n", [{"a": "\ufeffx", "b": "\0"}]),
        ("a,b\nx, y\n", [{"a": "x", "b": " y"}]),
        ("sep=\0\nx\n", [{"sep=\0": "x"}]),
        ('sep=""\nx\n', [{'sep=""': "x"}]),
        ("a,b\n", []),
        ("", []),
    ],
)
def test_unusual_tables(tmp_path, text, expected):
    assert read(save(tmp_path / "a.csv", text)) == expected


@pytest.mark.parametrize(
    ("text", "message", "keys", "first"),
    [
        ("a,b;c\n1,2;3\n", "`delimiter`", {"delimiter": ";"}, {"a,b": "1,2", "c": 3}),
        ("1,2\n3,4\n", "`columns`", {"columns": ["a", "b"]}, {"a": 1, "b": 2}),
        ("111\r1\r,1", "`columns`", {"columns": ["a"]}, {"a": 111}),
        ("1,2\n3,4\n", "`header: 1`", {"header": 1}, {"1": 3, "2": 4}),
        ("a,a\n1,2\n", "2 columns named 'a'", {"header": 1, "columns": ["a", "b"]}, {"a": 1, "b": 2}),
        ("from,me\na,b,c\n1,2,3\n", "`header: 2`", {"header": 2}, {"a": 1, "b": 2, "c": 3}),
        ("Who,,What,\na,b,c,d\n1,2,3,4\n", "groups.*`header: 2`", {"header": 2}, {"a": 1, "b": 2, "c": 3, "d": 4}),
        ("text\na;b\nc;d\n", "title or the header", {"delimiter": ","}, {"text": "a;b"}),
        ("text\nhi, you\nso, then\n", "title or the header", {"delimiter": "tab"}, {"text": "hi, you"}),
        ('a\tb\n"so\t1\nc\t2\n', "never closed.*`quote", {"quote": ""}, {"a": '"so', "b": 1}),
        ('a,b\n"so,1\n"c" d,2\n', "starts at line 2.*`quote", {"quote": ""}, {"a": '"so', "b": 1}),
        ("é,b\n1,2\n".encode("cp1252"), "`encoding", {"encoding": "cp1252"}, {"é": 1, "b": 2}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, text, message, keys, first):
    with pytest.raises(DataError, match=rf"a\.csv.*{message}"):
        read(save(tmp_path / "a.csv", text))
    assert read(tmp_path / "a.csv", **keys)[0] == first


@pytest.mark.parametrize(
    ("row", "reason"),
    [(b"1,2,3", "has 3 cells"), (b"1", "has 1 cell "), (b'1,"x"y', "closing quote"), (b"1,\xff", "UTF-8")],
)
def test_a_bad_row_takes_one_row_and_names_its_line(tmp_path, monkeypatch, row, reason):
    shrink(monkeypatch)
    good = b'1,"x\ny"\n' * 50
    records = read(save(tmp_path / "a.csv", b"a,b\n" + good + row + b"\n" + good))
    assert with_bad_as_none(records) == [{"a": 1, "b": "x\ny"}] * 50 + [None] + [{"a": 1, "b": "x\ny"}] * 50
    assert records[50].reason.startswith("line 102 ")
    assert reason in records[50].reason


@pytest.mark.parametrize("keys", [{"delimiter": "::"}, {"delimiter": "\n"}, {"delimiter": '"'}, {"quote": "«"}])
def test_impossible_dialects_are_refused(tmp_path, keys):
    with pytest.raises(RecipeError, match="one ASCII character"):
        read(save(tmp_path / "a.csv", CLEAN), **keys)


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.lists(st.lists(st.text('x ,;\t"\r\n\ufeff\\é', max_size=5), min_size=2, max_size=2), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 30),
)
def test_whatever_pythons_writer_wrote_comes_back(tmp_path, rows, delimiter, quoting, run):
    rows = [["x", "x"], *rows]
    path = save(tmp_path / "a.csv", written([["a", "b"], *rows], delimiter=delimiter, quoting=quoting))
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, run, 20)
        assert read(path) == [{"a": a, "b": b} for a, b in rows if (a + b).strip(" \t")]


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([b"x", b",", b",", b'"', b'""', b"\n", b"\r", b" ", b"\xff", b"\0"])), st.integers(1, 3)
)
def test_pyarrow_and_pythons_parser_agree_on_any_bytes(pieces, width):
    dialect = Dialect(",", '"', "a.csv")
    try:
        for run in dialect.runs([b"".join(pieces)], 1):
            careful = records_of(dialect.tables(run._replace(is_sound=False), width, width))
            assert records_of(dialect.tables(run, width, width)) == careful
    except DataError as error:
        assert "quote" in str(error)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.text('ab1,,;\t"" \n\n\r', max_size=40), st.integers(1, 9))
def test_any_text_reads_the_same_wherever_reads_end(tmp_path, text, run):
    def outcome():
        try:
            return read(save(tmp_path / "a.csv", text))
        except DataError as error:
            return str(error)

    whole = outcome()
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, run, 10)
        assert outcome() == whole
