"""Usage: few_shot_datasets.py QUESTIONS SHOTS TOKENIZER_JSON OUT.

Five-shot prompts with `datasets.map`. SHOTS holds each row's shots, drawn beforehand so that both sides agree.
"""

import sys

import datasets
import numpy as np
import tokenizers

questions, shots_file, tokenizer_file, out = sys.argv[1:]
tokenizers.set_max_threads(1)
tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
dataset = datasets.load_dataset("json", data_files=questions, split="train", cache_dir=f"{out}.work")
solved = [
    f"{context} {answer}" for context, answer in zip(dataset["context"][:], dataset["continuation"][:], strict=True)
]
shots = np.load(shots_file)


def encode(texts):
    return [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)]


def prepare(batch, rows):
    preambles = ["\n".join(solved[shot] for shot in own) for own in shots[rows].tolist()]
    asked, targets = ["\n" + each for each in batch["context"]], [" " + each for each in batch["continuation"]]
    parts = list(zip(encode(preambles), encode(asked), encode(targets), strict=True))
    return {
        "prompt": [preamble + question for preamble, question in zip(preambles, asked, strict=True)],
        "target": targets,
        "input_ids": [a + b + c for a, b, c in parts],
        "continuation_span": [[len(a) + len(b), len(a) + len(b) + len(c)] for a, b, c in parts],
    }


if __name__ == "__main__":
    dataset.map(prepare, batched=True, with_indices=True, num_proc=2).save_to_disk(out)
