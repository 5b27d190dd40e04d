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
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
import yaml
from soak import add_file, build_here, visible

import shardwright as sw
from shardwright import cli
from shardwright.core import manifest
from shardwright.core.storage import lease, locate
from shardwright.formats import FORMATS
from support.proxy import ALWAYS, FAULTS, s3_proxy
from support.s3 import download, s3_server

FILES, ROWS = 3, 50
HANG_SECONDS = 300
OVERTAKEN = re.compile(r"a newer build has published|another build has appended")
# Each builder is a real process, with workers of its own. It starts as a fork, which saves most of the imports.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["__main__", "shardwright.core.storage.s3", "pyarrow.parquet", "pandas"])
one_clean_build = threading.Lock()


class Checksums(dict):
    """A dataset's files by name."""

    chunks = ()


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


def builder(folder, log, workers, environment):
    os.chdir(folder)
    os.environ.update(environment)
    with open(log, "w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    lease.RENEW_SECONDS, lease.EXPIRY_SECONDS = lease.RENEW_SECONDS / 10, lease.EXPIRY_SECONDS / 10
    sys.argv[1:] = ["build", "recipe.yaml", "--workers", str(workers)]
    cli.main()


def wait_until(condition, what):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"hang: {what}"
        time.sleep(0.005)


class Round:
    """One output, from nothing to a dataset of all the files."""

    def __init__(self, work, name, bucket, proxy, case):
        self.folder, self.url, self.proxy, self.mode = work / name, f"{bucket}/{name}", proxy, case[1]
        self.chance, self.clean, self.outcomes = random.Random(name), clean_builds(work, case), Counter()
        self.files = self.finished = 0
        self.builders, self.numbers = {}, count()
        self.folder.mkdir(parents=True)
        (self.folder / "recipe.yaml").write_text(
            yaml.safe_dump(recipe_keys(case, f"{self.url}/raw", f"{self.url}/out"))
        )

    def run(self):
        self.proxy.reset()
        for fault in FAULTS:
            self.proxy.fail(fault, times=ALWAYS, every=self.chance.randint(30, 90))
        self.add_input()
        while self.finished < FILES:
            for _ in range(self.chance.randint(1, 3) - len(self.builders)):
                self.start()
            self.let_run(self.chance.randint(1, 70))
            if self.files < FILES and self.chance.random() < 0.5:
                self.add_input()
            for process in self.chance.sample(list(self.builders), min(len(self.builders), self.chance.randint(1, 2))):
                self.kill(process)
            if not self.builders:
                self.check_between_builds()
        wait_until(lambda: self.reap() or not self.builders, f"the builders in {self.folder}")
        self.check_between_builds()
        assert self.seen() in self.clean[FILES], f"{self.folder}: the output differs from a clean build"
        assert len(sw.open(f"{self.url}/out")) == FILES * ROWS
        locate(self.folder).remove()
        return self.outcomes + Counter({"rounds": 1, "failed requests": self.proxy.faults().total()})

    def add_input(self):
        add_file(self.folder, self.files, ROWS)
        (locate(self.url) / f"raw/{self.files}.jsonl").write((self.folder / f"raw/{self.files}.jsonl").read_bytes())
        self.files += 1

    def start(self):
        log, environment = self.folder / f"{next(self.numbers)}.log", {"AWS_ENDPOINT_URL": self.proxy.endpoint}
        process = processes.Process(target=builder, args=(self.folder, log, self.chance.randint(1, 2), environment))
        process.start()
        self.builders[process] = log, self.files

    def work_done(self):
        return [each.key for each in self.proxy.requests if not re.search("/(leases|running)/", each.key)]

    def let_run(self, requests):
        """Counting requests rather than seconds spreads the kills over a build's steps, on a machine of any speed."""
        goal = len(self.work_done()) + requests
        wait_until(lambda: self.reap() or not self.builders or len(self.work_done()) >= goal, self.folder)

    def reap(self):
        for process in [each for each in self.builders if each.exitcode is not None]:
            log, files = self.builders.pop(process)
            if process.exitcode == 0:
                self.finished = max(self.finished, files)
            else:
                assert OVERTAKEN.search(text := log.read_text()), f"{log}: status {process.exitcode}: {text}"
            self.outcomes["overtaken" if process.exitcode else "finished"] += 1

    def kill(self, process):
        """Half the time its workers are left to find out by themselves."""
        workers, rivals = [], len(self.builders) - 1
        with suppress(psutil.NoSuchProcess):
            workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for worker in workers if self.chance.random() < 0.5 else []:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        process.join()
        wait_until(lambda: not any(map(is_alive, workers)), f"the workers of a killed build in {self.folder}")
        if process.exitcode >= 0:  # it had just ended
            return self.reap()
        del self.builders[process]
        last = next(reversed(self.work_done()), "")
        stage = next((name for name in ("pieces", "chunks", "receipts", "staging") if f"work/{name}" in last), None)
        stage = stage or ("publishing" if re.search(r"/out/(?!\.work)", last) else "other")
        return self.outcomes.update(["killed", f"killed at {stage}", *(["killed beside a rival"] if rivals else [])])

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
                    for process in each.builders:
                        process.kill()
                    raise
                print(f"{totals['killed']} killed", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(arguments.lanes) as lanes:
        list(lanes.map(lane, range(arguments.lanes)))
    print(json.dumps(totals, sort_keys=True))


if __name__ == "__main__":
    main()
