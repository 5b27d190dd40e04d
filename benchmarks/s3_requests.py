"""Counts the requests of builds whose inputs, cache and output are all on S3: small ones, and shuffles of some sizes.

    .venv/bin/python benchmarks/s3_requests.py WORK [--small]

It runs the tests' SeaweedFS behind their counting proxy, so `scripts/install --dev` comes first.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import shardwright as sw
from support.building import write_jsonl, write_recipe
from support.proxy import s3_proxy
from support.s3 import s3_server, upload

FILE_BYTES = 32_000_000
# Leases are renewed by the clock, which would make the count depend on the machine.
WITHOUT_RENEWALS = """
from shardwright import cli
from shardwright.core.storage import lease
lease.RENEW_SECONDS = 600
cli.main()
"""


def write_input(folder, megabytes, record_bytes):
    folder.mkdir(parents=True, exist_ok=True)
    line = json.dumps({"text": random.Random(0).randbytes(record_bytes // 2).hex()}) + "\n"
    for number in range(megabytes * 10**6 // FILE_BYTES):
        (folder / f"{number}.jsonl").write_text(line * (FILE_BYTES // len(line)))
    return folder


def count(work, megabytes, record_bytes):
    os.environ.update(s3_server().environment())
    bucket = s3_server().new_bucket()
    upload(write_input(work / f"s3-{megabytes}-{record_bytes}", megabytes, record_bytes), f"{bucket}/raw")
    output = {"path": f"{bucket}/out", "format": "hf"}
    with s3_proxy() as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        result = sw.build(
            sw.Recipe(inputs=f"{bucket}/raw", shuffle=True, chunk={"bytes": "64MB"}, output=output), workers=2
        )
        counts = proxy.counts()
        reads = counts["get"] + counts["head"]
        scattered = sum(each.action == "get" and "/scattered/" in each.key for each in proxy.requests)
        figures = [
            megabytes,
            result.rows,
            result.pieces_built,
            result.chunks_built,
            reads,
            scattered,
            counts.total() - reads,
        ]
        return [*figures, round(proxy.bytes_down / 1e6), round(proxy.bytes_up / 1e6)]


def count_small(work, mode):
    """From nothing, and then with nothing to do. Each build is a process, as a first request costs more."""
    os.environ.update(s3_server().environment())
    bucket = s3_server().new_bucket()
    for number in range(4):
        write_jsonl(work / f"small/raw/{number}.jsonl", ({"n": 30 * number + row} for row in range(30)))
    upload(work / "small/raw", f"{bucket}/raw")
    output = {"path": f"{bucket}/out", "mode": mode}
    recipe = write_recipe(work / "small", inputs=f"{bucket}/raw", chunk={"rows": 20}, output=output)
    for _ in range(2):
        with s3_proxy() as proxy:
            command = [sys.executable, "-c", WITHOUT_RENEWALS, "build", recipe, "--workers", "2"]
            environment = os.environ | {"AWS_ENDPOINT_URL": proxy.endpoint}
            subprocess.run(command, env=environment, capture_output=True, check=True)
            yield len(proxy.requests)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--small", action="store_true", help="Leave out the shuffles.")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    print("| Mode | From nothing | With nothing to do |\n|---|---|---|")
    for mode in ("versions", "replace", "append"):
        print("| {} | {} | {} |".format(mode, *count_small(work, mode)), flush=True)
    if arguments.small:
        return
    print("| Input MB | Records | Pieces | Chunks | GET and HEAD | Of which scattered | Others | MB down | MB up |")
    print("|---" * 9 + "|")
    for megabytes, record_bytes in [(256, 4000), (256, 400), (512, 4000)]:
        print("|", " | ".join(f"{each:,}" for each in count(work, megabytes, record_bytes)), "|", flush=True)


if __name__ == "__main__":
    main()
