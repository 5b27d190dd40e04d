"""The step `extract_text`."""

import importlib.metadata
import sys

import pyarrow as pa
import pytest

from shardwright.core.errors import RecipeError
from support.plain_quality import PROSE
from support.steps import prepare, run_step

LINES = PROSE.splitlines()
PAGE = f"""<!DOCTYPE html><html><head><title>Rivers</title><style>p {{color: red}}</style></head><body>
<nav><a href="/">Home</a></nav><script>track()</script>
<main><article>{"".join(f"<p>{line}</p>" for line in LINES)}<p>Fish &amp; caf&eacute;s line the 河.</p></article></main>
<footer>All rights reserved</footer></body></html>"""
TEXT = [*LINES, "Fish & cafés line the 河."]
EXTRACTORS = pytest.mark.parametrize("extractor", ["resiliparse", "trafilatura"])


def extract(data, **options):
    return run_step({"extract_text": options}, data)


def lines_of(text):
    return list(filter(None, text.splitlines()))


@EXTRACTORS
def test_each_copy_of_a_page_gives_its_main_text(extractor):
    records = extract([{"url": "a", "html": PAGE}] * 5, extractor=extractor).records
    assert [each | {"text": lines_of(each["text"])} for each in records] == [{"url": "a", "text": TEXT}] * 5


def test_all_the_text_has_the_menus_and_no_code():
    (record,) = extract([{"html": PAGE}], main_content=False).records
    assert lines_of(record["text"]) == ["Home", *TEXT, "All rights reserved"]


@EXTRACTORS
def test_a_page_with_no_text_or_endless_nesting_is_dropped_or_marked(extractor):
    pages = [{"html": html} for html in ("", "<html><img src=a alt=b>", PAGE, "<html>" + "<div>a" * 100_000)]
    done = extract(pages, extractor=extractor)
    assert (done.rows, done.scope.counts) == ([2], {"no text": 2, "nested too deeply": 1})
    marked = extract(pages, extractor=extractor, mark="why").records
    assert [(each["why"], each["text"][:3]) for each in marked] == [
        *[("no text", "")] * 2,
        ("", PROSE[:3]),
        ("nested too deeply", ""),
    ]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
@pytest.mark.parametrize(
    ("options", "given", "expected"),
    [
        ({}, {"html": "<p>a"}, {"text": "a"}),
        ({"keep": True, "into": "body"}, {"html": "<p>a"}, {"html": "<p>a", "body": "a"}),
        ({"field": "text"}, {"text": "<p>a"}, {"text": "a"}),
        ({"field": "page.html"}, {"page": {"html": "<p>a", "n": 1}}, {"page": {"n": 1}, "text": "a"}),
    ],
)
def test_its_fields(form, options, given, expected):
    assert extract(form([given] * 2), **options).records == [expected] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mark": "text"}, "the text and `mark` cannot both be in 'text'"),
        ({"field": "text", "keep": True}, "the text and the HTML cannot both be in 'text'"),
        ({"extractor": "trafilatura", "main_content": False}, "only the main content"),
    ],
)
def test_options_that_clash_are_refused(options, message):
    with pytest.raises(RecipeError, match=message):
        prepare({"extract_text": options})


@EXTRACTORS
def test_its_library_is_in_its_key_and_is_asked_for_if_missing(extractor, monkeypatch):
    step = {"extract_text": {"extractor": extractor}}
    assert prepare(step).versions[extractor] == importlib.metadata.version(extractor)
    monkeypatch.setitem(sys.modules, extractor, None)
    with pytest.raises(RecipeError, match=rf"needs {extractor}.*shardwright\[crawl\]"):
        prepare(step)
