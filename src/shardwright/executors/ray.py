"""Ray: the caller's, the cluster at an address, or a private one that talks to nobody."""

import os
import signal
import sys
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.core.errors import BuildError, require
from shardwright.executors.channel import Channel, wait_for
from shardwright.executors.cores import thread_settings
from shardwright.executors.futures import CONNECT_SECONDS, FuturesExecutor, check_reachable
from shardwright.executors.processes import WorkerProcess, import_path
from shardwright.executors.ray_gpus import RayGpuPool
from shardwright.executors.remote import Request, run_request
from shardwright.executors.scheduler import Executor, Lost, Reply

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

_PRIVATE_SETTINGS = {
    # Despite its name, on every system: listen on loopback, and do not probe for a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_LOSSES = {"WorkerCrashedError", "NodeDiedError", "LocalRayletDiedError", "OutOfMemoryError", "ObjectLostError"}


def _ray() -> Any:
    return require("ray", "`executor: ray`", "shardwright[ray]")


def open_ray(run: "Run") -> FuturesExecutor:
    if ("ray" in sys.modules or not find_spec("ray")) and _ray().is_initialized():  # raises if it is not installed
        return RayExecutor(run)
    if run.address in (None, "", "local"):
        return PrivateRayExecutor(run)
    if run.address != "auto":
        check_reachable("the Ray cluster", run.address, 10001 if "://" in run.address else 6379)
    return RayExecutor(run, address=run.address)


class RayExecutor(FuturesExecutor):
    owns_processes = may_grow = True

    def __init__(self, run: "Run", **init: Any) -> None:
        super().__init__(run)
        if init:
            on_terminate = signal.getsignal(signal.SIGTERM)
            try:
                _ray().init(**init)
            except (ConnectionError, RuntimeError, _ray().exceptions.RayError) as error:
                raise BuildError(f"cannot {'start' if init['address'] == 'local' else 'join'} Ray: {error}") from None
            finally:  # Ray puts its own handler in the caller's place
                if on_terminate is not None and threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGTERM, on_terminate)
            self._resources.callback(_ray().shutdown)
        self._references: dict[Future[Reply], Any] = {}
        self._remote = _ray().remote(num_cpus=1, max_retries=0)(run_request)
        self._remote_cancel = _ray().remote(num_cpus=0)(_cancel)
        self.recount()

    def count_workers(self) -> int:
        return int(_ray().cluster_resources().get("CPU", 0))

    def gpu_pool(self, gpus: float) -> Executor:
        return RayGpuPool(self.options, gpus, _ray())

    def submit(self, request: Request) -> Future[Reply]:
        reference = self._remote.remote(request)
        future: Future[Reply] = reference.future()
        self._references[future] = reference
        future.add_done_callback(self._references.pop)
        return future

    def cancel(self, futures: list[Future[Reply]]) -> None:
        references = [reference for future in futures if (reference := self._references.get(future)) is not None]
        if references and _ray().is_initialized():  # a call to a Ray that has ended would start a new one
            _ray().wait([self._remote_cancel.remote(references)], timeout=CONNECT_SECONDS)

    def explain_loss(self, error: BaseException) -> Lost | None:
        lost = isinstance(error, tuple(getattr(_ray().exceptions, name) for name in _LOSSES))
        return Lost(f"its worker died ({type(error).__name__})") if lost else None


def _cancel(references: list[Any]) -> None:
    """Runs as a task, because Ray aborts a process that cancels its own task just as the reply arrives.

    A cancellation from another process is handled on the thread that takes the replies, so the two cannot meet.
    """
    for reference in references:
        _ray().cancel(reference, force=True)
    # Returning sooner would let Ray forget the tasks, and then complain that it was asked to cancel unknown ones.
    _ray().wait(references, num_returns=len(references), timeout=CONNECT_SECONDS, fetch_local=False)


class PrivateRayExecutor(FuturesExecutor):
    """Ray reads the settings that keep it private only once in a process. So a new process starts it and relays."""

    owns_processes = True

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._relay: WorkerProcess | None = None
        self._relayed: dict[int, Future[Reply]] = {}

    def maintain(self) -> None:
        if self._relay is None:
            self._relay = self._start_relay()

    def _start_relay(self) -> WorkerProcess:
        home = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="shardwright-ray-"))
        # Without this file Ray asks the clouds' metadata services where it runs, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = _PRIVATE_SETTINGS | {"HOME": home, "PYTHONPATH": os.pathsep.join(import_path())}
        relay = WorkerProcess(partial(_relay, self.options, self.workers), settings | thread_settings())
        self._resources.callback(relay.end)
        while not (started := _messages(relay)):
            pass
        if isinstance(started[0], BuildError):
            raise started[0]
        return relay

    def wait(self) -> None:
        assert self._relay
        for number, reply in _messages(self._relay):
            future = self._relayed.pop(number)
            future.set_exception(reply) if isinstance(reply, Exception) else future.set_result(reply)
        while not self._done.empty():
            super().wait()

    def submit(self, request: Request) -> Future[Reply]:
        future: Future[Reply] = Future()
        self._relayed[id(future)] = future
        # Tasks get the real HOME back: it holds the user's AWS settings and caches.
        self._send((id(future), replace(request, home=os.path.expanduser("~"))))
        return future

    def cancel(self, futures: list[Future[Reply]]) -> None:
        self._send([id(future) for future in futures])

    def _send(self, message: tuple[int, Request] | list[int]) -> None:
        if self._relay and self._relay.is_alive():
            self._relay.channel.send(message)


def _messages(relay: WorkerProcess) -> list[Any]:
    messages = []
    if not relay.channel.ended:
        wait_for([relay.channel])
        relay.channel.flush()
        messages = list(relay.channel.receive())
    if not messages and not relay.is_alive():
        raise BuildError(f"the process that started Ray {relay.end()}")
    return messages


def _relay(run: "Run", workers: int, channel: Channel) -> None:
    """Start a Ray, submit each numbered request to it, and send the replies back. A list of numbers cancels."""
    try:
        # Counting accelerators would ask a metadata service too.
        ray = RayExecutor(
            run, address="local", include_dashboard=False, num_cpus=workers, num_gpus=0, resources={"TPU": 0}
        )
    except BuildError as error:
        channel.send(error)
        return
    channel.send("started")
    futures: dict[int, Future[Reply]] = {}
    sending = threading.Lock()

    def answer(number: int, future: Future[Reply]) -> None:
        del futures[number]
        error = future.exception()
        reply = future.result() if error is None else ray.explain_loss(error) or RuntimeError(repr(error))
        with sending:
            channel.send((number, reply))

    for message in channel.receive():
        if isinstance(message, list):
            ray.cancel([future for number in message if (future := futures.get(number))])
        else:
            number, request = message
            futures[number] = ray.submit(request)
            futures[number].add_done_callback(partial(answer, number))
