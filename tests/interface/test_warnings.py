"""Builds that succeed, but probably not as their users meant."""

import base64
import json
import zipfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pytest

import shardwright as sw
from shardwright.steps.tokenizing.files import TokenizerFiles
from shardwright.steps.tokenizing.tokenizer import Tokenizer
from support.building import TOKENIZER, quick_build, warnings_in, write_jsonl
from support.pictures import encoded

TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ASKING = [*TALK, {"role": "user", "content": "Which glue?"}]


def chat(**options):
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    return [{"chat": {"tokenizer": str(TOKENIZER), "template": template} | options}]


def test_a_format_that_would_lose_a_chats_labels_warns(tmp_path, capsys):
    for name, warns in [("npy", True), ("parquet", False)]:
        built = quick_build(tmp_path, inputs=[{"messages": TALK}], steps=chat(), output={"format": name})
        said = capsys.readouterr().err
        assert ("trained on the prompts too" in said) == warns and said.count("labels") == warns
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


def test_a_loss_mask_that_packing_leaves_out_warns(tmp_path, capsys):
    records = [{"input_ids": [1, 2], "completion_mask": [0, 1]}, {"input_ids": [1, 2]}]
    for count in (1, 2):
        quick_build(tmp_path, inputs=records[:count], pack={"length": 4})
        assert ["completion_mask is not stored" in each for each in warnings_in(capsys)] == [True] * (count - 1)


def test_token_files_that_are_taken_for_sidecars_are_named(tmp_path, recwarn):
    for name in ("c4", "c4_lengths"):
        np.save(tmp_path / f"{name}.npy", np.arange(3, dtype=np.uint16))
    assert (len(sw.open(tmp_path)), len(recwarn)) == (1, 0)
    np.save(tmp_path / "wiki.npy", np.arange(3, dtype=np.uint16))
    with pytest.warns(UserWarning, match=r": wiki\.npy not read"):
        sw.open(tmp_path)


def test_numbered_sidecars_that_are_read_as_tokens_are_named(tmp_path, recwarn):
    for name in ("tokens_0", "wiki_0"):
        np.save(tmp_path / f"{name}.npy", np.arange(3, dtype=np.uint16))
    assert (len(sw.open(tmp_path)), len(recwarn)) == (2, 0)
    np.save(tmp_path / "lengths_0.npy", np.array([1, 2], np.uint16))
    with pytest.warns(UserWarning, match=r": lengths_0\.npy read as tokens too"):
        assert len(sw.open(tmp_path)) == 3


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["train_0", "val_0", "holdout_0"], r"no split is known by the name of holdout_0\.npy"),
        (["train/web_0", "train/dev_docs_0", "val/web_0"], r"dev_docs_0\.npy not in the split 'train'"),
        (["train/a/web_0", "train/b/unit_test_0", "val/a/web_0"], r"b/unit_test_0\.npy not in the split 'train'"),
        (["train/a/web_0", "val/a/web_0", "val/b/wiki_val_0"], r"a/web_0\.npy not in the split 'val'"),
        (["pretrain/web_0", "Val/web_0"], "Val read as one with the other folders"),
        (["training/web_0", "testing/web_0"], "testing read as one with the other folders"),
        (["shard_0", "shard_1", "shard_final"], r"shard_final\.npy not read"),
        (["shard_0", "contact_lens"], r"contact_lens\.npy not read"),
        (["shard_0", "shard_lengths", "shard_0_index", "train_idx"], None),
        (["training_0", "testing_0"], r": testing_0\.npy read as `train`"),
        (["training_0", "web_0", "val_0"], None),
        (["web_0", "web_1", "val_0"], None),
        (["train/web_0", "val/c4-train_0"], None),
    ],
)
def test_token_files_whose_split_is_in_doubt_are_named(tmp_path, recwarn, names, warning):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, np.arange(9, dtype=np.uint16))
    for read in (sw.open, partial(sw.TokenLoader, batch_size=1, seq_len=4)):
        with pytest.warns(UserWarning, match=warning) if warning else nullcontext():
            read(tmp_path)
    assert not recwarn


