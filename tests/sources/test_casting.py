import datetime
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from shardwright.core.errors import RecipeError
from shardwright.core.records import casting, type_names, values
from shardwright.sources import BadRecord, shape
from support.inputs import records_of, with_bad_as_none

NOON = datetime.datetime(2024, 1, 2, 12)


def casts(value, spec):
    """From Python, and from Arrow if it can hold the value: the two must agree."""
    yield lambda: casting.cast_values([None, value], spec, "f")
    if not (isinstance(value, int) and value >= 2**64):
        yield lambda: casting.cast_column(values.to_array([None, value], "f"), spec, "f")


@pytest.mark.parametrize(
    ("value", "spec", "expected"),
    [
        (7, "string", "7"),
        (0.1, "string", "0.1"),
        (True, "string", "true"),
        (10**30, "string", str(10**30)),
        (10**30, "decimal", Decimal(10**30)),
        ("1.10", "decimal(5, 2)", Decimal("1.10")),
        (0.1, "decimal(5, 2)", Decimal("0.10")),
        ("007", "uint8", 7),
        (3.0, "int32", 3),
        (2.0**62, "int64", 2**62),
        (2**60, "float64", 2.0**60),
        (0.1, "float32", float(np.float32(0.1))),
        (0.1, "float16", float(np.float16(0.1))),
        ("-inf", "float32", -math.inf),
        ("TRUE", "bool", True),
        (0, "bool", False),
        ("é", "bytes", "é".encode()),
        ("2024-01-02", "date", NOON.date()),
        ("2024-01-02T12:00:00", "timestamp", NOON),
        (NOON, "string", "2024-01-02T12:00:00"),
        ({"é": [1, None]}, "json", '{"é":[1,null]}'),
        ("x", "json", '"x"'),
        ([1, None], "list<string>", ["1", None]),
        ([[1], []], [["int8"]], [[1], []]),
        (np.array([1, 2]), ["float32"], [1.0, 2.0]),
        ({"a": 1, "b": 2}, {"b": "string"}, {"a": 1, "b": "2"}),
    ],
    ids=repr,
)
def test_a_value_that_fits_is_kept(value, spec, expected):
    for cast in casts(value, spec):
        assert repr(cast().to_pylist()) == repr([None, expected])


@pytest.mark.parametrize(
    ("value", "spec"),
    [
        (256, "uint8"),
        (-1, "uint64"),
        (2**64, "uint64"),
        (1.5, "int64"),
        (math.nan, "int64"),
        ("1_000", "int64"),
        ("", "int64"),
        (2**53 + 1, "float64"),
        (str(2**53 + 1), "float64"),
        (2**24 + 1, "float32"),
        (2049, "float16"),
        (1e39, "float32"),
        ("1e999", "float64"),
        ("1.234", "decimal(5, 2)"),
        (10**38, "decimal"),
        (2, "bool"),
        ([1], "string"),
        (b"\xff", "string"),
        (5, "bytes"),
        (b"x", "json"),
        ("01/02/2024", "date"),
        (NOON, "date"),
        ("2024-01-02T12:00:00+01:00", "timestamp"),
        (NOON, "timestamp[us, UTC]"),
        ("abc", ["string"]),
        ([1, 300], ["int8"]),
        ({"a": "x"}, {"a": "int8"}),
        (np.array([1.5]), "int8"),
    ],
    ids=repr,
)
def test_a_value_that_would_change_is_refused_by_row(value, spec):
    for cast in casts(value, spec):
        with pytest.raises(casting.Misfit, match="field 'f' holds") as caught:
            cast()
        assert list(caught.value.reasons) == [1]


def test_an_array_keeps_its_shape():
    for cast in casts(np.ones((2, 3)), "float32"):
        array = values.to_values(cast())[1]
        assert (array.shape, array.dtype) == ((2, 3), np.float32)


@pytest.mark.parametrize("spec", ["strng", "list<>", "decimal(99, 0)", [], {}, 5, None, ["int8", "int8"]])
def test_what_is_no_type_is_refused(spec):
    with pytest.raises(RecipeError, match="type"):
        type_names.parse_type(spec)


@pytest.mark.parametrize("as_block", [list, values.to_table])
def test_shape_keeps_every_row_and_the_declared_type(as_block):
    records = [{"a": a, "b": 0} for a in (300, 1, 2, -1, 999, None)]
    blocks = list(shape([as_block(records), BadRecord("earlier")], ["a"], {"a": "uint8"}))
    assert with_bad_as_none(records_of(blocks)) == [None, {"a": 1}, {"a": 2}, None, None, {"a": None}, None]
    assert {block["a"].type for block in blocks if not isinstance(block, BadRecord)} == {pa.uint8()}


def test_a_path_from_a_message_declares_a_nested_field():
    records = [{"m": {"id": 1, "k": 2}, "t": [{"v": 1}, {"v": "x"}], "a.b": 1}, {"m": {"id": "x"}}]
    types = {"m.id": "string", "m.k": "float32", "t[].v": "json", "a.b": "string"}
    assert records_of(shape([records], None, types)) == [
        {"m": {"id": "1", "k": 2.0}, "t": [{"v": "1"}, {"v": '"x"'}], "a.b": "1"},
        {"m": {"id": "x"}, "t": None, "a.b": None},
    ]


def test_a_clash_that_the_schema_leaves_open_reaches_the_steps():
    records = [{"a": 1, "b": 1}, {"a": "x", "b": "y"}]
    assert records_of(shape([records], None, {"a": "string"})) == [{"a": "1", "b": 1}, {"a": "x", "b": "y"}]
