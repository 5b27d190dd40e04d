import json
import pickle
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest

from shardwright.core.errors import DataError, RecipeError
from support.steps import make_step, prepare, run_step
from support.tokenizing import (
    BERT,
    GPT2,
    ROOT,
    SMALL,
    SMOL,
    T5,
    added_token,
    hub_file,
    library_encoder,
    old_line_environment,
    saved,
    small_file,
    step_ids,
)

encode = library_encoder(SMALL)


def tokenize(tokenizer=SMALL, **options):
    return {"tokenize": {"tokenizer": tokenizer, **options}}


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_ids_replace_the_text_and_other_fields_stay(form):
    outcome = run_step(tokenize(field="body"), form([{"body": "Mend it", "n": 1}, {"body": "", "n": 2}]))
    assert outcome.records == [{"n": 1, "input_ids": encode("Mend it")}, {"n": 2, "input_ids": []}]
    assert outcome.table["input_ids"].type == pa.list_(pa.uint16())


def test_keep_keeps_the_text():
    assert run_step(tokenize(keep=True), [{"text": "Tea"}]).records == [{"text": "Tea", "input_ids": encode("Tea")}]
    assert (prepare(tokenize(keep=True)).replaces, prepare(tokenize()).replaces) == (None, "text")


def test_only_the_marks_given_are_added():
    outcome = run_step(tokenize(bos="<|im_start|>", eos="<|im_end|>"), [{"text": "Tea"}, {"text": ""}])
    assert outcome.table["input_ids"].to_pylist() == [[1, *encode("Tea"), 2], [1, 2]]
    assert step_ids(hub_file(BERT), ["tea"]) == [[5572]]


@pytest.mark.parametrize(
    ("model", "control", "number"),
    [(GPT2, "<|endoftext|>", 50256), (SMOL, "<|im_end|>", 2), (BERT, "[SEP]", 102), (T5, "</s>", 1)],
)
def test_a_spelled_control_token_stays_text(model, control, number):
    operation = prepare(tokenize(hub_file(model), eos=control))
    (record,) = run_step(operation, [{"text": f"a {control} b{control}"}]).records
    assert number not in record["input_ids"][:-1]
    assert record["input_ids"][-1] == number
    assert operation.decode([number]) == control


def test_a_control_token_that_merges_could_make_stays_text(tmp_path):
    file = small_file()
    file["added_tokens"].append(added_token("ing", special=True))
    operation = prepare(tokenize(saved(file, tmp_path)))
    (record,) = run_step(operation, [{"text": "ing things"}]).records
    assert file["model"]["vocab"]["ing"] not in record["input_ids"]
    assert operation.decode(record["input_ids"]) == "ing things"


@pytest.mark.slow
@pytest.mark.parametrize(("largest", "width"), [(65535, pa.uint16()), (65536, pa.uint32())])
def test_the_width_follows_the_largest_id_with_added_tokens(largest, width, tmp_path):
    file = small_file()
    file["model"]["vocab"] |= {f"<unused{n}>": n for n in range(1024, largest - 1)}
    file["added_tokens"] += [added_token("<pad>", special=True), added_token("<last>")]
    operation = prepare(tokenize(saved(file, tmp_path)))
    column = run_step(operation, [{"text": "<last>"}]).table["input_ids"]
    assert (operation.largest_token, column.type, column.to_pylist()) == (largest, pa.list_(width), [[largest]])


def test_the_files_padding_truncation_and_dropout_are_ignored(tmp_path):
    file, text = small_file(), "Begin with the back and keep it flat"
    file["truncation"] = {"max_length": 3, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    file["padding"] = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    file["model"]["dropout"] = 0.9
    assert step_ids(saved(file, tmp_path), [text]) == [encode(text)]
    file["normalizer"] = {"type": "NFKC"}  # which only the reference runs
    assert step_ids(saved(file, tmp_path), [text]) == [encode(text)]


@pytest.mark.slow
def test_a_file_saved_by_tokenizers_1_works_there_and_is_refused_by_the_old_line(tmp_path):
    from tokenizers import Tokenizer

    Tokenizer.from_file(SMALL).save(tmp_path / "new.json")
    assert step_ids(tmp_path / "new.json", ["a <|im_end|>"]) == [encode("a <|im_end|>")]
    program = "from support.steps import prepare; prepare({'tokenize': {'tokenizer': 'new.json'}})"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=old_line_environment(), capture_output=True, text=True
    )
    assert "RecipeError: tokenizer 'new.json' was saved by tokenizers 1" in done.stderr


