"""The hf format and the features it carries, against datasets itself."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from datasets import Array2D, Array3D, Audio, ClassLabel, Features, Image, Json, LargeList, List, Value

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, features, values
from shardwright.formats.hf import HuggingFace
from support.building import quick_build, tree
from support.shards import input_files, input_tables, read_back, records_in, save

LABELS = ClassLabel(names=["cat", "dog"])
FEATURES = Features(
    {
        "label": LABELS,
        "image": Image(),
        "audio": Audio(sampling_rate=8000, decode=False),
        "mel": Array2D((None, 2), "float32"),
        "frames": List(Array3D((1, 1, 2), "uint8")),
        "objects": LargeList({"kind": LABELS, "box": List(Value("float32"), length=2)}),
        "extra": {"any": Json(), "_type": Value("string")},
        "when": Value("timestamp[ms, tz=UTC]"),
    }
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A dataset with every sort of feature, saved by datasets."""
    picture = io.BytesIO()
    PIL.Image.new("RGB", (3, 2), "red").save(picture, "png")
    rows = [
        {
            "label": row % 2,
            "image": {"bytes": picture.getvalue(), "path": None},
            "audio": {"bytes": b"RIFF", "path": "a.wav"},
            "mel": [[0.5, row]] * (row + 1),
            "frames": [[[[row, 2]]]] * (row + 1),
            "objects": [{"kind": 1, "box": [0.5, 1.5]}],
            "extra": {"any": '{"a": [1, "b"]}', "_type": "x"},
            "when": row,
        }
        for row in range(4)
    ]
    stored = pa.Table.from_pylist(rows, features.with_features(FEATURES.arrow_schema))
    folder = tmp_path_factory.mktemp("saved")
    datasets.Dataset(stored.cast(FEATURES.arrow_schema)).save_to_disk(folder, num_shards=2)
    return folder


def test_features_survive_hf_to_hf(saved, tmp_path):
    before = tree(saved)
    table = pa.concat_tables(input_tables(saved))
    save(tmp_path, "hf", [table[:1], table[1:]])
    theirs, ours = datasets.load_from_disk(saved), datasets.load_from_disk(tmp_path)

    assert ours.features == theirs.features == FEATURES
    assert list(ours) == list(theirs)
    assert ours[0]["image"].size == (3, 2)
    assert datasets.Dataset.from_file(str(tmp_path / "data-00000.arrow")).features == FEATURES
    assert pa.concat_tables(input_tables(tmp_path)).equals(table, check_metadata=True)
    assert tree(saved) == before


def with_doubled_label(record):
    return record | {"double": 2 * record["label"]}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("steps", [[], [{"map": {"function": with_doubled_label}}]], ids=["no steps", "map"])
def test_features_survive_a_build(shuffle, steps, saved, tmp_path):
    keys = {"steps": steps, "shuffle": shuffle, "chunk": {"rows": 3}, "output": {"format": "hf"}}
    ours = datasets.load_from_disk(quick_build(tmp_path, inputs=str(saved), **keys).path).select_columns(list(FEATURES))
    assert ours.features == FEATURES
    assert sorted(ours, key=lambda row: row["when"]) == list(datasets.load_from_disk(saved))


def test_features_survive_hf_to_parquet(saved, tmp_path):
    table = pa.concat_tables(input_tables(saved))
    save(tmp_path / "out", "parquet", [table])
    ours = datasets.Dataset.from_parquet(str(tmp_path / "out/train/shard-00000.parquet"), cache_dir=tmp_path / "cache")
    assert ours.features == FEATURES
    assert list(ours) == list(datasets.load_from_disk(saved))
    assert pa.concat_tables(input_tables(tmp_path / "out")).equals(table, check_metadata=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hf", "parquet"])
def test_bytes_do_not_depend_on_whether_datasets_is_imported(name, saved, tmp_path):
    save(tmp_path / "with", name, input_tables(saved))
    script = (
        "import sys; from support.shards import *;"
        "save(sys.argv[1], sys.argv[2], input_tables(sys.argv[3])); assert 'datasets' not in sys.modules"
    )
    settings = {"PYTHONPATH": str(Path(__file__).parents[1]), "ARROW_PRE_1_0_METADATA_VERSION": "1"}
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "without", name, saved], env=os.environ | settings, check=True
    )
    assert tree(tmp_path / "with") == tree(tmp_path / "without")


