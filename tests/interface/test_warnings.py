"""Builds that succeed, but probably not as their users meant."""

import pytest

import shardwright as sw
from shardwright.steps.tokenizing.files import TokenizerFiles
from shardwright.steps.tokenizing.tokenizer import Tokenizer
from support.building import TOKENIZER, quick_build, warnings_in, write_jsonl

TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ASKING = [*TALK, {"role": "user", "content": "Which glue?"}]


def chat(**options):
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    return [{"chat": {"tokenizer": str(TOKENIZER), "template": template} | options}]


def test_a_format_that_would_lose_a_chats_labels_warns(tmp_path, capsys):
    for name, warns in [("npy", True), ("parquet", False)]:
        built = quick_build(tmp_path, inputs=[{"messages": TALK}], steps=chat(), output={"format": name})
        assert ("trained on the prompts too" in capsys.readouterr().err) == warns
    quick_build(tmp_path, inputs=built.path, output={"path": "converted", "format": "npy"})
    assert "trained on any tokens that they mask too" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pack", "warning"),
    [
        ({"length": 64}, "conversations are cut wherever a row ends"),
        ({"length": 64, "strategy": "concat"}, None),
        ({"length": 2, "strategy": "best_fit", "overlong": "truncate"}, "cut the end off 1 record with `labels`"),
        ({"length": 64, "strategy": "best_fit", "overlong": "truncate"}, None),
    ],
)
def test_packing_that_cuts_conversations_warns(tmp_path, capsys, pack, warning):
    quick_build(tmp_path, inputs=[{"messages": TALK}], steps=chat(), pack=pack)
    assert [warning in each for each in warnings_in(capsys)] == [True] * bool(warning)


def test_packing_records_with_and_without_labels_names_the_latter(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"input_ids": [1, 2], "labels": [1, 2]}])
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"input_ids": [1, 2]}])
    with pytest.raises(sw.DataError, match=r"those of .*b\.jsonl have none"):
        quick_build(tmp_path, pack={"length": 4})


@pytest.mark.parametrize(
    ("record", "fields", "trained"),
    [
        ({"messages": ASKING, "completion": "Hide"}, {"prompt": "messages", "completion": "completion"}, "Hide"),
        ({"messages": ASKING, "output": "Hide"}, {"prompt": "messages", "completion": "output"}, "Hide"),
        ({"messages": TALK, "system_prompt": "Be brief"}, {"system": "system_prompt"}, "Be brief"),
    ],
)
def test_a_field_that_a_chat_leaves_out_gets_a_warning_whose_advice_works(tmp_path, capsys, record, fields, trained):
    quick_build(tmp_path, inputs=[record], steps=chat())
    assert [f"field {list(record)[1]!r} is not in the tokens" in each for each in warnings_in(capsys)] == [True]
    (row,) = sw.open(quick_build(tmp_path, inputs=[record], steps=chat(fields=fields)))
    text = Tokenizer.load(TokenizerFiles(str(TOKENIZER), None, "."), spells_controls=True).decode(row["input_ids"])
    assert (warnings_in(capsys), trained in text) == ([], True)


@pytest.mark.parametrize(("format", "warns"), [("npy", True), ("megatron", False)])
def test_shuffling_whole_shards_of_tokens_warns(tmp_path, capsys, format, warns):
    tokens = quick_build(tmp_path, inputs=[{"input_ids": [1, 2]}] * 3, output={"path": "tokens", "format": format})
    quick_build(tmp_path, inputs=tokens.path, shuffle=True)
    assert ["only puts whole shards in another order" in each for each in warnings_in(capsys)] == [True] * warns


@pytest.mark.parametrize("dedup", [None, {"field": "text"}])
def test_appending_a_copy_of_a_file_warns(tmp_path, capsys, dedup):
    for name in "ab":
        write_jsonl(tmp_path / "raw" / f"{name}.jsonl", [{"text": "the same"}])
        quick_build(tmp_path, dedup=dedup, output={"mode": "append"})
    assert ["(b.jsonl of a.jsonl)" in each for each in warnings_in(capsys)] == [True] * (not dedup)


@pytest.mark.parametrize(("row", "warns"), [("text,label", True), ("text,neg", False)])
def test_a_header_in_the_middle_of_a_csv_file_warns(tmp_path, capsys, row, warns):
    (tmp_path / "a.csv").write_text(f"text,label\ngood film,pos\n{row}\nbad film,neg\n")
    assert quick_build(tmp_path, inputs="a.csv").rows == 3
    assert any("a.csv: row 2 repeats the header" in each for each in warnings_in(capsys)) == warns
    assert (quick_build(tmp_path, inputs={"path": "a.csv", "header": 1}).rows, warnings_in(capsys)) == (3, [])


def test_a_splits_folder_is_not_blamed_on_the_whole_dataset(tmp_path):
    built = quick_build(tmp_path, inputs=[{"n": 1}, {"n": 2}], splits={"val": {"rows": 1}, "train": "rest"})
    with pytest.raises(sw.RecipeError, match=r"this sub-folder of .* has no split 'train'"):
        sw.open(f"{built.path}/val")
