import re

import pytest

import shardwright as sw
from support.building import quick_build, write_jsonl

MINIMAL = "inputs: raw\noutput: {path: out}\n"


def load(tmp_path, text, encoding="utf-8", **overrides):
    path = tmp_path / "docs.yaml"
    path.write_bytes(text.encode(encoding))
    return sw.Recipe.from_file(path, overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_loads(tmp_path, encoding):
    recipe = load(tmp_path, "inputs: données\r\noutput: {path: out}\r\n", encoding)
    assert (recipe.name, recipe.inputs[0].path, recipe.folder) == ("docs", "données", str(tmp_path))


@pytest.mark.parametrize(
    ("text", "number"),
    [("100M", 10**8), ("64MB", 64 * 10**6), ("1.5k", 1500), ("2 GiB", 2**31), ("1e6", 10**6), ("1_000", 1000)],
)
def test_quantities_are_decimal(tmp_path, text, number):
    assert load(tmp_path, MINIMAL + f"chunk: {{bytes: {text}}}").chunk.bytes == number


def test_variables_are_read_from_the_environment_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "a: {b} #c")
    monkeypatch.delenv("ROWS", raising=False)
    recipe = load(tmp_path, "inputs: ${DATA}/$${DATA}\nchunk:\n  rows: ${ROWS:-64}\noutput: {path: out}")
    assert (recipe.inputs[0].path, recipe.chunk.rows) == ("a: {b} #c/${DATA}", 64)


def test_overrides_reach_into_sections_and_lists(tmp_path):
    text = MINIMAL + "chunk: {tokens: 5}\nsteps: [{select: {fields: [a]}}]"
    recipe = load(
        tmp_path, text, **{"chunk.rows": 3, "steps.0.select.fields": "b", "inputs.limit": 9, "run.workers": 2}
    )
    assert (recipe.chunk.rows, recipe.steps[0].fields, recipe.inputs[0].limit, recipe.run.workers) == (3, ("b",), 9, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a recipe is a mapping"),
        ("inputs: raw", "output: this key is required"),
        ("inputs: []\noutput: {path: o}", "nothing to read"),
        ("inputs: {paht: raw}\noutput: {path: o}", "an input needs a `path`, and this has only 'paht'"),
        ("inputs: [a, {paht: raw}]\noutput: {path: o}", "inputs[1]: an input needs a `path`"),
        ("inputs: ${NOT_SET_ANYWHERE}\noutput: {path: o}", "NOT_SET_ANYWHERE is not set"),
        ("inputs: raw\noutput: {path: ${HOME}}", "put quotes around"),
        ("inputs: raw\noutput: {path: o, fromat: npy}", "output: unknown key 'fromat': did you mean 'format'?"),
        (MINIMAL + "seed: 1\nseed: 2", "line 4: the key 'seed' is given twice"),
        (MINIMAL + "steps: [{tokenise: {}}]", "steps[0]: unknown step 'tokenise': did you mean 'tokenize'?"),
        (MINIMAL + "steps: [{select: {feilds: a}}]", "did you mean 'fields'?"),
        (MINIMAL + "steps: {select: {fields: a}}", "steps: expected a list"),
        (MINIMAL + "chunk: 64", "chunk: expected a mapping, such as {rows: ...}; its keys are rows, tokens, bytes"),
        ("inputs: raw\noutput: out", "output: expected a mapping, such as {path: ...}"),
        (MINIMAL + "splits: {val: 0.1, train: rest}", "splits.val: expected a mapping, such as {fraction: ...}"),
        (MINIMAL + "steps: [{tokenize: gpt2}]", "tokenize: expected a mapping, such as {tokenizer: ...}"),
        (MINIMAL + "steps: [{pack: {length: 8}}]", "it is a top-level key"),
        (MINIMAL + "workers: 2", "unknown key 'workers': it goes under `run`"),
        (MINIMAL + "format: npy", "it goes under `output`"),
        (MINIMAL + "tokenize: {}", "it goes under `steps`"),
        (MINIMAL + "shufle: true", "did you mean 'shuffle'?"),
        (MINIMAL + "chunk: {rows: 0}", "chunk.rows: it should be greater than 0"),
        (MINIMAL + "chunk: {tokens: 1B}", "not a quantity"),
        (MINIMAL + "chunk: {rows: 1, bytes: 2}", "exactly one of"),
        (MINIMAL + "splits: {val: {fraction: 0.1}}", "would belong to none"),
        (MINIMAL + "splits: {a: {fraction: 0.6}, b: {fraction: 0.6}}", "more than 1"),
        (MINIMAL + "splits: {../a: rest}", "folder name"),
        (MINIMAL + "splits: {a: {chunks: 1}, b: rest}\nchunk: {count: 2}", "cannot go with"),
        (MINIMAL + "mix: {}", "needs a `weight`"),
        (MINIMAL + "run: {executor: spark}", "local, dask, ray"),
    ],
)
def test_a_wrong_recipe_is_explained(tmp_path, text, message):
    with pytest.raises(sw.RecipeError, match=r"docs\.yaml: .*" + re.escape(message)):
        load(tmp_path, text)


