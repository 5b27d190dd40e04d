"""Real Dask and Ray clusters that never leave loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.needs import need, unshare
from support.s3 import free_ports

RAY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_IN_NAMESPACE = "SHARDWRIGHT_TESTS_IN_NAMESPACE"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def dask_cluster(environment=None, workers=2):
    """The address and the scheduler's process. Workers start in an empty folder, and nannies revive them."""
    [port] = free_ports(1)
    address = f"tcp://127.0.0.1:{port}"
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    started = []
    with tempfile.TemporaryDirectory() as folder:

        def start(program, *options):
            loopback = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
            command = [sys.executable, "-m", f"distributed.cli.{program}", *loopback, *options]
            settings = inherited | (environment or {}) | {"TMPDIR": folder}
            started.append(psutil.Popen(command, cwd=folder, env=settings, stderr=subprocess.DEVNULL))

        try:
            start("dask_scheduler", f"--port={port}")
            wait_until(lambda: _is_listening(port))
            if workers:
                start("dask_worker", address, f"--nworkers={workers}", "--nthreads=1", "--memory-limit=0")
                from distributed import Client

                with Client(address, set_as_default=False) as client:
                    client.wait_for_workers(workers, timeout=120)
            yield address, started[0]
        finally:
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    for member in [process, *process.children(recursive=True)]:
                        member.kill()
                process.wait()


def in_namespace():
    return _IN_NAMESPACE in os.environ


def run_in_namespace(command, home):
    """Ray's default start-up contacts outside addresses, so it runs only where there is no outside."""
    need("network namespace")
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return subprocess.run(
        [*unshare("net"), sys.executable, "-P", Path(__file__).with_name("loopback.py"), *map(str, command)],
        env=os.environ | RAY_SETTINGS | {"HOME": str(home), _IN_NAMESPACE: "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )


def assert_ray_may_start():
    from importlib.metadata import version

    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    assert RAY_SETTINGS.items() <= os.environ.items()
    assert Path("~/ray_bootstrap_config.yaml").expanduser().read_text() == "{}"
    assert version("ray") == "2.61.0", "what keeps Ray quiet is undocumented: read the new version's source"


@contextmanager
def own_ray():
    """A Ray as a caller would have started it."""
    assert_ray_may_start()
    import ray

    context = ray.init(address="local", include_dashboard=False, num_cpus=2, num_gpus=0, resources={"TPU": 0})
    try:
        yield context.address_info["gcs_address"]
    finally:
        ray.shutdown()
