"""The usual script: a process pool with tiktoken, filling shards in the parent.

Usage: tokens_pool.py CORPUS OUT ENCODING, where ENCODING is GPT-2's, pickled. That spares it the download.
"""

import json
import multiprocessing
import pickle
import sys
from pathlib import Path

import numpy as np
import tiktoken

SHARD_TOKENS = 100_000_000
encoding = tiktoken.Encoding(**pickle.loads(Path(sys.argv[3]).read_bytes()))


def tokenize(line):
    return np.array([encoding.eot_token, *encoding.encode_ordinary(json.loads(line)["text"])], np.uint16)


def lines(corpus):
    for path in sorted(corpus.glob("*.jsonl")):
        with open(path, "rb") as stream:
            yield from stream


def main(corpus, out):
    out.mkdir()
    shard, filled, number = np.empty(SHARD_TOKENS, np.uint16), 0, 0
    with multiprocessing.Pool(2) as pool:
        for tokens in pool.imap(tokenize, lines(corpus), chunksize=16):
            fitting = tokens[: SHARD_TOKENS - filled]
            shard[filled : filled + len(fitting)] = fitting
            filled += len(fitting)
            if filled == SHARD_TOKENS:
                np.save(out / f"shard_{number:06d}.npy", shard)
                number, filled = number + 1, len(tokens) - len(fitting)
                shard[:filled] = tokens[len(fitting) :]
    np.save(out / f"shard_{number:06d}.npy", shard[:filled])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
