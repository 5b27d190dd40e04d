"""From a crawl to token shards, with every stage of cleaning in one recipe."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardwright as sw
from support.building import TOKENIZER, manifest_of, quick_build_of, tree, write_jsonl
from support.steps import prepare

EXAMPLE = Path(__file__).parents[2] / "examples" / "fineweb.py"
# On so few pages, the build might judge the two steps with `checkpoint` too quick to keep.
RECIPE = """
inputs:
  - {name: web, path: crawl/*.warc.gz, weight: 3, steps: [{extract_text: {checkpoint: true}}]}
  - {name: books, path: books/, weight: 1}
exclude: {field: url, values: takedowns.txt}
steps:
  - language: {keep: [en], checkpoint: true}
  - quality: {rules: [gopher, gopher_repetition, c4, fineweb]}
  - decontaminate: {against: evals/*.jsonl, fields: [question]}
  - mask_pii: {}
  - map: {name: classifier, function: "scoring:score", setup: "scoring:load", batch: dict, aligned: true, gpus: 1}
  - filter: {function: "scoring:at_least", kwargs: {score: 3}}
  - tokenize: {tokenizer: tokenizer.json, eos: "<|endoftext|>"}
dedup: [{field: url}, {field: text, near: true}]
splits: {val: {fraction: 0.1}, train: rest}
mix: {by: tokens, splits: [train]}
output: {path: shards, format: megatron, origins: true}
on_bad_record: skip
"""
SCORING = """
def load(): return "a model"
def score(batch, state): return batch | {"score": [2 if url.endswith("8") else 4 for url in batch["url"]]}
def at_least(record, score): return record["score"] >= score
"""
PLANTED = [
    ("extract_text", "no text"),
    ("language", "de"),
    ("quality", "gopher.min_words"),
    ("decontaminate", "contaminated"),
    ("mask_pii", "e-mail addresses"),
    ("dedup", "same url"),
    ("dedup", "similar text"),
]
pytestmark = pytest.mark.slow


def project(folder):
    """Of 100 pages, the example gives five to each stage."""
    example = runpy.run_path(str(EXAMPLE))
    folder.mkdir()
    example["write_crawl"](folder / "crawl", 100)
    books = ({"url": f"book:{n}.txt", "text": "\n".join(example["article"](n))} for n in range(1000, 1030))
    write_jsonl(folder / "books/a.jsonl", books)
    write_jsonl(folder / "evals/sums.jsonl", [{"question": example["QUESTION"]}])
    shutil.copy(TOKENIZER, folder / "tokenizer.json")
    for name, text in {"recipe.yaml": RECIPE, "scoring.py": SCORING, "takedowns.txt": "https://example.com/0"}.items():
        (folder / name).write_text(text)
    return folder / "recipe.yaml"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The recipe's file and its result, on one worker and on two. The GPUs are only names."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        for workers, devices in (1, "0"), (2, "0,1"):
            patch.setenv("CUDA_VISIBLE_DEVICES", devices)
            recipe = project(tmp_path_factory.mktemp("whole") / "project")
            found.append((recipe, sw.build(recipe, workers=workers)))
    return found


def test_one_worker_and_two_give_the_same_bytes_and_every_stage_has_its_part(built):
    (_, one), (_, two) = built
    assert tree(one.path) == tree(two.path)
    counts = {count.get("name", count["step"]): count for count in manifest_of(one.path)["counts"]}
    assert counts["read"] == {"step": "read", "rows_in": 130, "rows_out": 124, "rejected": 5}
    for step, figure in PLANTED:
        assert counts[step]["figures"][figure] == 5, figure
    assert counts["at_least"]["rows_out"] < counts["at_least"]["rows_in"]
    assert counts["mix"]["figures"]["train"][0]["share"] == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("split", ["val", "train"])
def test_each_document_leads_back_to_its_page(built, split):
    documents, example = sw.open(built[0][1], split=split), runpy.run_path(str(EXAMPLE))
    decode = prepare({"tokenize": {"tokenizer": str(TOKENIZER)}}).decode
    assert len(documents) > 5
    for place, document in enumerate(documents):
        (origin,) = documents.origin(place)
        first = 1000 if origin["input_name"] == "books" else 25 * int(origin["file"][:5])
        text = decode(list(map(int, document["input_ids"])))
        number = first + origin["row"] - 1
        is_mirror = origin["input_name"] == "web" and number % 20 == 3
        assert text.startswith("\n".join(example["article"](number - is_mirror)))


@pytest.mark.parametrize(
    ("old", "new", "devices"),
    [("score: 3", "score: 1", ""), ("c4, fineweb]", "c4, fineweb], gopher: {min_words: 170}", "0")],
    ids=["filter", "quality"],
)
def test_a_new_threshold_reuses_the_slow_steps_before_it(built, tmp_path, monkeypatch, old, new, devices):
    (recipe, before), fresh = built[0], project(tmp_path / "fresh")
    for each in recipe, fresh:
        each.write_text(RECIPE.replace(old, new))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    expected = quick_build_of(fresh)

    # Without these, no page can be extracted and no language detected. Without a device, the classifier cannot run.
    monkeypatch.delattr("resiliparse.extract.html2text.extract_plain_text")
    monkeypatch.delattr("pycld2.detect")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    again = quick_build_of(recipe)
    assert again.rows != before.rows
    assert tree(again.path) == tree(expected.path)


def test_the_example(tmp_path):
    command = [sys.executable, EXAMPLE, "--pages", "100", "--tokenizer", TOKENIZER]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "read: 100 -> 95" in printed
    for step, figure in PLANTED:
        assert re.search(rf"^{step}: .*'{figure}': 5\b", printed, re.MULTILINE), printed
    assert re.search(r"The first document is row \d+ of 0000\d\.warc\.gz", printed)
