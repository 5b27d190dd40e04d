"""Records keep their input, file and row through the steps."""

import json
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.steps import Operation, Step
from support.building import jsonl_chunks, quick_build, write_jsonl
from support.steps import prepare, run_step

JSONL = {"format": "jsonl"}
HALVES = {"val": {"fraction": 0.5}, "train": "rest"}


def batched(function=lambda batch: batch, batch="dict", **options):
    return {"map": {"function": function, "batch": batch, **options}}


def held_out(result):
    return [record["n"] for chunk in jsonl_chunks(result.path)["val"] for record in chunk]


@pytest.mark.parametrize("form", ["dict", "arrow", "pandas"])
def test_an_aligned_step_moves_no_record_between_splits(tmp_path, capsys, form):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(200)])
    plain = held_out(quick_build(tmp_path, splits=HALVES, output=JSONL))
    for size in (32, 64):
        steps = [batched(batch=form, batch_size=size, aligned=True)]
        assert held_out(quick_build(tmp_path, steps=steps, splits=HALVES, output=JSONL)) == plain
    assert "aligned" not in capsys.readouterr().err


@pytest.mark.parametrize(("by", "warns"), [(None, True), ("n", False)])
def test_an_unaligned_step_that_decides_a_split_gets_a_warning(tmp_path, capsys, by, warns):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(20)])
    quick_build(tmp_path, steps=[batched(name="embed")], splits={"val": {"fraction": 0.5, "by": by}, "train": "rest"})
    assert ("warning: step embed gives its results new ids" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("aligned", "place"),
    [(True, "row 701: step check: "), (False, r"the batch from row 1 \(step embed is not `aligned`\)")],
)
def test_a_later_failure_names_its_own_row_or_says_that_it_cannot(tmp_path, aligned, place):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(900)])
    check = {"map": {"function": lambda record: {"x": 1 / (record["n"] - 700)}, "name": "check"}}
    with pytest.raises(sw.DataError, match=rf"a\.jsonl, {place}"):
        quick_build(tmp_path, steps=[batched(aligned=aligned, name="embed"), check])


def test_an_aligned_result_of_another_length_is_refused(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(5)])
    with pytest.raises(sw.DataError, match="is `aligned`, but returned 4 rows for 5"):
        quick_build(tmp_path, steps=[batched(lambda batch: {"n": batch["n"][1:]}, aligned=True)])


@pytest.mark.slow
def test_aligned_batches_span_small_files_and_later_steps_get_each_file_apart(tmp_path):
    for number in range(400):
        write_jsonl(tmp_path / "raw" / f"{number}.jsonl", [{"n": number}])

    def sized(batch, file, index):
        return batch | {"size": [len(file)] * len(file), "file": file, "row": list(index)}

    steps = [
        batched(sized, batch_size=32, aligned=True),
        batched(lambda batch: batch | {"later": [len(batch["n"])] * len(batch["n"])}),
    ]
    rows = list(sw.open(quick_build(tmp_path, steps=steps).path))
    assert [(row["n"], row["file"], row["row"], row["later"]) for row in rows] == [
        (n, f"{n}.jsonl", 0, 1) for n in range(400)
    ]
    assert sum(row["size"] == 32 for row in rows) > len(rows) / 2


def test_a_function_may_ask_for_its_file(tmp_path):
    write_jsonl(tmp_path / "raw" / "deep" / "a.jsonl", [{"n": 0}, {"n": 1}])
    twice = {"flat_map": {"function": lambda record: [record, record]}}
    asking = {"map": {"function": lambda record, file, index: {"at": f"{file}:{index}"}}}
    result = quick_build(tmp_path, inputs=[{"path": "raw"}, {"path": [{"n": 5}]}], steps=[twice, asking])
    assert [row["at"] for row in sw.open(result.path)][::2] == ["deep/a.jsonl:0", "deep/a.jsonl:1", "None:0"]


def test_a_file_parameter_with_a_default_stays_the_functions_own():
    assert run_step({"map": {"function": lambda record, file="words.txt": file}}, [0]).records == ["words.txt"]


def test_a_dict_batch_has_the_values_as_they_were_read():
    seen = run_step(batched(lambda batch: {"seen": [repr(batch)]}), [{"a": 1}, {"b": {"x": 1}, "a": 2.5}]).records
    assert seen == [{"seen": "{'a': [1, 2.5], 'b': [None, {'x': 1}]}"}]


def test_setup_takes_arguments_that_count_and_are_checked():
    def step(**setup_kwargs):
        return {
            "map": {"function": lambda _, state: state, "setup": lambda size: size * 2, "setup_kwargs": setup_kwargs}
        }

    assert run_step(step(size=4), [0]).records == [8]
    assert prepare(step(size=4)).fingerprint != prepare(step(size=5)).fingerprint
    with pytest.raises(sw.RecipeError, match=r"cannot be called with its `setup_kwargs`.*'size'"):
        prepare(step(sise=4))


@pytest.mark.parametrize("options", [{"aligned": True}, {"setup_kwargs": {"a": 1}}])
def test_an_option_that_would_do_nothing_is_refused(options):
    with pytest.raises(sw.RecipeError, match="goes with"):
        prepare({"map": {"function": len, **options}})


def test_a_plug_in_may_have_a_checkpoint_option_of_its_own(tmp_path):
    class Scorer(Step):
        name = "scorer"
        checkpoint: str

        def prepare(self, folder):
            return Operation(apply=lambda batches: batches)

    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(9000)])
    assert [quick_build(tmp_path, steps=[Scorer(checkpoint=model)]).pieces_built for model in "ab"] == [1, 1]
    assert not list(tmp_path.glob("out/.work/checkpoints/*"))


def test_a_record_without_the_field_of_dedup_or_a_split_is_rejected_under_that_name(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"a": 1, "b": 1}, {"a": 2}, {"b": 3}, {"a": 1, "b": 1}])
    splits = {"val": {"fraction": 0.01, "by": "b"}, "train": "rest"}
    path = Path(quick_build(tmp_path, dedup={"field": "a"}, splits=splits, on_bad_record="skip").path)
    lines = map(json.loads, (path / "rejected.jsonl").read_text().splitlines())
    assert [(line["row"], line["step"]) for line in lines] == [(2, "splits"), (3, "dedup")]
    counts = json.loads((path / "manifest.json").read_text())["counts"]
    assert [tuple(each.values()) for each in counts] == [("read", 4, 4, 0), ("splits", 4, 3, 1), ("dedup", 3, 1, 1)]
