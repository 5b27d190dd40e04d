import datetime as dt
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardwright.core.errors import DataError
from shardwright.core.records import features, values
from support.steps import batch_of, prepare, run_step

RECORDS = [{"n": n} for n in range(10)]
KEPT_FIRST = [{"n": 1, "kept": True}, {"n": 0, "kept": False}]
FORMS = ["arrow", "pandas", pytest.param("datasets", marks=pytest.mark.slow)]


def step(function, batch="arrow", name="map", **options):
    return {name: {"function": function, "batch": batch, **options}}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("arriving", [1, 3, 10])
def test_batches_have_their_size_however_records_arrive(form, arriving):
    sizes = step(lambda batch, index: [{"size": len(batch), "rows": index.tolist()}], form, batch_size=4)
    done = run_step(sizes, RECORDS, batch_rows=arriving)
    assert [(each["size"], each["rows"]) for each in done.records] == [
        (4, [0, 1, 2, 3]),
        (4, [4, 5, 6, 7]),
        (2, [8, 9]),
    ]
    assert (prepare(sizes).batch_size, prepare(sizes).one_to_one) == (4, False)


def test_results_take_the_first_row_and_their_ordinal():
    done = run_step(step(lambda table: (table for _ in range(2)), name="flat_map", batch_size=6), RECORDS)
    origins = batch_of(RECORDS).origins
    assert done.ids == origins.children([0] * 12 + [6] * 8, [*range(12), *range(8)]).id.tolist()


HARD = pa.table(
    {
        "big": pa.array([2**53 + 1, None, 1]),
        "small": pa.array([1, 2, 3], pa.uint8()),
        "flag": [True, None, False],
        "holes": pa.array([math.nan, None, 0.5], pa.float32()),
        "nan": [math.nan, 1.0, math.inf],
        "text": ["NA", None, ""],
        "raw": [b"\xff", None, b""],
        "ids": pa.array([[1, None], None, []], pa.list_(pa.int32())),
        "floats": pa.array([[0.1, math.nan], None, []], pa.list_(pa.float32())),
        "meta": [{"id": 2**53 + 1}, {"id": None}, None],
        "when": pa.array([dt.datetime(2020, 1, 1), None, dt.datetime(1, 1, 1)], pa.timestamp("us", "UTC")),
        "day": [dt.date(2020, 1, 1), None, None],
        "nothing": [None, None, None],
    }
)


@pytest.mark.parametrize("form", FORMS)
def test_a_function_that_changes_nothing_changes_no_type_and_no_value(form):
    table = run_step(step(lambda batch: batch, form), HARD).table
    assert table.schema == HARD.schema
    assert repr(table.to_pylist()) == repr(HARD.to_pylist())


def test_a_dataframe_holds_exact_integers_and_real_arrays():
    def look(frame):
        return [{"next": int(frame["big"][0] + 1), "shape": list(frame["array"][0].shape)}]

    data = [{"big": 2**53 + 1, "array": np.zeros((2, 3))}, {"big": None, "array": None}]
    assert run_step(step(look, "pandas"), data).records == [{"next": 2**53 + 2, "shape": [2, 3]}]


def test_a_named_index_becomes_a_field_and_a_chosen_dtype_stays():
    def totals(frame):
        return frame.assign(odd=frame["n"] % 2).groupby("odd").sum().astype("int64")

    table = run_step(step(totals, "pandas"), pa.table({"n": pa.array(range(4), pa.int8())})).table
    assert table.to_pylist() == [{"odd": 0, "n": 2}, {"odd": 1, "n": 4}]
    assert table["n"].type == pa.int64()


@pytest.mark.parametrize("form", FORMS)
def test_class_names_survive(form):
    table = features.with_features(pa.table({"label": [1, 0]}), {"label": {"names": ["a", "b"], "_type": "ClassLabel"}})
    assert run_step(step(lambda batch: batch, form), table).table.schema.equals(table.schema, check_metadata=True)


@pytest.mark.slow
def test_a_dataset_batch_has_its_features_and_may_be_reordered():
    def named(dataset):
        picked = dataset.select([1, 0])
        return picked.add_column("name", picked.features["label"].int2str(list(picked["label"])))

    table = values.to_table([{"label": 0, "x": np.ones((1, 2), "float32")}, {"label": 1, "x": None}])
    table = features.with_features(table, {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}})
    done = run_step(step(named, "datasets"), table)
    assert done.records == [{"label": 1, "x": None, "name": "dog"}, {"label": 0, "x": [[1, 1]], "name": "cat"}]
    assert done.table["x"].type == pa.list_(pa.list_(pa.float32()))


def test_a_dict_of_columns_may_mix_their_forms():
    def columns(table):
        return {"a": table["n"], "b": ["x", None], "c": np.ones((2, 3), "int8"), "d": pd.Series([1, 2], [5, 6])}

    first = run_step(step(columns), RECORDS[:2]).records[0]
    assert repr(first) == repr({"a": 0, "b": "x", "c": np.ones(3, "int8"), "d": 1})


