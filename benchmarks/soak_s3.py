"""Builders race on S3 while their input grows, requests fail, and they are killed. Any broken promise is an assertion.

    .venv/bin/python benchmarks/soak_s3.py WORK [--kills 1000] [--lanes 3] [--seed 0]

It runs the tests' SeaweedFS behind their proxy, so `scripts/install --dev` comes first. Leases are ten times shorter
than in a real build. That saves waiting for the dead, and makes living builders lose their leases too.
"""

import argparse
import functools
import hashlib
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
import yaml
from soak import add_file, build_here, visible

from shardwright import cli
from shardwright.core import manifest
from shardwright.core.storage import lease, locate
from shardwright.formats import FORMATS
from support.proxy import ALWAYS, FAULTS, s3_proxy
from support.s3 import download, s3_server

FILES, ROWS = 3, 50
HANG_SECONDS = 300
OVERTAKEN = re.compile(r"a newer build has published|another build has appended")
STAGES = {  # by a builder's last request
    "at pieces": r"work/(pieces|plans)",
    "at chunks": r"work/(chunks|receipts)",
    "at the output": r"/out/(?!\.work)|work/(staging|append|journal|manifest)",
    "at inputs or control files": "",
}
# Each builder is a real process, with workers of its own. It starts as a fork, which saves most of the imports.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["soak_preload", "soak_s3"])
one_clean_build = threading.Lock()
# Starting a process polls all others, and of two threads that poll an ended one, the second reads a status of 255.
polling = threading.Lock()


class Checksums(dict):
    """A dataset's files by name."""

    chunks = ()


class Builder(NamedTuple):
    name: str
    process: multiprocessing.Process
    files: int
    """The inputs that were there when it started."""
    requests: int
    """It is killed after this many. Unlike seconds, they spread the kills over its steps on a machine of any speed."""


def recipe_keys(case, inputs, output):
    format_name, mode, shuffle = case
    output = {"path": output, "format": format_name, "mode": mode}
    return {"inputs": inputs, "shuffle": shuffle, "chunk": {"rows": 40}, "output": output}


@functools.cache
def clean_builds(work, case):
    """The checksums of every dataset that builds without faults can give, by how many input files it holds."""
    # An append's chunks depend on which builds came before it.
    histories = [(1,), (2,), (3,), (1, 2), (1, 3), (2, 3), (1, 2, 3)] if case[1] == "append" else [(1,), (2,), (3,)]
    datasets = {files: [] for files in range(1, FILES + 1)}
    with one_clean_build:
        for history in histories:
            locate(folder := work / "clean").remove()
            for files in history:
                for number in range(files):
                    add_file(folder, number, ROWS)
                result = build_here(recipe_keys(case, str(folder / "raw"), str(folder / "out")))
            assert result.rows == files * ROWS
            datasets[files].append(dataset := Checksums(visible(folder / "out", case[1])))
            dataset.chunks = [chunk.file for chunk in manifest.read(locate(result.path)).chunks]
    return datasets


