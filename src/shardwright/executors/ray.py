"""Ray: the caller's, the cluster at an address, or a private one that talks to nobody."""

import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.core.errors import BuildError, require
from shardwright.executors.cores import thread_settings
from shardwright.executors.errands import Errand, run_errand
from shardwright.executors.futures import FuturesExecutor, Pending, check_reachable
from shardwright.executors.processes import import_path

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run

_RECOUNT_SECONDS = 2
_PRIVATE_SETTINGS = {
    # Despite its name, on every system: listen on loopback, and do not probe for a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def _ray() -> Any:
    return require("ray", "`executor: ray`", "shardwright[ray]")


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


def _reread_settings() -> None:
    """Ray keeps what it first read, and the caller may have used it before us, or may do so after us."""
    _ray()._raylet.AuthenticationTokenLoader.instance().reset_cache()  # its token is a file in HOME
    constants = _ray()._private.ray_constants
    clusters = not constants.IS_WINDOWS_OR_OSX
    constants.ENABLE_RAY_CLUSTER = constants.env_bool("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", clusters)
    constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = constants.env_bool("RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)


@contextmanager
def kept_private() -> Iterator[str]:
    """Keep a Ray that starts in this block on loopback. Gives the `HOME` to start it with."""
    try:
        with _environment(_PRIVATE_SETTINGS), tempfile.TemporaryDirectory(prefix="shardwright-ray-") as home:
            _reread_settings()
            # Without this file Ray asks the clouds' metadata services where it runs, statistics or not.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            yield home
    finally:
        if "ray" in sys.modules:
            _reread_settings()


class RayExecutor(FuturesExecutor):
    owns_processes = True

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._resources = ExitStack()
        self._references: dict[Pending, Any] = {}
        self._remote: Any = None
        self._private = False
        if not ("ray" in sys.modules and _ray().is_initialized()):
            if not run.address or run.address == "local":
                self._private = True
                return
            if run.address != "auto":
                check_reachable("the Ray cluster", run.address, 10001 if "://" in run.address else 6379)
            self._init(address=run.address)
        self._count_workers()

    def _init(self, **options: Any) -> None:
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            _ray().init(**options)
        except (ConnectionError, RuntimeError, _ray().exceptions.RayError) as error:
            raise BuildError(f"cannot {'start' if self._private else 'join'} Ray: {error}") from None
        finally:  # Ray puts its own handler in the caller's place
            if on_terminate is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)
        self._resources.callback(_ray().shutdown)

    def _start_private(self) -> None:
        home = self._resources.enter_context(kept_private())
        # Tasks get the real one back: it holds the user's AWS settings and caches.
        self.environment = {"HOME": os.path.expanduser("~")}
        inherited = {"HOME": home, "PYTHONPATH": os.pathsep.join(import_path())}
        with _environment(inherited | thread_settings()):
            # Counting accelerators would ask a metadata service too.
            self._init(
                address="local", include_dashboard=False, num_cpus=self.workers, num_gpus=0, resources={"TPU": 0}
            )

    def _count_workers(self) -> None:
        self._counted = time.monotonic()
        self.workers = self.options.workers or max(int(_ray().cluster_resources().get("CPU", 0)), 1)

    def tend(self) -> None:
        if self._remote is None:
            if self._private:
                self._start_private()
            self._remote = _ray().remote(num_cpus=1, max_retries=0)(run_errand)
        if not self._private and time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self._count_workers()

    def submit(self, errand: Errand) -> Pending:
        reference = self._remote.remote(errand)
        future: Pending = reference.future()
        self._references[future] = reference
        future.add_done_callback(self._references.pop)
        return future

    def cancel(self, future: Pending) -> None:
        if (reference := self._references.get(future)) is not None:
            _ray().cancel(reference, force=True)

    def explain_loss(self, error: BaseException) -> str | None:
        errors = _ray().exceptions
        lost = (
            errors.WorkerCrashedError,
            errors.NodeDiedError,
            errors.LocalRayletDiedError,
            errors.OutOfMemoryError,
            errors.ObjectLostError,
        )
        return f"its worker died ({type(error).__name__})" if isinstance(error, lost) else None

    def close(self) -> None:
        self._resources.close()
        self._remote = None
