"""A newcomer's slips in a recipe: each gets an error or a warning that names its cause."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from support.building import TOKENIZER, manifest_of, quick_build, write_jsonl, write_recipe

RECORDS = [{"text": f"page {n}", "url": f"u{n}", "turns": [{"id": n}]} for n in range(6)]
TOKENIZE = {"tokenize": {"tokenizer": str(TOKENIZER)}}


@pytest.fixture
def folder(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", RECORDS)
    return tmp_path


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"inputs": {"path": "raw", "schema": {"txet": "string"}}}, "the `schema` of inputs[0] names 'txet'"),
        ({"inputs": {"path": "raw", "schema": {"trns[].id": "string"}}}, "names 'trns[].id'"),
        ({"inputs": {"path": "raw", "fields": ["text", "URL"]}}, "no record has a value for URL"),
        ({"chunk": {"bytes": 8}}, "every row is larger than `chunk.bytes`, which is 8 bytes"),
        ({"chunk": {"rows": "64MB"}}, "`chunk.rows` is a number, not a size: for chunks of 64MB, write `bytes: 64MB`"),
        ({"splits": {"val": {"chunks": 1}, "train": "rest"}}, "train is empty: val may have taken all the rows"),
        ({"run": {"memory": 8}}, "`run.memory` is 8 bytes"),
        ({"steps": [TOKENIZE], "pack": {"length": 8, "pad_id": 60_000}}, "pack: `pad_id` is 60000, but the ids of"),
    ],
)
def test_a_slip_that_still_builds_gets_a_warning(folder, capsys, keys, warning):
    quick_build(folder, **keys)
    said = capsys.readouterr().err
    assert warning in said and said.count("warning") == 1


def test_a_few_shot_step_doubts_a_foreign_pad_id_too(tmp_path, capsys):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"context": "a", "continuation": "b"}])
    padding = {"collator": "llm-foundry", "max_length": 8, "pad_id": 60_000}
    quick_build(tmp_path, steps=[{"few_shot": TOKENIZE["tokenize"] | padding | {"task": "language_modeling"}}])
    assert "step few_shot: `pad_id` is 60000" in capsys.readouterr().err


@pytest.mark.parametrize("keys", [{"dedup": {"field": "of.id"}}, {"splits": {"a": {"fraction": 1, "by": "of.id"}}}])
@pytest.mark.parametrize(
    ("files", "places"),
    [
        ({"a": [1, 2.5], "b": ["1"]}, "a number or a date in a.jsonl, row 1 but text in b.jsonl, row 1"),
        ({"a": ["1", "2", 1]}, "a number or a date in a.jsonl, row 3 but text in a.jsonl, row 1"),
    ],
)
def test_a_key_of_two_types_is_named_though_the_output_does_not_store_it(tmp_path, capsys, keys, files, places):
    for name, ids in files.items():
        write_jsonl(tmp_path / "raw" / f"{name}.jsonl", [{"of": {"id": each}, "input_ids": [1]} for each in ids])
    quick_build(tmp_path, output={"format": "megatron"}, **keys)
    assert f"field 'of.id' is {places}." in capsys.readouterr().err

    typed = {"path": "raw", "schema": {"of.id": "string"}}
    afresh = {"path": "typed", "format": "megatron"}  # in the first output, the new type would move records
    assert quick_build(tmp_path, inputs=typed, output=afresh, **keys).rows == 3 - ("dedup" in keys)
    assert "warning" not in capsys.readouterr().err


def test_appending_to_what_mode_replace_has_deduplicated_is_refused_with_the_reason(folder):
    quick_build(folder, dedup={"field": "url"}, output={"mode": "replace"})
    with pytest.raises(sw.RecipeError, match="mode `replace`, which keeps no hashes for `dedup`"):
        quick_build(folder, dedup={"field": "url"}, output={"mode": "append"})


@pytest.mark.parametrize(
    ("top", "is_doubted"), [("Exported by,Ann,", True), ("Exported,,by Ann", True), (",Ask,Tell", False)]
)
def test_a_title_that_leaves_one_column_unnamed_is_doubted_unless_that_is_an_index(tmp_path, capsys, top, is_doubted):
    (tmp_path / "a.csv").write_text(f"{top}\nquestion,answer,topic\nWhy?,Because.,logic\nHow?,So.,craft\n")
    quick_build(tmp_path, inputs="a.csv")
    assert ("if it is a title, set `header: 2`" in capsys.readouterr().err) == is_doubted
    assert quick_build(tmp_path, inputs={"path": "a.csv", "header": 2}).rows == 2
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "options", "record"),
    [
        ("chat", {"template": False, "variables": {"eos_token": "."}}, {"instruction": "a", "output": "b"}),
        ("few_shot", {"task": "generation_task_with_answers"}, {"context": "a", "answer": "b"}),
    ],
)
def test_a_steps_optional_field_that_no_record_has_is_named(tmp_path, capsys, kind, options, record):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [record])
    write_jsonl(tmp_path / "raw" / "b.jsonl", [record | {"source": "c"}])
    for name, is_doubted in [("sorce", True), ("source", False)]:
        fields = {"input" if kind == "chat" else "chain_of_thought": name}
        quick_build(tmp_path, steps=[{kind: TOKENIZE["tokenize"] | options | {"fields": fields}}])
        assert (f"step {kind} names the field {name!r}" in capsys.readouterr().err) == is_doubted


def test_a_category_that_the_pool_lacks_is_named(tmp_path, capsys):
    write_jsonl(tmp_path / "pool.jsonl", [{"context": "a", "continuation": "b", "level": 1}])
    for name, level in {"a": 1, "b": "1"}.items():
        write_jsonl(tmp_path / "raw" / f"{name}.jsonl", [{"context": "c", "continuation": "d", "level": level}])
    step = {"task": "language_modeling", "shots": 1, "pool": "pool.jsonl", "category": "level"}
    quick_build(tmp_path, steps=[{"few_shot": step}, {"select": {"fields": ["prompt"]}}])
    assert "1 record (the first is b.jsonl, row 1): the pool has no shot with this 'level'" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["versions", "append"])
def test_tokens_beside_text_for_another_tokenizer_are_doubted_and_both_are_listed(folder, capsys, mode):
    (folder / "other.json").write_text(TOKENIZER.read_text() + "\n")
    quick_build(folder, steps=[TOKENIZE], output={"path": "tokens"})
    for name, count in [(str(TOKENIZER), 1), ("other.json", 2)]:
        inputs = ["tokens", {"path": "raw", "steps": [{"tokenize": {"tokenizer": name}}]}]
        for more in "bc":
            write_jsonl(folder / "raw" / f"{more}{count}.jsonl", RECORDS)
            built = quick_build(folder, inputs=inputs, output={"path": f"out{count}", "mode": mode})
            assert len(manifest_of(built.path)["tokenizers"]) == count
            assert ("tokenized with different files" in capsys.readouterr().err) == (count == 2)


@pytest.mark.parametrize(("names", "is_doubted"), [(["u1", "u0"], True), (["u0", "u1", "new"], False)])
def test_a_cast_that_makes_numbers_name_other_classes_gets_a_warning(folder, capsys, names, is_doubted):
    inputs = {"path": "raw", "limit": 2, "schema": {"url": {"class_label": ["u0", "u1"]}}}
    cast = {"cast": {"fields": {"url": {"class_label": names}}}}
    assert [row["url"] for row in sw.open(quick_build(folder, inputs=inputs, steps=[cast]))] == [0, 1]
    assert ("now name other classes" in capsys.readouterr().err) == is_doubted


def test_packing_packed_rows_gets_a_warning(folder, capsys):
    quick_build(folder, steps=[TOKENIZE], pack={"length": 8}, output={"path": "packed"})
    assert "warning" not in capsys.readouterr().err
    quick_build(folder, inputs="packed", pack={"length": 16})
    assert "each row now counts as one document" in capsys.readouterr().err


def test_every_misspelled_field_of_a_wide_schema_is_named(folder, capsys):
    quick_build(folder, inputs={"path": "raw", "schema": {f"column{n}": "string" for n in range(30)}})
    assert capsys.readouterr().err.count("which none of the records read has") == 30


def test_a_declared_field_that_one_record_has_gets_no_warning(folder, capsys):
    pq.write_table(pa.table({"text": ["a", "b"], "note": [None, "rare"]}), folder / "raw" / "b.parquet")
    assert quick_build(folder, inputs={"path": "raw", "schema": {"note": "string", "turns[].id": "string"}}).rows == 8
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"inputs": "raw\\web"}, "write / between folders"),
        ({"inputs": "sheets"}, "save it as CSV"),
        ({"inputs": "sheets/Book.XLSX"}, "save it as CSV"),
        ({"output": {"format": "numpy"}}, "^output.format: unknown format 'numpy': did you mean 'npy'"),
        ({"steps": [{"quality": {"min_words": 9}}]}, "unknown key 'min_words': it goes under `gopher`$"),
        ({"dedup": {"field": "URL"}}, "did you mean 'url'"),
        (
            {"steps": [TOKENIZE], "dedup": {"field": "txt"}},
            "'txt', which is missing: .* has 'url', .* Check the spelling",
        ),
        ({"exclude": {"field": "url", "values": ["u1"]}}, "^exclude.values: .* put the values in a text file"),
        ({"steps": [{"quality": {"gopher": {}}}]}, r"came through `quality`. Reasons for dropping: gopher.* \(6\)"),
        (
            {"steps": [{"map": {"function": lambda record: record["image"]}}], "on_bad_record": "skip"},
            "none of 6 records came through .* The first is a.jsonl, row 1: .*KeyError",
        ),
    ],
)
def test_a_slip_that_stops_the_build_is_named(folder, keys, error):
    (folder / "sheets").mkdir()
    (folder / "sheets" / "Book.XLSX").write_bytes(b"PK")
    with pytest.raises(sw.ShardwrightError, match=error):
        quick_build(folder, **keys)


@pytest.mark.parametrize("line", ["chunk: {rows: 10,000}", "splits: {val: {fraction: 0,05}, train: rest}"])
def test_a_comma_in_a_number_is_named(folder, line):
    recipe = write_recipe(folder)
    recipe.write_text(recipe.read_text() + line)
    with pytest.raises(sw.RecipeError, match="a comma cannot be part of a number"):
        sw.Recipe.from_file(recipe)


def test_an_override_of_the_wrong_step_says_which_step_that_is(folder):
    recipe = write_recipe(folder, steps=[{"quality": {"gopher": {}}}, TOKENIZE])
    with pytest.raises(sw.RecipeError, match=r"cannot set steps\.1\.quality\.gopher\.min_words: step 1 is tokenize"):
        sw.Recipe.from_file(recipe, {"steps.1.quality.gopher.min_words": 60})
    assert sw.Recipe.from_file(recipe, {"steps.1.tokenize.keep": True}).steps[1].keep


def test_chat_layouts_belong_together_but_a_stray_record_among_them_is_doubted(tmp_path, capsys):
    chat = {"chat": TOKENIZE["tokenize"] | {"template": False, "variables": {"eos_token": "."}}}
    layouts = [{"instruction": "a", "output": "b"}, {"prompt": "c", "completion": "d"}]
    for records, steps, is_doubted in [
        (layouts, [chat], False),
        (layouts, [], True),
        ([*layouts, {"n": 2}], [chat], True),
    ]:
        write_jsonl(tmp_path / "raw" / "a.jsonl", records)
        assert quick_build(tmp_path, steps=steps, on_bad_record="skip").rows == 2
        assert ("no field in common" in capsys.readouterr().err) == is_doubted


def test_a_plan_names_an_option_that_was_not_set_however_deep_it_lies(folder):
    plain, lenient = (
        [{"quality": {"rules": ["gopher_repetition"]} | more}]
        for more in ({}, {"gopher_repetition": {"max_repeated_lines": 0.9}})
    )
    option = "quality.gopher_repetition.max_repeated_lines"
    for built, planned, change in [(plain, lenient, "not set -> 0.9"), (lenient, plain, "0.9 -> not set")]:
        sw.build(write_recipe(folder, steps=built), workers=1)
        assert sw.plan(write_recipe(folder, steps=planned)).reasons[0] == f"recipe.steps[0].{option}: {change}"