@pytest.mark.parametrize("filename", ["a.parquet", "../{index}", "{number}", "{index", ".{index}", "{index.real}"])
def test_a_wrong_filename_fails_before_anything_is_written(tmp_path, filename):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    with pytest.raises(sw.RecipeError, match=r"output\.filename"):
        quick_build(tmp_path, output={"filename": filename})
    assert not (tmp_path / "out").exists()


def test_an_override_into_a_list_asks_for_a_number(tmp_path):
    with pytest.raises(sw.RecipeError, match=r"by a number below 1, as in steps\.0"):
        load(tmp_path, MINIMAL + "steps: [{select: {fields: a}}]", **{"steps.select.fields": "b"})


def test_a_bare_function_is_asked_what_it_is_for():
    with pytest.raises(sw.RecipeError, match=r'steps\[0\]: .*\{"map": \{"function": f\}\}'):
        sw.Recipe(inputs="raw", steps=[lambda record: record], output={"path": "out"})


def test_building_a_dict_points_to_recipe():
    with pytest.raises(sw.RecipeError, match=r"Recipe\(\*\*keys\)"):
        sw.build({"inputs": "raw", "output": {"path": "out"}})


def test_a_recipe_is_frozen():
    recipe = sw.Recipe(inputs="raw", output={"path": "out"})
    with pytest.raises(ValueError, match="frozen"):
        recipe.seed = 1


@pytest.mark.parametrize(
    ("typed", "seed", "is_doubted"),
    [("010", 8, True), ("1:30", 90, True), ("007", 7, False), ("'010'", 10, False), ("0x10", 16, False)],
)
def test_a_number_that_yaml_does_not_read_as_decimal_gets_a_warning(tmp_path, caplog, typed, seed, is_doubted):
    (tmp_path / "a.yaml").write_text(f"{MINIMAL}seed: {typed}")
    assert sw.Recipe.from_file(tmp_path / "a.yaml").seed == seed
    warning = f"The recipe has {typed}, which YAML reads as the number {seed}."
    assert [message.startswith(warning) for message in caplog.messages] == [True] * is_doubted


@pytest.mark.parametrize(
    ("typed", "warning"),
    [
        ("splits: {val: {fraction: yes}, train: rest}", "`fraction` takes a number, so true, yes or on is read as 1"),
        ("pack: {length: 8, pad_id: off}", "`pad_id` takes a number, so false, no or off is read as 0"),
        ("seed: no", "`seed` takes a number, so false, no or off is read as 0"),
        ("steps: [{few_shot: {task: schema, shots: yes}}]", "`shots` takes a number, so true, yes or on is read as 1"),
        ("dedup: {field: text, near: yes}\nshuffle: on\nseed: 1", None),
    ],
)
def test_a_boolean_in_place_of_a_number_gets_a_warning(tmp_path, caplog, typed, warning):
    load(tmp_path, MINIMAL + typed)
    assert [message.partition(". ")[0] for message in caplog.messages] == [warning] * bool(warning)
