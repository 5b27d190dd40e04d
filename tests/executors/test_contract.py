"""One suite over every executor. `test_ray.py` runs it again, on Ray, in a network namespace."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from shardwright.core.errors import BuildError, DataError, RecipeError
from shardwright.core.timing import untimed
from shardwright.executors import Pending, Task, open_executor, report_progress
from shardwright.recipe.sections import Run
from support.clusters import dask_cluster, in_namespace, own_ray

SLOW = ["private dask", "dask"]
BORROWED = ["threads", "processes"]
KINDS = ["private ray", "ray"] if in_namespace() else ["local", *SLOW, *BORROWED]


def marked(kinds):
    return [pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW)) for kind in kinds]


@pytest.fixture(scope="module", params=marked(KINDS))
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def settings(kind):
    with ExitStack() as stack:
        if kind == "threads":
            yield {"executor": stack.enter_context(ThreadPoolExecutor(2))}
        elif kind == "processes":
            yield {"executor": stack.enter_context(ProcessPoolExecutor(2, multiprocessing.get_context("spawn")))}
        elif kind == "dask":
            yield {"executor": "dask", "address": stack.enter_context(dask_cluster())[0]}
        elif kind == "ray":
            stack.enter_context(own_ray())
            yield {"executor": "ray"}
        else:
            yield {"executor": kind.removeprefix("private "), "workers": 2}


@pytest.fixture(scope="module")
def executor(settings):
    with open_executor(Run(**settings, retries=1)) as executor:
        yield executor


def numbered(count, size=1):
    return (Task(f"task {number}", number, size) for number in range(count))


def test_each_task_gives_its_result_once(executor):
    offset = 1000
    results = executor.run(lambda shared, number: shared(number), lambda number: number + offset, numbered(50))
    assert sorted(results) == list(range(1000, 1050))
    assert list(executor.run(lambda *_: 1, None, [])) == []
    assert executor.workers == 2


def test_a_task_may_depend_on_the_results_before_it(executor):
    results = []

    def tasks():
        for number in range(3):
            yield Task(f"task {number}", sum(results) + 1)
            while len(results) <= number:
                yield None

    for result in executor.run(lambda _, number: 10 * number, None, tasks()):
        results.append(result)
    assert results == [10, 110, 1210]


def test_tasks_run_side_by_side(executor, tmp_path):
    def meet(folder, number):
        (folder / str(number)).touch()
        deadline = time.monotonic() + 60
        while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return len(os.listdir(folder))

    assert list(executor.run(meet, tmp_path, numbered(2))) == [2, 2]


def test_a_worker_keeps_what_is_shared_until_it_changes(executor):
    def visit(shared, _):
        worker = os.getpid(), threading.get_ident()
        return shared["name"], worker, shared.setdefault("mark", os.urandom(8))

    def visits(name):
        return set(executor.run(visit, {"name": name, "ballast": bytes(2_000_000)}, numbered(12)))

    seen = visits("first") | visits("first")
    assert len(seen) == len({worker for _, worker, _ in seen})
    assert {name for name, _, _ in visits("second")} == {"second"}


def test_large_arguments_and_results_pass_both_ways(executor):
    tasks = (Task("large", bytes([number]) * 3_000_000) for number in range(6))
    results = executor.run(lambda _, data: data * 2, None, tasks)
    assert sorted(results) == [bytes([number]) * 6_000_000 for number in range(6)]


def test_tasks_are_drawn_a_bounded_number_ahead(executor):
    drawn = []
    tasks = (drawn.append(task) or task for task in numbered(60))
    ahead = [len(drawn) - done for done, _ in enumerate(executor.run(lambda *_: None, None, tasks))]
    assert len(ahead) == 60
    assert max(ahead) <= 4 * executor.workers


def test_progress_adds_up_whatever_tasks_report(executor):
    amounts = []
    list(executor.run(lambda _, number: report_progress(number * 4), None, numbered(6, size=10), amounts.append))
    assert sum(amounts) == 60
    assert min(amounts) > 0


def test_an_error_is_raised_as_it_is_and_never_retried(executor, tmp_path):
    def fail(folder, number):
        if number == 3:
            with open(folder / "attempts", "a") as attempts:
                attempts.write("x")
            raise DataError("a.jsonl, row 3: broken")

    with pytest.raises(DataError, match=r"^a.jsonl, row 3: broken$"):
        list(executor.run(fail, tmp_path, numbered(8)))
    assert (tmp_path / "attempts").read_text() == "x"
    assert sorted(executor.run(lambda _, number: -number, None, numbered(3))) == [-2, -1, 0]


def test_a_pending_result_is_finished_by_its_worker_and_may_fail(executor):
    def begin(_, number):
        pid = os.getpid()
        return Pending(lambda: (number, os.getpid() == pid)) if number % 3 else (number, True)

    def fail():
        raise DataError("the disk is full")

    assert sorted(executor.run(begin, None, numbered(30))) == [(number, True) for number in range(30)]
    with pytest.raises(DataError, match=r"^the disk is full$"):
        list(executor.run(lambda *_: Pending(fail), None, numbered(4)))
    assert list(executor.run(lambda *_: "new", None, numbered(4))) == ["new"] * 4


def test_an_unforeseen_error_brings_its_traceback(executor):
    def divide(_, number):
        return 1 / number

    with pytest.raises(ZeroDivisionError) as caught:
        list(executor.run(divide, None, numbered(1)))
    assert "in task 0" in str(caught.value.__cause__)
    assert "in divide" in str(caught.value.__cause__)


def test_what_cannot_travel_is_still_reported(executor):
    class TwoArguments(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail(error, _):
        raise error()

    for error, message in [
        (lambda: ValueError("holds", threading.Lock()), "ValueError.*holds"),
        (lambda: TwoArguments(1, 2), "TwoArguments: 1 and 2"),
        (lambda: sys.exit(0), "SystemExit: 0"),
        (KeyboardInterrupt, "KeyboardInterrupt"),
    ]:
        with pytest.raises(BuildError, match=f"task 0 raised .*{message}"):
            list(executor.run(fail, error, numbered(1)))
    with pytest.raises(TypeError, match="cannot pickle"):
        list(executor.run(lambda *_: threading.Lock(), None, numbered(1)))
    with pytest.raises(RecipeError, match="cannot be sent to the workers"):
        list(executor.run(lambda *_: None, threading.Lock(), numbered(1)))


def test_what_a_worker_cannot_load_is_an_error_not_a_death(executor):
    class Unloadable:
        def __reduce__(self):
            return __import__, ("a_module_that_workers_lack",)

    with pytest.raises(ModuleNotFoundError, match="a_module_that_workers_lack"):
        list(executor.run(lambda *_: None, Unloadable(), numbered(3)))


def test_an_abandoned_run_leaves_nothing_to_the_next(executor):
    results = executor.run(lambda _, number: time.sleep(0.05) or "old", None, numbered(20))
    assert next(results) == "old"
    results.close()
    assert list(executor.run(lambda *_: "new", None, numbered(4))) == ["new"] * 4


def test_a_run_may_start_inside_another(executor):
    def inner(number):
        return sum(executor.run(lambda factor, each: factor * each, number, numbered(3)))

    tasks = (Task("outer", inner(number)) for number in range(4))
    assert sorted(map(inner, executor.run(lambda _, number: number + 1, None, tasks))) == [3, 12, 21, 30]


@pytest.mark.slow
@pytest.mark.parametrize("is_pending", [False, True])
def test_a_hung_task_is_tried_again_and_at_last_named(settings, tmp_path, is_pending):
    def work(folder, times):
        return Pending(lambda: hang(folder, times)) if is_pending else hang(folder, times)

    def hang(folder, times):
        with open(folder / str(times), "a+") as attempts:
            attempts.write("x")
        if (folder / str(times)).stat().st_size <= times:
            time.sleep(600)
        return "done"

    with open_executor(Run(**settings, retries=1, timeout=1)) as executor:
        assert list(executor.run(work, tmp_path, [Task("hangs once", 1)])) == ["done"]
        with pytest.raises(BuildError, match=r"hangs always was tried 2 times.*time-out of 1 s"):
            list(executor.run(work, tmp_path, [Task("hangs always", 9)]))


@pytest.mark.slow
def test_the_clock_stops_for_a_set_up_and_then_runs_on(settings, tmp_path):
    def load_then_hang(loaded, _):
        with untimed():
            time.sleep(1.5)
        loaded.touch()
        time.sleep(600)

    with open_executor(Run(**settings, retries=0, timeout=1)) as executor, pytest.raises(BuildError, match="time-out"):
        list(executor.run(load_then_hang, tmp_path / "loaded", numbered(1)))
    assert (tmp_path / "loaded").exists()


@pytest.mark.parametrize("kind", marked(kind for kind in KINDS if kind not in BORROWED), indirect=True)
def test_a_dead_worker_costs_one_attempt(kind, executor, tmp_path):
    def die(folder, number):
        if number == 5 and not (folder / "died").exists():
            (folder / "died").touch()
            report_progress(7)
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    amounts = []
    assert sorted(executor.run(die, tmp_path, numbered(12, size=10), amounts.append)) == list(range(12))
    assert (tmp_path / "died").exists()
    assert sum(amounts) == 120
    with pytest.raises(BuildError, match=r"task 2 was tried 2 times and did not finish: its worker"):
        list(executor.run(lambda _, number: number == 2 and os._exit(7), None, numbered(6)))


def test_closing_spares_what_the_caller_started(settings, executor):
    with open_executor(Run(**settings)) as second:
        assert list(second.run(lambda *_: 1, None, numbered(1))) == [1]
    assert list(executor.run(lambda *_: 2, None, numbered(1))) == [2]
