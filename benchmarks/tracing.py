"""What `output.origins` costs the token job, and how long a look-up takes. Jobs yield pairs, as in scale.py."""

import json
import statistics
import subprocess
import sys

from comparisons import require_equal, stream_digest, token_keys
from measuring import Side, alternate, median, ours

_RUNS = 12


def _cost(inputs, runs, times, label):
    """Cold builds differ by more than origins cost. Origins change nothing before the plan, so the two sides are
    compared on rebuilds with a new seed, which reuse the pieces and do all the rest."""
    keys, work = token_keys(inputs.repeated(times), shuffle=True), inputs.work

    def side(name, seed=0):
        return ours(work / name, **keys | {"seed": seed, "output": keys["output"] | {"origins": name == "with"}})

    sides = {name: side(name) for name in ("without", "with")}
    cold, extra = alternate(sides, max(runs, 4)), []
    for seed in range(1, _RUNS + 1):
        seconds = {name: side(name, seed).run().seconds for name in list(sides)[:: (-1) ** seed]}
        extra.append(seconds["with"] - seconds["without"])
        for each in sides.values():
            subprocess.run([sys.executable, "-m", "shardwright", "gc", each.out], check=True, capture_output=True)
    print(f"  extra seconds: {'; '.join(f'{each:.2f}' for each in extra)}", file=sys.stderr)
    require_equal("origins", [stream_digest(side.out) for side in sides.values()])
    manifest = json.loads((work / "with" / "latest" / "manifest.json").read_text())
    shards = sum(each["file_bytes"] for each in manifest["chunks"])
    size = sum(each["file_bytes"] for each in manifest["files"] if each["file"].startswith("origins/"))
    before, cost = cold["without"].seconds, statistics.median(extra)
    time = f"{cost:.2f} s more, {cost / before:.1%} of a cold build's {before:.2f} s"
    yield f"Origins for {label}", f"{time}; {size / shards:.2%} of the shards' bytes"
    last = sum(each["tokens"] for each in manifest["chunks"]) - 1
    trace = Side([sys.executable, "-m", "shardwright", "trace", work / "with", "--token", last, "--json"], work)
    yield f"`trace --token --json` in {label}", str(median([trace.run() for _ in range(runs)]))
    for side in sides.values():
        side.clear()


def origins_100mb(inputs, runs):
    return _cost(inputs, runs, 1, "100 MB of text to tokens, shuffled")


def origins_1gb(inputs, runs):
    return _cost(inputs, runs, 10, "1 GB of text to tokens, shuffled")


FIGURES = [origins_100mb, origins_1gb]
