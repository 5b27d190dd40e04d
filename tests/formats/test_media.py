"""Images, sounds and videos, through each format's own reader."""

import base64
import io
import json
import random
import tarfile
import wave
from contextlib import suppress
from pathlib import Path

import datasets
import litdata
import numpy as np
import PIL.Image
import pytest
import torch
import webdataset
from litdata.streaming.serializers import AudioSerializer, ImageSerializer, JPEGArraySerializer

import shardwright as sw
from support import mosaic
from support.building import manifest_of, quick_build
from support.pictures import encoded, picture, pixels, shown

pytestmark = pytest.mark.filterwarnings("ignore:The given (buffer|NumPy array) is not writable")

FORMATS = ["parquet", "jsonl", "hf", "litdata", "webdataset", "mds"]
FILES = [encoded(0, "jpeg"), encoded(1, "png"), encoded(2, "webp")]
SAMPLES = np.array([[0, 0.5, -1], [1, 0, 0.25]])
CLIP = b"\0\0\0\x18ftypmp42 and so on"


def record(n):
    return {
        "drawn": picture(n),
        "photo": sw.Image(bytes=FILES[n]),
        "pages": [sw.Image(bytes=each) for each in FILES[: n + 1]],
        "sound": sw.Audio(array=SAMPLES, sampling_rate=8000 + n),
        "clip": sw.Video(bytes=CLIP),
        "n": n,
    }


def build(folder, function, inputs=range(3), format="parquet", **keys):
    output = {"format": format} | keys.pop("output", {})
    return quick_build(folder, inputs=inputs, steps=[{"map": {"function": function}}], output=output, **keys)


class WithPillow(ImageSerializer):
    """litdata decodes with torchvision, which has no build for a CPU-only torch here."""

    def deserialize(self, data):
        return PIL.Image.open(io.BytesIO(data))


def with_litdata(path):
    lists = JPEGArraySerializer()
    lists._jpeg_serializer = WithPillow()
    undecoded = AudioSerializer(decode="bytes")
    serializers = {"image": WithPillow(), "jpeg_array": lists, "audio": undecoded, "video": undecoded}
    return list(litdata.StreamingDataset(path, serializers=serializers))


def with_datasets(dataset):
    assert (dataset.features["sound"], dataset.features["clip"]) == (datasets.Audio(), datasets.Video())
    dataset = dataset.cast_column("sound", datasets.Audio(decode=False))
    rows = dataset.cast_column("clip", datasets.Video(decode=False)).to_iterable_dataset()
    return [row | {name: row[name]["bytes"] for name in ("sound", "clip")} for row in rows]


def with_webdataset(path):
    found = []
    for sample in webdataset.WebDataset(list(map(str, Path(path).glob("*.tar"))), shardshuffle=False).decode("pil"):
        n, suffixes = sample["json"]["n"], ["jpg", "png", "webp"]
        pages = [sample[f"pages.{place}.{suffixes[place]}"] for place in range(n + 1)]
        media = {"drawn": "drawn.png", "photo": f"photo.{suffixes[n]}", "sound": "sound.wav", "clip": "clip.mp4"}
        found.append({name: sample[member] for name, member in media.items()} | {"pages": pages, "n": n})
    return found


def with_json(path):
    def opened(url, mime):
        assert url.startswith(f"data:{mime}")
        data = base64.b64decode(url.partition(";base64,")[2])
        return PIL.Image.open(io.BytesIO(data)) if "image" in mime else data

    rows = list(map(json.loads, (Path(path) / "train/shard-00000.jsonl").read_text().splitlines()))
    for row, mime in zip(rows, ["image/jpeg", "image/png", "image/webp"], strict=True):
        mimes = {"drawn": "image/png", "photo": mime, "sound": "audio/wav", "clip": "video/mp4"}
        row |= {name: opened(row[name], each) for name, each in mimes.items()}
        row["pages"] = [opened(url, "image/") for url in row["pages"]]
    return rows


