"""Usage: tokens.py OUT CORPUS TOKENIZER_JSON. A file of 16-bit ids for each input file."""

import sys
from pathlib import Path

from bare import Synced, on_two

# isort: split
import numpy as np
import orjson
import xxhash
from gigatoken.gigatoken_rs import load_hf_json

out, corpus, tokenizer_file = map(Path, sys.argv[1:])
tokenizer = load_hf_json(orjson.dumps(orjson.loads(tokenizer_file.read_bytes()) | {"added_tokens": []}))
END_OF_TEXT = np.array([50256], np.uint16)


def convert(path):
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=1 << 20) as stream, Synced(out / f"{path.stem}.bin") as file:
        while lines := stream.readlines(1 << 20):
            for line in lines:
                digest.update(line)
            runs = [run for line in lines for run in (END_OF_TEXT, tokenizer.encode(orjson.loads(line)["text"]))]
            file.write(np.concatenate(runs, dtype=np.uint16, casting="unsafe"))


if __name__ == "__main__":
    out.mkdir()
    on_two(convert, sorted(corpus.glob("*.jsonl")))
