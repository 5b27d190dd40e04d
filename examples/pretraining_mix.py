"""Deduplicate two sources, mix them by tokens, and pack the documents into rows for pretraining.

python examples/pretraining_mix.py
"""

import json
import random
from pathlib import Path

import shardwright as sw


def write_made_up_text(path: Path, words: list[str], count: int) -> None:
    """Every tenth document appears twice."""
    chance = random.Random(0)
    texts = [" ".join(chance.choices(words, k=chance.randint(10, 150))) for _ in range(count)]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts + texts[::10]))


if __name__ == "__main__":
    write_made_up_text(Path("raw/prose.jsonl"), ["river", "stone", "winter", "bread", "harbour", "light"], 2000)
    write_made_up_text(Path("raw/code.jsonl"), ["def", "return", "x", "=", "(", ")", "import"], 200)
    recipe = sw.Recipe(
        inputs=[
            {"name": "prose", "path": "raw/prose.jsonl", "weight": 3},
            {"name": "code", "path": "raw/code.jsonl", "weight": 1},
        ],
        steps=[{"tokenize": {"tokenizer": "openai-community/gpt2", "eos": "<|endoftext|>"}}],
        dedup={"field": "text"},
        splits={"val": {"fraction": 0.05}, "train": "rest"},
        mix={"by": "tokens", "total": "200k", "exhausted": "repeat", "splits": ["train"]},
        shuffle=True,
        pack={"length": 512, "strategy": "best_fit", "pad_id": 50256},
        chunk={"rows": 128},
        output={"path": "shards/pretraining", "format": "parquet"},
    )
    result = sw.build(recipe)

    counts = {count["step"]: count for count in json.loads(Path(result.path, "manifest.json").read_text())["counts"]}
    print(f"duplicates dropped: {counts['dedup']['rows_in'] - counts['dedup']['rows_out']}")
    for each in counts["mix"]["figures"]["train"]:
        print(f"input {each['input']}: {each['share']:.0%} of the tokens, in {each['passes']:.2f} passes")
    print(f"padding: {counts['pack']['figures']['padding'] / (result.rows * 512):.2%}")