def test_a_numbered_sidecar_among_token_files_without_a_header_is_named(tmp_path):
    (folder := tmp_path / "raw" / "en").mkdir(parents=True)
    for name in ("tokens_0", "lengths_0"):
        np.arange(300, 309, dtype=np.uint16).tofile(folder / f"{name}.bin")
    with pytest.warns(UserWarning, match=r"raw/en: lengths_0\.bin read as tokens too"):
        quick_build(tmp_path, inputs=[{"path": "raw", "dtype": "uint16"}])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"schema": {"id": "int32"}}, []),
        ({}, [{"cast": {"fields": {"id": "int32"}}}]),
        ({}, [{"drop_nonfinite": {}}]),
        ({}, [{"tokenize": {"tokenizer": str(TOKENIZER)}}, {"rename": {"fields": {"id": "key"}}}]),
    ],
)
def test_a_function_that_gets_a_field_as_its_neighbours_have_changed_it_warns(tmp_path, capsys, options, steps):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"id": 1, "text": "a", "score": 1}, {"id": 2, "text": "b", "score": 0.5}])
    write_jsonl(tmp_path / "raw/b.jsonl", [{"id": 3, "text": "c"}, {"id": 4, "text": "d", "lang": "en"}])

    def warnings_of(condition, **more):
        (tmp_path / "checks.py").write_text(f"def keep(record):\n    return {condition}\n")
        given = {"path": "raw"} | options | more
        built = quick_build(tmp_path, inputs=given, steps=[*steps, {"filter": {"function": "checks:keep"}}])
        assert b"widened" not in base64.b64decode(json.loads(Path(built, "manifest.json").read_text())["arrow_schema"])
        return warnings_in(capsys)

    is_english, is_whole = "record.get('lang', 'en') == 'en'", "isinstance(record.get('score'), int | None)"
    assert ["lack the field 'lang'" in each for each in warnings_of(is_english)] == [True]
    assert ["'score' holds integers and floats" in each for each in warnings_of(is_whole)] == [True]
    assert not warnings_of("True")
    assert not warnings_of(is_english, fields=["id", "text", "lang"])
    assert not warnings_of(is_whole, schema={"score": "float64"})


@pytest.mark.parametrize(
    "step",
    [
        {"select": {"fields": ["id", "lang"]}},
        {"rename": {"fields": {"lang": "language"}}},
        {"cast": {"fields": {"lang": "string"}}},
        {"drop_nonfinite": {"fields": ["lang"]}},
    ],
    ids=min,
)
@pytest.mark.parametrize(
    ("options", "before"), [({"schema": {"id": "int32"}}, []), ({}, [{"drop_nonfinite": {}}])], ids=["schema", "step"]
)
def test_a_step_warns_if_it_keeps_a_record_only_for_its_neighbours_field(tmp_path, capsys, options, before, step):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"id": 1}, {"id": 2, "lang": "en"}])
    given = {"path": "raw"} | options
    quick_build(tmp_path, inputs=given, steps=[*before, step])
    assert ["lack the field 'lang'" in each for each in warnings_in(capsys)] == [True]

    quick_build(tmp_path, inputs=given | {"fields": ["id", "lang"]}, steps=[*before, step])
    quick_build(tmp_path, inputs=given, steps=[*before, {"select": {"fields": ["id"]}}])
    assert not warnings_in(capsys)


@pytest.mark.parametrize(("values", "kind"), [((1, 2.5), "decimal(5,2)"), (([1, 2], [2.5]), "list<float32>")])
def test_steps_that_tell_an_integer_from_a_float_warn_if_a_neighbour_made_it_one(tmp_path, capsys, values, kind):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"id": 1, "score": each} for each in values])
    (tmp_path / "spell.py").write_text("def spelt(batch):\n    return {'text': list(map(str, batch['score']))}\n")
    for step, warns in [
        ({"map": {"function": "spell:spelt", "batch": "dict"}}, True),
        ({"cast": {"fields": {"score": "json"}}}, True),
        ({"cast": {"fields": {"id": "string", "score": kind}}}, False),
    ]:
        quick_build(tmp_path, steps=[{"drop_nonfinite": {}}, step])
        assert ["'score' holds integers and floats" in each for each in warnings_in(capsys)] == [True] * warns
        quick_build(tmp_path, steps=[step])
        assert not warnings_in(capsys)


