"""Usage: tokens_datatrove.py CORPUS OUT TOKENIZER_JSON. Needs tokenizers 0.x."""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, out, tokenizer = sys.argv[1:]
    pipeline = [
        JsonlReader(corpus),
        DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False),
    ]
    tasks = len(list(Path(corpus).glob("*.jsonl")))
    LocalPipelineExecutor(pipeline, tasks=tasks, workers=2, logging_dir=f"{out}/logs").run()
