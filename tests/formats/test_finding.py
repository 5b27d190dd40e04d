"""Which folders are datasets, and what a build reads from them."""

import json
import os
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.storage import LocalPath, locate
from shardwright.formats.finding import find_dataset
from support.shards import documents, input_files, input_tables, read_back, records_in, save


def numbers(*values):
    return pa.table({"x": values})


def xs(path, **options):
    return [record["x"] for record in records_in(input_tables(path, **options))]


def save_as_another_writer(folder, chunks):
    save(folder, "hf", chunks)
    (folder / "manifest.json").unlink()


def publish(output, version, chunks):
    save(output / "versions" / version, "parquet", chunks)
    (output / "latest").unlink(missing_ok=True)
    (output / "latest").symlink_to(f"versions/{version}")


def lay_out(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".npy"):
            np.save(folder / name, np.arange(3, dtype="uint16"))
        else:
            (folder / name).write_text("{}")


def names_by_split(dataset):
    return {split: [shard.location.name for shard in shards] for split, shards in dataset.splits.items()}


@pytest.mark.parametrize("path", ["", "latest", "versions/one"])
def test_latest_is_resolved_once(path, tmp_path):
    publish(tmp_path, "one", [numbers(1)])
    dataset = find_dataset(locate(tmp_path / path))
    publish(tmp_path, "two", [numbers(2)])
    assert dataset.folder == locate(tmp_path / "versions/one")
    assert read_back(dataset) == [{"x": 1}]


@pytest.mark.parametrize("path", ["val", "latest/val", "versions/one/val"])
def test_one_splits_folder_is_that_split_with_its_checksums(path, tmp_path):
    publish(tmp_path, "one", {"val": [numbers(1)], "train": [numbers(2)]})
    assert xs(tmp_path / path) == [1]
    assert all(file.source.checksums for file in input_files(tmp_path / path))


def test_a_split_must_be_named_if_there_are_several(tmp_path):
    save(tmp_path, "parquet", {"val": [numbers(1)], "train": [numbers(2)]})
    with pytest.raises(RecipeError, match="has the splits val, train: pick one with `split`"):
        input_files(tmp_path)
    with pytest.raises(RecipeError, match="no split 'trian': did you mean 'train'"):
        input_files(tmp_path, split="trian")


def test_names_and_so_record_ids_do_not_depend_on_the_version(tmp_path):
    for version in ("one", "two"):
        publish(tmp_path / "a", version, [numbers(1)])
        assert [file.name for file in input_files(tmp_path / "a")] == ["train/shard-00000.parquet"]
        assert [file.name for file in input_files(tmp_path)] == ["a/train/shard-00000.parquet"]


def test_a_named_format_must_be_the_datasets(tmp_path):
    save(tmp_path, "parquet", [numbers(1)])
    assert xs(tmp_path, format="parquet") == [1]
    assert input_files(tmp_path, format="text") is None
    with pytest.raises(RecipeError, match="in the format parquet, not hf"):
        input_files(tmp_path, format="hf")


def test_an_unknown_option_is_refused(tmp_path):
    save(tmp_path, "parquet", [numbers(1)])
    assert input_files(tmp_path, allow_pickle=True)[0].source.allow_pickle
    with pytest.raises(RecipeError, match="did you mean 'allow_pickle'"):
        input_files(tmp_path, allow_pickles=True)


def test_a_folder_of_saved_datasets_is_joined_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        save_as_another_writer(tmp_path / f"part.{number}", [numbers(number)])
    save(tmp_path / "part.3", "hf", [numbers(3)])
    lay_out(tmp_path, "README.md", ".DS_Store", "part.3.work/cache", "_SUCCESS")
    assert xs(tmp_path) == [1, 2, 3, 10]
    assert input_files(tmp_path)[-1].name == "part.10/data-00000.arrow"


def test_a_folder_of_dataset_dicts_is_joined_split_by_split(tmp_path):
    for number in (1, 2):
        save_as_another_writer(tmp_path / str(number), {"train": [numbers(number)], "test": [numbers(-number)]})
    assert (xs(tmp_path, split="train"), xs(tmp_path, split="test")) == ([1, 2], [-1, -2])


def test_sub_folders_named_as_splits_are_splits(tmp_path):
    for number, name in enumerate(["train/0", "train/1", "holdout"]):
        save_as_another_writer(tmp_path / name, [numbers(number)])
    assert (xs(tmp_path, split="train"), xs(tmp_path, split="holdout")) == ([0, 1], [2])