def test_stop_words_that_no_text_can_have_warn(tmp_path, capsys):
    for words, wanted in [(["は", "です", "of the"], ["です, of the: each must"]), (["は", "über", "don't"], [])]:
        quality = {"rules": "gopher", "gopher": {"stop_words": words}, "mark": "verdict"}
        quick_build(tmp_path, inputs=[{"text": "これはペンです"}], steps=[{"quality": quality}])
        found = warnings_in(capsys)
        assert len(found) == len(wanted) and all(map(str.__contains__, found, wanted))


def test_a_dataset_that_was_saved_inside_another_is_named(tmp_path, recwarn):
    datasets.Dataset.from_list([{"a": 1}]).save_to_disk(tmp_path / "data")
    write_jsonl(tmp_path / "data" / "notes" / "runs.jsonl", [{"loss": 1}])
    recwarn.clear()
    for _ in range(2):  # the second build finds its own output there
        assert quick_build(tmp_path, inputs="data", output={"path": "data/shards"}).rows == 1
    assert not recwarn
    datasets.Dataset.from_list([{"a": 2}]).save_to_disk(tmp_path / "data" / "test")
    with pytest.warns(UserWarning, match="data/test is a dataset of its own, and is not read"):
        assert quick_build(tmp_path, inputs="data", output={"path": "data/shards"}).rows == 1


@pytest.mark.slow
def test_saved_splits_stay_apart_in_any_letter_case(tmp_path):
    for name in ("Train", "TEST"):
        datasets.Dataset.from_list([{"a": name}]).save_to_disk(tmp_path / "data" / name)
    with pytest.raises(sw.RecipeError, match="has the splits test, train"):
        quick_build(tmp_path, inputs="data")
    converted = sw.convert(tmp_path / "data", tmp_path / "copy", format="jsonl", workers=1)
    for place in (tmp_path / "data", converted):
        assert [list(sw.open(place, split=name)) for name in ("train", "test")] == [[{"a": "Train"}], [{"a": "TEST"}]]


@pytest.mark.parametrize("kind", [list, np.array, partial(np.array, dtype=bool), partial(np.array, dtype=float)])
def test_padding_that_would_be_trained_on_warns(tmp_path, capsys, kind):
    def warns(mask, **keys):
        masks = [[1, 1, 1], mask]
        quick_build(tmp_path, inputs=[{"input_ids": [5, 6, 0], "attention_mask": kind(each)} for each in masks], **keys)
        return any("takes such padding for text" in each for each in warnings_in(capsys))

    assert not warns([1, 1, 1], output={"format": "npy"})
    assert not warns([1, 1, 0], output={"format": "parquet"})
    assert warns([1, 1, 0], output={"format": "npy"})
    assert warns([1, 1, 0], pack={"length": 3})
    assert not warns([1, 1, 1, 0], output={"format": "npy"})  # the mask of some earlier ids


def test_a_mask_that_is_added_to_the_scores_is_not_taken_for_padding(tmp_path, capsys):
    quick_build(tmp_path, inputs=[{"input_ids": [5, 6], "attention_mask": [0.0, 0.0]}], pack={"length": 2})
    assert not warnings_in(capsys)


def test_dedup_says_when_it_compares_the_names_of_images_too(tmp_path, capsys):
    twins = {"image": [{"bytes": encoded(1), "path": f"{number}.png"} for number in range(2)]}
    data = datasets.Dataset.from_dict(twins).cast_column("image", datasets.Image())
    assert quick_build(tmp_path, inputs=data, dedup={"field": "image"}).rows == 2
    assert ["give the input `schema: {image: image}`" in each for each in warnings_in(capsys)] == [True]
    typed = quick_build(tmp_path, inputs={"path": data, "schema": {"image": "image"}}, dedup={"field": "image"})
    assert (typed.rows, warnings_in(capsys)) == (1, [])


@pytest.mark.parametrize(("label", "rows"), [("labels/1.txt", 2), ("images/1.txt", 1)])
def test_an_archive_whose_labels_lie_apart_from_its_images_warns(tmp_path, capsys, label, rows):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("images/1.png", encoded(1))
        archive.writestr(label, "0 0.5 0.5 1 1")
    assert quick_build(tmp_path, inputs="a.zip").rows == rows
    assert ["are in different folders" in each for each in warnings_in(capsys)] == [True] * (rows - 1)


