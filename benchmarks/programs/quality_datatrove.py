"""Usage: quality_datatrove.py filter CORPUS OUT, or quality_datatrove.py judge SAMPLE_JSONL VERDICTS_JSON."""

import json
import sys
from pathlib import Path

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def rule_sets():
    return {
        "gopher": filters.GopherQualityFilter(),
        "gopher_repetition": filters.GopherRepetitionFilter(),
        "c4": filters.C4QualityFilter(),
        "fineweb": filters.FineWebQualityFilter(),
    }


def run_filters(corpus, out):
    pipeline = [JsonlReader(corpus), *rule_sets().values(), JsonlWriter(out, compression=None)]
    tasks = len(list(Path(corpus).glob("*.jsonl")))
    LocalPipelineExecutor(pipeline, tasks=tasks, workers=2, logging_dir=f"{out}/logs").run()


def verdict(text, chain):
    document = Document(text, "")
    for each in chain:
        if (result := each.filter(document)) is not True:
            return {"failed": result[1]}
    return {"text": document.text}


def judge(sample, out):
    with open(sample, "rb") as stream:
        texts = [json.loads(line)["text"] for line in stream]
    sets = rule_sets()
    chains = {name: [each] for name, each in sets.items()} | {" ".join(sets): list(sets.values())}
    Path(out).write_text(json.dumps({name: [verdict(text, chain) for text in texts] for name, chain in chains.items()}))


if __name__ == "__main__":
    {"filter": run_filters, "judge": judge}[sys.argv[1]](*sys.argv[2:])
