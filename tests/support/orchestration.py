"""Running recipes under Dagster: in this process, by its command, and under its servers."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import dagster as dg
import psutil
import yaml

from shardwright import Recipe
from shardwright.pipelines.jobs import ALL_PARTITIONS
from support.building import write_jsonl

TOP = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
MATERIALIZE = ["asset", "materialize", "-m", "shardwright.pipelines.definitions"]
EVERYTHING = [*MATERIALIZE, "--select", "*", "--partition-range", "00...15"]

FRAGILE = """
import os

def fragile(record):
    assert record["n"] < 38 or os.path.exists(os.path.dirname(__file__) + "/mended"), "not yet"
    return record
"""
"""A step that fails in the last piece of `small_recipe`, until there is a file `mended` beside it."""


def small_recipe(folder, file="docs.yaml", **keys):
    """Forty records in twenty files, which make twenty pieces and twenty chunks."""
    for number in range(20):
        records = [{"n": n, "text": f"record {n} " * (n + 1)} for n in (2 * number, 2 * number + 1)]
        write_jsonl(Path(folder) / "raw" / f"{number}.jsonl", records)
    keys = {"shuffle": True, "chunk": {"rows": 2}, "output": {"format": "jsonl"}, "run": {"workers": 1}} | keys
    path = Path(folder) / file
    path.write_text(yaml.safe_dump({"inputs": "raw"} | keys | {"output": {"path": "out"} | keys["output"]}))
    return path


def in_threads(file, threads):
    """The recipe with no worker processes to start, for tests that make many runs."""
    recipe = Recipe.from_file(file)
    return recipe.model_copy(update={"run": recipe.run.model_copy(update={"executor": threads})})


def materialize(defs, *keys, partition=None, instance=None, tags=None, **options):
    """One run of these assets, or of all. Its result is returned even if it failed."""
    return defs.resolve_implicit_global_asset_job_def().execute_in_process(
        asset_selection=[dg.AssetKey.from_user_string(key) for key in keys] or None,
        partition_key=partition,
        tags=({} if partition else ALL_PARTITIONS) | (tags or {}),
        instance=instance,
        raise_on_error=False,
        **options,
    )


def materializations(result, key):
    found = (event.materialization for event in result.get_asset_materialization_events())
    return [each for each in found if each.asset_key.to_user_string() == key]


def facts(result, key):
    """The metadata of an asset's last materialization in a run."""
    return facts_of(materializations(result, key)[-1])


def facts_of(materialization):
    return {name: each.value for name, each in materialization.metadata.items()}


def failure(result):
    """The message of the one step that failed."""
    (event,) = result.get_step_failure_events()
    return event.step_failure_data.user_failure_data.description


def environment(folder, **variables):
    """For Dagster's programs, with an instance of their own in `folder`."""
    home = Path(folder) / "dagster-home"
    home.mkdir(exist_ok=True)
    shutil.copy(TOP / "dagster.yaml", home)
    return os.environ | {"DAGSTER_HOME": str(home)} | {name: str(value) for name, value in variables.items()}


def dagster(*arguments, status=0, **options):
    """Run the real command, check its exit status, and return its log."""
    command = [PROGRAMS / "dagster", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout
    return done.stdout


@contextmanager
def serving(program, *arguments, cwd, env):
    """A server, and at the end none of its processes. Its log is printed, for a test that fails."""
    log = Path(cwd) / f"{program}.log"
    with log.open("w") as stream:
        server = subprocess.Popen(
            [PROGRAMS / program, *map(str, arguments)],
            cwd=cwd,
            env=env,
            stdout=stream,
            stderr=stream,
            start_new_session=True,
            # A script's background job inherits an ignored SIGINT, and Dagster then ignores SIGTERM too.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield server
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log.read_text()[-20_000:])


def kill_with_children(server):
    """As a power cut would."""
    family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    for stop in (psutil.Process.suspend, psutil.Process.kill):  # so that none can report another's death
        for process in family:
            with suppress(psutil.NoSuchProcess):
                stop(process)


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=600):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.5)
    return value
