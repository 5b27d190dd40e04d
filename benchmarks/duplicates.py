"""Near-duplicates and `decontaminate`, beside datatrove and on large inputs. The jobs are as in curation.py."""

import json
import os
import random
import sys
from itertools import islice, pairwise

import numpy as np
from comparisons import row
from curation import JSONL, QUALITY, datatrove, lines_in
from inputs import GPT2, tokenizer_file
from measuring import Side, alternate, ours

import shardwright as sw
from shardwright.core.storage import locate

NEAR = {"dedup": {"field": "text", "near": True}, "output": JSONL}
WHOLE = NEAR | {
    "steps": [QUALITY, {"tokenize": GPT2 | {"eos": "<|endoftext|>"}}],
    "shuffle": True,
    "output": {"format": "megatron"},
}


def _beside_datatrove(inputs, runs, job, keys, count_theirs, *tokenizer):
    """The two sides hash differently, and datatrove takes all numbers for equal, so their totals are only close."""
    corpus, out = inputs.repeated(1), inputs.work / "trove"
    mine = ours(inputs.work / "ours", inputs=str(corpus), **keys)
    theirs = Side(datatrove("dedup_datatrove", corpus, out, *tokenizer), out)
    found = alternate({"ours": mine, "theirs": theirs}, runs, corpus)
    kept = len(sw.open(mine.out)), count_theirs(out)
    print(f"  we kept {kept[0]:,} documents, and datatrove {kept[1]:,}", file=sys.stderr)
    if abs(kept[0] - kept[1]) > 0.1 * max(kept):
        raise SystemExit(f"{job}: the two sides kept numbers of documents that are too far apart")
    mine.clear()
    theirs.clear()
    yield row(job, "datatrove", found["ours"], found["theirs"])


def near_dedup(inputs, runs):
    return _beside_datatrove(inputs, runs, "100 MB without near-duplicates", NEAR, lines_in)


def crawl_to_tokens(inputs, runs):
    def documents(out):
        return sum(path.stat().st_size // 8 for path in out.glob("*.index"))

    job = "100 MB filtered, without near-duplicates, tokenized and shuffled"
    return _beside_datatrove(inputs, runs, job, WHOLE, documents, tokenizer_file(GPT2))


def _large(inputs, times, label):
    """The added input is the first files of one more copy, and sorts last."""
    folder, more = inputs.work / "growing", sorted(inputs.varied(1, first=times).iterdir())
    locate(folder).remove()
    folder.mkdir()
    for path in inputs.varied(times).iterdir():
        os.link(path, folder / path.name)
    side = ours(inputs.work / "ours", inputs=str(folder), **WHOLE)
    yield f"{label} filtered, without near-duplicates, tokenized and shuffled", str(side.cold())
    side = ours(inputs.work / "ours", inputs=str(folder), **NEAR)
    cold, size = side.cold(), sum(path.stat().st_size for path in folder.iterdir())
    yield f"{label} without near-duplicates", f"{cold}; {len(sw.open(side.out)):,} documents stay"
    added = more[: max(len(more) * times // 100, 1)]
    for path in added:
        os.link(path, folder / path.name)
    again, share = side.run(), sum(path.stat().st_size for path in added) / size
    yield f"The same again, after {share:.1%} more input", f"{again}: {again.seconds / cold.seconds:.1%} of the time"
    side.clear()
    locate(folder).remove()


def near_dedup_1gb(inputs, runs):
    return _large(inputs, 10, "1 GB")


def near_dedup_10gb(inputs, runs):
    return _large(inputs, 100, "10 GB")


def _build(inputs, texts, **keys):
    path = inputs.work / "planted.jsonl"
    with open(path, "w") as stream:
        stream.writelines(json.dumps({"n": n, "text": text}) + "\n" for n, text in enumerate(texts))
    side = ours(inputs.work / "ours", inputs=str(path), **NEAR | keys)
    measure, kept = side.cold(), [record["n"] for record in sw.open(side.out)]
    side.clear()
    path.unlink()
    return measure, kept


def planted_pairs(inputs, runs):
    """Each pair is 300 random words, and a copy with some of them changed. No two pairs are related."""
    chance, texts, similarity = random.Random(0), [], []
    for _ in range(10_000):
        words = [f"w{chance.getrandbits(40):x}" for _ in range(300)]
        share = chance.random() * 0.12
        pair = words, [f"x{word}" if chance.random() < share else word for word in words]
        one, other = ({tuple(each[n : n + 5]) for n in range(len(each) - 4)} for each in pair)
        similarity.append(len(one & other) / len(one | other))
        texts += map(" ".join, pair)
    similarity = np.array(similarity)
    for near in (True, 0.8):
        removed = ~np.isin(np.arange(len(texts)), _build(inputs, texts, dedup={"field": "text", "near": near})[1])
        yield f"`near: {json.dumps(near)}`, unrelated documents removed", f"{removed[::2].sum()} of {len(similarity):,}"
        for low, high in pairwise([0, 0.5, 0.6, 0.7, 0.8, 0.9, 1]):
            chosen = (low < similarity) & (similarity <= high)
            theory = f", in theory {np.mean(1 - (1 - similarity[chosen] ** 8) ** 14):.1%}" if near is True else ""
            yield (
                f"Pairs found at Jaccard {low} to {high}",
                f"{removed[1::2][chosen].mean():.1%} of {chosen.sum():,}{theory}",
            )


def one_large_cluster(inputs, runs):
    page = " ".join(f"word{n}" for n in range(60))
    for near in (True, 0.8):
        texts = (f"{page} visitor{n}" for n in range(1_000_000))
        measure, kept = _build(inputs, texts, dedup={"field": "text", "near": near})
        yield f"A million near copies of one page, `near: {json.dumps(near)}`", f"{measure}; kept: {len(kept):,}"


def decontaminate(inputs, runs):
    """The items are 50 words from each of 20,000 documents, backwards but for every hundredth."""
    items = (text.split()[:50][:: -1 if n % 100 else 1] for n, text in enumerate(islice(inputs.texts(), 20_000)))
    against = inputs.work / "items.jsonl"
    against.write_text("".join(json.dumps({"question": " ".join(words)}) + "\n" for words in items))
    steps = [{"decontaminate": {"against": str(against)}}]
    side = ours(inputs.work / "ours", inputs=str(inputs.repeated(1)), steps=steps, output=JSONL)
    yield "100 MB searched for 20,000 evaluation items", str(alternate({"ours": side}, runs)["ours"])
    side.clear()


COMPARISONS = [near_dedup, crawl_to_tokens]
FIGURES = [planted_pairs, one_large_cluster, near_dedup_1gb, near_dedup_10gb, decontaminate]
