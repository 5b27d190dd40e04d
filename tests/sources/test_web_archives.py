"""WARC and WET files."""

import gzip
import importlib.metadata
import io
import sys
import zlib

import brotli
import pytest
import zstandard
from warcio import WARCWriter
from warcio.statusandheaders import StatusAndHeaders

import shardwright as sw
from shardwright.cli.starter import write_recipe
from shardwright.core.errors import DataError, RecipeError
from shardwright.engine.inputs import unchanged
from shardwright.sources import BadRecord, base
from shardwright.sources.warc import Warc
from support.building import built_from, quick_build
from support.crawls import URL, conversion, record, response
from support.inputs import discover, read, save, told

PAGE = "<html><p>Un café, s'il vous plaît."


@pytest.fixture
def pages(tmp_path):
    """The HTML that these records give, or the reason of a bad one."""

    def pages(*records, **options):
        found = read(save(tmp_path / "a.warc", b"".join(records)), **options)
        return [each.reason if isinstance(each, BadRecord) else each["html"] for each in found]

    return pages


def chunked(body):
    return b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in (body[:9], body[9:], b""))


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_it_reads_what_another_library_writes(tmp_path, name):
    with open(tmp_path / name, "wb") as stream:
        writer = WARCWriter(stream, gzip=name.endswith(".gz"))
        writer.write_record(writer.create_warcinfo_record(name, {"software": "test"}))
        http = StatusAndHeaders("200 OK", [("Content-Type", "text/html")], protocol="HTTP/1.1")
        page = writer.create_warc_record(URL, "response", io.BytesIO(PAGE.encode()), http_headers=http)
        writer.write_record(page)
    id, date = page.rec_headers["WARC-Record-ID"], page.rec_headers["WARC-Date"]
    assert read(tmp_path) == [{"id": id, "url": URL, "date": date, "html": PAGE, "truncated": False}]


def test_a_wet_file_gives_text(tmp_path):
    records = record("warcinfo", "a: b"), conversion("Café\n", WARC_Target_URI=f"<{URL}>"), conversion(b"\xe9")
    page, bad = read(save(tmp_path / "a.warc.wet.gz", b"".join(map(gzip.compress, records))))
    assert (page["url"], page["text"]) == (URL, "Café\n")
    assert bad.reason.startswith(f"the page {URL} is not valid utf-8")


def test_only_html_that_was_fetched_is_a_page(pages):
    assert pages(
        *(record(kind, "x", Content_Type="text/html") for kind in ("request", "metadata", "revisit", "conversion")),
        record("response", "1.2.3.4", Content_Type="text/dns"),
        response("moved", status="301 Moved"),
        response("gone", status="404 Not Found"),
        response(b"\x89PNG", kind="image/png"),
        response(b"%PDF", WARC_Identified_Payload_Type="application/pdf"),
        response("1", kind="Text/HTML ; Charset=UTF-8"),
        response("2", kind="application/xhtml+xml"),
        response("3", kind="text/plain", WARC_Identified_Payload_Type="text/html"),
        record("resource", "4", Content_Type="text/html"),
        record("response", "HTTP/1.0 200 OK\ncontent-type: text/html\n\n5", Content_Type="application/http"),
    ) == ["1", "2", "3", "4", "5"]


def test_a_file_with_no_page_says_what_it_holds(tmp_path):
    path = save(tmp_path / "a.warc", conversion("a") * 2 + response("", status="404 Not Found"))
    (warning,) = told(path)
    assert warning.endswith("`format: warc` reads; it holds conversion (2), status 404 (1)")
    assert told(path, format="wet") == []


@pytest.mark.parametrize(
    ("headers", "encode"),
    [
        (["Content-Encoding: gzip"], gzip.compress),
        (["content-encoding: X-GZIP"], gzip.compress),
        (["Content-Encoding: deflate"], zlib.compress),
        (["Content-Encoding: br"], brotli.compress),
        (["Content-Encoding: zstd"], zstandard.compress),
        (["Content-Encoding: none"], bytes),
        (["Transfer-Encoding: chunked"], chunked),
        (["Transfer-Encoding: chunked", "Content-Encoding: gzip"], lambda body: chunked(gzip.compress(body))),
        (["Transfer-Encoding: chunked", "Content-Encoding: gzip"], bytes),  # the crawler has decoded it
    ],
)
def test_a_body_is_decoded(pages, headers, encode):
    assert pages(response(encode(PAGE.encode()), *headers)) == [PAGE]


