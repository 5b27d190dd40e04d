import hashlib
import os
import shutil
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from shardwright.engine.chunks import reusing
from shardwright.engine.gc import collect
from support.building import quick_build, tree, write_jsonl
from support.corpus import documents, token_keys, write_corpus


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.chmod(0o644)
    with open(path, "r+b") as stream:  # in place, so that every hard link sees it
        stream.write(data)


def flip_and_hide(path):
    before = path.stat()
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    path.chmod(before.st_mode)


def cut(path):
    path.chmod(0o644)
    with open(path, "r+b") as stream:
        stream.truncate(path.stat().st_size // 2)


def delete(path):
    path.parent.chmod(0o755)
    path.unlink()


harms = pytest.mark.parametrize("harm", [flip, cut, delete])


@pytest.mark.slow
@harms
@pytest.mark.parametrize("run", [{}, {"memory": "20kB"}])
@pytest.mark.parametrize("pattern", ["pieces/*.blocks", "pieces/*.ledger"])
def test_a_damaged_piece_is_built_again_alone(tmp_path, harm, pattern, run):
    write_corpus(tmp_path)
    quick_build(tmp_path, **token_keys())
    harm(min((tmp_path / "out" / ".work").glob(pattern)))
    result = quick_build(tmp_path, **token_keys(seed=1), run=run)
    assert (result.pieces_built, result.pieces_reused) == (1, 5)
    assert result.digest == quick_build(tmp_path, **token_keys(seed=1, output={"format": "npy", "path": "b"})).digest


@pytest.mark.slow
@harms
@pytest.mark.parametrize("pattern", ["chunks/*", "receipts/*", "plans/*", "snapshots/*", "results/*", "newest", "head"])
def test_no_damage_to_the_cache_reaches_a_new_version(tmp_path, harm, pattern):
    write_corpus(tmp_path)
    quick_build(tmp_path, **token_keys(shuffle=False))
    for path in list((tmp_path / "out" / ".work").glob(pattern)):
        harm(path)
    write_jsonl(tmp_path / "raw" / "part-9.jsonl", documents("added", 5))
    result = quick_build(tmp_path, **token_keys(shuffle=False))
    clean = quick_build(tmp_path, **token_keys(shuffle=False, output={"format": "npy", "path": "b"}))
    assert tree(tmp_path / "out" / "latest") == tree(clean.path)
    assert result.pieces_built == 1


@pytest.fixture
def read(monkeypatch):
    """The names of the stored files that builds read to check them."""
    names, fault = [], reusing.fault
    monkeypatch.setattr(reusing, "fault", lambda place, *known: names.append(place.name) or fault(place, *known))
    return names


def test_chunks_that_share_an_index_are_not_read_again_for_that(tmp_path, read):
    write_jsonl(tmp_path / "raw" / "ids.jsonl", [{"input_ids": [n, n + 1]} for n in range(40)])
    result = quick_build(tmp_path, inputs="raw", chunk={"rows": 10}, output={"format": "megatron", "dtype": "uint16"})
    files = tree(result.path)
    (index,) = {content for name, content in files.items() if name.endswith(".idx")}
    assert result.chunks_built == 4
    assert set(read) <= {hashlib.sha256(index).hexdigest()}


@pytest.mark.parametrize("mode", ["versions", "replace"])
def test_a_rebuild_reads_only_the_chunks_that_were_touched(tmp_path, read, mode):
    keys = token_keys(shuffle=False, output={"format": "npy", "mode": mode})

    def grown(number):
        write_jsonl(tmp_path / "raw" / f"part-{number}.jsonl", documents(f"added-{number}", 5))
        return quick_build(tmp_path, **keys)

    write_corpus(tmp_path)
    quick_build(tmp_path, **keys)
    grown(7)
    collect(locate(tmp_path / "out"), keep=1, dry_run=False)
    result = grown(8)
    assert result.chunks_reused > 2 and not read

    flip_and_hide(Path(result.path) / "shard_train_000001.npy")
    collect(locate(tmp_path / "out"), keep=1, dry_run=False)
    result = grown(9)
    assert len(set(read) - {"shard_train_000001.npy"}) == 1
    clean = quick_build(tmp_path, **keys | {"output": keys["output"] | {"path": "b"}})
    assert tree(result.path) == tree(clean.path)


@pytest.mark.slow
@harms
@pytest.mark.parametrize("mode", ["versions", "replace", "append"])
def test_verify_names_a_damaged_file_and_repair_rebuilds_only_that(tmp_path, harm, mode):
    write_corpus(tmp_path)
    keys = token_keys(output={"format": "npy", "mode": mode}, dedup={"field": "text"})
    quick_build(tmp_path, **keys)
    write_jsonl(tmp_path / "raw" / "part-9.jsonl", documents("added", 50))
    folder = Path(quick_build(tmp_path, **keys).path)
    whole = tree(folder)
    harm(folder / "shard_train_000002.npy")
    with pytest.raises(sw.DataError, match=r"--repair` mends it:\n  shard_train_000002\.npy [^\n]*$"):
        verify(locate(tmp_path / "out"), 1)
    result = quick_build(tmp_path, repair=True, **keys)
    # A deleted file is still in the cache, under its other hard link.
    assert (result.pieces_built, result.chunks_built) == (0, 0 if harm is delete else 1)
    assert tree(folder) == whole


@pytest.mark.parametrize("mode", ["versions", "replace", "append"])
def test_repair_needs_no_cache(tmp_path, mode):
    write_corpus(tmp_path)
    keys = token_keys(output={"format": "hf", "mode": mode}, dedup={"field": "text"})
    quick_build(tmp_path, **keys)
    write_jsonl(tmp_path / "raw" / "part-9.jsonl", documents("added", 50))
    folder = Path(quick_build(tmp_path, **keys).path)
    whole = tree(folder)
    shutil.rmtree(tmp_path / "out" / ".work" if mode == "versions" else tmp_path / "out.work")
    for name in whole.keys() - {"manifest.json"}:
        flip(folder / name)
    quick_build(tmp_path, repair=True, **keys)
    assert tree(folder) == whole


@pytest.mark.parametrize("mode", ["versions", "replace"])
@pytest.mark.parametrize("name", ["manifest.json", "shard_val_000000.npy"])
@pytest.mark.parametrize("harm", [cut, delete])
def test_a_plain_rebuild_notices_a_cut_or_missing_file(tmp_path, mode, name, harm):
    write_corpus(tmp_path)
    keys = token_keys(output={"format": "npy", "mode": mode})
    folder = Path(quick_build(tmp_path, **keys).path)
    whole = tree(folder)
    harm(folder / name)
    quick_build(tmp_path, **keys)
    assert tree(folder) == whole


def test_verify_notices_an_edited_manifest(tmp_path):
    write_corpus(tmp_path)
    manifest = Path(quick_build(tmp_path, **token_keys()).path) / "manifest.json"
    manifest.chmod(0o644)
    manifest.write_text(manifest.read_text().replace('"seed": 0', '"seed": 1'))
    with pytest.raises(sw.DataError, match=r"manifest\.json has been changed"):
        verify(locate(tmp_path / "out"), 1)
