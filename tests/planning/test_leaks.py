"""Held-out records stay held out, or the build says that they may not."""

import pytest

import shardwright as sw
from shardwright.cli.starter import write_recipe
from support.building import jsonl_chunks, manifest_of, quick_build, quick_build_of, warnings_in, write_jsonl

SPLITS = {"val": {"fraction": 0.2}, "train": "rest"}
JSONL = {"format": "jsonl"}
MOVES = "records may move between splits in this build"


@pytest.fixture(autouse=True)
def _inputs(tmp_path):
    for name, rows in (("a", 300), ("b", 60)):
        write_jsonl(tmp_path / name / "x.jsonl", [{"text": f"{name}{n}"} for n in range(rows)])


def texts(result, split="val", start=""):
    found = (record["text"] for chunk in jsonl_chunks(result.path)[split] for record in chunk)
    return [text for text in found if text.startswith(start)]


def named(*names, **weights):
    return [{"path": name, "name": name} | ({"weight": weights[name]} if weights else {}) for name in names]


def test_a_named_inputs_records_stay_whatever_happens_to_the_others(tmp_path, capsys):
    results = [quick_build(tmp_path, inputs=named(*each), splits=SPLITS, output=JSONL) for each in ("ab", "ba", "b")]
    assert texts(results[0], start="b") == texts(results[1], start="b") == texts(results[2]) != []
    assert [each.pieces_built for each in results] == [2, 0, 0]
    assert "warning" not in capsys.readouterr().err


def test_unnamed_inputs_get_a_warning_whose_advice_keeps_their_splits(tmp_path, capsys):
    both = quick_build(tmp_path, inputs=["a", "b"], splits=SPLITS, output=JSONL)
    assert (
        "give each input a `name`. To keep the splits that you have, name each by its number" in capsys.readouterr().err
    )
    advised = quick_build(tmp_path, inputs=[{"path": "b", "name": 1}], splits=SPLITS, output=JSONL)
    assert (texts(advised), "warning" in capsys.readouterr().err) == (texts(both, start="b"), False)
    moved = quick_build(tmp_path, inputs=["b"], splits=SPLITS, output=JSONL)
    assert texts(moved) != texts(advised)
    assert (
        f"{MOVES}: x.jsonl may hold records that had another input, file name or row before" in capsys.readouterr().err
    )


@pytest.mark.parametrize("inputs", [named("a") * 2, [{"path": "a", "name": "1"}, {"path": "b"}]])
def test_two_inputs_cannot_have_one_name(inputs):
    with pytest.raises(sw.RecipeError, match="two are called"):
        sw.Recipe(inputs=inputs, output={"path": "out"})


@pytest.mark.parametrize("path", ["first", "first/latest/**/*.parquet"])
@pytest.mark.parametrize("by", [None, "text"])
def test_another_recipes_output_as_the_input(tmp_path, capsys, path, by):
    held_out = []
    for name in ("x2", "a-new-first-file"):
        write_jsonl(tmp_path / "a" / f"{name}.jsonl", [{"text": f"new {name}"}])
        quick_build(tmp_path, inputs="a", output={"path": "first"})
        splits = SPLITS | {"val": {"fraction": 0.2, "by": by}}
        held_out.append(texts(quick_build(tmp_path, inputs=path, splits=splits, output=JSONL), start="a"))
    said = capsys.readouterr().err
    assert (held_out[0] == held_out[1], MOVES in said, "split `by` a field" in said) == (bool(by), not by, not by)


TWICE = {"flat_map": {"function": lambda record: [record]}}
COUNTED = {"splits": {"val": {"rows": 20}, "train": "rest"}}


def keeping(least):
    return {"filter": {"function": lambda record: int(record["text"][-1]) >= least}}


def add_copy(folder):
    write_jsonl(folder / "a" / "w.jsonl", [{"text": f"a{n}"} for n in range(300)][::-1])


def add_copy_of_b(folder):
    write_jsonl(folder / "a" / "z.jsonl", [{"text": f"b{n}"} for n in range(60)])


def adding(name, function):
    return {"steps": [{"map": {"function": lambda record, index: record | {name: function(record, index)}}}]}


def split_by(field):
    return {"splits": {"val": {"fraction": 0.2, "by": field}, "train": "rest"}}


DEDUP = {"dedup": {"field": "text"}}
B_HELD_OUT = DEDUP | {"splits": {"val": {"inputs": "b"}, "train": "rest"}}
ROW, AS_TEXT = adding("key", lambda _, index: index), adding("key", lambda _, index: str(index))
IN_BATCHES = {"map": {"function": lambda columns: columns, "batch": "dict"}}


def add_last(folder):
    write_jsonl(folder / "a" / "z.jsonl", [{"text": f"z{n}"} for n in range(300)])


