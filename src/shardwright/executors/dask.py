"""Dask: the cluster at an address, or a private one on loopback."""

import asyncio
import logging
import math
import tempfile
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from shardwright.core.errors import BuildError, require
from shardwright.executors.channel import Channel
from shardwright.executors.cores import thread_settings
from shardwright.executors.futures import CONNECT_SECONDS, FuturesExecutor, check_reachable
from shardwright.executors.gpus import too_few, workers_on
from shardwright.executors.processes import WorkerProcess
from shardwright.executors.remote import Request, run_request
from shardwright.executors.scheduler import Executor, Lost, Reply

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

_LOOPBACK = "127.0.0.1"
_SCHEDULER_LOST = "the connection to the Dask scheduler was lost"


def _distributed() -> Any:
    return require("distributed", "`executor: dask`", "shardwright[dask]")


class _Dask(FuturesExecutor):
    _client: Any = None

    def _connect(self, address: str) -> None:
        try:
            self._client = _distributed().Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, TimeoutError) as error:
            raise BuildError(f"no Dask scheduler answers at {address}: {error}") from None
        self._resources.callback(self._client.close)

    def maintain(self) -> None:
        if self._client.status != "running":
            raise BuildError(_SCHEDULER_LOST)

    def submit(self, request: Request) -> Future[Reply]:
        resources = {"GPU": self.gpus} if self.gpus else None
        try:
            return self._client.get_executor(pure=False, resources=resources).submit(run_request, request)
        except _distributed().client.ClosedClientError:
            raise BuildError(_SCHEDULER_LOST) from None

    def explain_loss(self, error: BaseException) -> Lost | None:
        if isinstance(error, _distributed().KilledWorker):
            return Lost(f"its worker {self._ending(error.last_worker)}")
        self.maintain()
        return None

    def _ending(self, worker: Any) -> str:
        return f"died, the last one at {worker.address}"


class DaskExecutor(_Dask):
    may_grow = True

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        assert run.address
        check_reachable("the Dask scheduler", run.address, 8786)
        self._connect(run.address)
        self.recount()
        if not self.count_workers():
            logging.getLogger("shardwright").warning("The Dask cluster has no workers yet. Tasks will wait.")

    def count_workers(self) -> int:
        try:
            return sum(self._client.nthreads().values())
        except OSError:
            raise BuildError(_SCHEDULER_LOST) from None

    def gpu_pool(self, gpus: float) -> Executor:
        return _DaskGpuPool(self.options, gpus, self._client)


class _DaskGpuPool(_Dask):
    """The workers that were started with the resource `GPU`."""

    may_grow = True

    def __init__(self, run: "Run", gpus: float, client: Any) -> None:
        super().__init__(run.model_copy(update={"workers": None}))
        self.gpus, self._client, self._has_met_gpus = gpus, client, False
        self.recount()

    def count_workers(self) -> int:
        try:
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        except OSError:
            raise BuildError(_SCHEDULER_LOST) from None
        count = sum(min(each["nthreads"], workers_on(each["resources"].get("GPU", 0), self.gpus)) for each in workers)
        # An empty cluster may yet get GPUs, and one that has lost them may get them back.
        self._has_met_gpus |= count > 0
        if workers and not self._has_met_gpus:
            raise too_few(self.gpus, f"no Dask worker was started with `--resources GPU={math.ceil(self.gpus)}`")
        return count


class PrivateDaskExecutor(_Dask):
    """Its workers are ours rather than Dask's nannies', which would run the caller's `__main__` again."""

    owns_processes = True

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        _distributed()
        self._processes: dict[str, WorkerProcess] = {}
        self._starts_in_vain = 0

    def _start(self) -> None:
        self._folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="shardwright-dask-"))
        cluster = _distributed().LocalCluster(
            n_workers=0,
            host=_LOOPBACK,
            scheduler_port=0,
            silence_logs=logging.CRITICAL,
            dashboard_address=None,
            # The scheduler serves health checks over HTTP even without a dashboard.
            scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0", "allowed_failures": 0, "worker_ttl": "1w"},
        )
        self._resources.enter_context(cluster)
        self._connect(cluster.scheduler_address)

    def maintain(self) -> None:
        if self._client is None:
            self._start()
        super().maintain()
        endings = [process.end() for process in self._processes.values() if not process.is_alive()]
        for _ in range(self.workers - len(self._processes) + len(endings)):
            self._starts_in_vain += 1
            if self._starts_in_vain > 4 * self.workers:
                raise BuildError(f"Dask's workers keep ending before they run a task: the last {endings[-1]}")
            name = f"worker-{len(self._processes)}"
            serve = partial(_serve, self._client.scheduler.address, self._folder, name)
            self._processes[name] = WorkerProcess(serve, thread_settings())
            self._resources.callback(self._processes[name].end)

    def submit(self, request: Request) -> Future[Reply]:
        self._starts_in_vain = 0
        return super().submit(request)

    def _ending(self, worker: Any) -> str:
        return self._processes[worker.name].end()


def _serve(address: str, folder: str, name: str, _: Channel) -> None:
    async def work() -> None:
        options = {"host": _LOOPBACK, "nthreads": 1, "memory_limit": 0, "local_directory": folder}
        async with worker_type(address, name=name, **options) as worker:
            await worker.finished()

    worker_type = _distributed().Worker
    logging.getLogger("distributed").setLevel(logging.ERROR)
    asyncio.run(work())
