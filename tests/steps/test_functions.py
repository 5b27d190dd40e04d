import functools
import io
import json
import pickle
import sys

import cloudpickle
import numpy as np
import PIL.ExifTags
import PIL.Image
import pyarrow as pa
import pytest

import shardwright as sw
from shardwright.core.errors import BuildError, DataError, RecipeError
from support.building import quick_build, write_jsonl
from support.steps import SmallScope, batch_of, make_step, prepare, run_step

RECORDS = [{"n": n} for n in range(10)]
both_forms = pytest.mark.parametrize("data", [RECORDS, pa.Table.from_pylist(RECORDS)], ids=["records", "table"])


def scaled(record, factor):
    return {"n": record["n"] * factor}


@both_forms
def test_map_returns_the_new_record_under_the_same_id(data):
    done = run_step({"map": {"function": scaled, "kwargs": {"factor": 3}}}, data, batch_rows=3)
    assert done.records == [{"n": 3 * n} for n in range(10)]
    assert done.ids == batch_of(data).origins.id.tolist()


@both_forms
def test_filter_keeps_records_untouched(data):
    done = run_step({"filter": {"function": lambda record: record.pop("n") % 3 == 0}}, data, batch_rows=2)
    assert done.records == [{"n": 0}, {"n": 3}, {"n": 6}, {"n": 9}]
    assert done.rows == [0, 3, 6, 9]


@both_forms
def test_flat_map_gives_each_result_an_id_of_its_own(data):
    step = {"flat_map": {"function": lambda record: [record] * (record["n"] % 3)}}
    done = run_step(step, data)
    assert done.rows == [1, 2, 2, 4, 5, 5, 7, 8, 8]
    assert len(set(done.ids)) == 9
    assert run_step(step, data, batch_rows=1).ids == done.ids


def test_a_generator_may_yield_one_dict_and_one_buffer_again_and_again():
    def windows(record):
        record |= {"list": [], "array": np.zeros(1)}
        for step in range(3):
            record["n"], record["list"][:], record["array"][0] = step, [step], step
            yield record

    found = run_step({"flat_map": {"function": windows}}, [{}]).records
    assert [(each["n"], each["list"], each["array"].tolist()) for each in found] == [(n, [n], [n]) for n in range(3)]


@pytest.mark.slow
def test_index_is_the_row_and_rng_follows_the_seed_and_the_record_alone():
    step = {"map": {"function": lambda record, index, rng: {"index": index, "draw": rng.random()}}}
    whole = run_step(step, RECORDS).records
    assert [record["index"] for record in whole] == list(range(10))
    assert len({record["draw"] for record in whole}) == 10
    assert whole[0]["draw"] == 0.41860292875879346
    assert run_step(step, RECORDS, batch_rows=3).records == whole
    assert run_step(step, RECORDS, seed=1).records[0] != whole[0]
    assert prepare(step).uses_seed


def test_the_first_parameter_and_given_arguments_may_be_called_index():
    assert run_step({"map": {"function": lambda index: index + 1}}, [5]).records == [6]
    assert run_step({"map": {"function": lambda _, index: index, "kwargs": {"index": "mine"}}}, [5]).records == ["mine"]
    assert run_step({"map": {"function": functools.partial(lambda _, rng: rng, rng=7)}}, [5]).records == [7]
    assert not prepare({"map": {"function": lambda rng: rng}}).uses_seed


def test_setup_runs_once_for_a_worker_and_shares_its_variables_with_the_function():
    runs = 0

    def setup():
        nonlocal runs
        runs += 1
        return "model"

    sent = cloudpickle.dumps(prepare({"map": {"function": lambda _, state: (state, runs), "setup": setup}}))
    operation = pickle.loads(sent)
    for _ in range(3):
        assert [batch.records() for batch in operation.apply(iter([batch_of([0])]))] == [[("model", 1)]]
    assert runs == 0


def test_a_failing_setup_is_never_a_bad_record():
    with pytest.raises(BuildError, match=r"(?s)`setup` of map function <lambda> failed.*ZeroDivisionError"):
        run_step({"map": {"function": lambda record: record, "setup": lambda: 1 / 0}}, RECORDS, skip=True)


