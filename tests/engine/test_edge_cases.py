"""Publishing and appending where little or nothing is there to write."""

import shutil
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.core.storage import locate
from shardwright.engine.gc import collect
from support.building import TOKENIZER, jsonl_chunks, manifest_of, quick_build, tree, write_jsonl

APPEND = {"mode": "append", "format": "jsonl"}
REPLACE = {"mode": "replace", "format": "jsonl"}


def test_a_name_that_replace_has_given_up_is_the_users_to_take(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}, {"n": 2}])
    halves = quick_build(tmp_path, chunk={"rows": 1}, output=REPLACE)
    given_up = tmp_path / "out" / manifest_of(halves.path)["chunks"][1]["file"]
    quick_build(tmp_path, chunk={"rows": 2}, output=REPLACE)
    given_up.write_text("mine")
    quick_build(tmp_path, chunk={"rows": 3}, output=REPLACE)
    assert given_up.read_text() == "mine"


@pytest.mark.parametrize("chunk", [{"rows": 2}, {"bytes": 100}])
def test_an_append_of_no_records_is_noted_and_the_next_one_works(tmp_path, chunk):
    for name, records in {"a": [{"n": 1}], "b": [], "c": [{"n": 2}]}.items():
        write_jsonl(tmp_path / "raw" / f"{name}.jsonl", records)
        result = quick_build(tmp_path, chunk=chunk, output=APPEND)
    assert jsonl_chunks(result.path) == {"train": [[{"n": 1}], [{"n": 2}]]}
    assert [append["chunks"] for append in manifest_of(result.path)["history"]] == [1, 0, 1]


def test_appends_from_memory_dedup_against_each_other_without_the_cache(tmp_path):
    keys = {"dedup": {"field": "n"}, "output": APPEND}
    quick_build(tmp_path, inputs=[{"n": 1}], **keys)
    shutil.rmtree(tmp_path / "out.work")
    result = quick_build(tmp_path, inputs=[{"n": 1}, {"n": 2}], **keys)
    assert jsonl_chunks(result.path) == {"train": [[{"n": 1}], [{"n": 2}]]}


def test_an_append_with_a_new_field_is_refused_and_changes_nothing(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    before = tree(quick_build(tmp_path, output=APPEND).path)
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"n": 2, "note": "new"}])
    with pytest.raises(sw.DataError, match="'note'"):
        quick_build(tmp_path, output=APPEND)
    assert tree(tmp_path / "out") == before


@pytest.mark.parametrize(("text", "rejected"), [("", 0), ("{broken\n{broken\n", 2)])
def test_a_sample_with_no_good_record_adds_nothing(tmp_path, text, rejected):
    (tmp_path / "a.jsonl").write_text(text)
    write_jsonl(tmp_path / "b.jsonl", [{"n": 1}])
    result = quick_build(tmp_path, inputs=[{"path": "a.jsonl", "sample": 3}, "b.jsonl"], on_bad_record="skip")
    assert (list(sw.open(result.path)), result.rejected) == ([{"n": 1}], rejected)


def test_gc_leaves_the_users_files_and_another_outputs_work_in_a_shared_cache(tmp_path):
    (tmp_path / "scratch" / "results").mkdir(parents=True)
    (mine := tmp_path / "scratch" / "results" / "mine.txt").write_text("mine")
    builds = {name: {"inputs": f"{name}.jsonl", "output": {"path": name}, "run": {"work": "scratch"}} for name in "ab"}
    for name, keys in builds.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"n": name}])
        quick_build(tmp_path, **keys)
    collect(locate(tmp_path / "b"), keep=1, dry_run=False)
    assert mine.exists()
    assert quick_build(tmp_path, **builds["a"], seed=1).pieces_built == 0


def test_gc_of_a_copy_leaves_the_originals_cache_alone(tmp_path):
    for n in (1, 2):
        write_jsonl(tmp_path / "first" / "raw" / "a.jsonl", [{"n": n}])
        quick_build(tmp_path / "first", run={"work": "cache"})
    shutil.copytree(tmp_path / "first", tmp_path / "copy", symlinks=True)
    before = tree(tmp_path / "first")
    collect(locate(tmp_path / "copy" / "out"), keep=1, dry_run=False)
    assert tree(tmp_path / "first") == before


