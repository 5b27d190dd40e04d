"""Ray's own matters. `test_ray.py` runs these, in a network namespace."""

import json
import os
import runpy
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import shardwright as sw
from shardwright.executors import Task, open_executor
from shardwright.recipe.sections import Run
from support.building import build_json, quick_build, shardwright, tree, write_jsonl, write_recipe
from support.clusters import RAY_SETTINGS, assert_ray_may_start, is_running, own_ray, wait_until
from support.s3 import free_ports

CLEANING = """
import os, signal

def clean(record, rng):
    print("noise")
    mark = os.path.expanduser("~/die-once")
    if record["n"] == 30 and os.path.exists(mark):
        os.remove(mark)
        os.kill(os.getpid(), signal.SIGKILL)
    return {"draw": rng.random()}
"""
STAND_IN = """
import json, os, pathlib, types

exceptions = types.SimpleNamespace(RayError=RuntimeError)
settings = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}

def init(**options):
    raise RuntimeError(json.dumps([settings, (pathlib.Path.home() / "ray_bootstrap_config.yaml").read_text(), options]))
"""
KEYS = {"steps": [{"map": {"function": "cleaning:clean"}}], "shuffle": True, "chunk": {"rows": 25}}


@pytest.fixture(autouse=True)
def _isolated():
    assert_ray_may_start()


@pytest.fixture
def expected(tmp_path):
    (tmp_path / "cleaning.py").write_text(CLEANING)
    write_jsonl(tmp_path / "raw/a.jsonl", ({"n": n} for n in range(100)))
    return tree(quick_build(tmp_path, **KEYS, output={"path": "local"}).path)


