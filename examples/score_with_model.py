"""Keep the texts that a small Hub model finds relevant to a question.

    python examples/score_with_model.py [TEXTS.jsonl] [--question TEXT] [--at-least SCORE]

Each line of the file has `text`; without one, a few texts of our own are used. It needs torch and
transformers. Each GPU gets a worker with its own copy of the model. Without a GPU, the cores do the work.
Run it again with another `--at-least`, and the model is not even loaded.
"""

import argparse
from typing import Any

import torch

import shardwright as sw

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    {"text": "Bread is made by mixing flour, water, salt and yeast, letting the dough rise, and baking it."},
    {"text": "The night train to the coast leaves from platform four."},
    {"text": "To make bread, knead the dough, leave it for an hour, and bake it in a hot oven."},
    {"text": "A bicycle chain lasts longer if it is cleaned and oiled."},
]


def load(name: str) -> tuple[Any, Any]:
    """Runs once in each worker. A worker sees only its own GPU, so `cuda` is the right one."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(name)
    return AutoTokenizer.from_pretrained(name), model.to("cuda" if torch.cuda.is_available() else "cpu")


def score(batch: dict[str, list[Any]], state: tuple[Any, Any], question: str) -> dict[str, list[Any]]:
    (tokenizer, model), texts = state, batch["text"]
    pairs = tokenizer([question] * len(texts), texts, padding=True, truncation=True, return_tensors="pt")
    with torch.inference_mode():
        logits = model(**pairs.to(model.device)).logits
    return batch | {"score": logits[:, 0].sigmoid().tolist()}


def at_least(record: dict[str, Any], score: float) -> bool:
    return record["score"] >= score


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("texts", nargs="?")
    parser.add_argument("--question", default="How is bread made?")
    parser.add_argument("--at-least", type=float, default=0.5)
    arguments = parser.parse_args()

    scoring = {
        "function": score,
        "kwargs": {"question": arguments.question},
        "setup": load,
        "setup_kwargs": {"name": MODEL},
        "batch": "dict",
        "batch_size": 64,
        "aligned": True,
        "gpus": min(torch.cuda.device_count(), 1),
    }
    recipe = sw.Recipe(
        inputs={"path": arguments.texts or TEXTS},
        steps=[{"map": scoring}, {"filter": {"function": at_least, "kwargs": {"score": arguments.at_least}}}],
        output={"path": "shards/relevant"},
    )
    rows = sw.open(sw.build(recipe))
    for place in range(min(len(rows), 10)):
        print(f"{rows[place]['score']:.2f} {rows[place]['text'][:100]!r}")


if __name__ == "__main__":
    main()
