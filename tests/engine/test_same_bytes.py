import datetime
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from shardwright.core.records import canonical, leaves
from shardwright.engine import scattering
from shardwright.engine.build import open_build
from shardwright.engine.chunks import chunks
from shardwright.engine.inputs import grouping, raw_inputs, store
from shardwright.engine.partitions import sorting
from shardwright.engine.pieces import pieces
from shardwright.engine.plan import chunk_plan
from shardwright.engine.publish import index
from shardwright.formats import FORMATS
from support.building import build_json, manifest_of, quick_build, quick_recipe, tree, write_jsonl, write_recipe
from support.corpus import documents, token_job, token_keys, write_corpus


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["npy", "parquet", "jsonl"])
def test_workers_folder_zone_umask_and_hash_seed_change_nothing(tmp_path, format_name):
    trees = []
    for workers, zone, umask in [(1, "UTC", 0o022), (2, "Asia/Tokyo", 0o077), (7, "America/Lima", 0o002)]:
        folder = tmp_path / f"somewhere {workers}" / ("deep/" * workers)
        token_job(folder)
        with open(folder / "raw" / "part-2.jsonl", "a") as stream:
            stream.write('{broken\n{"id": "no text"}\n')
        steps = token_keys()["steps"]
        steps[1]["tokenize"]["tokenizer"] = str(folder / "tokenizer.json")
        keys = token_keys(steps=steps, output={"format": format_name, "path": str(folder / "out")})
        recipe = write_recipe(folder, f"named-{workers}.yaml", **keys, inputs=str(folder / "raw"), on_bad_record="skip")
        environment = os.environ | {"TZ": zone, "PYTHONHASHSEED": str(workers)}
        result = build_json(recipe, "--workers", workers, env=environment, umask=umask, cwd=folder.parent)
        trees.append((os.path.basename(result["path"]), tree(result["path"])))
        read, *later = manifest_of(result["path"])["counts"]
        assert (read["rows_in"], result["rejected"]) == (242, 2)
        assert all(count["rows_in"] == before["rows_out"] for before, count in zip([read, *later], later, strict=False))
    assert trees[0] == trees[1] == trees[2]
    assert str(tmp_path).encode() not in b"".join(trees[0][1].values())


@pytest.mark.slow
def test_partitions_run_singly_in_reverse_give_the_same_bytes(tmp_path):
    write_corpus(tmp_path, files=20, rows=10)
    keys = token_keys(chunk={"tokens": 300})
    whole = quick_build(tmp_path, **keys)
    with ThreadPoolExecutor(1) as threads:
        recipe = quick_recipe(tmp_path, threads, **keys | {"output": {"format": "npy", "path": "other"}})

        def run(stage, *arguments):
            with open_build(recipe) as builder:
                return stage(builder, store.resume(builder.prepared), *arguments)

        with open_build(recipe) as builder:
            raw_inputs(builder)
        for partition in reversed(range(1, 16)):
            run(pieces, [partition])
        with pytest.raises(Exception, match=r"piece 0 \(.*part-0\.jsonl\), piece 16 .*partitions 00 first"):
            run(chunk_plan)
        run(pieces, [0])
        run(chunk_plan)
        for partition in reversed(range(16)):
            with pytest.raises(Exception, match=f"chunk 0 of val.*{partition:02d} first"):
                run(index)
            run(chunks, [partition])
        assert tree(run(index).folder.url) == tree(whole.path)


@pytest.mark.slow
@pytest.mark.parametrize("format_name", FORMATS.builtin)
def test_a_scattered_shuffle_has_the_direct_shuffles_bytes(tmp_path, format_name, monkeypatch):
    write_corpus(tmp_path, files=8, rows=150)
    keys = token_keys(chunk={"rows": 300})
    direct = quick_build(tmp_path, **keys | {"output": {"format": format_name}})
    passes, by_range = [], scattering._by_range
    monkeypatch.setattr(scattering, "_by_range", lambda made: passes.append(1) or by_range(made))
    monkeypatch.setattr(sorting, "FAN_OUT", 3)
    scattered = quick_build(tmp_path, **keys | {"output": {"format": format_name, "path": "b"}}, run={"memory": "50kB"})
    assert len(passes) > 1
    assert tree(scattered.path) == tree(direct.path)
    assert not list((tmp_path / "b" / ".work" / "scattered").iterdir())


