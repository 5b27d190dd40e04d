"""WebDataset, against the readers of webdataset, wids, tarfile and numpy."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records import arrays, values
from support.building import tree
from support.exact import exactly, refused_mutations
from support.shards import input_tables, read_back, records_in, save, writer


def tars_of(dataset):
    return [shard.location.url for shards in dataset.splits.values() for shard in shards]


def their_samples(dataset):
    samples = webdataset.WebDataset(tars_of(dataset), shardshuffle=False).decode()
    return [
        {key: each for key, each in sample.items() if key not in ("__url__", "__local_path__")} for sample in samples
    ]


def saved(folder, records, **options):
    return save(folder, "webdataset", [values.to_table(records)], **options)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_by_default_bytes_and_arrays_get_members_and_the_rest_share_one(compression, tmp_path):
    mel = np.arange(6, dtype=np.float32).reshape(2, 3)
    full = {"wav": b"RIFF", "txt": "é", "cls": 3, "Mel Bins": mel, "id": b"\xff", "n": 2**63 - 1, "score": float("nan")}
    full["image"] = {"bytes": b"PNG", "path": None}
    records = [full, full | {"wav": None, "Mel Bins": None, "txt": ""}]
    dataset = saved(tmp_path, records, compression=compression)

    sample = {"txt": "", "cls": 3, "id.bin": b"\xff", "image.bytes": b"PNG"}
    sample["json"] = {"n": 2**63 - 1, "score": float("nan"), "image.path": None}
    first = sample | {"__key__": "train-00000-000000", "wav": b"RIFF", "txt": "é", "mel.bins.npy": mel}
    assert exactly(their_samples(dataset)) == exactly([first, sample | {"__key__": "train-00000-000001"}])
    assert exactly(read_back(dataset)) == exactly(records)


def test_members_pick_fields_and_encodings(tmp_path):
    record = {
        "image": {"bytes": b"JPEG", "path": "a"},
        "caption": "c",
        "label": 1,
        "tags": ["t"],
        "raw": b"[1]",
        "x": 0,
    }
    members = {
        "jpg": "image.bytes",
        "txt": ["caption"],
        "cls": "label",
        "a.json": "tags",
        "b.json": ["tags"],
        "json": "raw",
    }
    dataset = saved(tmp_path, [record], members=members)

    expected = {"jpg": b"JPEG", "txt": "c", "cls": 1, "a.json": ["t"], "b.json": {"tags": ["t"]}, "json": [1]}
    assert their_samples(dataset) == [expected | {"__key__": "train-00000-000000"}]
    assert read_back(dataset) == [
        {"image": {"bytes": b"JPEG"}, "caption": "c", "label": 1, "tags": ["t"], "raw": b"[1]"}
    ]


def test_npz_members_are_compressed_and_keep_shapes_and_dtypes(tmp_path):
    mels = [np.zeros((80, 300), np.float32), np.ones((0, 3), np.float32), None]
    table = pa.table(
        {
            "mel": values.to_array(mels, "mel"),
            "nested": pa.array([[[1, 2], [3, 4], [5, 6]], [[7]], []], pa.list_(pa.list_(pa.float16()))),
            "fixed": pa.array([[[1, 2]], [], None], pa.list_(pa.list_(pa.uint8(), 2))),
            "label": pa.array([1, 2, 3], pa.int32()),
        }
    )
    members = {"input.npz": ["mel", "nested", "fixed"], "labels.npz": "label", "npy": "nested"}
    dataset = save(tmp_path, "webdataset", [table], members=members)

    first, second, third = their_samples(dataset)
    nested = np.array([[1, 2], [3, 4], [5, 6]], np.float16)
    assert exactly(first["input.npz"]) == exactly({"mel": mels[0], "nested": nested, "fixed": np.uint8([[1, 2]])})
    assert exactly([first["npy"], first["labels.npz"]]) == exactly([nested, {"label": np.array(1, np.int32)}])
    assert [array.shape for array in second["input.npz"].values()] == [(0, 3), (1, 1), (0, 2)]
    assert list(third["input.npz"]) == ["nested"]
    with tarfile.open(tars_of(dataset)[0]) as tar, zipfile.ZipFile(tar.extractfile(tar.next())) as npz:
        assert npz.testzip() is None
        assert npz.getinfo("mel.npy").compress_size < mels[0].nbytes / 20
    assert exactly(read_back(dataset)) == exactly(values.to_records(table))


def test_a_hugging_face_array_feature_is_an_array_by_default(tmp_path):
    feature = {arrays.FEATURE: json.dumps({"shape": [1, 2], "dtype": "float32", "_type": "Array2D"})}
    schema = pa.schema([pa.field("mel", pa.list_(pa.list_(pa.float32())), metadata=feature)])
    dataset = save(tmp_path, "webdataset", [pa.table({"mel": [[[1, 2]]]}, schema)])
    assert exactly(their_samples(dataset)[0]["mel.npy"]) == exactly(np.float32([[1, 2]]))


@pytest.mark.parametrize(
    ("odd", "members"),
    [
        ([[1], [2, 3]], {"npz": ["odd"]}),
        ([1, None], {"npy": "odd"}),
        (["a"], {"npz": ["odd"]}),
        (np.zeros(2), {"json": ["odd"]}),
        (1.5, {"cls": "odd"}),
        ("text", {"pyd": "odd"}),
        (None, {"jpg": "odd"}),
        (1, {"cls": "old"}),
    ],
)
def test_a_field_that_its_member_cannot_hold_is_refused_by_name(odd, members, tmp_path):
    with pytest.raises(DataError, match="'odd'"):
        saved(tmp_path, [{"odd": odd}], members=members)


@pytest.mark.parametrize("members", [{}, {"../x": "a"}, {"JPG": "a"}, {"a" * 60: "a"}, {"txt": ["a", "b"]}, {"txt": 3}])
def test_members_that_cannot_work_are_refused_before_any_work(members):
    with pytest.raises(RecipeError, match=r"output\.members"):
        writer("webdataset", members=members)


def test_default_keys_are_unique_across_shards_and_splits(tmp_path):
    table = pa.table({"n": range(3000)})
    dataset = save(tmp_path, "webdataset", {"val": [table[:5]], "train": [table, table[:5]]})
    names = [name for file in tars_of(dataset) for name in tarfile.open(file).getnames()]  # noqa: SIM115
    assert len(set(names)) == len(names) == 3010


def test_a_template_makes_the_keys_even_of_records_that_have_one(tmp_path):
    table = pa.table({"__key__": ["a", "b"], "txt": ["x", "y"]})
    dataset = save(tmp_path, "webdataset", {"val": [table, table]}, key_template="{split}_{shard:02d}_{row}")
    assert [each["__key__"] for each in their_samples(dataset)] == ["val_00_0", "val_00_1", "val_01_0", "val_01_1"]
    assert read_back(dataset) == table.to_pylist() * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_template": "sample{index:06d}"}, r"\{index\} is none of"),
        ({"key_template": "{row:06d}"}, "two samples would get one key"),
        ({"key_template": "{shard}{row}"}, "two samples would get one key"),
        ({"key_template": "{shard}.{row}"}, "would misread the key '1.1'"),
        ({"key_template": "{shard}-{row:s}"}, "key_template: Unknown format code"),
        ({"key_template": "{shard:099d}-{row}"}, "is too long"),
        ({"key_template": "{shard}-{row}", "key": "n"}, "not both"),
    ],
)
def test_a_template_that_cannot_name_every_sample_is_refused(tmp_path, options, message):
    with pytest.raises(RecipeError, match=message):
        saved(tmp_path, [{"n": 1}], **options)


def test_tars_carry_no_clock_and_no_owner(tmp_path):
    (file,) = tars_of(saved(tmp_path, [{"txt": "a", "cls": 1}], compression="gzip"))
    with tarfile.open(file) as tar:
        assert {(each.mtime, each.uid, each.gid, each.uname, each.mode) for each in tar} == {(0, 0, 0, "", 0o444)}
    assert Path(file).read_bytes()[3:8] == bytes(5)


HARD_KEYS = [
    "a.b",
    "a.c",
    "a%2Eb",
    "../../x",
    "/etc/x",
    "a/b",
    "a\\b",
    "..",
    "",
    "__meta__",
    "x",
    "x",
    "x~2",
    "x",
    "\0\n",
]
HARD_KEYS += ["é" * 200 + "1", "é" * 200 + "2", "é" * 200 + "2", "y" * 95, "y" * 95, "y" * 96, "z" * 987]


def check_keys(folder, keys):
    records = [{"name": key, "txt": str(row), "cls": row} for row, key in enumerate(keys)]
    dataset = saved(folder, records, key="name", members={"txt": "txt", "cls": "cls"})
    samples = their_samples(dataset)
    assert [(each["txt"], each["cls"]) for each in samples] == [(str(row), row) for row in range(len(keys))]
    assert len({each["__key__"] for each in samples}) == len(keys)
    with tarfile.open(tars_of(dataset)[0]) as tar:
        assert all("/" not in name and name.count(".") == 1 and len(name.encode()) <= 100 for name in tar.getnames())
    assert read_back(dataset) == records


def test_no_key_breaks_a_sample_or_names_a_folder(tmp_path):
    check_keys(tmp_path, HARD_KEYS)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.text("._/~%2é", max_size=3).flatmap(lambda text: st.sampled_from([text, text * 40])), min_size=1))
def test_any_keys_read_back(tmp_path_factory, keys):
    check_keys(tmp_path_factory.mktemp("keys"), keys)


def test_plain_keys_and_the_keys_of_a_tar_are_kept(tmp_path):
    assert [each["__key__"] for each in their_samples(saved(tmp_path / "a", [{"n": -7}, {"n": 8}], key="n"))] == [
        "-7",
        "8",
    ]
    records = [{"__key__": "cat_01", "txt": "a"}]
    dataset = saved(tmp_path / "b", records)
    assert their_samples(dataset) == read_back(dataset) == records
    both = [{"__key__": "old", "id": "new"}]
    assert read_back(saved(tmp_path / "c", both, key="id")) == both
    with pytest.raises(DataError, match="'n' is null"):
        saved(tmp_path / "d", [{"n": 1}, {"n": None}], key="n")


@pytest.mark.slow
def test_wids_reads_any_sample_and_sees_a_rebuild_through_one_cache(tmp_path):
    import wids

    for word in ("old", "new"):
        table = pa.table({"name": HARD_KEYS, "txt": [f"{word} {row}" for row in range(len(HARD_KEYS))]})
        save(tmp_path / "out", "webdataset", [table[:9], table[9:]], key="name")
        dataset = wids.ShardListDataset(str(tmp_path / "out/shardindex.json"), cache_dir=str(tmp_path / "cache"))
        found = [dataset[row] for row in reversed(range(len(dataset)))][::-1]
        assert [{"name": each[".json"]["name"], "txt": each[".txt"]} for each in found] == table.to_pylist()


def written_by_webdataset(folder, samples):
    with webdataset.TarWriter(str(folder / "a.tar")) as tar:
        for sample in samples:
            tar.write(sample)
    index = {"wids_version": 1, "shardlist": [{"url": "a.tar", "nsamples": len(samples)}]}
    (folder / "dataset.json").write_text(json.dumps(index))


THEIRS = [
    {"__key__": f"k{n}", "txt": "é", "cls": n, "json": {"a": [n]}, "x.npy": np.ones((n, 2), np.float32), "jpg": b"J"}
    | {"input.npz": {"mel": np.zeros((2, n), np.int8)}}
    for n in range(4)
]


def test_a_dataset_with_a_wids_index_is_read_and_rewritten_with_the_same_members(tmp_path):
    written_by_webdataset(tmp_path, THEIRS)
    before, tables = tree(tmp_path), input_tables(tmp_path)
    assert exactly(records_in(tables)) == exactly(THEIRS)
    assert tree(tmp_path) == before
    assert exactly(their_samples(save(tmp_path / "out", "webdataset", tables))) == exactly(THEIRS)


def test_a_shard_that_is_not_what_the_wids_index_lists_fails_by_name(tmp_path):
    written_by_webdataset(tmp_path, THEIRS)
    index = tmp_path / "dataset.json"
    listed = index.read_text()
    for change, message in [(("4}", "5}"), r"a\.tar is damaged"), (("a.tar", "b.tar"), r"b\.tar is missing")]:
        index.write_text(listed.replace(*change))
        with pytest.raises(DataError, match=message):
            input_tables(tmp_path)


def test_pickles_stay_bytes_unless_the_input_allows_them(tmp_path):
    objects = io.BytesIO()
    np.save(objects, np.array([{"a": 1}]))
    written_by_webdataset(tmp_path, [{"__key__": "a", "pyd": {"a": 1}}])
    assert isinstance(records_in(input_tables(tmp_path))[0]["pyd"], bytes)
    assert records_in(input_tables(tmp_path, allow_pickle=True))[0]["pyd"] == {"a": 1}
    written_by_webdataset(tmp_path, [{"__key__": "a", "npy": objects.getvalue()}])
    with pytest.raises(DataError, match=r"a\.tar.*a\.npy.*allow_pickle: true"):
        input_tables(tmp_path)


def test_damage_anywhere_gives_records_or_an_error_with_the_name(tmp_path):
    dataset = saved(tmp_path, [each | {"__key__": "a.b"} for each in THEIRS[:2]])
    assert refused_mutations(dataset, 2, 400) > 200
