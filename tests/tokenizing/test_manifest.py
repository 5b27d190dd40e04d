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


@pytest.mark.parametrize("mode", ["versions", "append"])
def test_converted_ids_keep_their_tokenizer_unless_others_join_them(tmp_path, mode):
    def converted(**keys):
        return manifest_of(quick_build(tmp_path, **{"inputs": "ids", "output": {"mode": mode}} | keys))

    steps = [{"tokenize": {"tokenizer": str(TOKENIZER)}}]
    for name in "ab":
        write_jsonl(tmp_path / "raw" / f"{name}.jsonl", [{"text": f"Salt and rope {name}."}])
        source = quick_build(tmp_path, steps=steps, output={"path": "ids", "mode": "append"})
        assert converted()["tokenizers"] == manifest_of(source)["tokenizers"]
    unknown = write_jsonl(tmp_path / "unknown.jsonl", [{"input_ids": [1]}])
    inputs = [{"path": path, "fields": ["input_ids"]} for path in ("ids", str(unknown))]
    assert "tokenizers" not in converted(inputs=inputs, output={"path": "mixed"})
    assert "tokenizers" not in converted(steps=[{"map": {"function": lambda _: {"n": 1}}}], output={"path": "mapped"})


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