@pytest.mark.parametrize("format_name", ["parquet", "hf"])
def test_how_records_were_staged_does_not_reach_the_bytes(tmp_path, format_name):
    chance = random.Random(1)

    def maybe(value):
        return None if chance.random() < 0.3 else value

    records = [
        {
            "flag": maybe(n % 3 == 0),
            "when": maybe(datetime.datetime(2020, 1, 1 + n % 28)),
            "meta": maybe({"a": maybe(n), "tags": maybe([maybe("x" * (n % 4)), "y"])}),
            "rows": maybe([maybe({"w": maybe(n / 7)})]),
        }
        for n in range(3000)
    ]
    (tmp_path / "raw").mkdir()
    files = set()
    for group, memory in [(3000, None), (77, "100kB"), (1000, "3MB")]:
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "raw" / "a.parquet", row_group_size=group)
        output = {"format": format_name, "path": f"out-{group}"}
        result = quick_build(tmp_path, shuffle=True, chunk={"rows": 1100}, output=output, run={"memory": memory})
        files.add(result.digest)
    assert len(files) == 1


def test_what_lies_under_a_null_is_scrubbed():
    def stream(hidden):
        numbers = pa.Array.from_buffers(pa.int8(), 2, [pa.py_buffer(b"\x01"), pa.py_buffer(bytes([1, hidden]))])
        struct = pa.StructArray.from_arrays([pa.array([1, hidden])], ["a"], mask=pa.array([False, True]))
        nested = pa.ListArray.from_arrays([0, 2, 2], numbers)
        (table,) = canonical.batches([pa.table({"n": numbers, "s": struct, "l": nested})], 1000)
        return table.to_batches()[0].serialize().to_pybytes()

    assert stream(7) == stream(9)


@pytest.mark.slow
def test_small_files_share_pieces_whatever_was_built_before(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "ENOUGH_PIECES", 30)
    for number in range(0, 400, 2):
        write_jsonl(tmp_path / "raw" / f"{number}.jsonl", documents(str(number), 2))
    keys = {"shuffle": True, "chunk": {"rows": 500}}
    first = quick_build(tmp_path, **keys)
    assert 15 < first.pieces_built < 60
    write_jsonl(tmp_path / "raw" / "1.jsonl", documents("new", 2))
    grown, clean = quick_build(tmp_path, **keys), quick_build(tmp_path, **keys, output={"path": "clean"})
    assert (grown.pieces_built, grown.pieces_built + grown.pieces_reused) == (1, clean.pieces_built)
    assert tree(grown.path) == tree(clean.path)
    monkeypatch.undo()
    assert tree(grown.path) == tree(quick_build(tmp_path, **keys, output={"path": "ungrouped"}).path)


def test_long_values_of_every_kind_are_shuffled_whole(tmp_path):
    def record(n):
        long = {"text": "é" * (n % 5 * 900), "blob": bytes([n]) * 1500, "ids": list(range(n % 4 * 300))}
        # Nulls, another type and a missing field each occur in only one of the files.
        return long | {"n": n, "late": None if n == 45 else "x" * 700, "wide": [n / 2 if n >= 40 else n] * 99}

    (tmp_path / "raw").mkdir()
    for start in (0, 20, 40):
        records = [record(n) | ({"rare": "y" * 500} if start == 20 else {}) for n in range(start, start + 20)]
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "raw" / f"{start}.parquet")
    found = list(sw.open(quick_build(tmp_path, shuffle=True, chunk={"rows": 25})))
    assert [each["n"] for each in found] != list(range(60))
    expected = [record(n) | {"rare": "y" * 500 if 20 <= n < 40 else None} for n in range(60)]
    assert sorted(found, key=lambda each: each["n"]) == expected


def test_a_shuffle_gathers_straight_into_the_formats_batches(tmp_path, monkeypatch):
    """A batch that arrives in two parts would be copied a second time."""
    parts, trimmed_column = [], leaves.trimmed_column

    def counting(column):
        parts.append(column.num_chunks)
        return trimmed_column(column)

    monkeypatch.setattr(leaves, "trimmed_column", counting)
    monkeypatch.setattr(FORMATS.get("hf"), "batch_bytes", 20_000)
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "é" * (600 + n * 37 % 900)} for n in range(300)])
    quick_build(tmp_path, shuffle=True, chunk={"rows": 100}, output={"format": "hf"})
    assert len(parts) > 25
    assert set(parts) == {1}


@pytest.mark.slow
def test_a_shuffle_that_exceeds_a_containers_memory_is_scattered(tmp_path, monkeypatch):
    write_corpus(tmp_path, files=8, rows=150)
    passes, by_range = [], scattering._by_range
    monkeypatch.setattr(scattering, "_by_range", lambda made: passes.append(1) or by_range(made))
    direct = quick_build(tmp_path, shuffle=True, output={"format": "jsonl"})
    assert not passes
    monkeypatch.setattr(scattering, "usable_memory", lambda: 50_000)
    scattered = quick_build(tmp_path, shuffle=True, output={"format": "jsonl", "path": "b"})
    assert passes and tree(scattered.path) == tree(direct.path)
