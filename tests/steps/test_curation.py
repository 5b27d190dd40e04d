"""What the steps that clean text have in common, and how they work together in a build."""

import importlib
import json
import re
from pathlib import Path

import pyarrow as pa
import pycld2
import pytest

import shardwright as sw
from support.building import quick_build, write_jsonl
from support.crawls import conversion
from support.inputs import save
from support.plain_quality import PROSE
from support.steps import prepare, run_step

STEPS = [{"language": {"keep": "en"}}, {"quality": {}}, {"mask_pii": {}}]
RAW, CLEAN = (f"{PROSE}\nSend your own stories to {who}." for who in ("ann@river.org", "email@example.com"))


def on_field(step, field):
    return {name: options | {"field": field} for name, options in step.items()}


@pytest.mark.parametrize("step", STEPS, ids=lambda step: next(iter(step)))
def test_a_record_without_text_is_a_bad_record(step):
    done = run_step(step, [{"text": None}, {"text": PROSE}, {"text": 3}, {"text": "\ud800"}, {"txt": ""}], skip=True)
    assert done.rows == [1]
    assert [reason.partition(": ")[2] for _, reason in sorted(done.rejected)] == [
        "field 'text' must be text, not null",
        "field 'text' must be text, not int",
        "field 'text' holds a lone surrogate",
        "the record has no field 'text': did you mean 'txt'?",
    ]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_a_nested_text_is_cleaned_where_it_is(form):
    data = form([{"page": {"body": f"Menu\n{RAW}", "n": 1}, "text": "a@b.org"}])
    for step in STEPS:
        data = run_step(on_field(step, "page.body"), data).batches[0].data
    assert data == [{"page": {"body": CLEAN, "n": 1}, "text": "a@b.org"}]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_an_edited_column_keeps_its_type_and_place(kind):
    table = pa.table({"text": pa.array([RAW], kind), "score": pa.array([0.5], pa.float32())})
    (batch,) = run_step({"mask_pii": {}}, table).batches
    assert (batch.data.schema, batch.column("text")) == (table.schema, [CLEAN])


@pytest.mark.parametrize("step", STEPS, ids=lambda step: next(iter(step)))
def test_another_version_of_its_library_makes_it_run_again(step, monkeypatch):
    before = prepare(step).versions
    module = importlib.import_module(f"shardwright.steps.curation.{next(iter(step))}")
    monkeypatch.setattr(module, "version", lambda library: "0.1")
    assert prepare(step).versions != before


@pytest.mark.parametrize(
    ("target", "value", "library"),
    [
        ("steps.curation.quality.version", lambda library: "0.1", "regex"),
        ("sources.base.version_of", lambda *_: "0.1", "fastwarc"),
        ("core.text.minhash.VERSION", "0.1", "near-dedup"),
    ],
)
def test_the_first_append_with_another_version_of_a_library_warns(
    tmp_path, monkeypatch, capsys, target, value, library
):
    def warnings_of_append(number):
        save(tmp_path / f"raw/{number}.wet", conversion(f"Page {number}."))
        keys = {"steps": [{"quality": {"mark": "verdict"}}], "dedup": {"field": "text", "near": True}}
        assert quick_build(tmp_path, **keys, output={"mode": "append", "format": "jsonl"}).rows == number
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]

    assert warnings_of_append(1) == warnings_of_append(2) == []
    monkeypatch.setattr(f"shardwright.{target}", value)
    (warning,) = warnings_of_append(3)
    assert re.search(rf"earlier appends were made with other versions \({library}: .+ -> 0\.1", warning)
    assert warnings_of_append(4) == []


def test_a_build_counts_each_reason_and_a_new_threshold_does_not_detect_languages_again(tmp_path, monkeypatch):
    short, german = PROSE.partition("\n")[0], "Der Fluss entspringt in den Bergen und fließt dann langsam zum Meer."
    write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in (f"Menu\n{RAW}", short, german, PROSE)])

    def build(**gopher):
        steps = [{"language": {"keep": "en", "checkpoint": True}}, {"quality": {"gopher": gopher}}, "mask_pii"]
        return quick_build(tmp_path, inputs="a.jsonl", steps=steps)

    result = build()
    assert [record["text"] for record in sw.open(result.path)] == [CLEAN, PROSE]
    counts = json.loads(Path(result.path, "manifest.json").read_text())["counts"]
    assert {count["step"]: count["figures"] for count in counts if count.get("figures")} == {
        "language": {"de": 1},
        "quality": {"gopher.min_words": 1, "texts edited": 1},
        "mask_pii": {"e-mail addresses": 1},
    }
    monkeypatch.delattr(pycld2, "detect")
    assert [record["text"] for record in sw.open(build(min_words=76).path)] == [CLEAN]
