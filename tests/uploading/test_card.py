from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

import shardwright as sw
from support.building import TOKENIZER, manifest_of, quick_build, write_jsonl


def test_the_card_tells_what_is_in_the_dataset_and_how_it_was_made(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": f"Rope {n % 5}."} for n in range(8)])
    steps = [{"tokenize": {"tokenizer": str(TOKENIZER)}}]
    result = quick_build(tmp_path, steps=steps, dedup={"field": "text"}, splits={"val": {"rows": 1}, "train": "rest"})
    card, manifest = DatasetCard(sw.card(result)), manifest_of(result)
    files = [{"split": split, "path": f"{split}/*.parquet"} for split in ("val", "train")]
    assert card.data.configs == [{"config_name": "default", "data_files": files}]
    for part in (
        f"| train | 4 | {manifest['chunks'][1]['tokens']} | 1 |",
        "| dedup | 8 | 5 | 0 |",
        manifest["tokenizers"][0]["sha256"],
        result.digest,
    ):
        assert part in card.text
    assert str(tmp_path) not in card.text

    card = DatasetCard(sw.card(quick_build(tmp_path, steps=steps, output={"format": "npy"})))
    assert card.data.get("configs") is None and "sw.TokenLoader(" in card.text


def test_unnamed_steps_are_told_apart(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(4)])
    steps = [{"filter": {"function": lambda row: row["n"] > 0}}, {"filter": {"function": lambda row: row["n"] > 2}}]
    page = MarkdownIt().enable("table").render(sw.card(quick_build(tmp_path, steps=steps)))
    assert "<td>filter#1</td>\n<td>4</td>" in page and "<td>filter#2</td>\n<td>3</td>" in page


def test_names_stay_text(tmp_path):
    name = "<b>a</b> | *b* _c_ [d](e) ```"
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{name: 1}])
    card = DatasetCard(sw.card(quick_build(tmp_path, dedup={"field": name})))
    page = MarkdownIt().enable("table").render(card.text)
    assert "<td>&lt;b&gt;a&lt;/b&gt; | *b* _c_ [d](e) ```</td>" in page and "<b>" not in page
