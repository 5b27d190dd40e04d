import hashlib
import json
import shutil

import pytest

import shardwright as sw
from support.building import TOKENIZER, manifest_of, quick_build, write_jsonl


def test_the_manifest_names_each_tokenizer_once(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "Salt and rope."}])
    write_jsonl(tmp_path / "b.jsonl", [{"text": "Cold tea."}])
    steps = [{"tokenize": {"tokenizer": str(TOKENIZER)}}]
    built = quick_build(tmp_path, inputs=[{"path": "a.jsonl"}, {"path": "b.jsonl"}], steps=steps)
    assert manifest_of(built.path)["tokenizers"] == [
        {
            "name": "tokenizer.json",
            "sha256": hashlib.sha256(TOKENIZER.read_bytes()).hexdigest(),
            "vocab_size": len(json.loads(TOKENIZER.read_text())["model"]["vocab"]),
        }
    ]
    assert "tokenizers" not in manifest_of(quick_build(tmp_path, inputs="a.jsonl").path)


def test_another_tokenizer_cannot_append_to_what_mode_replace_wrote(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "Salt and rope."}])
    shutil.copy(TOKENIZER, tmp_path)
    steps = [{"tokenize": {"tokenizer": "tokenizer.json"}}]
    quick_build(tmp_path, steps=steps, output={"mode": "replace"})
    other = json.loads(TOKENIZER.read_text())
    other["model"]["merges"].pop()
    (tmp_path / "tokenizer.json").write_text(json.dumps(other))
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"text": "Cold tea."}])
    with pytest.raises(sw.RecipeError, match="the tokenizer changed"):
        quick_build(tmp_path, steps=steps, output={"mode": "append"})


def test_a_pinned_revision_is_named(hub, tmp_path):
    commit = hub.commit("me/small", {"tokenizer.json": TOKENIZER.read_bytes()})
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "Salt and rope."}])
    built = quick_build(tmp_path, steps=[{"tokenize": {"tokenizer": "me/small", "revision": commit}}])
    (entry,) = manifest_of(built.path)["tokenizers"]
    assert (entry["name"], entry["revision"]) == ("me/small", commit)
