"""Usage: small_records.py OUT. The records as JSON, in files of 10,000."""

import sys
from pathlib import Path

import orjson
from bare import Synced, on_two


def make(index):
    return {"id": index, "text": f"record number {index}", "score": index / 7}


def write(first):
    with Synced(Path(sys.argv[1], f"{first:06d}.json")) as file:
        file.write(orjson.dumps(list(map(make, range(first, first + 10_000)))))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    on_two(write, range(0, 200_000, 10_000))
