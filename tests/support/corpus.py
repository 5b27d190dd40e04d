"""Made-up text, and a recipe over it that uses most of the engine."""

import random

from support.building import TOKENIZER, write_jsonl, write_recipe

WORDS = ["river", "stone", "light", "bread", "winter", "engine", "garden", "naïve", "日本語", "harbour", "copper"]

CLEANING = """
import os, signal
from pathlib import Path

def is_long(record):
    if log := os.environ.get("CALLS"):
        with open(log, "a") as stream:
            print(record["id"], file=stream)
    if record["id"] == os.environ.get("DIE_AT") and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return len(record["text"]) > 30
"""


def documents(name, count):
    chance = random.Random(name)
    return [
        {"id": f"{name}/{n}", "text": " ".join(chance.choices(WORDS, k=chance.randint(1, 40)))} for n in range(count)
    ]


def write_corpus(folder, files=6, rows=40):
    for number in range(files):
        write_jsonl(folder / "raw" / f"part-{number}.jsonl", documents(f"part-{number}", rows))
    (folder / "cleaning.py").write_text(CLEANING)
    (folder / "tokenizer.json").write_bytes(TOKENIZER.read_bytes())


def token_keys(**changes):
    return {
        "steps": [{"filter": {"function": "cleaning:is_long"}}, {"tokenize": {"tokenizer": "tokenizer.json"}}],
        "splits": {"val": {"chunks": 1}, "train": "rest"},
        "shuffle": True,
        "chunk": {"tokens": 2000},
        "output": {"format": "npy"},
    } | changes


def token_job(folder, **changes):
    write_corpus(folder)
    return write_recipe(folder, **token_keys(**changes))
