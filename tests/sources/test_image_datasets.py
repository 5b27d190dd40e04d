"""Class folders, and datasets that name their files: the shards hold the images, with their labels and splits."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import datasets
import PIL.Image
import pyarrow.parquet as pq
import pytest
import webdataset

import shardwright as sw
from shardwright import sources
from shardwright.cli.starter import write_recipe
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from support.building import built_from, manifest_of, quick_build, warnings_in, write_jsonl
from support.inputs import read, save, told, with_bad_as_none
from support.pictures import encoded, shown

FILES = {
    "train/cat/1.jpg": encoded(1, "jpeg"),
    "train/cat/1.png": encoded(2),
    "train/dog/3.JPEG": encoded(3, "jpeg"),
    "val/bird/4.png": encoded(4),
    "val/dog/5.jpg": encoded(5, "jpeg"),
}
TRAIN = [data for name, data in FILES.items() if name.startswith("train")]


@pytest.fixture
def pets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in FILES.items():
        save(tmp_path / "pets" / name, data)
    return tmp_path / "pets"


@pytest.fixture
def imagefolder(pets):
    return datasets.load_dataset("imagefolder", data_dir=str(pets), cache_dir=str(pets.parent / "cache"))


def test_init_gives_class_folders_labels_splits_and_one_field(pets):
    save(pets / "test/6.png", encoded(6))
    save(pets / "notes/7.png", encoded(7))
    recipe = write_recipe("pets")
    assert "Not read: notes" in Path(recipe).read_text()
    built_from(recipe)
    found = datasets.load_dataset(str(Path("pets-shards/latest").resolve()), cache_dir="cache")
    assert {name: list(split["label"]) for name, split in found.items()} == {
        "train": [1, 1, 2],
        "validation": [0, 2],
        "test": [None],
    }
    assert found["train"].features["label"].names == ["bird", "cat", "dog"]
    assert [shown(row["image"]) for row in found["train"]] == list(map(shown, TRAIN))
    assert found["train"].column_names == ["__key__", "image", "label"]
    save(pets / "train/ant/8.png", encoded(8))
    with pytest.raises(sw.DataError, match=r"8\.png, row 1: field 'label' holds 'ant', which is not .*: bird, cat"):
        built_from(recipe)


@pytest.mark.parametrize("stray", ["val/dog/5.txt", "val/preview.png"])
def test_init_names_a_split_that_it_cannot_label(pets, capsys, stray):
    save(pets / stray, encoded(6) if stray.endswith("png") else "a note")
    write_recipe("pets")
    said = capsys.readouterr().err
    assert said.count("get no label") == 1 and "the records of pets/val get no label" in said


@pytest.mark.parametrize(
    ("table", "right", "wrong", "rival"),
    [
        ("id,image_id\n1,2\n2,1\n", ["images/2.png", "images/1.png"], [], "images/{id}.png"),
        ("file\n1.png\n", ["train_images/1.png"], ["test_images/1.png"], "test_images/{file}"),
        ("name\na\n", ["images/a.png"], ["annotations/a.png"], "annotations/{name}.png"),
        ("label,name\n1,1\n1,2\n1,3\n", ["1.png", "2.png", "3.png"], [], None),
    ],
)
def test_init_attaches_the_likeliest_files_and_names_any_others_that_fit(pets, capsys, table, right, wrong, rival):
    save(pets.parent / "set/train.csv", table)
    for number, name in enumerate([*right, *wrong]):
        save(pets.parent / "set" / name, encoded(number))
    recipe, said = write_recipe("set"), capsys.readouterr().err
    assert f"the records also fit {rival}" in said if rival else "also fit" not in said
    assert [row["png"] for row in built_from(recipe)] == list(map(encoded, range(len(right))))


@pytest.mark.parametrize("each", [3, 300])
def test_dots_in_the_names_of_zipped_images_get_a_word_and_init_settles_them(pets, each):
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for name in (f"{kind}.{number}.png" for kind in ("cat", "dog") for number in range(each)):
            archive.writestr(name, encoded(1))
    if each == 3:
        (doubt,) = told(pets.parent / "photos.zip")
        assert "gives 2 records with the fields 0.png, 1.png, 2.png" in doubt
        assert not told(pets.parent / "photos.zip", key_ends="first_dot")
    assert len(built_from(write_recipe("photos.zip"))) == 2 * each


def test_init_makes_one_field_of_mixed_suffixes(pets):
    for name, data in zip(["1.jpg", "2.png", "3.JPEG"], TRAIN, strict=True):
        save(pets.parent / "loose" / name, data)
    assert [row["image"].bytes for row in built_from(write_recipe("loose"))] == TRAIN


def test_a_recipe_that_joins_splits_is_told(pets):
    (joined,) = told(pets)
    assert "the folders train, val of" in joined
    assert told(f"{pets}/{{train,val}}/**") == []
    assert len(read(f"{pets}/{{train,val}}/**", fields_by="kind")) == 5


def test_kinds_take_sidecars_and_refuse_what_is_no_image(tmp_path):
    files = {"1.JPG": TRAIN[0], "1.wav": b"RIFF....WAVE", "1.txt": "one", "2.jpg": b"<html>"}
    for name, data in files.items():
        save(tmp_path / name, data)
    records = read(tmp_path, fields_by="kind")
    assert with_bad_as_none(records) == [
        {
            "__key__": "1",
            "audio": sw.Audio(tmp_path / "1.wav"),
            "image": {"bytes": TRAIN[0], "path": "1.JPG"},
            "txt": "one",
        },
        None,
    ]
    assert records[1].reason.startswith("2.jpg is not a valid image file")


@pytest.mark.slow
def test_convert_keeps_the_splits_of_folders(tmp_path):
    for name, count in [("train", 3), ("Test", 1)]:
        write_jsonl(tmp_path / "raw" / name / "a.jsonl", [{"n": n} for n in range(count)])
    result = sw.convert(tmp_path / "raw", tmp_path / "raw/out", format="hf", workers=1)
    assert datasets.load_from_disk(result.path).num_rows == {"train": 3, "test": 1}
    assert sw.convert(tmp_path / "raw", tmp_path / "raw/out", format="hf", workers=1).digest == result.digest


def test_an_imagefolder_dataset_gives_shards_that_outlive_its_files(pets, imagefolder, capfd):
    saved = quick_build(pets.parent, inputs=imagefolder, output={"path": "hf", "format": "hf"})
    tars = quick_build(pets.parent, inputs=imagefolder, output={"path": "tars", "format": "webdataset"})
    save(pets / "train/dog/3.JPEG", encoded(9, "jpeg"))
    edited = quick_build(pets.parent, inputs=imagefolder, output={"path": "hf", "format": "hf"})
    assert (edited.pieces_built, sw.open(edited)[2]["image"].bytes) == (1, encoded(9, "jpeg"))
    shutil.rmtree(pets)
    assert verify(locate(saved.path), 1).startswith("ok") and "warning" not in capfd.readouterr().err

    found = datasets.load_from_disk(saved.path)
    assert found.num_rows == imagefolder.num_rows == {"train": 3, "validation": 2}
    assert found["train"].features == imagefolder["train"].features
    assert [shown(row["image"]) for row in found["train"]] == list(map(shown, TRAIN))
    assert [row["image"].path for row in sw.open(saved)] == ["1.jpg", "1.png", "3.JPEG"]
    samples = webdataset.WebDataset(list(map(str, Path(tars.path).glob("train/*.tar"))), shardshuffle=False)
    assert [shown(image) for (image,) in samples.decode("pil").to_tuple("image.jpg;image.png")] == list(
        map(shown, TRAIN)
    )


def test_steps_see_the_paths_and_a_file_that_is_gone_is_a_bad_record(pets, imagefolder):
    def moved(record):
        return {"picture": record["image"], "exists": Path(record["image"]["path"]).is_absolute()}

    (pets / "train/cat/1.png").unlink()
    keys = {"inputs": imagefolder["train"], "steps": [{"map": {"function": moved}}]}
    with pytest.raises(sw.DataError, match=r"row 2: .*there is no file '1\.png'"):
        quick_build(pets.parent, **keys)
    rows = list(sw.open(quick_build(pets.parent, **keys, on_bad_record="skip")))
    assert [(row["picture"].bytes, row["exists"]) for row in rows] == [(TRAIN[0], True), (TRAIN[2], True)]


def test_files_are_embedded_from_lists_archives_and_beside_embedded_ones(pets):
    with zipfile.ZipFile("pets.zip", "w") as archive:
        archive.writestr("a/b.png", TRAIN[1])
    first = str(pets / "train/cat/1.jpg")
    columns = {
        "image": [{"bytes": TRAIN[2], "path": "held.jpg"}, first],
        "pages": [[f"zip://a/b.png::{pets.parent}/pets.zip"], []],
    }
    features = datasets.Features(image=datasets.Image(mode="L"), pages=datasets.List(datasets.Image()))
    dataset = datasets.Dataset.from_dict(columns, features)
    result = quick_build(pets.parent, inputs=dataset, output={"format": "hf"})
    assert list(sw.open(result)) == [
        {"image": {"bytes": TRAIN[2], "path": "held.jpg"}, "pages": [{"bytes": TRAIN[1], "path": "b.png"}]},
        {"image": {"bytes": TRAIN[0], "path": "1.jpg"}, "pages": []},
    ]
    assert datasets.load_from_disk(result.path).features == features
    with zipfile.ZipFile("pets.zip", "w") as archive:
        archive.writestr("a/b.png", encoded(9))
    assert sw.open(quick_build(pets.parent, inputs=dataset))[0]["pages"][0].bytes == encoded(9)


def test_a_file_that_names_images_needs_attach(pets, imagefolder, capfd):
    pq.write_table(imagefolder["train"].data.table, "pets/table.parquet")
    with pytest.raises(
        sw.DataError, match=r"row 1: field 'image' names files .*`attach: \{image: \"\{image.path\}\"\}`"
    ):
        quick_build(pets.parent, inputs="pets/table.parquet")
    given = {"path": "pets/table.parquet", "attach": {"image": "{image.path}"}, "schema": {"image": "image"}}
    assert [row["image"].bytes for row in sw.open(quick_build(pets.parent, inputs=given))] == TRAIN
    named = quick_build(pets.parent, inputs={"path": "pets/table.parquet", "schema": {"image.path": "string"}})
    assert sw.open(named)[0]["image"] == {"bytes": None, "path": str(pets / "train/cat/1.jpg")}

    urls = datasets.Dataset.from_dict({"image": ["https://127.0.0.1/a.jpg"]}, datasets.Features(image=datasets.Image()))
    pq.write_table(urls.data.table, "urls.parquet")
    assert sw.open(quick_build(pets.parent, inputs="urls.parquet"))[0]["image"]["path"] == "https://127.0.0.1/a.jpg"
    assert "the shards hold their URLs" in capfd.readouterr().err
    verify(locate("out"), 1)
    assert "field 'image' names files that the shards do not hold" in capfd.readouterr().err


def test_images_that_a_dataset_holds_keep_their_layout_until_declared(tmp_path, capfd):
    dataset = datasets.Dataset.from_dict({"image": TRAIN[:1]}, datasets.Features(image=datasets.Image()))

    def members(**keys):
        output = {"format": "webdataset", "members": keys.pop("members", None)}
        result = quick_build(tmp_path, inputs={"path": dataset} | keys, output=output)
        (sample,) = webdataset.WebDataset(list(map(str, Path(result.path).glob("*.tar"))), shardshuffle=False)
        return {name for name in sample if not name.startswith("__")}, "schema: {" in capfd.readouterr().err

    assert members() == ({"image.bytes", "json"}, True)
    assert members(schema={"image": "image"}) == ({"image.jpg"}, False)
    assert members(members={"jpg": "image"}) == ({"jpg"}, False)
    for format in ("mds", "jsonl"):  # which never took the struct
        result = quick_build(tmp_path, inputs=dataset, output={"path": format, "format": format})
        assert manifest_of(result.path)["schema"] == {"image": "image"}


def test_schema_declares_images_sounds_and_class_labels(pets):
    save(pets / "a.flac", b"fLaC")
    save(pets / "meta.csv", "file,sound,label,grade\ntrain/cat/1.jpg,a.flac,dog,5\nval/bird/4.png,a.flac,0,1\n")
    schema = {"image": "image", "sound": "audio", "label": {"class_label": ["cat", "dog"]}}
    schema["grade"] = {"class_label": [5, 1]}
    given = {"path": "pets/meta.csv", "attach": {"image": "{file}", "sound": "{sound}"}, "schema": schema}
    found = datasets.load_from_disk(quick_build(pets.parent, inputs=given, output={"format": "hf"}).path)
    assert found.features["sound"] == datasets.Audio() and found.features["label"].names == ["cat", "dog"]
    assert (list(found["label"]), list(found["grade"])) == ([1, 0], [0, 1])
    assert isinstance(found.remove_columns("sound")[1]["image"], PIL.Image.Image)
    with pytest.raises(sw.DataError, match="does not fit image: `attach` reads"):
        quick_build(pets.parent, inputs={"path": "pets/meta.csv", "schema": {"file": "image"}})


def test_class_labels_nest_and_follow_their_names(tmp_path):
    def label(*names):
        return {"class_label": list(names)}

    steps = [{"cast": {"fields": {"boxes[].kind": label("a", "b")}}}]
    first = quick_build(tmp_path, inputs=[{"boxes": [{"kind": "b"}, {"kind": -1}]}], steps=steps)
    for names, numbers in [(("b", "c", "a"), [0, -1]), (("x", "y"), [1, -1])]:
        given = {"path": first, "schema": {"boxes[].kind": label(*names)}}
        found = datasets.load_from_disk(quick_build(tmp_path, inputs=given, output={"path": "b", "format": "hf"}).path)
        assert [box["kind"] for box in found[0]["boxes"]] == numbers
        assert found.features["boxes"].feature["kind"].names == list(names)
    with pytest.raises(sw.DataError, match="cannot be applied to 'x' while field 'y' holds both"):
        list(sources.shape([[{"x": "a", "y": 1}, {"x": "b", "y": "?"}]], None, {"x": label("a", "b")}))
    for spec, message in [
        ("class_label", "needs the classes' names"),
        (label("a", "a"), "twice"),
        (label(True), "quotes"),
    ]:
        with pytest.raises(sw.RecipeError, match=message):
            quick_build(tmp_path, inputs=[{"x": "a"}], steps=[{"cast": {"fields": {"x": spec}}}])


WITHOUT_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["PIL", "torch", "datasets", "litdata"]))
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import shardwright as sw

source = {"path": "pets/train", "fields_by": "kind", "label_field": "y"}
source["schema"] = {"y": {"class_label": ["cat", "dog"]}}
run = {"executor": ThreadPoolExecutor(1)}
for format in ["litdata", "mds", "webdataset", "hf", "jsonl", "parquet"]:
    source = sw.build(sw.Recipe(inputs=source, output={"path": format, "format": format}, run=run))
    assert [(row["image"].suffix, row["y"]) for row in sw.open(source)] == [("jpg", 0), ("png", 0), ("jpg", 1)]
assert sw.optimize(lambda n: np.arange(n), [3], "tokens", item_loader=sw.TokensLoader(), num_workers=1).rows == 1
try:
    sw.open(source)[0]["image"].to_pil()
except sw.RecipeError as error:
    print(error)
"""


@pytest.mark.slow
def test_no_reader_or_image_library_is_needed_to_build(pets):
    done = subprocess.run([sys.executable, "-c", WITHOUT_LIBRARIES], capture_output=True, text=True)
    assert "install pillow" in done.stdout, done.stdout + done.stderr


def test_a_stray_picture_costs_only_its_own_label_and_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate([*(f"{kind}/{n}.png" for kind in ("cat", "dog") for n in range(5)), "preview.png"]):
        save(tmp_path / "pets" / name, encoded(number))
    assert [each["label"] for each in built_from(write_recipe("pets"))] == [0] * 5 + [1] * 5 + [None]
    assert "preview.png: in no class's folder, so 'label' is null there" in warnings_in(capsys)[-1]