def test_dedup_on_a_tokenized_field_keeps_every_window_of_the_first_document(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": f"text {n % 3}"} for n in range(6)])
    halves = {"flat_map": {"function": lambda record: [{"half": 0}, {"half": 1}]}}
    result = quick_build(tmp_path, steps=[{"tokenize": {"tokenizer": str(TOKENIZER)}}, halves], dedup={"field": "text"})
    assert [row["half"] for row in sw.open(result.path)] == [0, 1] * 3


@pytest.mark.parametrize("chunk", [{"rows": 1}, {"bytes": 100}])
def test_a_file_that_a_step_depends_on_may_not_change_under_it(tmp_path, chunk):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    (word := tmp_path / "word.txt").write_text("old")
    (meddle := tmp_path / "meddle").touch()

    def add_word(record):
        if meddle.exists():
            word.write_text("new")
        return {"word": word.read_text()}

    keys = {"steps": [{"map": {"function": add_word, "depends_on": "word.txt", "cache_key": 1}}], "chunk": chunk}
    with pytest.raises(sw.DataError, match=r"word\.txt changed while"):
        quick_build(tmp_path, **keys)
    meddle.unlink()
    word.write_text("old")
    assert list(sw.open(quick_build(tmp_path, **keys).path)) == [{"word": "old"}]


@pytest.mark.parametrize("mode", ["replace", "append"])
def test_a_version_is_never_written_into(tmp_path, mode):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    quick_build(tmp_path)
    with pytest.raises(sw.RecipeError, match="versions never change"):
        quick_build(tmp_path, output={"path": "out/latest", "mode": mode})


def test_an_append_that_lost_its_manifest_says_where_the_copy_is(tmp_path):
    quick_build(tmp_path, inputs=[{"n": 1}], output={"mode": "append"})
    (tmp_path / "out" / "manifest.json").unlink()
    with pytest.raises(sw.DataError, match=r"copy .*out\.work/manifest\.json there"):
        quick_build(tmp_path, inputs=[{"n": 2}], output={"mode": "append"})
    shutil.copy(tmp_path / "out.work" / "manifest.json", tmp_path / "out")
    assert quick_build(tmp_path, inputs=[{"n": 2}], output={"mode": "append"}).rows == 2


def test_repair_fails_where_it_cannot_make_the_bytes_again(tmp_path):
    output = {"mode": "append", "format": "jsonl"}
    quick_build(tmp_path, inputs=[{"n": 1}], output=output)
    (chunk,) = (tmp_path / "out" / "train").iterdir()
    chunk.write_text(chunk.read_text().replace("1", "7"))
    with pytest.raises(sw.DataError, match="do not make the same bytes again"):
        quick_build(tmp_path, repair=True, inputs=[{"n": 2}], output=output)


def test_append_refuses_splits_in_another_order(tmp_path):
    splits = {"val": {"fraction": 0.2}, "test": {"fraction": 0.2}, "train": "rest"}
    quick_build(tmp_path, inputs=[{"n": 1}], splits=splits, output={"mode": "append"})
    with pytest.raises(sw.RecipeError, match="splits changed"):
        quick_build(tmp_path, inputs=[{"n": 2}], splits=dict(reversed(splits.items())), output={"mode": "append"})


def test_replace_keeps_links_and_permissions_and_never_overwrites_the_users_file(tmp_path):
    output, out = {"mode": "replace", "format": "jsonl", "filename": "{index}.jsonl"}, tmp_path / "out"
    quick_build(tmp_path, inputs=[{"n": 1}], output=output)
    (out / "link").symlink_to("nowhere")
    out.chmod(0o700)
    quick_build(tmp_path, inputs=[{"n": 2}], output=output)
    assert ((out / "link").is_symlink(), out.stat().st_mode & 0o777) == (True, 0o700)
    (out / "train" / "1.jsonl").write_text("mine")
    with pytest.raises(sw.BuildError, match=r"train/1\.jsonl, which Shardwright did not write"):
        quick_build(tmp_path, inputs=[{"n": 1}, {"n": 2}], chunk={"rows": 1}, output=output)


def test_a_mix_warns_of_a_split_that_lacks_an_input(tmp_path, capsys):
    inputs = [{"path": [{"n": 0}], "weight": 1}, {"path": [{"n": n} for n in range(100)], "weight": 1}]
    quick_build(tmp_path, inputs=inputs, mix={}, splits={"val": {"fraction": 0.5}, "train": "rest"})
    assert "has nothing of inputs[0]" in capsys.readouterr().err


def test_the_input_folder_cannot_be_the_output_too(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    with pytest.raises(sw.RecipeError, match="is also the output"):
        quick_build(tmp_path, output={"path": "raw"})


def test_a_namesake_of_a_depends_on_file_in_the_current_folder_is_not_served_stale(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "project" / "raw" / "a.jsonl", [{"n": 1}])
    step = {"map": {"function": lambda record: {"word": Path("word.txt").read_text()}, "depends_on": "word.txt"}}
    for folder in (tmp_path, tmp_path / "project"):
        (folder / "word.txt").write_text(folder.name)
    for folder in (tmp_path, tmp_path / "project"):
        monkeypatch.chdir(folder)
        assert list(sw.open(quick_build(tmp_path / "project", steps=[step]).path)) == [{"word": folder.name}]