def build(folder, name, workers, environment):
    os.chdir(folder)
    os.environ.update(environment)
    with open(f"{name}.log", "w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    lease.RENEW_SECONDS, lease.EXPIRY_SECONDS = lease.RENEW_SECONDS / 10, lease.EXPIRY_SECONDS / 10
    sys.argv[1:] = ["build", "recipe.yaml", "--workers", str(workers)]
    cli.main()


def wait_until(condition, what):
    deadline = time.monotonic() + HANG_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, f"hang: {what}"
        time.sleep(0.02)
    return found


def status_of(process):
    with polling:
        return process.exitcode


def kill(process, with_workers):
    """Otherwise its workers have to find out by themselves."""
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for worker in workers if with_workers else []:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    wait_until(lambda: status_of(process) is not None, f"the end of {process.pid}")
    wait_until(lambda: not any(map(is_alive, workers)), f"the workers of {process.pid}")


class Round:
    """One output, from nothing to a dataset of all the files."""

    def __init__(self, work, name, bucket, proxy, case):
        self.folder, self.url, self.proxy, self.mode = work / name, f"{bucket}/{name}", proxy, case[1]
        self.chance, self.clean, self.outcomes = random.Random(name), clean_builds(work, case), Counter()
        self.files = self.finished = self.counted = 0
        self.work = defaultdict(list)
        self.builders, self.numbers = [], count()
        self.folder.mkdir(parents=True)
        (self.folder / "recipe.yaml").write_text(
            yaml.safe_dump(recipe_keys(case, f"{self.url}/raw", f"{self.url}/out"))
        )

    def run(self):
        self.proxy.reset()
        for fault in FAULTS:
            self.proxy.fail(fault, times=ALWAYS, every=self.chance.randint(30, 90))
        self.add_input()
        while self.builders or self.finished < FILES:
            for _ in range(self.chance.randint(1, 3) - len(self.builders) if self.finished < FILES else 0):
                self.start()
            each = wait_until(lambda: next(filter(self.is_due, self.builders), None), self.folder)
            self.end(each)
            if not self.builders:
                self.check_between_builds()
            if self.files < FILES and (self.finished == self.files or self.chance.random() < 0.15):
                self.add_input()
        assert self.seen() in self.clean[FILES], f"{self.folder}: the output differs from a clean build"
        assert manifest.find(locate(f"{self.url}/out"))[1].rows == FILES * ROWS
        locate(self.folder).remove()
        return self.outcomes + Counter({"rounds": 1, "failed requests": self.proxy.faults().total()})

    def add_input(self):
        add_file(self.folder, self.files, ROWS)
        (locate(self.url) / f"raw/{self.files}.jsonl").write((self.folder / f"raw/{self.files}.jsonl").read_bytes())
        self.files += 1

    def start(self):
        name = str(next(self.numbers))
        environment = {"AWS_ENDPOINT_URL": self.proxy.endpoint, "AWS_SDK_UA_APP_ID": name}
        process = processes.Process(target=build, args=(self.folder, name, self.chance.randint(1, 2), environment))
        with polling:
            process.start()
        # Publishing starts over after a kill, so lives grow until one is long enough for it.
        longest = 60 + 6 * self.outcomes["killed"]
        self.builders.append(Builder(name, process, self.files, self.chance.randint(4, longest)))

    def work_of(self, builder):
        for each in (new := self.proxy.requests[self.counted :]):
            if not re.search("/(leases|running)/", each.key):
                self.work[each.client].append(each.key)
        self.counted += len(new)
        return self.work[builder.name]

    def is_due(self, builder):
        return status_of(builder.process) is not None or len(self.work_of(builder)) >= builder.requests

    def end(self, builder):
        self.builders.remove(builder)
        if status_of(builder.process) is None:
            kill(builder.process, with_workers=self.chance.random() < 0.5)
        if (status := status_of(builder.process)) == 0:
            self.finished = max(self.finished, builder.files)
            self.outcomes["finished"] += 1
        elif status == -signal.SIGKILL:
            last = self.work_of(builder)[-1]
            stage = next(stage for stage, pattern in STAGES.items() if re.search(pattern, last))
            self.outcomes.update(["killed", f"killed {stage}", *(["killed beside a rival"] if self.builders else [])])
        else:
            log = (self.folder / f"{builder.name}.log").read_text()
            assert OVERTAKEN.search(log), f"{self.folder}: builder {builder.name} ended with status {status}: {log}"
            self.outcomes["overtaken"] += 1

    def seen(self):
        folder = f"{self.url}/out"
        if self.mode == "versions":
            pointer = locate(f"{folder}/latest").read_if_any()
            folder += f"/versions/{json.loads(pointer)['version'] if pointer else 'none'}"
        return {name: hashlib.sha256(data).hexdigest() for name, data in download(folder).items()}

    def check_between_builds(self):
        """A manifest is a clean build's, no older than the last that was reported done, and its chunks are whole."""
        seen = self.seen()
        if "manifest.json" not in seen:
            assert self.mode == "replace" or not self.finished, f"{self.folder}: a published dataset has gone"
            return
        allowed = [each for files in range(max(self.finished, 1), FILES + 1) for each in self.clean[files]]
        same = [each for each in allowed if each["manifest.json"] == seen["manifest.json"]]
        assert same, f"{self.folder}: the manifest is no clean build's, or an older one"
        # An append's indexes may be ahead of its manifest, once all the chunks that they name are there.
        ahead = [each for each in allowed if self.mode == "append" and all(seen.get(n) == each[n] for n in each.chunks)]
        for name in same[0]:
            assert name in seen, f"{self.folder}: {name} is missing"
            assert any(seen[name] == each.get(name) for each in [same[0], *ahead]), f"{self.folder}: {name} is wrong"


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--lanes", type=int, default=3, help="Outputs that are built side by side.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.update(s3_server().environment())
    os.environ["AWS_CA_BUNDLE"] = s3_server().ca  # unused, and quicker to load than the system's
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # for the fork server
    chance, work, bucket = random.Random(arguments.seed), arguments.work.resolve(), s3_server().new_bucket()
    cases = [(*each, chance.random() < 0.7) for each in product(FORMATS.builtin, ["versions", "replace", "append"])]
    chance.shuffle(cases)
    totals, numbers, failed = Counter(), count(), threading.Event()

    def lane(_):
        with s3_proxy() as proxy:
            while totals["killed"] < arguments.kills and not failed.is_set():
                number = next(numbers)
                each = Round(work, f"{arguments.seed}-{number}", bucket, proxy, cases[number % len(cases)])
                try:
                    totals.update(each.run())
                except BaseException:
                    failed.set()
                    print(f"{each.folder} failed: the other lanes end their rounds", file=sys.stderr, flush=True)
                    for builder in each.builders:
                        builder.process.kill()
                    raise
                print(f"{each.folder.name}: {totals['killed']} killed so far", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(arguments.lanes) as lanes:
        list(lanes.map(lane, range(arguments.lanes)))
    print(json.dumps(totals, sort_keys=True))


if __name__ == "__main__":
    main()