@pytest.mark.parametrize(
    ("step", "function"),
    [("map", lambda _: np.zeros(1 << 20, np.uint8)), ("flat_map", lambda _: (np.zeros(1 << 17) for _ in range(20)))],
)
def test_large_results_come_a_few_megabytes_at_a_time(step, function):
    done = run_step({step: {"function": function}}, list(range(20 if step == "map" else 1)))
    assert [len(batch) for batch in done.batches] == [4] * 5


def test_an_endless_generator_is_streamed_unless_its_record_may_be_skipped():
    operation = prepare({"flat_map": {"function": lambda _: iter(lambda: b"x" * 100_000, None)}})
    assert len(next(iter(operation.apply(iter([batch_of([0], SmallScope())]))))) < 100


def fails_on_four(record):
    return [1 / (record["n"] - 4)]


@pytest.mark.parametrize("step", ["map", "flat_map", "filter"])
def test_an_error_names_the_step_and_the_row_and_has_its_cause(step):
    message = f"data.jsonl, row 4: {step} function fails_on_four raised ZeroDivisionError: division by zero"
    with pytest.raises(DataError, match=message) as caught:
        run_step({step: {"function": fails_on_four}}, RECORDS)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    done = run_step({step: {"function": fails_on_four}}, RECORDS, skip=True, batch_rows=4)
    assert (done.rows, [row for row, _ in done.rejected]) == ([0, 1, 2, 3, 5, 6, 7, 8, 9], [4])


def test_a_generator_that_fails_halfway_leaves_nothing_of_its_record():
    def halves(number):
        yield number
        yield 1 // number

    assert run_step({"flat_map": {"function": halves}}, [1, 0, 2], skip=True).records == [1, 1, 2, 0]


@pytest.mark.parametrize(
    ("step", "function", "message"),
    [
        ("map", lambda record: None, "returned None instead of a record.*`filter`"),
        ("map", lambda record: (yield record), "generator.*`flat_map`"),
        ("map", lambda record: sys.exit(0), "raised SystemExit"),
        ("flat_map", lambda record: record, "returned a dict"),
        ("flat_map", lambda record: "text", "returned a str"),
        ("flat_map", lambda record: None, "returned None"),
        ("flat_map", lambda record: [None], "gave None"),
        ("flat_map", lambda record: {"a", "b"}, "sorted"),
        ("filter", lambda record: (yield record), "generator"),
    ],
)
def test_a_result_of_the_wrong_kind_is_explained(step, function, message):
    with pytest.raises(DataError, match=f"row 0: .*{message}"):
        run_step({step: {"function": function}}, RECORDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": "cleaning.is_english"}, 'expected "module:name"'),
        ({"function": "cleaning.py:keep"}, 'expected "module:name"'),
        ({"function": "absent:keep"}, "no absent.py beside the recipe"),
        ({"function": "cleaning:kep"}, "did you mean 'keep'"),
        ({"function": "cleaning:LIMIT"}, "not a function"),
        ({"function": "broken:keep"}, r"(?s)importing broken failed.*broken.py\", line 2.*no_such_library"),
        ({"function": scaled}, "missing a required argument: 'factor'"),
        ({"function": scaled, "kwargs": {"factr": 2}}, "did you mean 'factor'"),
        ({"function": lambda: 1}, "cannot be called with a record"),
        ({"function": len, "batch_size": 2}, "`batch_size` goes with `batch`"),
        ({"function": len, "depends_on": "words/*.txt"}, r"words/\*.txt matches no file"),
    ],
)
def test_a_wrong_step_is_refused_before_any_work(tmp_path, options, message):
    (tmp_path / "cleaning.py").write_text("LIMIT = 3\ndef keep(record): return True")
    (tmp_path / "broken.py").write_text("\nimport no_such_library")
    with pytest.raises(RecipeError, match=message):
        prepare({"map": options}, tmp_path)