def test_a_table_goes_to_datasets_and_back_in_memory(saved):
    table = pa.concat_tables(input_tables(saved))
    dataset = datasets.Dataset(table.cast(features.to_huggingface(table.schema)))
    assert dataset.features == FEATURES
    assert features.with_features(dataset.data.table).equals(table, check_metadata=True)


def test_only_a_feature_that_says_more_than_the_type_is_carried():
    schema = features.with_features(FEATURES.arrow_schema)
    assert [field.name for field in schema if not field.metadata] == ["when"]


@pytest.mark.parametrize(
    "feature",
    [
        datasets.Translation(["en", "de"]),
        datasets.TranslationVariableLanguages(["en", "de"]),
        datasets.Video(decode=False),
        datasets.Pdf(),
        datasets.Array5D((1, 2, 3, 4, 5), "bool"),
        Image(mode="L"),
        *map(Value, ["float16", "date64", "time32[s]", "duration[ns]", "decimal256(50, 2)", "fixed_size_binary[2]"]),
    ],
    ids=repr,
)
def test_other_features_go_there_and_back(feature):
    given = Features({"x": feature})
    assert Features.from_arrow_schema(features.to_huggingface(features.with_features(given.arrow_schema))) == given


def test_a_feature_that_a_step_has_outdated_is_dropped():
    schema = features.with_features(FEATURES.arrow_schema)
    changed = pa.schema([schema.field(name).with_type(pa.float64()) for name in ("label", "image", "mel")])
    assert set(map(repr, Features.from_dict(features.describe(changed)).values())) == {"Value('float64')"}


def test_features_as_older_releases_spelt_them_are_the_same_features():
    label = {"names": ["cat", "dog"], "id": None, "_type": "ClassLabel"}
    old = {
        "tags": {"feature": label, "length": -1, "id": None, "_type": "Sequence"},
        "objects": [{"kind": label}],
        "columns": {"feature": {"kind": label}, "_type": "Sequence"},
    }
    new = Features.from_dict(old)
    assert new["columns"] == {"kind": List(LABELS)}
    plain = new.arrow_schema.remove_metadata()
    assert features.with_features(plain, old).equals(features.with_features(new.arrow_schema), check_metadata=True)


def test_class_names_in_the_description_win_and_change_the_digest(tmp_path):
    datasets.Dataset.from_dict({"label": [0]}, Features({"label": LABELS})).save_to_disk(tmp_path)
    (before,) = input_files(tmp_path)
    info = tmp_path / "dataset_info.json"
    info.write_text(info.read_text().replace("cat", "cow"))
    (after,) = input_files(tmp_path)

    assert before.source.scan(before).parts[0].digest != after.source.scan(after).parts[0].digest
    stored = input_tables(tmp_path)[0].schema.field("label").metadata[arrays.FEATURE]
    assert json.loads(stored)["names"] == datasets.load_from_disk(tmp_path).features["label"].names == ["cow", "dog"]


def test_splits_open_as_a_dataset_dict_and_each_alone(tmp_path):
    save(tmp_path, "hf", {"held-out": [pa.table({"x": [1]})], "train": [pa.table({"x": [2]}), pa.table({"x": [3]})]})
    both = datasets.load_from_disk(tmp_path)
    assert {split: list(each["x"]) for split, each in both.items()} == {"held-out": [1], "train": [2, 3]}
    assert datasets.load_from_disk(tmp_path / "train").split == "train"


