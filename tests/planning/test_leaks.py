"""Held-out records stay held out, or the build says that they may not."""

import pytest

import shardwright as sw
from support.building import jsonl_chunks, manifest_of, quick_build, write_jsonl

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