def test_bad_records_are_rejected_by_row():
    records = [{"text": "a"}, {"body": "b", "id": 1}, {"text": None}, {"text": 7}, {"text": "\ud800"}, 5, {"text": "c"}]
    outcome = run_step(tokenize(), records, skip=True)
    assert (outcome.rows, outcome.records) == ([0, 6], [{"input_ids": encode("a")}, {"input_ids": encode("c")}])
    assert outcome.rejected == [
        (1, "field 'text' is missing; the record has 'body', 'id'"),
        (2, "field 'text' is null; the record has 'text'"),
        (3, "field 'text' must be text, not int"),
        (4, "the text holds a lone surrogate"),
        (5, "field 'text' is missing; the record has no fields"),
    ]
    with pytest.raises(DataError, match="row 1: field 'text' is missing"):
        run_step(tokenize(), records)


def test_text_that_the_model_cannot_encode_is_a_bad_record(tmp_path):
    model = {"type": "WordLevel", "vocab": {"tea": 0}, "unk_token": "absent"}
    file = small_file() | {"model": model, "pre_tokenizer": {"type": "Whitespace"}, "added_tokens": []}
    outcome = run_step(tokenize(saved(file, tmp_path)), [{"text": "tea"}, {"text": "coffee"}], skip=True)
    assert outcome.records == [{"input_ids": [0]}]
    assert [(row, reason.split(":")[0]) for row, reason in outcome.rejected] == [(1, "the tokenizer cannot encode it")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "there is no file"),
        ("{", {}, "is not valid JSON"),
        ("[]", {}, "is not a JSON object"),
        ('{"model": {}}', {}, "is not in the format of a tokenizer.json"),
        (SMALL.read_text(), {"eos": "<|endoftxt|>"}, r"has no token '<\|endoftxt\|>': did you mean '<\|endoftext\|>'"),
        (SMALL.read_text(), {"revision": "main"}, "is not on the Hub"),
    ],
    ids=range(6),
)
def test_a_wrong_tokenizer_fails_before_work_starts(content, options, message, tmp_path):
    if content is not None:
        (tmp_path / "mine.json").write_text(content)
    with pytest.raises(RecipeError, match=message):
        prepare(tokenize("mine.json", **options), tmp_path)


def test_a_tokenizer_that_the_library_refuses_is_no_bad_record(tmp_path):
    path = saved(small_file() | {"normalizer": {"type": "Unheard"}}, tmp_path)
    with pytest.raises(RecipeError, match="cannot load"):
        run_step(tokenize(path), [{"text": "a"}], skip=True)


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    shutil.copy(SMALL, tmp_path)
    assert prepare(tokenize(tmp_path)).fingerprint == prepare(tokenize()).fingerprint
    assert make_step(tokenize(tmp_path / "tokenizer.json")).describe() == {"tokenizer": "tokenizer.json"}
    file = small_file()
    file["model"]["merges"].pop()
    assert prepare(tokenize(saved(file, tmp_path))).fingerprint != prepare(tokenize()).fingerprint


@pytest.mark.slow
def test_a_worker_needs_no_file_and_imports_no_pandas(tmp_path):
    operation = pickle.dumps(prepare(tokenize(shutil.copy(SMALL, tmp_path))))
    (tmp_path / "tokenizer.json").unlink()
    program = (
        "import pickle, sys; from support.steps import run_step;"
        "print(run_step(pickle.load(sys.stdin.buffer), [{'text': 'Tea'}]).records[0]['input_ids']);"
        "assert 'gigatoken' in sys.modules and not {'pandas', 'awkward'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input=operation, cwd=ROOT / "tests")
    assert json.loads(printed) == encode("Tea")