READERS = {
    "parquet": lambda path: with_datasets(
        datasets.Dataset.from_parquet(f"{path}/train/*.parquet", cache_dir=str(Path(path).parents[2] / "cache"))
    ),
    "jsonl": with_json,
    "hf": lambda path: with_datasets(datasets.load_from_disk(path, keep_in_memory=True)),
    "litdata": with_litdata,
    "webdataset": with_webdataset,
    "mds": lambda path: mosaic.read(path)[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_each_formats_own_reader_gives_images(tmp_path, format):
    result = build(tmp_path, record, format=format)
    theirs, ours = READERS[format](result.path), list(sw.open(result))
    for row in theirs:
        assert all(isinstance(each, PIL.Image.Image) for each in (row["drawn"], row["photo"], *row["pages"]))
    for n, (row, own) in enumerate(zip(theirs, ours, strict=True)):
        assert shown(row["drawn"]) == shown(own["drawn"].to_pil()) == shown(picture(n))
        assert list(map(shown, [row["photo"], *row["pages"]])) == list(map(shown, [FILES[n], *FILES[: n + 1]]))
        with wave.open(io.BytesIO(row["sound"])) as sound:
            assert sound.getparams()[:4] == (2, 2, 8000 + n, 3)
            assert np.frombuffer(sound.readframes(3), "<i2").tolist() == [0, 32767, 16384, 0, -32767, 8192]
        assert bytes(row["clip"]) == CLIP
        assert own | {"drawn": None} == record(n) | {"drawn": None}
        assert [type(own[name]) for name in ("photo", "sound", "clip")] == [sw.Image, sw.Audio, sw.Video]
    assert manifest_of(result.path)["schema"]["pages"] == "list<image>"
    again = quick_build(tmp_path, inputs=result, output={"path": "again", "format": "hf"})
    assert list(sw.open(again)) == ours


@pytest.mark.parametrize("format", FORMATS)
def test_a_bare_image_a_nested_one_and_a_null(tmp_path, format):
    (bare,) = sw.open(build(tmp_path / "bare", picture, [1], format))
    assert shown(bare.to_pil()) == shown(picture(1))
    rows = [{"image": sw.Image(bytes=FILES[0]), "n": 0}, {"image": None, "n": 1}]
    if format in ("litdata", "mds"):
        with pytest.raises(sw.DataError, match="'image' is null in some records"):
            quick_build(tmp_path, inputs=rows, output={"format": format})
    else:
        assert list(sw.open(quick_build(tmp_path, inputs=rows, output={"format": format}))) == rows
    if format != "mds":
        nested = [{"pair": {"left": sw.Image(bytes=FILES[0]), "side": 1}}]
        assert list(sw.open(quick_build(tmp_path / "nested", inputs=nested, output={"format": format}))) == nested


def test_litdata_decodes_a_file_itself_and_refuses_what_it_could_not(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 1  # for a JPEG with an orientation, litdata needs no torchvision
    photo = encoded(0, "jpeg", exif=exif)
    result = build(tmp_path, lambda n: {"image": sw.Image(bytes=photo)}, [0], "litdata")
    tensor = litdata.StreamingDataset(result.path)[0]["image"]
    assert tensor.permute(1, 2, 0).numpy().tobytes() == shown(photo)[2]
    for value, message in [
        (sw.Image(bytes=encoded(0, "tiff")), "holds tiff images"),
        ([sw.Audio(bytes=b"fLaC")], "list<audio>, which litdata cannot store"),
    ]:
        with pytest.raises(sw.DataError, match=message):
            quick_build(tmp_path, inputs=[{"x": value}], output={"format": "litdata"})


def test_litdatas_wrappers_give_what_its_own_writer_stores(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(FILES[0])

    wrapped = {
        "file": litdata.Image(path=path),
        "array": litdata.Image(array=pixels(1), quality=90, format="jpeg"),
        "kept": litdata.Jpeg(bytes=FILES[0]),
        "capped": litdata.Jpeg(bytes=encoded(0, "jpeg", quality=100)),
        "made": litdata.Jpeg(array=pixels(2), quality=50),
        "frames": litdata.JpegArray([litdata.Jpeg(array=pixels(3)), litdata.Jpeg(path=path)], quality=60),
        "pil": litdata.Pil(array=pixels(4), mode="L"),
        "opened": PIL.Image.open(path),
        "tiff": litdata.Tiff(array=pixels(5)),
        "text": litdata.Text(bytes="é".encode()),
        "blob": litdata.File(bytes=b"any"),
        "tensor": litdata.Tensor(array=np.ones((2, 2), "float32")),
        "sound": litdata.Audio(array=np.array([0.0, 1.0]), sampling_rate=100),
    }
    cache = litdata.streaming.Cache(str(tmp_path / "theirs"), chunk_size=1)
    cache[0] = wrapped
    cache.done()
    cache.merge()
    index = tmp_path / "theirs/index.json"
    # Its reader has one decoder for both kinds of image, and does not know the name that its writer gives a TIFF.
    index.write_text(index.read_text().replace('"jpeg"', '"image"').replace('"tiff"', '"tifffile"'))
    result = build(tmp_path, lambda n: wrapped, [0], "litdata", run={"work": "cache"})
    (theirs,), (ours,) = with_litdata(str(tmp_path / "theirs")), with_litdata(result.path)

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, PIL.Image.Image):
            return value.format, shown(value)
        return (type(value), value.tolist()) if isinstance(value, np.ndarray | torch.Tensor) else value

    assert {name: plain(each) for name, each in ours.items()} == {name: plain(each) for name, each in theirs.items()}
    assert sw.open(result)[0]["kept"].bytes == sw.open(result)[0]["opened"].bytes == FILES[0]
    with pytest.raises(sw.DataError, match="row 1: LitData's Graph is not supported"):
        build(tmp_path, lambda n: {"graph": litdata.Graph(x=1)}, [0])


def test_a_pillow_image_keeps_its_file_only_if_it_still_shows_the_same(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(FILES[0])

    def opened(how):
        with PIL.Image.open(path) as closed:
            pass
        image = closed if how == "closed" else PIL.Image.open(path)
        {"loaded": image.load, "shrunk": lambda: image.thumbnail((4, 4))}.get(how, str)()
        return {"image": image}

    digests = set()
    for checkpoint in (True, False):
        steps = [{"map": {"function": opened, "checkpoint": checkpoint}}, {"map": {"function": dict}}]
        result = quick_build(
            tmp_path / str(checkpoint), inputs={"path": ["lazy", "closed", "loaded", "shrunk"]}, steps=steps
        )
        *whole, shrunk = [row["image"] for row in sw.open(result)]
        assert whole == [{"bytes": FILES[0], "path": "a.jpg"}] * 3
        assert (shrunk.suffix, shrunk.path, shrunk.to_pil().size) == ("png", None, (4, 3))
        digests.add(result.digest)
    assert len(digests) == 1


def test_an_image_that_is_yet_to_be_decoded_is_checked_and_stored_as_it_would_show(tmp_path):
    (tmp_path / "whole.jpg").write_bytes(FILES[0])
    (tmp_path / "cut.jpg").write_bytes(FILES[0][:-40])

    def opened(name):
        image = PIL.Image.open(tmp_path / f"{name}.jpg")
        image.draft("L" if name == "whole" else None, None)
        return {"image": image}

    result = build(tmp_path, opened, {"path": ["whole", "cut"]}, on_bad_record="skip")
    assert result.rejected == 1
    assert [shown(row["image"]) for row in sw.open(result)] == [shown(opened("whole")["image"])]


def test_an_image_whose_name_has_gone_to_another_file_keeps_its_own_pixels(tmp_path):
    def opened(number):
        (path := tmp_path / "scratch.png").unlink(missing_ok=True)
        picture(number).save(path)
        return {"image": PIL.Image.open(path)}

    result = quick_build(tmp_path, inputs=range(4), steps=[{"map": {"function": opened, "checkpoint": False}}])
    assert [shown(row["image"]) for row in sw.open(result)] == [shown(picture(number)) for number in range(4)]


def test_every_mode_keeps_its_pixels_and_a_reused_canvas_its_states(tmp_path):
    def drawn(_):
        yield from (picture(0).convert(mode) for mode in ("1", "L", "LA", "RGBA", "CMYK", "I", "F", "I;16"))
        canvas = picture(0)
        for number in range(2):
            canvas.paste(picture(number))
            yield canvas

    steps = [{"flat_map": {"function": drawn}}]
    result = quick_build(tmp_path, inputs=[0], steps=steps, output={"format": "litdata"})
    wanted = list(map(shown, drawn(0)))
    assert list(map(shown, litdata.StreamingDataset(result.path))) == list(map(shown, sw.open(result))) == wanted
    (palette,) = litdata.StreamingDataset(build(tmp_path, lambda n: picture(n).quantize(), [0], "litdata").path)
    assert shown(palette) == shown(picture(0).quantize().convert("RGB"))


def test_pixels_count_at_their_size_in_memory(tmp_path):
    result = build(tmp_path, lambda n: PIL.Image.new("RGB", (100, 100)), range(5), "litdata", chunk={"bytes": 61_000})
    assert [chunk["rows"] for chunk in manifest_of(result.path)["chunks"]] == [2, 2, 1]


@pytest.mark.slow
def test_a_damaged_image_is_a_bad_record_and_dedup_goes_by_content(tmp_path):
    files = [FILES[0], FILES[0][:-40], FILES[1], FILES[0]]
    keys = {"inputs": [{"data": each} for each in files], "dedup": {"field": "image"}}

    def opened(record):
        return {"image": PIL.Image.open(io.BytesIO(record["data"]))}

    with pytest.raises(sw.DataError, match="row 2: image file is truncated"):
        build(tmp_path, opened, **keys)
    result = build(tmp_path, opened, on_bad_record="skip", **keys)
    assert [shown(row["image"]) for row in sw.open(result)] == [shown(FILES[0]), shown(FILES[1])]
    step = manifest_of(result.path)["counts"][1]
    assert (step["rows_in"], step["rows_out"], step["rejected"]) == (4, 3, 1)
    odd = [{"image": litdata.Image(array=pixels(0), format=each)} for each in ("png", "no such format")]
    assert quick_build(tmp_path, inputs=odd, on_bad_record="skip").rejected == 1


def damaged(file, chance):
    place = chance.randrange(len(file) // 10, len(file))
    instead = chance.choice([b"", bytes(50), chance.randbytes(50), b"\xff" + chance.randbytes(1)])
    return file[:place] + instead + chance.choice([b"", file[place:], file[place + 50 :]])


@pytest.mark.slow
def test_a_jpeg_file_is_a_bad_record_exactly_if_pillow_cannot_decode_it(tmp_path):
    chance, decodable = random.Random(0), []
    for number, options in enumerate([{}, {"progressive": True}, {"restart_marker_blocks": 2}] * 100):
        path = tmp_path / f"{number}.jpg"
        PIL.Image.fromarray(pixels(number, (40, 56, 3))).save(path, **options)
        path.write_bytes(damaged(path.read_bytes(), chance))
        with suppress(OSError, SyntaxError), PIL.Image.open(path) as image:
            image.load()
            decodable.append(path.read_bytes())

    def opened(number):
        return {"image": PIL.Image.open(tmp_path / f"{number}.jpg")}

    result = build(tmp_path, opened, range(300), on_bad_record="skip")
    assert [row["image"].bytes for row in sw.open(result)] == decodable
    assert 50 < result.rejected < 250


@pytest.mark.parametrize("form", ["dict", "pandas", "arrow", "datasets"])
def test_images_pass_through_batch_functions(tmp_path, form):
    rows = [{"image": sw.Image(bytes=each)} for each in FILES]
    steps = [{"map": {"function": lambda batch: batch, "batch": form}}]
    found = list(sw.open(quick_build(tmp_path, inputs=rows, steps=steps)))
    assert found == rows and type(found[0]["image"]) is sw.Image


def test_members_name_an_image_whatever_its_kind(tmp_path):
    rows = [{"image": sw.Image(bytes=each), "image.png": b"other"} for each in FILES]
    for members, names in [
        ({"jpg": "image"}, ["jpg"] * 3),
        ({"jpg": "image.bytes"}, ["jpg"] * 3),
        (None, ["image.jpg", "2.image.png", "image.png", "2.image.png", "image.webp", "2.image.png"]),
    ]:
        result = quick_build(tmp_path, inputs=rows, output={"format": "webdataset", "members": members})
        with tarfile.open(next(Path(result.path).glob("*.tar"))) as tar:
            assert [name.partition(".")[2] for name in tar.getnames()] == names
        assert [row["image"]["bytes"] for row in sw.open(result)] == FILES


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sw.Image(bytes=b"<html>"), "not a valid image file: it starts with b'<html>'"),
        (lambda: sw.Image(), "`path` or its `bytes`"),
        (lambda: sw.Image(array=np.zeros((3, 8, 8), "uint8")), r"\(height, width, channels\)"),
        (lambda: sw.Image(array=np.full((2, 2, 3), 300)), "from 0 to 255"),
        (lambda: sw.Audio(array=[0.1]), "`sampling_rate`"),
        (lambda: sw.Audio(array=[1.5], sampling_rate=8), "from -1 to 1"),
        (lambda: sw.Audio(array=np.zeros((100, 2)), sampling_rate=8), r"\(channels, samples\)"),
    ],
)
def test_what_is_no_image_or_sound_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_one_field_holds_one_family(tmp_path):
    with pytest.raises(sw.DataError, match=r"'x' is image in .* but audio in"):
        quick_build(tmp_path, inputs=[{"x": sw.Image(bytes=FILES[0])}, {"x": sw.Audio(bytes=b"fLaC")}])


def drawn(n):
    grey = picture(n).convert("L")
    return {"colour": picture(n), "grey": grey, "pages": [picture(n)], "n": n}


@pytest.mark.slow
@pytest.mark.parametrize("format", [each for each in FORMATS if each != "litdata"])
def test_pixels_that_were_staged_for_litdata_give_any_other_format_its_usual_bytes(format, tmp_path):
    keys = {"dedup": {"field": "colour"}, "splits": {"val": {"fraction": 0.5, "by": "grey"}, "train": "rest"}}
    keys |= {"inputs": [0, 1, 2, 3, 1, 4, 5], "chunk": {"bytes": 1100}}
    build(tmp_path / "a", drawn, format="litdata", **keys)
    staged = b"".join(path.read_bytes() for path in (tmp_path / "a" / "out" / ".work" / "pieces").glob("*.blocks"))
    assert pixels(0).tobytes() in staged
    changed, clean = (build(tmp_path / name, drawn, format=format, **keys) for name in "ab")
    assert (changed.pieces_built, changed.rows, changed.digest) == (0, 6, clean.digest)


def pixels_then_a_file(n):
    return {"image": picture(n) if n < 40 else sw.Image(bytes=FILES[0])}


@pytest.mark.slow
def test_pixels_become_png_where_a_later_file_makes_the_field_one_of_files(tmp_path):
    found = [each["image"] for each in sw.open(build(tmp_path, pixels_then_a_file, range(41), "litdata"))]
    assert [each.bytes for each in found] == [*map(encoded, range(40)), FILES[0]]
