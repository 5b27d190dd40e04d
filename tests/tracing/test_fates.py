"""From records to their places or their reasons, and the counts that add those up."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest

import shardwright as sw
from support.building import manifest_of, quick_build, write_jsonl
from support.corpus import documents
from support.tracing import (
    HALVES,
    INPUTS,
    IS_LONG,
    TOKENIZE,
    all_records,
    key_of,
    said,
    tokens_of,
    traced,
    write_corpus,
)

KEYS = {
    "inputs": [INPUTS[0] | {"weight": 1}, INPUTS[1] | {"weight": 1}],
    "steps": [IS_LONG, TOKENIZE],
    "dedup": {"field": "text"},
    "mix": {"by": "rows"},
    "shuffle": True,
    "pack": {"length": 128, "overlong": "drop"},
    "chunk": {"tokens": 300},
}
NPY = {"format": "npy", "origins": True}


def all_fates(out):
    return [fate for name in ("0.jsonl", "1.jsonl") for fate in traced(out, "--file", name)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_corpus(folder := tmp_path_factory.mktemp("fates"))
    quick_build(folder, **KEYS, output=NPY)
    return folder


def test_every_record_has_its_tokens_in_the_output_or_one_reason(folder):
    stream = [token for row in sw.open(folder / "out") for token in row["input_ids"].tolist()]
    fates, first_with, causes = all_fates(folder / "out"), {}, Counter()
    for key, record in all_records(folder).items():
        own, tokens = [each for each in fates if key_of(each) == key], tokens_of(record["text"])
        causes[step := own[0].get("step")] += 1
        assert step is None or len(own) == 1
        if len(record["text"]) <= 30:
            assert (step, own[0]["reason"]) == ("is_long", "filtered out")
        elif (first := first_with.setdefault(record["text"], key)) != key:
            assert (step, key_of(own[0]["kept"])) == ("dedup", first)
        elif step == "mix":
            assert key[0] == "web"
        elif len(tokens) > 128:
            assert (step, own[0]["reason"]) == ("pack", "longer than a packed row")
        else:
            assert [token for each in own for token in stream[each["output_token"] :][: each["tokens"]]] == tokens
            assert all(each["output_row"] == each["output_token"] // 128 for each in own)
    assert causes.keys() == {None, "is_long", "dedup", "mix", "pack"}
    counts = {each["step"]: each for each in manifest_of(folder / "out/latest")["counts"]}
    assert causes["mix"] == counts["mix"]["rows_in"] - counts["mix"]["rows_out"]
    assert causes["pack"] == counts["pack"]["figures"]["overlong_documents"]


def test_each_input_has_its_records_tokens_reasons_and_lengths(folder):
    records, seen, shown = all_records(folder), set(), said("inspect", folder / "out")
    for own in manifest_of(folder / "out/latest")["by_input"]:
        texts = [each["text"] for key, each in records.items() if key[0] == own["name"]]
        long = [text for text in texts if len(text) > 30]
        new = [text for text in dict.fromkeys(long) if text not in seen]
        seen.update(new)
        before, after = (sum(len(tokens_of(text)) for text in each) for each in (long, new))
        section = shown.partition(f"records of {own['name']}")[2].partition("\n\n")[0]
        assert f"is_long: {len(texts)} -> {len(long)}\n      {len(texts) - len(long)} dropped" in section
        assert f"tokenize: {len(long)} -> {len(long)}; {before:,} tokens" in section
        assert f"dedup: {len(long)} -> {len(new)}; tokens {before:,} -> {after:,}" in section
        edges, lengths = own["lengths"]["edges"], [len(tokens_of(text)) for text in long]
        assert own["lengths"]["counts"] == [sum(low <= each < 2 * low for each in lengths) for low in edges[:-1]]
    assert f"train, books: {len(new)} rows, 50.0% of the split, epochs: 1\n" in shown
    assert "lengths of web after the steps, in tokens" in shown and "{" not in shown.partition("samples")[0]


def test_examples_come_from_the_inputs_and_nothing_published_holds_their_text(tmp_path):
    secret = "\x1b[2Jzebra"
    write_corpus(tmp_path)
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "long enough to stay, " * 3}, {"text": secret}])
    assert "a.jsonl (inputs[0]), row 2" in said(
        "inspect", quick_build(tmp_path, steps=[IS_LONG]).path, "--dropped", "filter"
    )
    built = quick_build(tmp_path, steps=[IS_LONG], output={"format": "jsonl", "origins": True})
    shown = said("inspect", tmp_path / "out", "--dropped", "is_long")
    assert "is_long: filtered out" in shown and r"\u001b[2Jzebra" in shown and "\x1b" not in shown
    for file in filter(Path.is_file, Path(built.path).rglob("*")):
        content = pa.ipc.open_file(file).read_all().to_pylist() if file.parent.name == "origins" else file.read_bytes()
        assert "zebra" not in repr(content)

    copy = shutil.copytree(built.path, tmp_path / "copy")
    assert "No record can be shown" in said("inspect", copy, "--dropped", "is_long")
    (example,) = json.loads(said("inspect", copy, "--dropped", "is_long", "--json"))
    assert example == {"input": 0, "file": "a.jsonl", "row": 2, "step": "is_long", "reason": "filtered out"}
    with pytest.raises(sw.RecipeError, match="did you mean 'is_long'"):
        said("inspect", copy, "--dropped", "islong")


@pytest.mark.slow
def test_steps_of_one_name_are_told_apart_and_each_result_of_a_flat_map_counts(tmp_path):
    write_corpus(tmp_path)
    texts = ["ab river cdef", "copper copper", "a river b", None, "abc river defg"]
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": text} for text in texts])
    steps = [HALVES, *({"filter": {"function": lambda each, n=n: len(each["text"]) > n}} for n in (1, 2))]
    out = quick_build(tmp_path, steps=steps, on_bad_record="skip", output={"origins": True}).path
    fates = [(each["row"], each.get("step", each.get("output_row"))) for each in traced(out, "--file", "raw/a.jsonl")]
    drops = [(1, "filter#2"), (2, "halves"), (3, "filter#1"), (3, "filter#1")]
    assert fates == [(4, "flat_map"), *drops, (1, 0), (5, 1), (5, 2)]
    assert "filter#1: 6 -> 4\n      2 dropped (33.3%): filtered out\n  filter#2: 4 -> 3" in said("inspect", out)
    assert (shown := said("trace", out, "--file", "a.jsonl")).count("\n") == 6
    assert "1 dropped by filter#1: filtered out (row 3)" in shown and ".parquet (rows 1, 5)" in shown


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sample", "excluded", "small files", "memory"])
def test_records_keep_their_rows_however_they_are_read(tmp_path, kind):
    write_corpus(tmp_path)
    records = documents("any", 1100 if kind == "small files" else 60)
    each_file = {"small files": 1, "memory": 60}.get(kind, 2)
    for start in range(0, len(records), each_file):
        write_jsonl(tmp_path / "raw" / f"{start:04}.jsonl", records[start : start + each_file])
    (tmp_path / "list.txt").write_text("any/7\nany/8\n")
    keys = {
        "sample": {"inputs": {"path": "raw", "sample": 40}},
        "excluded": {"exclude": {"field": "id", "values": "list.txt"}},
        "memory": {"inputs": {"path": records}},
    }.get(kind, {})
    built = quick_build(tmp_path, **keys, steps=[IS_LONG], output={"format": "jsonl", "origins": True})
    rows, manifest, reasons = sw.open(built), manifest_of(built), Counter()

    def record_at(file, row):
        return records[int(file.partition(".")[0] or 0) + row]

    for number, record in enumerate(rows):
        (origin,) = rows.origin(number)
        assert record_at(origin["file"], origin["row"] - 1) == record
    for file in Path(built.path).glob("origins/*.drops"):
        for each in pa.ipc.open_file(file).read_all().to_pylist():
            record = record_at(manifest["inputs"][each["file"]]["file"], each["row"])
            assert record["id"] in ("any/7", "any/8") if each["reason"] == "excluded" else len(record["text"]) <= 30
            reasons[each["reason"]] += 1
    assert reasons["filtered out"] and reasons.total() + len(rows) == manifest["counts"][0]["rows_in"]
    if kind == "excluded":
        assert "0006.jsonl (inputs[0]), row 2" in said("inspect", built.path, "--dropped", "exclude")


def test_a_step_gives_a_reason_to_count_and_evidence_to_show(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"x": 1.0}, {"x": float("nan")}])
    out = quick_build(tmp_path, steps=[{"drop_nonfinite": {}}]).path
    (example,) = json.loads(said("inspect", out, "--dropped", "drop_nonfinite", "--json"))
    assert (example["row"], example["reason"], example["detail"]) == (
        2,
        "NaN or an infinity",
        "NaN or an infinity in x",
    )


def test_appends_add_up_and_name_duplicates_of_earlier_ones(tmp_path):
    write_corpus(tmp_path)
    keys = {"inputs": INPUTS, "steps": [IS_LONG, TOKENIZE], "dedup": {"field": "text"}}
    quick_build(tmp_path, **keys, output=NPY | {"mode": "append"})
    write_jsonl(tmp_path / "books" / "1.jsonl", [{"text": "short"}, all_records(tmp_path)["web", "1.jsonl", 4]])
    grown = quick_build(tmp_path, **keys, output=NPY | {"mode": "append"})
    at_once = quick_build(tmp_path, **keys, output=NPY | {"path": "whole"})
    for appended, whole in zip(*(manifest_of(each)["by_input"] for each in (grown, at_once)), strict=True):
        assert appended == whole
    fates = traced(grown.path, "--file", "1.jsonl", "--input", "books")
    assert [(each["row"], each["step"], "kept" in each) for each in fates] == [
        (1, "is_long", False),
        (2, "dedup", True),
    ]
