"""Prepare a multiple-choice set with three shots, and score a small Hub model on it.

    python examples/few_shot_scoring.py [QUESTIONS.jsonl]

Each line of the file has `query`, `choices` and `gold`; without one, a few questions of our own are
used. Scoring needs torch and transformers. Every rank of a job may call `sw.build`: one builds, and
all get the same prompts.
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import shardwright as sw

MODEL = "distilbert/distilgpt2"
QUESTIONS = [
    {"query": "Bees make", "choices": ["honey", "bricks", "wool"], "gold": 0},
    {"query": "The day after Monday is", "choices": ["March", "Tuesday", "winter"], "gold": 1},
    {"query": "The capital of France is", "choices": ["Lima", "Oslo", "Paris"], "gold": 2},
    {"query": "Fish swim in the", "choices": ["water", "cupboard", "chimney"], "gold": 0},
    {"query": "Bread is baked in an", "choices": ["envelope", "oven", "umbrella"], "gold": 1},
    {"query": "Birds lay their eggs in a", "choices": ["kettle", "violin", "nest"], "gold": 2},
    {"query": "The sun rises in the", "choices": ["east", "cellar", "soup"], "gold": 0},
    {"query": "A week has seven", "choices": ["wheels", "days", "legs"], "gold": 1},
]


def mean_log_probability(model: Any, ids: list[int], span: list[int]) -> float:
    """Of the tokens in the span. The logits at each position are for the token after it."""
    start, stop = span
    tokens = torch.tensor(ids)
    logits = model(tokens[None]).logits[0, start - 1 : stop - 1]
    return -torch.nn.functional.cross_entropy(logits, tokens[start:stop]).item()


@torch.inference_mode()
def main() -> None:
    recipe = sw.Recipe(
        name="questions",
        seed=1234,
        inputs={"path": sys.argv[1] if len(sys.argv) > 1 else QUESTIONS},
        steps=[{"few_shot": {"task": "multiple_choice", "shots": 3, "tokenizer": MODEL, "max_length": 1024}}],
        output={"path": "shards/questions"},
    )
    rows = sw.open(sw.build(recipe).path)

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    right = 0
    for row in rows:
        choices = zip(row["input_ids"], row["continuation_span"], strict=True)
        scores = [mean_log_probability(model, ids, span) for ids, span in choices]
        right += scores.index(max(scores)) == row["gold"]
    print(f"{MODEL}: {right} of {len(rows)} right")


if __name__ == "__main__":
    main()