def test_an_encoding_comes_from_the_mark_then_the_server_then_the_page_then_the_option(pages):
    meta = "<meta charset=koi8-r>Да"
    assert pages(
        response(meta.encode("utf-16"), kind="text/html; charset=cp1251"),
        response(meta.encode("utf-8-sig"), kind="text/html; charset=cp1251"),
        response(meta.encode("cp1251"), kind='text/html; charset="windows-1251"'),
        response(meta.encode("koi8-r"), kind="text/html; charset=nonsense"),
        response("“é”".encode("cp1252"), kind="text/html; charset=iso-8859-1"),
        response("日本".encode("shift_jis")),
        encoding="shift_jis",
    ) == [meta] * 4 + ["“é”", "日本"]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (response(b"caf\xe9 "), "is not valid utf-8, and declares no other encoding"),
        (response(b"caf\xc3", kind="text/html; charset=utf-8"), "is not valid utf-8, which it declares"),
        (response(b"no gzip at all", "Content-Encoding: gzip"), "has a gzip body that cannot be decoded"),
        (response(b"9\r\nabc", "Transfer-Encoding: chunked"), "has a chunked body that cannot be decoded"),
        (response(gzip.compress(b"a" * 2001), "Content-Encoding: gzip"), "is larger than 0.002 MB"),
        (response("a" * 3000), "is larger than 0.002 MB"),
        (response("a", WARC_Segment_Number=1), "several segments"),
        (response("a", WARC_Date="\udcff"), "has a WARC header that is not valid UTF-8"),
        (record("response", "hello", Content_Type="application/http"), "has no HTTP status"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_page_that_cannot_be_decoded_is_a_bad_record_in_its_row(pages, monkeypatch, bad, reason):
    monkeypatch.setattr(base, "MAX_RECORD_BYTES", 2000)
    first, fault, last = pages(response("1"), bad, response("b" * 3000, kind="video/mp4"), response("2"))
    assert (first, last) == ("1", "2")
    assert fault.startswith(f"the page {URL} ") and reason in fault


def test_a_page_that_the_crawler_cut_short_says_so(tmp_path):
    half = "café".encode()[:-1]
    records = response(half, WARC_Truncated="length"), response(half, "Content-Length: 5"), response("caf")
    found = read(save(tmp_path / "a.warc", b"".join(records)))
    assert [(each["html"], each["truncated"]) for each in found] == [("caf", True), ("caf", True), ("caf", False)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pack"), [("a.warc", bytes), ("a.warc.gz", gzip.compress)])
def test_a_cut_anywhere_but_between_records_fails_by_name(tmp_path, name, pack):
    first = pack(response(PAGE))
    whole = first + pack(record("metadata", "a: b"))
    for size in set(range(len(whole))) - {len(first)}:
        with pytest.raises(DataError, match=rf"{name} is (cut off|not a)"):
            read(save(tmp_path / name, whole[:size]))


@pytest.mark.parametrize("length", [b"3", b"30", b"", b"five"])
def test_a_wrong_length_fails_by_name(tmp_path, length):
    damaged = conversion("hello").replace(b"Length: 5", b"Length: " + length)
    with pytest.raises(DataError, match=r"a\.wet is cut off or corrupt.* WARC record 2"):
        read(save(tmp_path / "a.wet", conversion("a") + damaged + conversion("b")))


def test_skipping_bad_records_does_not_skip_a_cut(tmp_path):
    save(tmp_path / "raw/a.warc.gz", (gzip.compress(response(PAGE * 2000)) * 3)[:-20])
    with pytest.raises(DataError, match=r"a\.warc\.gz is cut off"):
        quick_build(tmp_path, on_bad_record="skip")


def test_init_writes_a_recipe_that_builds_and_suggests_the_extraction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "crawl/a.warc.gz", gzip.compress(response(PAGE) + response(b"caf\xe9 ")))
    save(tmp_path / "crawl/seeds.txt", URL)
    recipe = tmp_path / write_recipe("crawl")
    assert [each["html"] for each in built_from(recipe)] == [PAGE]
    assert "field: text," in recipe.read_text()
    recipe.write_text(recipe.read_text().replace("# steps:\n#   - extract_text", "steps:\n  - extract_text"))
    assert [each["text"] for each in built_from(recipe)] == ["Un café, s'il vous plaît."]


def test_a_crawl_beside_other_data_is_read_only_when_asked_for(tmp_path):
    save(tmp_path / "a.warc", response(PAGE))
    save(tmp_path / "README.md", "A crawl")
    assert discover(tmp_path).passed_over == ["README.md"]
    save(tmp_path / "a.warc.wet", conversion("Un café"))
    assert "set `format: warc`" in told(tmp_path)[-1]
    save(tmp_path / "made.jsonl", '{"a": 1}')
    assert read(tmp_path) == [{"a": 1}]
    assert [each["text"] for each in read(tmp_path, format="wet")] == ["Un café"]


def test_a_build_does_not_pass_off_its_estimate_of_the_pages_as_a_count(tmp_path, capsys):
    save(tmp_path / "raw/a.warc", response(PAGE))
    quick_build(tmp_path)
    quick_build(tmp_path, steps=["extract_text"])
    assert "step extract_text runs on about " in capsys.readouterr().err


def test_a_missing_library_is_named_before_any_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastwarc", None)
    with pytest.raises(RecipeError, match=r"the format `warc` needs fastwarc.*shardwright\[crawl\]"):
        discover(save(tmp_path / "a.warc", b""))


@pytest.mark.parametrize("many_files", [1, 1000])
def test_another_version_of_a_library_reads_the_files_again(tmp_path, monkeypatch, many_files):
    monkeypatch.setattr(unchanged, "MANY_FILES", many_files)
    save(tmp_path / "raw/a.warc", response(PAGE))
    quick_build(tmp_path)
    monkeypatch.setattr(Warc, "read", lambda *_: [[{"html": "read again"}]])
    assert sw.open(quick_build(tmp_path).path)[0]["html"] == PAGE
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99" if name == "w3lib" else real(name))
    assert sw.open(quick_build(tmp_path).path)[0]["html"] == "read again"
