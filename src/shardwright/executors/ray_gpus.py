"""A step's workers on a Ray cluster's GPUs.

They are actors. Ray ends a plain task's process to free its GPU, so every task would load the model again.
"""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from shardwright.core.errors import BuildError
from shardwright.executors.futures import FuturesExecutor
from shardwright.executors.gpus import too_few, workers_on
from shardwright.executors.remote import Request, run_request
from shardwright.executors.scheduler import Attempt, Lost, Reply

if TYPE_CHECKING:
    from shardwright.recipe.sections import Run


class _Actor:
    def start(self) -> None:
        """Returns once Ray has found this actor its GPUs."""

    def run(self, request: Request) -> Reply:
        return run_request(request)


class RayGpuPool(FuturesExecutor):
    """Only an actor that has started gets a task, since others may hold the GPUs that the rest wait for."""

    owns_processes = True

    def __init__(self, run: "Run", gpus: float, ray: Any) -> None:
        super().__init__(run.model_copy(update={"workers": None}))
        self._ray, self.gpus = ray, gpus
        if not self.count_workers():
            raise too_few(gpus, f"no node of the Ray cluster has more than {max(self._gpus_by_node(), default=0):g}")
        self.recount()
        # With no CPU to wait for, the tasks of the steps around it cannot keep it from starting.
        self._actor_type = ray.remote(num_cpus=0, num_gpus=gpus)(_Actor)
        self._starting: dict[Future[None], Any] = {}
        self._idle: list[Any] = []
        self._busy: dict[Future[Reply], Any] = {}
        self._failed_starts = 0

    def _gpus_by_node(self) -> list[float]:
        return [node["Resources"].get("GPU", 0) for node in self._ray.nodes() if node["Alive"]]

    def count_workers(self) -> int:
        return sum(workers_on(each, self.gpus) for each in self._gpus_by_node())

    def maintain(self) -> None:
        for future in [each for each in self._starting if each.done()]:
            actor = self._starting.pop(future)
            self._failed_starts = self._failed_starts + 1 if future.exception() else 0
            if not self._failed_starts:
                self._idle.append(actor)
            elif self._failed_starts > self.options.retries:
                raise BuildError(f"Ray cannot start a worker with GPUs: {future.exception()}")
        for reply in [each for each in self._busy if each.done()]:
            actor = self._busy.pop(reply)
            if reply.exception():
                self._ray.kill(actor)
            else:
                self._idle.append(actor)

    def try_start(self, attempt: Attempt) -> bool:
        self.maintain()
        if self._idle:
            return super().try_start(attempt)
        # The pool doubles for as long as tasks wait. Actors that find no GPU make an autoscaling cluster grow.
        for _ in range(max(len(self._busy), 1) - len(self._starting)):
            actor = self._actor_type.remote()
            self._starting[actor.start.remote().future()] = actor
        return False

    def submit(self, request: Request) -> Future[Reply]:
        actor = self._idle.pop()
        future: Future[Reply] = actor.run.remote(request).future()
        self._busy[future] = actor
        return future

    def cancel(self, futures: list[Future[Reply]]) -> None:
        for future in self._busy.keys() & futures:
            self._ray.kill(self._busy.pop(future))

    def explain_loss(self, error: BaseException) -> Lost | None:
        lost = isinstance(error, self._ray.exceptions.RayActorError | self._ray.exceptions.OutOfMemoryError)
        return Lost(f"its worker died ({type(error).__name__})") if lost else None

    def close(self) -> None:
        for actor in (*self._starting.values(), *self._idle, *self._busy.values()):
            self._ray.kill(actor)
