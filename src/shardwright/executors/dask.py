"""Dask: the cluster at an address, or a private one on loopback."""

import asyncio
import logging
import os
import tempfile
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from shardwright.core.errors import BuildError, require
from shardwright.executors.calls import pack
from shardwright.executors.channel import Kind
from shardwright.executors.cores import thread_settings
from shardwright.executors.errands import Errand, run_errand
from shardwright.executors.futures import CONNECT_SECONDS, FuturesExecutor, Pending, check_reachable
from shardwright.executors.processes import WorkerProcess

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

_LOOPBACK = "127.0.0.1"
_RECOUNT_SECONDS = 2


def _distributed() -> Any:
    return require("distributed", "`executor: dask`", "shardwright[dask]")


class _Dask(FuturesExecutor):
    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._client: Any = None
        self._resources = ExitStack()

    def _connect(self, address: str) -> None:
        try:
            client = _distributed().Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, TimeoutError) as error:
            raise BuildError(f"no Dask scheduler answers at {address}: {error}") from None
        self._resources.callback(client.close)
        self._client = client

    def submit(self, errand: Errand) -> Pending:
        try:
            return self._client.get_executor(pure=False).submit(run_errand, errand)
        except _distributed().client.ClosedClientError:
            raise self._scheduler_lost() from None

    def explain_loss(self, error: BaseException) -> str | None:
        if isinstance(error, _distributed().KilledWorker):
            return self._explain_death(error.last_worker)
        if self._client.status != "running":
            raise self._scheduler_lost()
        return None

    def _explain_death(self, worker: Any) -> str:
        return f"its worker died, the last one at {worker.address}"

    def _scheduler_lost(self) -> BuildError:
        return BuildError("the connection to the Dask scheduler was lost")

    def close(self) -> None:
        self._resources.close()
        self._client = None


class DaskExecutor(_Dask):
    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        assert run.address
        check_reachable("the Dask scheduler", run.address, 8786)
        self._connect(run.address)
        if not self._count_workers():
            logging.getLogger("shardwright").warning("The Dask cluster has no workers yet. Tasks will wait.")

    def _count_workers(self) -> int:
        self._counted = time.monotonic()
        threads = sum(self._client.nthreads().values())
        self.workers = self.options.workers or max(threads, 1)
        return threads

    def tend(self) -> None:
        if self._client.status != "running":
            raise self._scheduler_lost()
        if time.monotonic() - self._counted > _RECOUNT_SECONDS:  # clusters grow and shrink
            try:
                self._count_workers()
            except OSError:
                raise self._scheduler_lost() from None


class PrivateDaskExecutor(_Dask):
    """Its workers are ours rather than Dask's nannies', which would run the caller's `__main__` again."""

    owns_processes = True

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        _distributed()
        self._processes: dict[str, WorkerProcess] = {}
        self._endings: dict[str, str] = {}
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
        self._resources.callback(self._end_workers)
        self._connect(cluster.scheduler_address)

    def _end_workers(self) -> None:
        while self._processes:
            self._processes.popitem()[1].end()

    def tend(self) -> None:
        if self._client is None:
            self._start()
        for name, process in list(self._processes.items()):
            if not process.is_alive():
                ending = self._endings[name] = self._processes.pop(name).end()
                self._starts_in_vain += 1
                if self._starts_in_vain > 3 * self.workers:
                    raise BuildError(f"Dask's workers keep ending before they run a task: the last {ending}")
        while len(self._processes) < self.workers:
            name = os.urandom(8).hex()
            process = self._processes[name] = WorkerProcess(thread_settings())
            process.channel.send(Kind.SHARED, pack((self._client.scheduler.address, self._folder)))
            process.channel.send(Kind.FUNCTION, pack(_serve))
            process.channel.send(Kind.TASK, pack(name))

    def submit(self, errand: Errand) -> Pending:
        self._starts_in_vain = 0
        return super().submit(errand)

    def _explain_death(self, worker: Any) -> str:
        if worker.name in self._processes:
            self._endings[worker.name] = self._processes.pop(worker.name).end()
        return f"its worker {self._endings[worker.name]}"


def _serve(cluster: tuple[str, str], name: str) -> None:
    """Be a Dask worker, in a process of the local pool's kind."""

    async def work() -> None:
        address, folder = cluster
        options = {"host": _LOOPBACK, "nthreads": 1, "memory_limit": 0, "local_directory": folder}
        async with worker_type(address, name=name, **options) as worker:
            await worker.finished()

    try:
        worker_type = _distributed().Worker
        logging.getLogger("distributed").setLevel(logging.ERROR)
        asyncio.run(work())
    except Exception:
        logging.exception("A Dask worker failed")
    finally:
        os._exit(1)
