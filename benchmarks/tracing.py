"""What `output.origins` costs the token job, and how long a look-up takes. Jobs yield pairs, as in scale.py."""

import json
import sys

from comparisons import require_equal, stream_digest, token_keys
from measuring import Side, alternate, median, ours

_RUNS = 12
"""The difference is smaller than that between two runs, so it takes more of them than other jobs do."""


def _cost(inputs, runs, times, label, **more):
    keys, work = token_keys(inputs.repeated(times), **more), inputs.work
    sides = {
        "without": ours(work / "without", **keys),
        "with": ours(work / "with", **keys | {"output": keys["output"] | {"origins": True}}),
    }
    found = alternate(sides, max(runs, _RUNS))
    require_equal("origins", [stream_digest(side.out) for side in sides.values()])
    manifest = json.loads((work / "with" / "latest" / "manifest.json").read_text())
    shards = sum(each["file_bytes"] for each in manifest["chunks"])
    size = sum(each["file_bytes"] for each in manifest["files"] if each["file"].startswith("origins/"))
    before, after = found["without"].seconds, found["with"].seconds
    time = f"{after:.2f} s against {before:.2f} s ({after / before - 1:+.1%})"
    yield f"Origins for {label}", f"{time}; {size / shards:.2%} of the shards' bytes"
    last = sum(each["tokens"] for each in manifest["chunks"]) - 1
    trace = Side([sys.executable, "-m", "shardwright", "trace", work / "with", "--token", last, "--json"], work)
    yield f"`trace --token --json` in {label}", str(median([trace.run() for _ in range(runs)]))
    for side in sides.values():
        side.clear()


def origins_100mb(inputs, runs):
    return _cost(inputs, runs, 1, "100 MB of text to tokens")


def origins_1gb(inputs, runs):
    return _cost(inputs, runs, 10, "1 GB of text to tokens, shuffled", shuffle=True)


FIGURES = [origins_100mb, origins_1gb]
