"""Cleaning a corpus, beside datatrove and on large inputs.

`COMPARISONS` yield rows as those of comparisons.py do, and `FIGURES` pairs as those of scale.py do.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

from comparisons import TOOLS, row
from measuring import PROGRAMS, Side, alternate, ours

import shardwright as sw

# datatrove splits words with spaCy, and needs older lines of xxhash and tokenizers than ours.
DATATROVE = ["datatrove==0.10.1", "spacy==3.8.21", "xxhash<4", "tokenizers<1", "orjson", "regex"]
RULE_SETS = ["gopher", "gopher_repetition", "c4", "fineweb"]
QUALITY = {"quality": {"rules": RULE_SETS}}
JSONL = {"format": "jsonl"}


def datatrove(name, *arguments):
    """The command that runs a program in datatrove's own environment, which is made when first needed."""
    home = Path(os.environ.get("DATATROVE_VENV", TOOLS / "datatrove-curation"))
    python, stamp = home / "bin" / "python", home / "installed"
    if not stamp.exists() or stamp.read_text().split() != DATATROVE:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
        subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", *DATATROVE], check=True)
        stamp.write_text("\n".join(DATATROVE))
    return [python, PROGRAMS / f"{name}.py", *arguments]


def lines_in(out):
    folder = out / "latest" if (out / "latest").exists() else out
    return sum(path.read_bytes().count(b"\n") for path in folder.glob("*.jsonl"))


def rule_sets(inputs, runs):
    """The two sides differ on some documents, which `agreement` counts, so here only their totals must be close."""
    corpus, out = inputs.repeated(1), inputs.work / "trove"
    mine = ours(inputs.work / "ours", inputs=str(corpus), steps=[QUALITY], output=JSONL)
    theirs = Side(datatrove("quality_datatrove", "filter", corpus, out), out)
    found = alternate({"ours": mine, "theirs": theirs}, runs, corpus)
    kept = len(sw.open(mine.out)), lines_in(out)
    if abs(kept[0] - kept[1]) > 0.1 * max(kept):
        raise SystemExit(f"the four rule sets: we kept {kept[0]} documents, and datatrove {kept[1]}")
    mine.clear()
    theirs.clear()
    yield row("100 MB through the four rule sets", "datatrove", found["ours"], found["theirs"])


def agreement(inputs, runs):
    """Each rule set alone, and the four in a row, on every tenth document."""
    sample, out = inputs.work / "sample.jsonl", inputs.work / "verdicts.json"
    texts = list(islice(inputs.texts(), 0, None, 10))
    sample.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    Side(datatrove("quality_datatrove", "judge", sample, out), out).run()
    yield "Documents judged by both", f"{len(texts):,}, of {sum(len(text.encode()) for text in texts) / 1e6:.1f} MB"
    for names, theirs in json.loads(out.read_text()).items():
        steps = [{"quality": {"rules": names.split(), "mark": "failed"}}]
        side = ours(inputs.work / "ours", inputs=str(sample), steps=steps, output=JSONL)
        side.cold()
        yield f"Same verdict as datatrove: {names}", _compared(list(zip(sw.open(side.out), theirs, strict=True)))
        side.clear()


def _compared(pairs):
    both = [mine["text"] == other["text"] for mine, other in pairs if not mine["failed"] and "text" in other]
    by_us = Counter(mine["failed"] for mine, other in pairs if mine["failed"] and "text" in other)
    by_them = Counter(other["failed"] for mine, other in pairs if not mine["failed"] and "failed" in other)
    return (
        f"{1 - (by_us.total() + by_them.total()) / len(pairs):.1%}. Both keep {len(both):,}, {sum(both):,} of them "
        f"with the same text. Dropped by us alone: {dict(by_us)}. By datatrove alone: {dict(by_them)}"
    )


def _large(inputs, times, label):
    side = ours(inputs.work / "ours", inputs=str(inputs.varied(times)), steps=[QUALITY], output=JSONL)
    found = side.cold()
    side.clear()
    yield f"{label} through the four rule sets", str(found)


def rule_sets_1gb(inputs, runs):
    return _large(inputs, 10, "1 GB")


def rule_sets_10gb(inputs, runs):
    return _large(inputs, 100, "10 GB")


COMPARISONS = [rule_sets]
FIGURES = [agreement, rule_sets_1gb, rule_sets_10gb]