@pytest.mark.parametrize(
    ("keys", "change", "moves"),
    [
        ({}, add_last, False),
        ({"shuffle": True}, {"seed": 1}, False),
        ({}, {"steps": [{"map": {"function": lambda record: record}}]}, False),
        ({}, {"steps": [TWICE]}, True),
        ({}, lambda folder: (folder / "a" / "x.jsonl").rename(folder / "a" / "y.jsonl") and None, True),
        ({"dedup": {"field": "text"}}, add_copy, True),
        ({}, {"splits": {"val": {"fraction": 0.1}, "train": "rest"}}, True),
        ({"steps": [TWICE]}, {"steps": [{"flat_map": {"function": lambda record: [{"text": ""}, record]}}]}, True),
        (COUNTED | {"steps": [keeping(1)]}, {"steps": [keeping(0)]}, True),
        (DEDUP | ROW | split_by("key"), add_copy, True),
        (DEDUP | ROW | split_by("key"), add_last, False),
        (DEDUP | split_by("text"), add_copy, False),
        (B_HELD_OUT | {"inputs": named("a", "b")}, add_copy_of_b, True),
        (B_HELD_OUT | {"inputs": named("b", "a")}, add_copy_of_b, False),
        (B_HELD_OUT | {"inputs": named("b", "a")}, add_copy, False),
        (ROW | split_by("key"), AS_TEXT, True),
        (ROW | split_by("key"), adding("key", lambda _, index: index if index < 200 else -index), True),
        (ROW | split_by("key"), adding("key", lambda _, index: index + 0.0), False),
        (ROW | split_by("key"), {"steps": [*ROW["steps"], keeping(5)]}, False),
        (split_by("text") | {"steps": [IN_BATCHES]}, {"steps": [keeping(5), IN_BATCHES]}, False),
        (split_by("key") | {"steps": [*ROW["steps"], IN_BATCHES]}, {"steps": [*AS_TEXT["steps"], IN_BATCHES]}, True),
        (COUNTED, add_last, False),
        (COUNTED | {"shuffle": True}, add_last, True),
        (COUNTED | {"shuffle": True}, {"seed": 1}, True),
    ],
)
def test_a_rebuild_warns_exactly_when_it_moves_held_out_records_into_train(tmp_path, capsys, keys, change, moves):
    keys = {"inputs": "a", "splits": SPLITS, "output": JSONL} | keys
    before = set(texts(quick_build(tmp_path, **keys)))
    after = quick_build(tmp_path, **keys | (change if isinstance(change, dict) else change(tmp_path) or {}))
    assert (bool(before & set(texts(after, "train"))), MOVES in capsys.readouterr().err) == (moves, moves)


def test_splits_that_are_not_mixed_keep_each_record_once_whatever_the_weights(tmp_path, capsys):
    plain = texts(quick_build(tmp_path, inputs=named("a", "b"), splits=SPLITS, output=JSONL))
    for weights in ({"a": 2, "b": 1}, {"a": 0, "b": 1}):
        mix = {"exhausted": "repeat", "splits": ["train"], "total": 90}
        result = quick_build(tmp_path, inputs=named("a", "b", **weights), splits=SPLITS, mix=mix, output=JSONL)
        assert texts(result) == plain
        assert [len(texts(result, "train", name)) for name in "ab"] == ([60, 30] if weights["a"] else [0, 90])
    assert "warning" not in capsys.readouterr().err
    count = manifest_of(result.path)["counts"][-1]
    assert (count["rows_out"], count["figures"]["train"][0]["name"]) == (result.rows, "b")


def test_repeats_in_a_held_out_split_and_many_passes_get_warnings(tmp_path, capsys):
    quick_build(tmp_path, inputs=named("a", "b", a=1, b=1), splits=SPLITS, mix={"exhausted": "repeat"})
    said = capsys.readouterr().err
    assert "rows of split val, and its weights decide which: list only the splits to train on in `mix.splits`" in said
    assert "split train goes over input b " in said


@pytest.mark.parametrize(
    ("weights", "keys", "message"),
    [
        ({"a": 0, "b": 0}, {"mix": {}}, "every `weight` is 0"),
        ({"a": 1, "b": 1}, {"mix": {"splits": "trian"}}, "no split 'trian': did you mean 'train'"),
        ({"a": 1, "b": 1}, {"mix": {"splits": "train"}} | COUNTED, "make it a `fraction`"),
    ],
)
def test_a_mix_that_cannot_work_is_refused(weights, keys, message):
    with pytest.raises(sw.RecipeError, match=message):
        sw.Recipe(inputs=named("a", "b", **weights), output={"path": "out"}, **keys)


