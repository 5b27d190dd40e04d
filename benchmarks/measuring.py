"""Timing whole processes, and watching their memory."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from shardwright.core.storage import locate

PROGRAMS = Path(__file__).parent / "programs"
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


@dataclass(frozen=True)
class Measure:
    seconds: float
    megabytes: float
    """The peak, over time, of the anonymous and shared memory of all its processes together."""

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


@dataclass(frozen=True)
class Side:
    """A command that writes to `out`, and perhaps to `out` with `.work` added."""

    command: list
    out: Path
    environment: dict = field(default_factory=dict)

    def clear(self):
        for path in (self.out, f"{self.out}.work"):
            locate(path).remove()

    def cold(self):
        self.clear()
        return self.run()

    def run(self):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        os.sync()  # no run pays for the writes of the one before
        peak, ended = [0], threading.Event()
        with tempfile.TemporaryFile() as log:
            started = time.perf_counter()
            process = subprocess.Popen(
                list(map(str, self.command)), stdout=log, stderr=log, env=environment | QUIET | self.environment
            )
            threading.Thread(target=_watch, args=(process.pid, peak, ended), daemon=True).start()
            process.wait()
            seconds = time.perf_counter() - started
            ended.set()
            if process.returncode:
                log.seek(0)
                raise SystemExit(f"{self.command} failed:\n{log.read().decode()[-3000:]}")
        return Measure(seconds, peak[0] / 1e6)


def program(name, *arguments):
    return [sys.executable, PROGRAMS / f"{name}.py", *arguments]


def floor(name, out, *arguments, keeps_a_copy=False):
    """A program in `floors/`."""
    command = [sys.executable, PROGRAMS.with_name("floors") / f"{name}.py", out, *arguments]
    return Side(command, out, {"KEEP_A_COPY": "1"} if keeps_a_copy else {})


def ours(out, workers=2, environment=None, **keys):
    """`shardwright build` of a recipe with these keys."""
    recipe = out.with_name(f"{out.name}.yaml")
    keys["output"] = keys.get("output", {}) | {"path": str(out)}
    recipe.write_text(yaml.safe_dump(keys | {"run": keys.get("run", {}) | {"workers": workers}}, sort_keys=False))
    return Side([sys.executable, "-m", "shardwright", "build", recipe], out, environment or {})


def median(measures):
    return Measure(statistics.median(each.seconds for each in measures), max(each.megabytes for each in measures))


def read_all(source):
    """Read a file, or all the files in a folder."""
    block = bytearray(1 << 20)
    for path in [] if source is None else [source] if source.is_file() else sorted(source.rglob("*.*")):
        with open(path, "rb", buffering=0) as stream:
            while stream.readinto(block):
                pass


def drop_from_file_cache(folder):
    os.sync()
    for path in folder.iterdir():
        with open(path, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read_by_children():
    """From the disk, and not from the file cache, by all descendants that have ended."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock * 512


def alternate(sides, runs, source=None):
    """Each side's median time and highest memory, over cold runs taken in turns.

    A run's speed depends on the one before it, so every other round goes backwards. `source` is read before each
    run, since a virtual machine may drop it from the file cache while a slow side runs.
    """

    def cold(side):
        read_all(source)
        return side.cold()

    rounds = [{name: cold(sides[name]) for name in list(sides)[:: (-1) ** number]} for number in range(runs)]
    for name in sides:
        print(f"  {name}: {'; '.join(str(each[name]) for each in rounds)}", file=sys.stderr)
    return {name: median([each[name] for each in rounds]) for name in sides}


def _watch(pid, peak, ended):
    while not ended.wait(0.1):
        peak[0] = max(peak[0], _own_memory(pid))


def _own_memory(pid):
    """Of a process and its descendants. Pages that a fork shares count twice, so this errs on the high side."""
    total = 0
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(("RssAnon", "RssShmem")):
                total += int(line.split()[1]) * 1024
        for task in Path(f"/proc/{pid}/task").iterdir():
            total += sum(_own_memory(child) for child in (task / "children").read_text().split())
    return total
