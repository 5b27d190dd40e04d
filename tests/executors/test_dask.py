"""Dask's own matters, and whole builds on a cluster that shares nothing but S3."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardwright as sw
from shardwright.executors import Task, open_executor
from shardwright.recipe.sections import Run
from support.building import quick_build, shardwright, tree, write_jsonl, write_recipe
from support.clusters import dask_cluster, is_running, wait_until
from support.s3 import download, free_ports, upload

pytestmark = pytest.mark.slow

CLEANING = """
import os, signal
from wording import shout

def clean(record, rng):
    mark = os.environ.get("DIE_ONCE")
    if mark and record["n"] == 70 and not os.path.exists(mark):
        open(mark, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"text": shout(record["text"]), "draw": rng.random()}
"""
KEYS = {"steps": [{"map": {"function": "cleaning:clean"}}], "shuffle": True, "chunk": {"rows": 25}}


@pytest.fixture
def expected(tmp_path):
    """The files of a local build. The recipe's folder holds two modules of the user's."""
    (tmp_path / "cleaning.py").write_text(CLEANING)
    (tmp_path / "wording.py").write_text("def shout(text):\n    return text.upper()\n")
    for file in range(3):
        write_jsonl(tmp_path / f"raw/{file}.jsonl", ({"n": file * 40 + n, "text": f"a{n}"} for n in range(40)))
    return tree(quick_build(tmp_path, **KEYS).path)


def test_functions_travel_and_neither_a_killed_worker_nor_doubled_tasks_change_a_byte(tmp_path, bucket, expected):
    from distributed import Client

    class Twice(ThreadPoolExecutor):
        """Runs every task on both workers at once."""

        def submit(self, function, request):
            copies = [client.submit(function, request, pure=False, workers=[name]) for name in client.nthreads()]
            return super().submit(lambda: client.gather(copies)[-1])

    def built(name, **run):
        places = {"inputs": f"{bucket}/raw", "output": {"path": f"{bucket}/{name}"}}
        return download(quick_build(tmp_path, **KEYS, **places, run=run).path)

    upload(tmp_path / "raw", f"{bucket}/raw")
    (died := tmp_path / "died").touch()
    with dask_cluster({"DIE_ONCE": str(died)}) as (address, _):
        with Client(address, set_as_default=False) as client, Twice(1) as twice:
            assert built("doubled", executor=twice) == expected
        died.unlink()
        assert built("killed", executor="dask", address=address, workers=None) == expected
    assert died.exists()


def test_the_command_builds_on_a_private_cluster(tmp_path, expected, monkeypatch):
    monkeypatch.setenv("DIE_ONCE", str(tmp_path / "died"))
    recipe = write_recipe(tmp_path, **KEYS, output={"path": "other"}, run={"executor": "dask", "workers": 2})
    assert tree(shardwright("build", recipe).stdout.strip()) == expected
    assert (tmp_path / "died").exists()


def test_a_private_cluster_needs_no_guard_stays_on_loopback_and_dies_with_us(tmp_path):
    (tmp_path / "script.py").write_text(
        "import time\n"
        "from shardwright.executors import Task, open_executor\n"
        "from shardwright.recipe.sections import Run\n"
        "executor = open_executor(Run(executor='dask', workers=1))\n"
        "print(*executor.run(lambda *_: 'ran', None, [Task('a', 0)]), flush=True)\n"
        "time.sleep(600)\n"
    )
    with psutil.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as script:
        try:
            assert script.stdout.readline() == b"ran\n"
            [worker] = script.children(recursive=True)
            sockets = script.net_connections() + worker.net_connections()
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        finally:
            script.kill()
    wait_until(lambda: not is_running(worker.pid))


def cluster_of_threads(**options):
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(processes=False, memory_limit=0, **loopback, **options)


def test_a_gpu_step_runs_where_the_resource_is_with_one_model_for_each_share(tmp_path):
    def load():
        with open(tmp_path / "loads", "a") as loads:
            loads.write("x")

    def where(record):
        from distributed import get_worker

        time.sleep(0.1)
        return {"worker": get_worker().name}

    def built(gpus):
        steps = [{"map": {"function": where, "setup": load, "gpus": gpus}}]
        return quick_build(tmp_path, steps=steps, run={"executor": "dask", "address": cluster.scheduler_address})

    for file in range(12):
        write_jsonl(tmp_path / f"raw/{file}.jsonl", [{"n": file}])
    with cluster_of_threads(n_workers=1, threads_per_worker=4) as cluster:
        with pytest.raises(sw.RecipeError, match="no Dask worker was started with `--resources GPU=1`"):
            built(0.5)
        plain = cluster.new_spec
        cluster.worker_spec["with a GPU"] = plain | {"options": plain["options"] | {"resources": {"GPU": 1}}}
        cluster.scale(2)
        cluster.wait_for_workers(2)
        with pytest.raises(sw.RecipeError, match="GPU=2"):
            built(2)
        assert list(sw.open(built(0.5))) == [{"worker": "with a GPU"}] * 12
    assert (tmp_path / "loads").read_text() == "xx"


def test_an_adaptive_cluster_grows_from_nothing_even_for_short_tasks():
    """Dask wants a worker for each second of work here, so two tasks for each worker would never be enough."""
    with cluster_of_threads(n_workers=0, threads_per_worker=1) as cluster:
        cluster.adapt(minimum=0, maximum=3, interval="200ms", target_duration="1s")
        with open_executor(Run(executor="dask", address=cluster.scheduler_address)) as executor:
            seen = set()
            tasks = (Task("nap", number) for number in range(200))
            for worker in executor.run(lambda *_: time.sleep(0.25) or threading.get_ident(), None, tasks):
                if len(seen := seen | {worker}) == 3:
                    break
            assert len(seen) == 3


def test_an_unreachable_scheduler_is_one_line(tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"n": 1}])
    [port] = free_ports(1)
    recipe = write_recipe(tmp_path, run={"executor": "dask", "address": f"tcp://127.0.0.1:{port}"})
    [line] = shardwright("build", recipe, status=1).stderr.splitlines()
    assert f"cannot reach the Dask scheduler at 127.0.0.1:{port}: Connection refused" in line
    with pytest.raises(sw.RecipeError, match="written like host:8786"):
        open_executor(Run(executor="dask", address="127.0.0.1:port"))


def test_losing_the_scheduler_ends_the_run(caplog):
    with (
        dask_cluster(workers=0) as (address, scheduler),
        open_executor(Run(executor="dask", address=address)) as executor,
    ):
        assert "no workers yet" in caplog.text
        threading.Timer(0.5, scheduler.kill).start()
        with pytest.raises(sw.BuildError, match="connection to the Dask scheduler was lost"):
            list(executor.run(lambda *_: None, None, [Task("a", 0)]))
