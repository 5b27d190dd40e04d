import json
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from shardwright.formats import FORMATS
from support.building import jsonl_chunks, manifest_of, quick_build, tree, write_jsonl
from support.stored import MODES, keys, tokens_in, unpack


@pytest.fixture(params=sorted(Path(__file__).parent.glob("stored-v*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def test_there_is_an_archive_for_each_format_version():
    from shardwright.core.manifest import FORMAT_VERSION

    assert all(Path(__file__).with_name(f"stored-v{n + 1}.tar.xz").exists() for n in range(FORMAT_VERSION))


@pytest.mark.parametrize("format_name", FORMATS.builtin)
def test_stored_outputs_open_and_verify(stored, format_name):
    for mode in MODES:
        path = stored / f"{format_name}-{mode}"
        assert [tokens_in(path, split) for split in ("val", "train")] == [expected(stored)[s] for s in ("val", "train")]
        assert verify(locate(path), 1).startswith("ok")


@pytest.mark.parametrize("format_name", FORMATS.builtin)
def test_a_stored_output_can_be_appended_to(stored, format_name):
    path = stored / f"{format_name}-append"
    before = {chunk["file"]: (path / chunk["file"]).read_bytes() for chunk in manifest_of(path)["chunks"]}
    write_jsonl(stored / "raw" / "b.jsonl", [{"n": 8, "text": "Cold tea."}, {"n": 9, "text": "New rope."}])
    result = quick_build(stored, **keys(format_name, "append"))
    assert (result.rows, result.rejected, result.chunks_built) == (6, 1, 1)
    assert before.items() <= tree(path).items()
    old, now = expected(stored)["train"], tokens_in(path, "train")
    assert now[: len(old)] == old != now
    assert [count["step"] for count in manifest_of(path)["counts"]] == ["read", "filter", "tokenize", "dedup"]


def test_stored_loader_states_resume(stored):
    loader, sampler = sw.TokenLoader(stored / "npy-append", 1, 3, seed=1), sw.RowSampler(50, 4, seed=1)
    loader.load_state_dict(expected(stored)["loader"]["state"])
    assert [loader.next_batch()[0].tolist() for _ in range(3)] == expected(stored)["loader"]["next"]
    sampler.load_state_dict(expected(stored)["sampler"]["state"])
    assert list(sampler) == expected(stored)["sampler"]["next"]


def test_a_rebuild_gives_the_stored_bytes(stored):
    before = (stored / "npy-versions" / "latest").resolve()
    assert quick_build(stored, **keys("npy", "versions")).digest == manifest_of(before)["digest"]


@pytest.mark.parametrize("mode", MODES)
def test_a_manifest_from_a_later_release_is_refused_and_left_alone(stored, mode):
    path = stored / f"npy-{mode}"
    manifest = path / ("latest" if mode == "versions" else "") / "manifest.json"
    manifest.chmod(0o644)
    manifest.write_text(text := json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(sw.DataError, match=r"format_version 99.*upgrade"):
        sw.open(path)
    if mode != "versions":
        with pytest.raises(sw.DataError, match="upgrade"):
            quick_build(stored, **keys("npy", mode))
    assert manifest.read_text() == text


def test_the_shuffle_the_sample_and_the_splits_of_a_known_seed(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n, "site": f"s{n % 6}"} for n in range(12)])

    def numbers(split, **keys):
        (chunk,) = jsonl_chunks(quick_build(tmp_path, seed=42, output={"format": "jsonl"}, **keys).path)[split]
        return [record["n"] for record in chunk]

    assert [
        numbers("train", shuffle=True),
        numbers("train", inputs={"path": "raw", "sample": 4}),
        numbers("val", splits={"val": {"fraction": 0.4}, "train": "rest"}),
        numbers("val", splits={"val": {"fraction": 0.4, "by": "site"}, "train": "rest"}),
    ] == [[6, 10, 5, 8, 9, 4, 2, 1, 11, 3, 7, 0], [10, 2, 7, 1], [0, 1, 2, 3, 4, 5], [1, 7]]