def test_the_builds_own_output_is_passed_over(tmp_path):
    save_as_another_writer(tmp_path / "a", [numbers(1)])
    save(tmp_path / "out", "parquet", [numbers(2)])
    with pytest.raises(DataError, match=r"is hf and .* is parquet"):
        find_dataset(locate(tmp_path))
    assert read_back(find_dataset(locate(tmp_path), skip=[locate(tmp_path / "out")])) == [{"x": 1}]


@pytest.mark.parametrize("unfinished", ["1", "2"])
def test_an_interrupted_save_among_saved_datasets_is_an_error(unfinished, tmp_path):
    for name in "123":
        save_as_another_writer(tmp_path / name, [numbers(1)])
    (tmp_path / unfinished / "state.json").unlink()
    with pytest.raises(DataError, match=f"{unfinished} has .arrow files but no index"):
        input_files(tmp_path)


def test_a_split_that_a_dataset_dict_lists_must_be_there(tmp_path):
    save_as_another_writer(tmp_path, {"train": [numbers(1)]})
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": ["train", "test"]}))
    with pytest.raises(DataError, match="lists the split 'test'"):
        input_files(tmp_path)


def test_token_shards_are_picked_by_the_split_in_their_name(tmp_path):
    shards = {"train": ["edu_train_2.npy", "edu_train_10.npy"], "val": ["pretrain_val_0.npy"]}
    sidecars = ["train_lengths.npy", "edu_train_2.npy.json", "edu_train_11.npy.tmp", "meta.pkl", ".x_val_1.npy"]
    lay_out(tmp_path, *shards["train"], *shards["val"], "shard_held-out_000003.npy", *sidecars)
    assert names_by_split(find_dataset(locate(tmp_path))) == shards | {"held-out": ["shard_held-out_000003.npy"]}
    assert input_files(tmp_path / "pretrain_val_0.npy", split="train") == []


@pytest.mark.parametrize("size", [0, 130])
def test_a_cut_off_first_token_shard_is_reported(size, tmp_path):
    lay_out(tmp_path, "train_0.npy", "train_1.npy")
    os.truncate(tmp_path / "train_0.npy", size)
    with pytest.raises(DataError, match=r"train_0\.npy is (cut off|damaged)"):
        input_tables(tmp_path)


def test_a_megatron_index_is_part_of_the_input(tmp_path):
    digests = set()
    for name, table in {"a": documents([1], [2, 3]), "b": documents([1, 2], [3])}.items():
        save(tmp_path / name, "megatron", [table], filename="{index}.bin")
        (file,) = input_files(tmp_path / name / "0.bin")
        assert list(file.companions) == [str(tmp_path / name / "0.idx")]
        digests.add(file.source.scan(file).parts[0].digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    "names",
    [
        [],
        ["a.jsonl", "b.parquet"],
        ["train/a.jsonl", "test/a.jsonl"],
        ["manifest.json", "state.json", "index.json"],
        ["train.jsonl", "labels_train.npy"],
        ["a.txt", "b.txt", "labels.npy"],
        ["model.bin", "search.idx"],
    ],
)
def test_raw_files_are_no_dataset(names, tmp_path):
    lay_out(tmp_path, *names)
    assert input_files(tmp_path) is None


def test_raw_files_beside_a_dataset_are_not_passed_over(tmp_path):
    save(tmp_path / "out", "parquet", [numbers(1)])
    lay_out(tmp_path, "story.jsonl")
    with pytest.raises(RecipeError, match=r"both the parquet dataset out and story\.jsonl"):
        input_files(tmp_path)
    assert input_files(tmp_path, format="jsonl") is None
    assert find_dataset(locate(tmp_path), skip=[locate(tmp_path / "out")]) is None


def test_naming_the_format_passes_over_notes_beside_saved_datasets(tmp_path):
    save_as_another_writer(tmp_path / "part", [numbers(1)])
    lay_out(tmp_path, "notes.txt", "stats.json")
    assert xs(tmp_path, format="hf") == [1]


def test_a_raw_folder_costs_a_few_requests_however_big(tmp_path):
    requests = []

    @dataclass(frozen=True)
    class Counted(LocalPath):
        def __getattribute__(self, name):
            if name in ("stat", "children", "walk", "open"):
                requests.append(name)
            return super().__getattribute__(name)

    lay_out(
        tmp_path, *(f"{outer}/{inner}/{leaf}.bin" for outer in range(20) for inner in range(5) for leaf in range(5))
    )
    lay_out(tmp_path, *(f"{number}.bin" for number in range(100)))
    assert find_dataset(Counted(str(tmp_path))) is None
    assert 0 < len(requests) < 25
