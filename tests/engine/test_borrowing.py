"""Values that no step changes stay in a local input file, and are not written to the cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pyarrow as pa
import pytest

import shardwright as sw
from shardwright.core.storage import local, locate
from shardwright.engine.build import open_build
from shardwright.engine.cache import borrowing
from shardwright.engine.chunks import chunks
from shardwright.engine.gc import collect
from shardwright.engine.inputs import raw_inputs
from shardwright.engine.pieces import pieces
from shardwright.engine.plan import chunk_plan
from support.building import quick_build, quick_recipe

ROWS = 600


def table(seed=0):
    chance = np.random.default_rng(seed)
    frames = chance.normal(size=(ROWS, 4, 250)).astype(np.float32)
    frames[[200, 400], 0, 0] = np.nan
    return pa.table(
        {
            "n": range(ROWS),
            "text": [f"é{n} " + chance.bytes(n % 7 * 700).hex() for n in range(ROWS)],
            "frames": pa.array(frames.tolist(), pa.list_(pa.list_(pa.float32()))),
            "nested": [{"code": chance.bytes(900).hex(), "note": None if n % 2 else "x"} for n in range(ROWS)],
        }
    )


def saved(folder, seed=0):
    datasets.Dataset(table(seed)).save_to_disk(folder)
    return sum(path.stat().st_size for path in folder.iterdir())


def staged_bytes(folder):
    return sum(path.stat().st_size for path in (folder / "out" / ".work" / "pieces").iterdir())


def with_double(batch):
    return batch.append_column("double", pa.compute.multiply(batch["n"], 2))


STEPS = [{"map": {"function": with_double, "batch": "arrow"}}, {"drop_nonfinite": {}}]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"shuffle": True}, {"shuffle": True, "run": {"memory": "4MB"}}], ids=str)
def test_the_chunks_are_those_of_a_build_that_copies_everything(keys, tmp_path, monkeypatch):
    size = saved(tmp_path / "raw")
    keys = {"steps": STEPS, "chunk": {"rows": 250}, **keys}
    result = quick_build(tmp_path, **keys)
    assert staged_bytes(tmp_path) < size / 5
    expected = [each | {"double": 2 * each["n"]} for each in table().to_pylist() if each["n"] not in (200, 400)]
    assert sorted(sw.open(result), key=lambda each: each["n"]) == expected

    shutil.rmtree(tmp_path / "out" / ".work")
    monkeypatch.setattr(borrowing, "_LEAST_BYTES", size)
    copying = quick_build(tmp_path, **keys)
    assert staged_bytes(tmp_path) > size * 0.9
    assert (copying.digest, copying.chunks_built) == (result.digest, 3)


@pytest.mark.parametrize("format_name", ["npy", "llmc", "megatron"])
def test_the_tokens_of_a_token_file_are_borrowed(format_name, tmp_path):
    tokens = np.random.default_rng(0).integers(50_000, size=600_000, dtype=np.uint16)
    given = quick_build(tmp_path, inputs=[{"input_ids": tokens}], output={"path": "raw", "format": format_name})
    result = quick_build(tmp_path, inputs=given.path, chunk={"tokens": 250_000}, output={"format": "npy"})
    assert staged_bytes(tmp_path) < tokens.nbytes / 100
    assert np.array_equal(np.concatenate([each["input_ids"] for each in sw.open(result)]), tokens)


def test_an_input_that_moves_costs_no_piece(tmp_path, capsys):
    saved(tmp_path / "raw")
    quick_build(tmp_path)
    (tmp_path / "raw").rename(tmp_path / "moved")
    result = quick_build(tmp_path, inputs="moved", shuffle=True)
    assert (result.pieces_built, result.rows) == (0, ROWS)
    assert "warning" not in capsys.readouterr().err


def test_a_lost_path_is_found_again_by_building_the_piece(tmp_path, capsys):
    saved(tmp_path / "raw")
    quick_build(tmp_path)
    shutil.rmtree(tmp_path / "out" / ".work" / "lenders")
    assert sorted(each["n"] for each in sw.open(quick_build(tmp_path, shuffle=True))) == list(range(ROWS))
    assert "building again what is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["rewritten", "removed"])
def test_an_input_that_changes_between_the_stages_fails_the_build(change, tmp_path):
    saved(tmp_path / "raw")
    with ThreadPoolExecutor(1) as threads, open_build(quick_recipe(tmp_path, threads)) as build:
        pieces(build, snapshot := raw_inputs(build))
        chunk_plan(build, snapshot)
        saved(tmp_path / "raw", seed=1) if change == "rewritten" else shutil.rmtree(tmp_path / "raw")
        with pytest.raises(sw.DataError, match="changed while the build was using it"):
            chunks(build, snapshot)


@pytest.mark.slow
def test_gc_forgets_the_paths_of_inputs_that_are_no_longer_used(tmp_path):
    for seed in (0, 1):
        saved(tmp_path / "raw", seed)
        quick_build(tmp_path)
    lenders = tmp_path / "out" / ".work" / "lenders"
    assert len(list(lenders.iterdir())) == 2
    collect(locate(tmp_path / "out"), keep=1, dry_run=False)
    assert len(list(lenders.iterdir())) == 1
    assert quick_build(tmp_path, shuffle=True).pieces_built == 0


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"shuffle": True, "run": {"memory": "4MB"}}], ids=["chunks", "scatter"])
def test_an_input_that_is_overwritten_while_it_is_mapped_leaves_nothing_wrong(keys, tmp_path, monkeypatch):
    saved(tmp_path / "raw")
    (file,) = (tmp_path / "raw").glob("*.arrow")
    good, load = file.read_bytes(), borrowing.filled

    def overwriting(*arguments):
        loaded = load(*arguments)
        with open(file, "r+b") as stream:
            stream.write(good.replace("é".encode(), b"ZZ"))
        return loaded

    with monkeypatch.context() as patch, pytest.raises(sw.DataError, match="changed while the build was using it"):
        patch.setattr(borrowing, "filled", overwriting)
        quick_build(tmp_path, chunk={"rows": 250}, **keys)
    file.write_bytes(good)
    found = sw.open(quick_build(tmp_path, chunk={"rows": 250}, **keys))
    assert sorted(each["text"] for each in found) == sorted(table()["text"].to_pylist())


def with_start(batch):
    return batch.append_column("start", pa.compute.utf8_slice_codeunits(batch["text"], 0, 2))


@pytest.mark.parametrize("run", [{}, {"memory": "4MB"}], ids=["chunks", "scatter"])
@pytest.mark.parametrize("written", [b"ZZ", b"\xff\xff"], ids=["other text", "no text"])
def test_the_checksum_finds_a_change_that_leaves_the_stamp(run, written, tmp_path, monkeypatch, capsys):
    describe = local._describe
    monkeypatch.setattr(local, "_describe", lambda status: describe(status)._replace(stamp=str(status.st_size)))
    saved(tmp_path / "raw")
    keys = {"steps": [{"map": {"function": with_start, "batch": "arrow"}}], "run": run}
    quick_build(tmp_path, **keys)
    (file,) = (tmp_path / "raw").glob("*.arrow")
    with open(file, "r+b") as stream:
        os.pwrite(stream.fileno(), written, stream.read().index("é1 ".encode()))

    if written == b"ZZ":
        found = list(sw.open(quick_build(tmp_path, shuffle=True, **keys)))
        assert [each["start"] for each in found] == [each["text"][:2] for each in found]
        assert [each["n"] for each in found if each["start"] == "ZZ"] == [1]
    else:
        with pytest.raises(sw.DataError, match=r"arrow is damaged.*UTF8"):
            quick_build(tmp_path, shuffle=True, **keys)
    assert "building again what is damaged" in capsys.readouterr().err


def test_values_that_only_look_like_a_stretch_of_the_file_are_not_borrowed(tmp_path):
    saved(tmp_path / "raw")
    (file,) = (tmp_path / "raw").glob("*.arrow")
    size = file.stat().st_size

    def zeros(batch):
        like_the_file = pa.py_buffer(bytes(size))
        offsets = pa.py_buffer(np.arange(len(batch) + 1, dtype=np.int32) * 4000)
        return pa.table({"zeros": pa.Array.from_buffers(pa.binary(), len(batch), [None, offsets, like_the_file])})

    result = quick_build(tmp_path, steps=[{"map": {"function": zeros, "batch": "arrow"}}])
    assert [each["zeros"] for each in sw.open(result)] == [bytes(4000)] * ROWS
