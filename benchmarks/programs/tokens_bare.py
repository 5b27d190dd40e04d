"""The fastest script we could write: a file in, a file out. No exact shards, checksums, syncing or resuming.

Usage: tokens_bare.py CORPUS OUT TOKENIZER_JSON ENGINE, where ENGINE is tokenizers (1.0) or gigatoken.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import orjson

corpus, out, tokenizer_file, engine = Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]
END_OF_TEXT = np.array([50256], np.uint16)

if engine == "gigatoken":
    from gigatoken.gigatoken_rs import load_hf_json

    # Without its added token, a document that spells one stays text.
    tokenizer = load_hf_json(json.dumps(orjson.loads(tokenizer_file.read_bytes()) | {"added_tokens": []}))

    def encode(texts):
        return map(tokenizer.encode, texts)
else:
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()

    def encode(texts):
        encodings = tokenizer.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        return (np.from_dlpack(each.ids_dlpack) for each in encodings)


def convert(path):
    parts = []
    with open(path, "rb", buffering=1 << 20) as stream:
        while lines := stream.readlines(1 << 20):
            runs = [run for ids in encode([orjson.loads(line)["text"] for line in lines]) for run in (END_OF_TEXT, ids)]
            parts.append(np.concatenate(runs, dtype=np.uint16, casting="unsafe"))
    np.save(out / f"{path.stem}.npy", np.concatenate(parts))


if __name__ == "__main__":
    out.mkdir()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(convert, sorted(corpus.glob("*.jsonl")), chunksize=1)
