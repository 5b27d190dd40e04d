"""From rows, tokens and steps to records, checked by tokenizing the raw records again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from shardwright.formats import FORMATS
from support.building import manifest_of, quick_build, quick_build_of, tree, write_jsonl
from support.corpus import documents
from support.tracing import (
    HALVES,
    INPUTS,
    IS_LONG,
    TOKENIZE,
    assert_made_of,
    raw_record,
    said,
    traced,
    write_corpus,
)

MIXED = {
    "inputs": [INPUTS[0] | {"weight": 1}, INPUTS[1] | {"weight": 3}],
    "steps": [IS_LONG, HALVES, TOKENIZE, {"select": {"fields": ["input_ids"]}}],
    "mix": {"by": "tokens", "exhausted": "repeat", "total": 4000, "splits": ["train"]},
    "splits": {"val": {"fraction": 0.2}, "train": "rest"},
    "shuffle": True,
}
PADDED = {"length": 48, "strategy": "best_fit", "overlong": "split", "pad_id": 0}
PLAIN = {"inputs": INPUTS, "steps": [IS_LONG, TOKENIZE], "chunk": {"tokens": 700}}
NPY = {"format": "npy", "origins": True}


def token_rows(rows):
    return [np.asarray(next(each for name, each in row.items() if "input_ids" in name)).tolist() for row in rows]


@pytest.fixture
def folder(tmp_path):
    write_corpus(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("pack", [None, {"length": 48}, PADDED], ids=["whole", "concat", "padded"])
@pytest.mark.parametrize("format", FORMATS.names())
def test_every_token_leads_to_the_record_that_gives_it(folder, format, pack):
    built = quick_build(folder, **MIXED, pack=pack, chunk={"tokens": 900}, output={"format": format, "origins": True})
    padding = pack and pack.get("pad_id")
    for split in ("val", "train"):
        rows = sw.open(built, split)
        tokens = token_rows(rows)
        for number, own in enumerate(tokens):
            assert_made_of(folder, own, rows.origin(number), split=True, padding=padding)
    stream = [token for own in tokens for token in own]
    for place in (0, 899, 900, len(stream) - 1):
        assert_made_of(folder, [stream[place]], traced(built.path, "--token", place), split=True, padding=padding)
    if not FORMATS.get(format).token_stream:
        assert traced(built.path, "--row", len(rows) - 1) == rows.origin(-1)


@pytest.mark.slow
@pytest.mark.parametrize("pack", [None, {"length": 48}])
def test_a_row_that_shards_cut_is_named_whole(folder, pack):
    keys = PLAIN | {"pack": pack, "chunk": {"tokens": 31}}
    cut = quick_build(folder, **keys, output=NPY)
    rows = sw.open(quick_build(folder, **keys | {"chunk": {"rows": 99}}, output={"path": "whole"}))
    assert len(rows) == cut.rows
    for number in range(0, len(rows), 7):
        assert_made_of(folder, rows[number]["input_ids"], traced(cut.path, "--row", number))


@pytest.mark.parametrize("options", [{}, {"seed": 3}, {"tails": "drop"}], ids=str)
@pytest.mark.parametrize("format", ["npy", "megatron"])
def test_a_step_leads_to_the_records_of_every_rank(folder, format, options):
    built = quick_build(folder, **PLAIN, shuffle=True, output={"format": format, "origins": True})
    shape = {"batch_size": 2, "seq_len": 50, "world_size": 2, "tokens_per_step": 400, **options}
    for step in (0, 3, 40):
        loaders = [sw.TokenLoader(built, rank=rank, start_step=step, **shape) for rank in range(2)]
        found = loaders[1].origins(step)
        sequences = [row.tolist() for _ in range(2) for loader in loaders for row in loader.next_batch()[0]]
        for number, tokens in enumerate(sequences):
            assert_made_of(folder, tokens, [each for each in found if each["sequence"] == number])


@pytest.mark.parametrize("batch_size", [2, 4])
def test_after_an_append_or_on_another_batch_a_step_is_traced_rightly_or_refused(tmp_path, batch_size):
    def appended(number, batch_size):
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [{"input_ids": [100 * number + n] * 4} for n in range(1, 14)])
        built = quick_build(tmp_path, output={"format": "npy", "mode": "append", "origins": True})
        return sw.TokenLoader(built, batch_size, 4, seed=1, start_step=8)

    state, loader = appended(0, 2).state_dict(), appended(1, batch_size)
    loader.load_state_dict(state)
    with pytest.raises(sw.RecipeError, match="does not tell where step 8 lies"):
        loader.origins(8)
    loader.load_state_dict(state, step=8)
    with pytest.raises(sw.RecipeError, match="does not tell where step 7 lies"):
        loader.origins(7)

    def assert_traced(step):
        found = [100 * int(Path(each["file"]).stem) + each["row"] for each in loader.origins(step)]
        assert found == loader.next_batch()[0][:, 0].tolist()

    for step in range(8, 18):
        assert_traced(step)
    loader.reset()
    assert_traced(8)


def test_a_mixed_step_names_its_sources(folder):
    sources = {
        each["name"]: quick_build(folder, **PLAIN | {"inputs": [each]}, output=NPY | {"path": f"{each['name']}-out"})
        for each in INPUTS
    }
    loader = sw.MixedLoader(sources, {"web": 1, "books": 1}, batch_size=4, seq_len=40, seed=1, start_step=5)
    found = loader.origins(5)
    assert {(each["source"], each["input_name"]) for each in found} == {("web", "web"), ("books", "books")}
    for number, tokens in enumerate(loader.next_batch()[0].tolist()):
        assert_made_of(folder, tokens, [each for each in found if each["sequence"] == number])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["versions", "replace", "append"])
def test_origins_are_added_without_rewriting_a_chunk_and_work_on_a_copy(folder, mode):
    output = {"format": "jsonl", "mode": mode}
    keys = {"inputs": INPUTS, "steps": [IS_LONG], "chunk": {"rows": 9}, "dedup": {"field": "text"}}
    quick_build(folder, **keys, output=output)
    write_jsonl(folder / "web" / "00.jsonl", documents("later", 12))  # sorts before files that were appended earlier
    before = quick_build(folder, **keys, output=output)
    chunks = manifest_of(before)["chunks"]
    with pytest.raises(sw.DataError, match="add `origins: true`"):
        sw.open(before).origin(0)

    built = quick_build(folder, **keys, output=output | {"origins": True})
    assert (built.pieces_built, built.chunks_built, manifest_of(built)["chunks"]) == (0, 0, chunks)
    write_jsonl(folder / "books" / "1.jsonl", documents("last", 12))
    built = quick_build(folder, **keys, output=output | {"origins": True})
    copy = shutil.copytree(built.path, folder / "copy")
    shutil.rmtree(folder / ("out/.work" if mode == "versions" else "out.work"))
    rows = sw.open(copy)
    assert [raw_record(folder, *rows.origin(number)) for number in range(len(rows))] == list(rows)
    (fate,) = traced(copy, "--file", "books/0.jsonl", "--input", "books", "--record", 26)
    assert (fate["step"], fate["kept"]["file"], fate["kept"]["row"]) == ("dedup", "1.jsonl", 4)
    assert said("verify", copy, "--workers", 1).startswith("ok")


@pytest.mark.slow
def test_origins_are_the_same_in_any_partitions_and_from_checkpoints(folder):
    steps = [{kind: options | {"checkpoint": True}} for step in MIXED["steps"] for kind, options in step.items()]
    keys = MIXED | {"dedup": {"field": "input_ids"}, "pack": {"length": 48, "overlong": "drop"}, "chunk": {"rows": 9}}
    for number in range(2):
        write_jsonl(folder / "web" / f"more{number}.jsonl", documents("more", 700))
    plain = quick_build(folder, **keys, output=NPY)
    quick_build(folder, **keys | {"steps": steps, "dedup": None}, output=NPY | {"path": "small"})
    small = quick_build(folder, **keys | {"steps": steps}, output=NPY | {"path": "small"}, run={"memory": 1000})
    assert tree(small.path) == tree(plain.path)


def test_one_look_up_reads_one_chunks_origins_and_checks_them(folder):
    built = quick_build(folder, **PLAIN, output=NPY | {"mode": "replace"})
    wanted = traced(built.path, "--token", 1500)
    files = sorted(Path(built.path, "origins").iterdir())
    for each in files:
        if each.name != "000002.rows":
            each.unlink()
    assert len(files) > 4 and traced(built.path, "--token", 1500) == wanted
    with pytest.raises(sw.DataError, match=r"000000\.rows is missing, damaged or replaced"):
        traced(built.path, "--token", 0)
    assert quick_build(folder, **PLAIN, output=NPY | {"mode": "replace"}).chunks_built == 0
    assert traced(built.path, "--token", 0)


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_a_reader_that_searches_the_folder_takes_no_origins_for_shards(folder, format):
    import datasets

    keys = {"inputs": INPUTS, "steps": [IS_LONG], "splits": {"test": {"rows": 5}, "train": "rest"}}
    built = quick_build(folder, **keys, output={"format": format, "origins": True})
    found = datasets.load_dataset(built.path, cache_dir=str(folder / "hf"))
    assert {split: list(rows) for split, rows in found.items()} == {
        split: list(sw.open(built, split)) for split in ("train", "test")
    }


def test_repair_gives_an_append_the_same_origins_after_an_empty_file_has_gone(folder):
    (folder / "web" / "00.jsonl").touch()
    keys = PLAIN | {"output": NPY | {"mode": "append"}}
    whole = tree(quick_build(folder, **keys).path)
    (folder / "web" / "00.jsonl").unlink()
    shutil.rmtree(folder / "out" / "origins")
    shutil.rmtree(folder / "out.work" / "chunks")
    assert tree(quick_build(folder, repair=True, **keys).path) == whole


def test_a_reader_is_told_when_its_dataset_was_replaced(folder):
    rows = sw.open(quick_build(folder, **PLAIN, output=NPY | {"mode": "replace"}))
    quick_build(folder, **PLAIN, shuffle=True, output=NPY | {"mode": "replace"})
    with pytest.raises(sw.DataError, match="replaced after it was opened"):
        rows.origin(0)


def test_a_batch_that_is_not_aligned_gives_its_range(folder):
    batches = {"function": "steps:same", "batch": "arrow", "batch_size": 4}
    keys = {"inputs": INPUTS[:1], "output": {"format": "jsonl", "origins": True}}
    rows = sw.open(built := quick_build(folder, **keys, steps=[IS_LONG, {"map": batches}]))
    for number, record in enumerate(rows):
        (origin,) = rows.origin(number)
        own = int(record["id"].partition("/")[2]) + 1
        assert origin["row"] <= own <= origin.get("last_row", origin["row"])
    long = [row for row, each in enumerate(documents("web0", 25), 1) if len(each["text"]) > 30]
    assert f"rows {long[4]} to {long[7]} (its function is not `aligned`)" in said("trace", built.path, "--row", 5)
    assert [each["output_row"] for each in traced(built.path, "--file", "0.jsonl", "--record", long[5])] == [4, 5, 6, 7]

    rows = sw.open(quick_build(folder, **keys, steps=[IS_LONG, {"map": batches | {"aligned": True}}]))
    assert [raw_record(folder, *rows.origin(number)) for number in range(len(rows))] == list(rows)
    sample = keys | {"inputs": [INPUTS[0] | {"sample": 20}]}
    rows = sw.open(quick_build(folder, **sample, steps=[{"map": batches}]))
    (origin,) = rows.origin(1)
    assert (raw_record(folder, origin), origin["batch"], origin["last_row"]) == (rows[0], True, None)


def test_trace_shows_the_text_as_text_while_the_input_is_unchanged(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "first"}, {"text": "\x1b[31m\x9b red\nfrom here"}])
    built = quick_build(tmp_path, steps=[TOKENIZE], output=NPY)
    shown = said("trace", tmp_path / "out", "--row", 1)
    assert "from a.jsonl (inputs[0]), row 2" in shown and r"\x9b red\nfrom here" in shown and "\x1b" not in shown
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "other"}, {"text": "words"}])
    assert "words" not in (shown := said("trace", built.path, "--row", 1)) and "give --tokenizer" in shown
    assert "red" in said("trace", built.path, "--row", 1, "--tokenizer", TOKENIZE["tokenize"]["tokenizer"])


def test_wrong_questions_are_named(folder):
    out = quick_build(folder, inputs=INPUTS, output={"origins": True}).path
    assert "one of --row, --token and --file" in said("trace", out, "--row", 0, "--token", 0, status=2)
    for arguments, message in {
        ("--row", 77): "there is no row 77: .* has 77 rows, from 0",
        ("--token", 0): "trace a row instead",
        ("--row", 0, "--split", "trian"): "did you mean 'train'",
        ("--file", "1.jsonl", "--input", "wbe"): "did you mean 'web'",
        ("--file", "1.json"): "did you mean '1.jsonl'",
    }.items():
        with pytest.raises(sw.RecipeError, match=message):
            said("trace", out, *arguments)
    assert "the file has no such record" in said("trace", out, "--file", "1.jsonl", "--record", 26)


def test_init_turns_origins_on(folder, monkeypatch):
    monkeypatch.chdir(folder)
    said("init", "web", "--recipe", "r.yaml")
    rows = sw.open(quick_build_of("r.yaml"))
    assert rows.origin(30) == [{"input": 0, "input_name": "web", "file": "1.jsonl", "row": 6}]