@pytest.mark.parametrize(
    ("form", "mask"),
    [
        ("arrow", lambda table: pc.greater(table["n"], 7)),
        ("pandas", lambda frame: frame["n"] > 7),
        ("arrow", lambda table: [n is not None and n > 7 for n in table["n"].to_pylist()]),
    ],
)
def test_a_batch_filter_returns_a_mask_and_keeps_the_ids(form, mask):
    done = run_step(step(mask, form, "filter", batch_size=4), [*RECORDS, {"n": None}])
    assert done.records == RECORDS[8:]
    assert done.ids == batch_of(RECORDS).origins.id[8:].tolist()


def inverses(table):
    return {"inverse": [1 / (n % 7) for n in table["n"].to_pylist()]}


def test_a_batch_that_raises_is_searched_for_the_records_at_fault():
    with pytest.raises(DataError, match="row 6: map function inverses raised ZeroDivisionError"):
        run_step(step(inverses), RECORDS[1:])
    done = run_step(step(inverses, batch_size=4), RECORDS, skip=True)
    assert [row for row, _ in done.rejected] == [0, 7]
    assert done.records == [{"inverse": 1 / (n % 7)} for n in range(10) if n % 7]


def test_a_batch_that_fails_only_as_a_whole_is_rejected_as_a_whole():
    done = run_step(step(lambda table: table[: 2 // (4 - len(table))], batch_size=4), RECORDS[:6], skip=True)
    assert [row for row, _ in done.rejected] == [0, 1, 2, 3]
    assert "on a batch of 4 records" in done.rejected[0][1]
    assert done.records == [{"n": 4}]


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("map", lambda table: None, "returned None instead of a DataFrame"),
        ("map", lambda table: {"a": [1], "b": [1, 2]}, "different lengths: a has 1, b has 2"),
        ("map", lambda table: {"a": "text"}, "'a' is not a column"),
        ("map", lambda table: {"a": [1, "x"]}, "both number and string"),
        ("map", lambda table: table.append_column("n", table["n"]), "two columns named 'n'"),
        ("filter", lambda table: [True], "1 bool values instead of one boolean for each record"),
        ("filter", lambda table: table, "one boolean for each record"),
    ],
)
def test_a_result_of_the_wrong_kind_is_explained(name, function, message):
    with pytest.raises(DataError, match=message):
        run_step(step(function, name=name), RECORDS)


def test_a_series_is_matched_to_the_rows_by_its_index():
    records = [{"text": text, "score": score} for text, score in [("a", 1), ("a", 9), ("b", 8)]]

    def best_copies(frame):
        return ~frame.sort_values("score", ascending=False).duplicated("text")

    done = run_step(step(best_copies, "pandas", "filter"), records, batch_rows=3)
    assert done.records == records[1:] and "confirm with `.sort_index()`" in done.scope.warnings[0][1]
    done = run_step(step(lambda frame: best_copies(frame).sort_index(), "pandas", "filter"), records)
    assert done.records == records[1:] and not done.scope.warnings

    doubled = step(lambda frame: {"score": frame.score, "twice": frame.score.sort_values() * 2}, "pandas")
    assert run_step(doubled, records).records == [{"score": n, "twice": 2 * n} for n in (1, 9, 8)]


def test_an_index_of_ids_is_not_taken_for_row_numbers():
    done = run_step(step(lambda frame: frame.set_index("n").kept, "pandas", "filter"), KEPT_FIRST)
    assert done.records == KEPT_FIRST[:1] and not done.scope.warnings


@pytest.mark.parametrize("aligned", [True, False])
def test_a_sorted_frame_keeps_its_order_and_is_doubted_if_it_claims_to_be_aligned(aligned):
    done = run_step(step(lambda frame: frame.sort_values("n"), "pandas", aligned=aligned), KEPT_FIRST)
    assert done.records == KEPT_FIRST[::-1] and bool(done.scope.warnings) == aligned


def test_nan_beside_a_null_gets_a_warning_whose_advice_finds_both():
    keep = step(lambda frame: frame["x"].astype("float64").notna(), "pandas", "filter")
    done = run_step(keep, [{"x": math.nan}, {"x": None}, {"x": 1.0}])
    assert done.records == [{"x": 1.0}] and "holds both NaN and null" in done.scope.warnings[0][1]
    assert not run_step(keep, [{"x": None}, {"x": 1.0}]).scope.warnings


def test_a_column_of_intervals_is_refused_by_name():
    with pytest.raises(DataError, match="field 'bin' is category, which cannot be stored"):
        run_step(step(lambda frame: frame.assign(bin=pd.cut(frame.n.astype(int), 2)), "pandas"), RECORDS)