@pytest.mark.parametrize(
    ("own", "warns"),
    [({}, True), ({"limit": 5}, True), ({"steps": [keeping(1)]}, False), ({"fields": ["text"]}, False)],
)
def test_a_file_that_two_inputs_read_alike(tmp_path, capsys, own, warns):
    inputs = [{"name": "all", "path": "a"}, {"name": "val", "path": "a/x.jsonl"} | own]
    quick_build(tmp_path, inputs=inputs, splits={"val": {"inputs": "val"}, "train": "rest"})
    assert ("input all and input val both read x.jsonl" in capsys.readouterr().err) == warns


def write_named(folder, names):
    for name in names:
        write_jsonl(folder / name, [{"text": name}])


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        {"train": ["train.jsonl"], "test": ["test.jsonl"]},
        {"train": ["Train.jsonl"], "dev": ["Dev.jsonl"]},
        {"train": ["data/train-0-of-2.jsonl", "data/train-1-of-2.jsonl"], "test": ["data/test-0-of-1.jsonl"]},
        {"train": ["c4-train.0.jsonl", "c4-train.1.jsonl"], "validation": ["c4-validation.0.jsonl"]},
    ],
)
def test_init_and_convert_keep_the_splits_that_files_are_named_for(tmp_path, monkeypatch, names):
    monkeypatch.chdir(tmp_path)
    write_named(tmp_path / "raw", [name for own in names.values() for name in own])
    (tmp_path / "raw" / "README.md").write_text("About this data")
    for result in quick_build_of(write_recipe("raw")), sw.convert("raw", "converted", format="jsonl", workers=1):
        assert {split: [each["text"] for each in sw.open(result, split)] for split in names} == names


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["train.jsonl", "more-train.jsonl", "test.jsonl"], "**/*{train,test}*"),
        (["train_set/0.jsonl", "test_set/0.jsonl"], "**/*{train,test}*"),
        (["en/train/0.jsonl", "en/val/0.jsonl"], "**/{train,val}/**"),
        (["training/0.jsonl", "testing/0.jsonl"], "{training,testing}/**"),
        (["Testing.jsonl", "Training.jsonl"], "**/*{Training,Testing}*"),
        (["train.jsonl", "holdout.jsonl", "test.jsonl"], "**/*{train,test,holdout}*"),
        (["training_data/train.jsonl", "training_data/test.jsonl"], "**/*{train,test}*"),
        (["test_a.jsonl", "train.jsonl", "a.jsonl", "b.jsonl"], None),
        (["latest.jsonl", "training.jsonl"], None),
        (["train.jsonl", "training_extra.jsonl"], None),
    ],
)
def test_a_build_warns_when_it_joins_them_and_its_advice_confirms_that(tmp_path, capsys, names, advice):
    write_named(tmp_path / "raw", names)
    assert quick_build(tmp_path).rows == len(names)
    warnings = warnings_in(capsys)
    assert ["are read as one" in each and each.endswith(advice) for each in warnings] == [True] * bool(advice)
    assert quick_build(tmp_path, inputs=f"raw/{advice or ''}").rows == len(names)
    assert "warning" not in capsys.readouterr().err


def test_the_advice_holds_out_the_data_that_is_not_for_training(tmp_path, capsys):
    write_named(tmp_path / "raw", [f"training_data/{name}.jsonl" for name in ("train", "test", "more")])
    quick_build(tmp_path)
    assert "{test: {inputs: NAME}, train: rest}" in capsys.readouterr().err


def test_a_glob_that_joins_the_splits_of_an_output(tmp_path, capsys):
    quick_build(tmp_path, inputs="a", splits=SPLITS, output={"path": "first"})
    assert quick_build(tmp_path, inputs="first/**/*.parquet").rows == 300
    assert "the folders train, val of first/**/*.parquet are read as one" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("other", ["_more.jsonl", "_extra/more.jsonl", "LICENSE-corpus.jsonl", "eval.pdf"])
@pytest.mark.parametrize("names", [["train.jsonl", "test.jsonl"], ["train/0.jsonl", "test/0.jsonl"]])
def test_convert_leaves_no_file_out_for_the_sake_of_splits(tmp_path, names, other):
    write_named(tmp_path / "raw", [*names, other])
    built = sw.convert(tmp_path / "raw", tmp_path / "out", format="jsonl", workers=1)
    assert {each["text"] for each in sw.open(built)} == {*names, other} - {"eval.pdf"}


def test_saved_datasets_that_are_named_for_splits_and_joined(tmp_path, capsys):
    for name in ("train_dataset", "test_dataset"):
        quick_build(tmp_path, inputs="b", output={"path": f"saved/{name}", "format": "hf"})
    assert quick_build(tmp_path, inputs="saved").rows == 120
    assert ["train, test of saved are read as one" in each for each in warnings_in(capsys)] == [True]