def test_a_dataset_dict_is_an_input(tmp_path):
    parts = {"train": datasets.Dataset.from_dict({"x": [1, 2]}), "other": datasets.Dataset.from_dict({"x": [3]})}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    assert records_in(input_tables(tmp_path, split="other")) == [{"x": 3}]
    assert records_in(input_tables(tmp_path / "train")) == [{"x": 1}, {"x": 2}]


def test_map_never_serves_the_previous_contents_results(tmp_path):
    for number in (1, 2):
        save(tmp_path, "hf", [pa.table({"x": [number]})])
        assert datasets.load_from_disk(tmp_path).map(lambda row: {"y": row["x"]})[0]["y"] == number


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_arrays_reach_datasets_as_nested_lists_of_their_dtype(batch_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(HuggingFace, "batch_bytes", batch_bytes)
    boxes = [None, None, np.ones((2, 4), "float32"), np.ones((0, 4), "float32"), None]
    records = [{"boxes": each, "crops": [{"box": each}] * (each is not None)} for each in boxes]
    table = values.to_table(records)
    dataset = save(tmp_path, "hf", [table[:1], table[1:4], table[4:]])

    opened = datasets.load_from_disk(tmp_path)
    grid = List(List(Value("float32")))
    assert opened.features == {"boxes": grid, "crops": List({"box": grid})}
    assert list(opened["boxes"]) == [None if each is None else each.tolist() for each in boxes]
    assert opened[2]["crops"] == [{"box": boxes[2].tolist()}]
    assert repr(read_back(dataset)) == repr(records)


def test_a_split_whose_arrays_are_all_null_opens(tmp_path):
    table = values.to_table([{"x": None}, {"x": np.ones(2, "int8")}])
    save(tmp_path, "hf", {"val": [table[:1]], "train": [table[1:]]})
    opened = datasets.load_from_disk(tmp_path)
    assert (list(opened["val"]), list(opened["train"])) == ([{"x": None}], [{"x": [1, 1]}])


def test_arrays_whose_rank_differs_between_chunks_are_refused(tmp_path):
    with pytest.raises(DataError, match="'x' holds arrays of rank 1 and of rank 2"):
        save(tmp_path, "hf", [values.to_table([{"x": np.ones(shape)}]) for shape in ((2,), (2, 2))])


def test_what_lies_under_a_null_does_not_reach_the_bytes(tmp_path):
    for hidden in (1, 2):
        column = pa.array(np.array([hidden, 5]), mask=np.array([True, False]))
        save(tmp_path / str(hidden), "hf", [pa.table({"x": column})])
    assert tree(tmp_path / "1") == tree(tmp_path / "2")


@pytest.fixture
def three_batches(tmp_path):
    datasets.Dataset.from_dict({"x": range(2500)}).save_to_disk(tmp_path)
    return tmp_path / "data-00000-of-00001.arrow"


def test_a_big_shard_is_read_in_parts_of_known_rows(three_batches, monkeypatch):
    monkeypatch.setattr("shardwright.sources.dataset.PART_BYTES", 1000)
    (file,) = input_files(three_batches.parent)
    assert [part.rows for part in file.source.scan(file).parts] == [1000, 1000, 500]
    assert records_in(input_tables(three_batches.parent)) == [{"x": x} for x in range(2500)]


def test_a_stream_cut_between_two_batches_is_not_taken_for_whole(three_batches):
    with pa.OSFile(str(three_batches)) as stream:
        pa.ipc.open_stream(stream).read_next_batch()
        end = stream.tell()
    os.truncate(three_batches, end)
    with pytest.raises(DataError, match=f"{three_batches.name} is cut off"):
        input_tables(three_batches.parent)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ('{"_data_files": [{"filename": "gone.arrow"}]}', r"gone\.arrow is missing"),
        ('{"_data_files": [{"filename": "../other.arrow"}]}', "outside its folder"),
        ('{"_data_files": [{"filen', r"state\.json is damaged"),
    ],
)
def test_a_wrong_index_fails_by_name(state, message, three_batches):
    three_batches.with_name("state.json").write_text(state)
    with pytest.raises(DataError, match=message):
        input_files(three_batches.parent)