def test_an_installed_function_is_named_like_any_other():
    assert run_step({"map": {"function": "json:dumps"}}, [[1]]).records == ["[1]"]
    assert run_step({"map": {"function": "os.path:basename"}}, ["a/b"]).records == ["b"]


def test_the_description_holds_no_address_place_or_secret(tmp_path):
    kwargs = {"factor": 2, "model": object(), "in": [tmp_path / "w.txt"], "hf_token": "x7", "db": "pg://me:x7@h"}
    options = {"function": functools.partial(scaled), "kwargs": kwargs, "depends_on": tmp_path / "w.txt"}
    assert json.loads(json.dumps(make_step({"map": options}).describe())) == {
        "function": "scaled",
        "kwargs": {"factor": 2, "model": "<object>", "in": [".../w.txt"], "hf_token": "<hidden>", "db": ".../h"},
        "depends_on": [".../w.txt"],
    }


class Refilling:
    def __init__(self):
        self.buffer = np.zeros(1)

    def __call__(self, record):
        self.buffer[0] = record["n"]
        return {"x": self.buffer}


def test_a_map_may_fill_one_buffer_again_and_again():
    done = run_step({"map": {"function": Refilling()}}, [{"n": n} for n in range(3)])
    assert [each["x"].tolist() for each in done.records] == [[0], [1], [2]]


def test_a_list_that_a_map_gives_to_every_record_is_not_shared(tmp_path):
    opening = [{"role": "system"}]

    def begin(record):
        return record | {"messages": opening}

    def go_on(record):
        record["messages"].append({"role": record["role"]})
        return record

    steps = [{"map": {"function": begin}}, {"map": {"function": go_on}}]
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"role": role} for role in "abc"])
    rows = sw.open(quick_build(tmp_path, steps=steps))
    assert [[each["role"] for each in row["messages"]] for row in rows] == [["system", role] for role in "abc"]


def test_a_map_may_pass_on_a_tree_whose_nodes_know_their_parent():
    def tree(record):
        root = {"children": []}
        root["children"] += ({"parent": root} for _ in range(3))
        return {"tree": root}

    (record,) = run_step({"map": {"function": tree}}, [{"n": 0}]).records
    assert len(record["tree"]["children"][0]["parent"]["children"]) == 3


@pytest.mark.parametrize("verb", ["map", "flat_map"])
def test_a_returned_image_is_copied_with_all_that_it_knows(verb):
    file = io.BytesIO()
    PIL.Image.new("RGB", (2, 2)).save(file, "JPEG")

    def pictures(record):
        (photo := PIL.Image.open(file)).load()
        made = {"photo": photo, "glass": PIL.Image.new("RGBA", (2, 2), (0, 255, 0, 0)).quantize(8), "canvas": canvas}
        canvas.putpixel((0, 0), record["n"])
        return made if verb == "map" else [made]

    canvas = PIL.Image.new("L", (1, 1))
    one, other = run_step({verb: {"function": pictures}}, [{"n": 1}, {"n": 2}]).records
    assert (one["photo"].format, len(one["photo"].quantization)) == ("JPEG", 2)
    assert one["glass"].convert("RGBA").getpixel((0, 0)) == (0, 255, 0, 0)
    assert [each["canvas"].getpixel((0, 0)) for each in (one, other)] == [1, 2]


def test_a_returned_tiff_keeps_its_tags():
    file = io.BytesIO()
    PIL.Image.new("L", (3, 2)).save(file, "TIFF")

    def scan(record):
        (image := PIL.Image.open(file)).load()
        return {"scan": image}

    (record,) = run_step({"map": {"function": scan}}, [{"n": 1}]).records
    assert record["scan"].getexif()[PIL.ExifTags.Base.ImageWidth] == 3


def test_a_filter_that_returns_its_frame_is_told_to_return_booleans():
    with pytest.raises(DataError, match="returned a DataFrame instead of one boolean for each record"):
        run_step({"filter": {"function": lambda frame: frame[frame.n > 1], "batch": "pandas"}}, RECORDS)