@pytest.mark.parametrize(("mode", "format", "warns"), [("P", "litdata", 1), ("RGB", "litdata", 0), ("P", "parquet", 0)])
def test_a_palette_that_becomes_colours_warns(tmp_path, capsys, mode, format, warns):
    steps = [{"map": {"function": lambda _: {"mask": PIL.Image.new(mode, (2, 2))}}}]
    quick_build(tmp_path, inputs=[{"n": 1}], steps=steps, output={"format": format})
    assert ["an image has a palette" in each for each in warnings_in(capsys)] == [True] * warns


def test_fields_that_leave_out_an_attachment_warn(tmp_path, capsys):
    write_jsonl(tmp_path / "a.jsonl", [{"id": 1}])
    (tmp_path / "1.png").write_bytes(encoded(1))
    for fields, warns in (["id"], 1), (["id", "png"], 0):
        quick_build(tmp_path, inputs={"path": "a.jsonl", "attach": {"png": "{id}.png"}, "fields": fields})
        assert ["`attach` reads png" in each for each in warnings_in(capsys)] == [True] * warns


@pytest.mark.parametrize(("function", "warns"), [(lambda each, index=2: each, 1), (lambda each, index=None: each, 0)])
def test_a_default_that_is_overridden_warns(tmp_path, capsys, function, warns):
    quick_build(tmp_path, inputs=[{"n": 1}], steps=[{"map": {"function": function}}])
    assert ["never its default" in each for each in warnings_in(capsys)] == [True] * warns


@pytest.mark.parametrize(("second", "warns"), [("why", 1), ("why_else", 0)])
def test_a_mark_that_overwrites_another_warns(tmp_path, capsys, second, warns):
    steps = [{"quality": {"rules": rule, "mark": mark}} for rule, mark in (("gopher", "why"), ("c4", second))]
    quick_build(tmp_path, inputs=[{"text": "Short."}], steps=steps)
    assert ["`mark` overwrites the field 'why'" in each for each in warnings_in(capsys)] == [True] * warns


def test_evaluation_items_without_the_named_fields_warn(tmp_path, capsys):
    write_jsonl(tmp_path / "eval.jsonl", [{"id": 1, "q": "Which glue holds oak best?"}, {"id": 2, "problem": "Why?"}])
    steps = [{"decontaminate": {"against": "eval.jsonl", "fields": "q"}}]
    quick_build(tmp_path, inputs=[{"text": "Fine."}], steps=steps)
    assert ["1 item without text in 'q'" in each for each in warnings_in(capsys)] == [True]


@pytest.mark.parametrize("question", ["中国最长的河流是哪一条河流呢？", "If x + 3 = 7 and y - 2 = 5 , what is x * y ?"])
def test_a_turn_of_a_chat_is_found_however_its_words_are_spaced(tmp_path, question):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "It comes to twenty eight"}]
    write_jsonl(tmp_path / "eval.jsonl", [{"messages": turns}])
    records = [{"text": f"Quiz time. {question} Post below."}, {"text": "Clean."}]
    built = quick_build(tmp_path, inputs=records, steps=[{"decontaminate": {"against": "eval.jsonl"}}])
    assert list(sw.open(built)) == records[1:]


@pytest.mark.parametrize(
    ("earlier", "names", "warns"), [(["O", "PER", "LOC"], ["O", "LOC", "PER"], 1), (["1", "2", "3"], [1, 2, 3, 4], 0)]
)
def test_cast_keeps_the_numbers_of_nested_classes_and_says_if_they_name_others(tmp_path, capsys, earlier, names, warns):
    features = datasets.Features({"tags": datasets.List(datasets.ClassLabel(names=earlier))})
    data = datasets.Dataset.from_dict({"tags": [[0, 1, 2]]}, features)
    built = quick_build(tmp_path, inputs=data, steps=[{"cast": {"fields": {"tags": [{"class_label": names}]}}}])
    assert list(sw.open(built)) == [{"tags": [0, 1, 2]}]
    assert ["they now name other classes" in each for each in warnings_in(capsys)] == [True] * warns
