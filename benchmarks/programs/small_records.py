"""Usage: small_records.py shardwright|litdata OUT. 200,000 records of three fields."""

import importlib
import sys


def make(index):
    return {"id": index, "text": f"record number {index}", "score": index / 7}


if __name__ == "__main__":
    optimize = importlib.import_module(sys.argv[1]).optimize
    optimize(make, list(range(200_000)), sys.argv[2], chunk_size=10_000, num_workers=2)
