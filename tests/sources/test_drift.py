"""Whole builds of inputs whose schemas drift, or that are messy or broken."""

import gzip
import json
from itertools import permutations
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.core.errors import DataError
from shardwright.core.records import schemas, values
from support.building import manifest_of, quick_build, write_jsonl
from support.inputs import save, shrink

DRIFTING = [
    {"id": 0, "tags": [], "meta": None},
    {"id": 1, "meta": {"a": 2**53 + 1}, "score": 2**60},
    {"id": 2, "tags": [{"x": None}], "meta": {"late": [[0.5]]}, "score": 0.5},
]
UNIFIED = [
    {"id": 0, "tags": [], "meta": None, "score": None},
    {"id": 1, "tags": None, "meta": {"a": 2**53 + 1, "late": None}, "score": 2.0**60},
    {"id": 2, "tags": [{"x": None}], "meta": {"a": None, "late": [[0.5]]}, "score": 0.5},
]


def built(folder, **keys):
    return pq.read_table(Path(quick_build(folder, **keys).path) / "train").to_pylist()


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize("files", [1, 3])
def test_schemas_unify_without_loss_in_any_order(tmp_path, monkeypatch, order, files):
    shrink(monkeypatch, run=16, part=16)
    for number in range(files):
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [DRIFTING[row] for row in order[number::files]])
    assert built(tmp_path) == [UNIFIED[row] for row in order]


def test_formats_unify_with_each_other(tmp_path):
    save(tmp_path / "raw/1.csv", "n,note\n1,\n")
    save(tmp_path / "raw/2.json", '[{"n": 2.5, "note": "x"}]')
    pq.write_table(pa.table({"n": pa.array([3], pa.int8())}), tmp_path / "raw/3.parquet")
    assert built(tmp_path) == [{"n": 1, "note": None}, {"n": 2.5, "note": "x"}, {"n": 3, "note": None}]


@pytest.mark.parametrize(
    ("one", "other", "settled"),
    [
        (1, "x", ["1", "x"]),
        (0.5, 2**53 + 1, ["0.5", str(2**53 + 1)]),
        (-1, 2**63, ["-1", str(2**63)]),
        (True, 1, ["true", "1"]),
    ],
)
@pytest.mark.parametrize("places", [r"a\.jsonl.*b\.jsonl|b\.jsonl.*a\.jsonl", "row 1.*row 2"], ids=["files", "rows"])
def test_a_clash_names_the_field_and_both_places_and_can_be_settled(tmp_path, one, other, settled, places):
    records = [{"k": 0, "m": {"v": one}}, {"k": 1, "m": {"v": other}}]
    for name, held in {"a": records}.items() if "row" in places else {"a": records[:1], "b": records[1:]}.items():
        write_jsonl(tmp_path / f"raw/{name}.jsonl", held)
    with pytest.raises(DataError, match=places) as caught:
        built(tmp_path)
    assert "'m.v'" in str(caught.value)
    assert "`schema`" in str(caught.value)
    assert [row["m"]["v"] for row in built(tmp_path, inputs={"path": "raw", "schema": {"m.v": "string"}})] == settled
    assert built(tmp_path, inputs={"path": "raw", "fields": ["k"]}) == [{"k": 0}, {"k": 1}]


def test_an_integer_past_64_bits_needs_a_schema(tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"id": 10**25}])
    with pytest.raises(DataError, match=r"a\.jsonl.*'id'.*`schema`"):
        built(tmp_path)
    assert built(tmp_path, inputs={"path": "raw", "schema": {"id": "decimal"}}) == [{"id": 10**25}]


def test_a_messy_file_gives_the_clean_files_shards_even_shuffled(tmp_path):
    text = "".join(json.dumps({"n": number}) + "\n" for number in range(50))
    save(tmp_path / "clean/raw/a.jsonl", text)
    save(tmp_path / "messy/raw/a.jsonl", text.replace("\n", "\r\n\r\n").rstrip().encode("utf-16"))
    clean, messy = (quick_build(tmp_path / name, shuffle=True, chunk={"rows": 20}) for name in ("clean", "messy"))
    assert manifest_of(clean.path)["chunks"] == manifest_of(messy.path)["chunks"]


def test_skip_lists_bad_records_and_never_covers_a_cut_off_stream(tmp_path):
    data = b'{"n": 1}\n\nbroken\n{"n": 2}\n'
    save(tmp_path / "raw/a.jsonl.gz", gzip.compress(data))
    result = quick_build(tmp_path, on_bad_record="skip")
    rejected = json.loads((Path(result.path) / "rejected.jsonl").read_text())
    assert (result.rows, rejected["row"], rejected["reason"][:6]) == (2, 2, "line 3")
    save(tmp_path / "raw/a.jsonl.gz", gzip.compress(data)[:-5])
    with pytest.raises(DataError, match=r"a\.jsonl\.gz is cut off"):
        quick_build(tmp_path, on_bad_record="skip")


def test_a_changed_or_late_attachment_or_sidecar_is_never_served_stale(tmp_path):
    write_jsonl(tmp_path / "raw/meta.jsonl", [{"name": "1.jpg"}, {"name": "2.jpg"}])
    save(tmp_path / "raw/images/1.jpg", b"one")
    keys = {"inputs": {"path": "raw", "attach": {"jpg": "images/{name}"}}, "on_bad_record": "skip"}
    assert [row["jpg"] for row in built(tmp_path, **keys)] == [b"one"]
    save(tmp_path / "raw/images/2.jpg", b"two")
    assert [row["jpg"] for row in built(tmp_path, **keys)] == [b"one", b"two"]
    save(tmp_path / "raw/images/1.jpg", b"uno")
    assert [row["jpg"] for row in built(tmp_path, **keys)] == [b"uno", b"two"]
    for caption in ("a", "b"):
        save(tmp_path / "raw/images/1.txt", caption)
        assert [row["txt"] for row in built(tmp_path, inputs="raw/images")] == [caption, None]


def shapes(leaves):
    return st.none() | leaves


NESTED = st.fixed_dictionaries(
    {},
    optional={
        "n": shapes(st.integers(-5, 5) | st.just(0.5)),
        "l": shapes(
            st.lists(shapes(st.fixed_dictionaries({}, optional={"s": shapes(st.text("a", max_size=1))})), max_size=2)
        ),
        "m": shapes(
            st.fixed_dictionaries(
                {}, optional={"a": shapes(st.lists(st.integers(0, 2**64 - 1), max_size=2)), "b": st.booleans()}
            )
        ),
    },
)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(st.lists(NESTED, min_size=1, max_size=2), min_size=1, max_size=3))
def test_unifying_blocks_equals_reading_them_as_one(blocks):
    together = values.to_table([record for block in blocks for record in block])
    apart = schemas.concat([values.to_table(block) for block in blocks], "here")
    assert apart.schema == together.schema
    assert apart.to_pylist() == together.to_pylist()