def test_the_safeguards_hold_even_if_ray_was_imported_without_them(tmp_path, monkeypatch):
    """No Ray starts here: a new process finds a stand-in, which tells how it was imported and called."""
    import ray  # noqa: F401

    (tmp_path / "ray.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    for name in RAY_SETTINGS:
        monkeypatch.delenv(name)
    with open_executor(Run(executor="ray", workers=2)) as executor, pytest.raises(sw.BuildError) as caught:
        list(executor.run(lambda *_: None, None, [Task("a", 0)]))
    environment, config, options = json.loads(str(caught.value).removeprefix("cannot start Ray: "))
    assert RAY_SETTINGS.items() <= environment.items()
    assert config == "{}"
    assert options == {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": 2,
        "num_gpus": 0,
        "resources": {"TPU": 0},
    }
    assert not RAY_SETTINGS.keys() & os.environ.keys()


def test_a_private_ray_stays_on_loopback_and_leaves_nothing_changed():
    home, on_terminate = os.environ["HOME"], signal.getsignal(signal.SIGTERM)
    with open_executor(Run(executor="ray", workers=2)) as executor:
        assert list(executor.run(lambda *_: os.environ["HOME"], None, [Task("a", 0)])) == [home]
        started = psutil.Process().children(recursive=True)
        [dashboard] = [each for each in started if any(word.endswith("dashboard.py") for word in each.cmdline())]
        assert "--disable-frontend" in dashboard.cmdline()
        assert dashboard.environ()["HOME"] != home
        assert Path(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
        listening = {each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"}
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
    assert (os.environ["HOME"], signal.getsignal(signal.SIGTERM)) == (home, on_terminate)
    wait_until(lambda: not any(is_running(each.pid) for each in started))


def test_a_private_ray_that_was_killed_is_named_by_every_later_run():
    with open_executor(Run(executor="ray", workers=2)) as executor:
        assert list(executor.run(lambda *_: 1, None, [Task("a", 0)])) == [1]
        [relay] = psutil.Process().children()
        relay.kill()
        for _ in range(2):
            with pytest.raises(sw.BuildError, match="the process that started Ray was killed by SIGKILL"):
                list(executor.run(lambda *_: 1, None, [Task("a", 0)]))


def test_a_failure_stops_the_other_tasks_and_never_the_caller(tmp_path):
    def hang_or_fail(mark, number):
        if number == 0:
            mark.write_text(str(os.getpid()))
            time.sleep(600)
        while not (mark.exists() and mark.read_text()):
            time.sleep(0.01)
        raise KeyError(number)

    def fail(function, shared=None):
        with pytest.raises(KeyError):
            list(executor.run(function, shared, (Task("task", number) for number in range(4))))

    with own_ray(), open_executor(Run(executor="ray")) as executor:
        fail(hang_or_fail, mark := tmp_path / "pid")
        wait_until(lambda: not is_running(int(mark.read_text())))
        for _ in range(150):  # some of these tasks end just as they are cancelled
            fail(lambda _, number: {}[number])
            assert list(executor.run(lambda *_: 1, None, (Task("task", 0) for _ in range(4)))) == [1] * 4
        unfinished = executor.run(lambda _, seconds: time.sleep(seconds), None, [Task("a", 0), Task("b", 600)])
        next(unfinished)
    import ray

    unfinished.close()
    assert not ray.is_initialized()


def test_the_command_builds_on_a_private_ray_past_a_killed_worker(tmp_path, expected):
    (mark := Path.home() / "die-once").touch()
    result = build_json(write_recipe(tmp_path, **KEYS, run={"executor": "ray", "workers": 2}))
    assert not mark.exists()
    assert tree(result["path"]) == expected


def test_the_command_joins_a_cluster_by_address(tmp_path, expected):
    with own_ray() as address:
        import ray

        result = build_json(write_recipe(tmp_path, **KEYS, run={"executor": "ray", "address": address}))
        assert len(ray._private.state.jobs()) == 2
    assert tree(result["path"]) == expected


def test_a_gpu_step_keeps_its_workers_and_does_not_wait_for_one_that_cannot_start(tmp_path, monkeypatch):
    """This Ray has no GPUs, so after the refusal its two CPUs stand in for them."""

    def visit(shared, number):
        if number == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        time.sleep(0.1)
        return os.getpid(), shared.setdefault("model", os.urandom(8))

    with own_ray(), open_executor(Run(executor="ray")) as executor:
        import ray

        with pytest.raises(sw.RecipeError, match="no node of the Ray cluster has more than 0"):
            executor.gpu_pool(0.5)
        remote, [node] = ray.remote, ray.nodes()
        monkeypatch.setattr(ray, "nodes", lambda: [node | {"Resources": {"GPU": 4.0}}])  # half of them never free
        with monkeypatch.context() as patch:
            patch.setattr(ray, "remote", lambda num_cpus, num_gpus: remote(num_cpus=num_cpus + num_gpus))
            pool = executor.gpu_pool(2)
        with pool:
            visits = list(pool.run(visit, {}, (Task("visit", number) for number in range(12))))
        assert len(visits) == 12
        assert len(set(visits)) == len(dict(visits)) == 2
        wait_until(lambda: ray.available_resources().get("CPU") == 2)


def test_the_hugging_face_job_gives_a_local_builds_bytes(tmp_path, monkeypatch):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/process_hf_dataset.py"))
    source, build = example["made_up"](), sw.build

    def process_on(**run):
        monkeypatch.setattr(sw, "build", lambda recipe: build(recipe.model_copy(update={"run": Run(**run)})))
        output = tmp_path / str(len(os.listdir(tmp_path)))
        return tree(example["process"](source, str(output), shuffle=True).path)

    with ThreadPoolExecutor(1) as threads:
        assert process_on(executor="ray", workers=2) == process_on(executor=threads)


def test_an_unreachable_cluster_is_one_line(tmp_path, expected):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    recipe = write_recipe(tmp_path, run={"executor": "ray", "address": address})
    [line] = shardwright("build", recipe, status=1).stderr.splitlines()
    assert f"cannot reach the Ray cluster at {address}" in line
