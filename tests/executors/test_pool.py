"""What only the local pool does. Scripts run in a process of their own, since forking needs one."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

from shardwright.core.errors import BuildError
from shardwright.executors import Pending, Task, open_executor, report_progress
from shardwright.executors.cores import usable_cores, usable_memory
from shardwright.recipe.sections import Run
from support.clusters import is_running, wait_until

PRELUDE = """
import os, sys, time
from pathlib import Path
from shardwright.executors import Task, open_executor
from shardwright.recipe.sections import Run
FORK = sys.argv[1] == "fork"
TASKS = [Task("first", 0), Task("second", 1)]
"""
either_start = pytest.mark.parametrize("start", ["spawn", "fork"])


def launch(folder, start, body, **environment):
    (folder / "script.py").write_text(PRELUDE + textwrap.dedent(body))
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return subprocess.Popen(
        [sys.executable, "script.py", start],
        cwd=folder,
        env=inherited | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(*arguments, **environment):
    script = launch(*arguments, **environment)
    out, err = script.communicate(timeout=120)
    assert script.returncode == 0, err
    return out, err


def test_spawned_workers_start_only_for_tasks_and_end_with_the_pool():
    before = set(psutil.Process().children())
    with open_executor(Run(workers=7), fork=False) as pool:
        assert set(psutil.Process().children()) == before
        pids = set(pool.run(lambda *_: os.getpid(), None, [Task("a", 0), Task("b", 0)]))
        assert {child.pid for child in set(psutil.Process().children()) - before} == pids
        assert set(pool.run(lambda *_: os.getpid(), None, [Task("c", 0)])) < pids
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
@either_start
def test_a_script_needs_no_guard_and_keeps_its_standard_output(tmp_path, start):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/helper.py").write_text(
        "import os\ndef speak(_, n):\n    print('said', end='')\n    os.write(1, b'wrote')\n    return n"
    )
    body = """
        print("script ran")
        with open_executor(Run(workers=2), fork=FORK) as pool:
            sys.path.append(os.path.abspath("late"))
            import helper
            print(sorted(pool.run(helper.speak, None, TASKS)))
    """
    out, err = output_of(tmp_path, start, body)
    assert out == "script ran\n[0, 1]\n"
    assert (err.count("said"), err.count("wrote")) == (2, 2)


@pytest.mark.slow
def test_a_daemonic_process_can_have_a_pool(tmp_path):
    body = """
        import multiprocessing
        def build():
            with open_executor(Run(workers=2)) as pool:
                print(sum(pool.run(lambda _, n: n + 1, None, TASKS)), flush=True)
        daemon = multiprocessing.get_context("fork").Process(target=build, daemon=True)
        daemon.start()
        daemon.join()
    """
    assert output_of(tmp_path, "spawn", body)[0] == "3\n"


def test_workers_outlive_the_thread_that_started_them():
    with open_executor(Run(workers=1, retries=0)) as pool:
        pids = []
        thread = threading.Thread(target=lambda: pids.extend(pool.run(lambda *_: os.getpid(), 0, [Task("a", 0)])))
        thread.start()
        thread.join()
        assert list(pool.run(lambda *_: time.sleep(0.2) or os.getpid(), 0, [Task("b", 0)])) == pids


@pytest.mark.slow
@either_start
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_no_child_outlives_the_parent(tmp_path, start, ending):
    body = """
        import ctypes, signal, subprocess
        # A shell's background job inherits an ignored SIGINT, and after Dagster has run there, an ignored SIGTERM.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        def busy(_, n):
            grandchild = subprocess.Popen(["sleep", "600"])
            Path(f"pid-{grandchild.pid}").touch()
            Path(f"pid-{os.getpid()}").touch()
            ctypes.PyDLL(None).sleep(600)  # native code that holds the GIL
        with open_executor(Run(workers=2), fork=FORK) as pool:
            list(pool.run(busy, None, TASKS))
    """
    with launch(tmp_path, start, body) as script:
        wait_until(lambda: len(list(tmp_path.glob("pid-*"))) == 4)
        script.send_signal(ending)
        assert script.wait(60) == -ending
        wait_until(lambda: not any(is_running(int(file.name[4:])) for file in tmp_path.glob("pid-*")), 30)


@pytest.mark.slow
def test_a_fork_of_the_parent_does_not_keep_workers_alive(tmp_path):
    body = """
        pool = open_executor(Run(workers=1))
        [worker] = pool.run(lambda *_: os.getpid(), None, TASKS[:1])
        if not (copy := os.fork()):
            time.sleep(600)
        print(worker, copy, flush=True)
        os._exit(0)
    """
    with launch(tmp_path, "spawn", body) as script:
        worker, copy = map(int, script.stdout.readline().split())
        try:
            wait_until(lambda: not is_running(worker), 30)
        finally:
            os.kill(copy, signal.SIGKILL)


@pytest.mark.slow
@either_start
def test_workers_hold_none_of_the_parents_locks(tmp_path, start):
    body = """
        import fcntl
        held = open("lock", "w")
        fcntl.flock(held, fcntl.LOCK_EX)
        with open_executor(Run(workers=2), fork=FORK) as pool:
            list(pool.run(lambda *_: None, None, TASKS))
            held.close()
            fcntl.flock(open("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    output_of(tmp_path, start, body)


@pytest.mark.slow
@either_start
@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "1 1 1"),
        ({"OMP_NUM_THREADS": "2"}, "2 2 2"),
        ({"MKL_NUM_THREADS": "1"}, "1 1 1"),
        ({"OPENBLAS_NUM_THREADS": "2"}, "1 2 1"),
    ],
)
def test_libraries_get_one_thread_unless_the_user_says_otherwise(tmp_path, start, environment, expected):
    body = """
        import numpy, pyarrow
        from shardwright.executors.cores import usable_cores
        def threads(*_):
            import threadpoolctl
            numpy.ones(1)
            [blas] = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
            return pyarrow.cpu_count(), blas["num_threads"], int(os.environ["RAYON_NUM_THREADS"])
        assert open_executor(Run()).workers == usable_cores()
        with open_executor(Run(workers=1), fork=FORK) as pool:
            print(*next(pool.run(threads, None, TASKS[:1])))
    """
    assert output_of(tmp_path, start, body, **environment)[0].split() == expected.split()


@pytest.mark.slow
@either_start
@pytest.mark.parametrize("environment", [{}, {"ARROW_DEFAULT_MEMORY_POOL": "mimalloc"}])
def test_workers_use_one_heap_and_the_caller_keeps_its_own_settings(tmp_path, start, environment):
    body = """
        import numpy, pyarrow, threadpoolctl
        def settings(*_):
            return pyarrow.default_memory_pool().backend_name, threadpoolctl.threadpool_info(), dict(os.environ)
        threadpoolctl.threadpool_limits(3)
        before = settings()
        with open_executor(Run(workers=1), fork=FORK) as pool:
            print(next(pool.run(settings, None, TASKS[:1]))[0])
        assert settings() == before
    """
    expected = environment.get("ARROW_DEFAULT_MEMORY_POOL", "system")
    assert output_of(tmp_path, start, body, **environment)[0].split() == [expected]


@pytest.mark.slow
def test_a_fork_that_fails_leaves_the_callers_threads_as_they_were(tmp_path):
    body = """
        import numpy, pytest, threadpoolctl
        def refuse():
            raise BlockingIOError("too many processes")
        threadpoolctl.threadpool_limits(3)
        before, os.fork = threadpoolctl.threadpool_info(), refuse
        with pytest.raises(BlockingIOError):
            open_executor(Run(workers=1), fork=FORK)
        assert threadpoolctl.threadpool_info() == before
    """
    output_of(tmp_path, "fork", body)


@pytest.mark.slow
@either_start
def test_a_task_that_keeps_dying_is_named_with_its_ending(tmp_path, start):
    body = """
        import signal
        from shardwright.core.errors import BuildError
        with open_executor(Run(workers=2, retries=0), fork=FORK) as pool:
            for die in (lambda *_: os._exit(3), lambda *_: signal.raise_signal(signal.SIGTERM)):
                try:
                    list(pool.run(die, None, TASKS[:1]))
                except BuildError as error:
                    print(error)
    """
    assert output_of(tmp_path, start, body)[0].splitlines() == [
        "first was tried once and did not finish: its worker exited with status 3",
        "first was tried once and did not finish: its worker was killed by SIGTERM",
    ]


def test_a_death_is_seen_while_a_grandchild_holds_the_socket(tmp_path):
    def leave_a_copy(folder, _):
        if not (copy := os.fork()):
            os.setsid()
            time.sleep(600)
        (folder / "copy").write_text(str(copy))
        os._exit(5)

    try:
        with open_executor(Run(retries=0)) as pool, pytest.raises(BuildError, match="status 5"):
            list(pool.run(leave_a_copy, tmp_path, [Task("a", 0)]))
    finally:
        if is_running(copy := int((tmp_path / "copy").read_text())):
            os.kill(copy, signal.SIGKILL)


def test_a_fork_that_returns_from_the_task_gives_no_second_result():
    with open_executor(Run(workers=1, retries=0)) as pool:
        results = pool.run(lambda *_: bool(os.fork()) and bool(os.wait()), None, [Task("a", 0)] * 3)
        assert list(results) == [True] * 3


def test_only_the_running_task_is_blamed(tmp_path):
    def die_once(folder, number):
        if not (folder / str(number)).exists() and number in (10, 11, 12):
            (folder / str(number)).touch()
            os._exit(1)
        return number

    with open_executor(Run(workers=1, retries=1)) as pool:
        assert sorted(pool.run(die_once, tmp_path, (Task(str(n), n) for n in range(20)))) == list(range(20))


@pytest.mark.slow
def test_no_task_is_sent_ahead_to_wait_behind_one_that_may_be_long(tmp_path):
    def work(_, number):
        if number == 50:
            wait_until(lambda: len(os.listdir(tmp_path)) == 99)
        (tmp_path / str(number)).touch()
        return number

    with open_executor(Run(workers=2, retries=0), fork=False) as pool:
        tasks = [Task(str(number), number, may_be_long=number == 50) for number in range(100)]
        assert sorted(pool.run(work, None, tasks)) == list(range(100))


@pytest.mark.slow
def test_a_worker_goes_on_while_one_result_is_pending_but_not_two(tmp_path):
    def work(_, number):
        (tmp_path / f"begun-{number}").touch()

        def finish():
            wait_until(lambda: number == 5 or (tmp_path / f"begun-{number + 1}").exists())
            time.sleep(0.05)
            return number, (tmp_path / f"begun-{number + 2}").exists()

        return Pending(finish)

    with open_executor(Run(workers=1, retries=0), fork=False) as pool:
        pool.ahead = lambda _: 6
        assert list(pool.run(work, None, [Task(str(n), n) for n in range(6)])) == [(n, False) for n in range(6)]


def test_a_pending_result_is_made_again_if_the_next_task_kills_its_worker(tmp_path):
    def work(_, number):
        if (tmp_path / "died").exists():
            return Pending(lambda: number)
        if number == 0:
            return Pending(lambda: time.sleep(600))
        (tmp_path / "died").touch()
        os._exit(1)

    with open_executor(Run(workers=1, retries=1), fork=False) as pool:
        assert sorted(pool.run(work, None, [Task("a", 0), Task("b", 1)])) == [0, 1]


@pytest.mark.slow
def test_a_pending_result_is_not_timed_while_other_tasks_run(tmp_path):
    def work(_, number):
        if number == 0:
            return Pending(lambda: wait_until((tmp_path / "12").exists)).then(lambda _: number)
        time.sleep(0.2)
        (tmp_path / str(number)).touch()
        return number

    with open_executor(Run(workers=1, retries=0, timeout=2), fork=False) as pool:
        assert sorted(pool.run(work, None, [Task(str(n), n) for n in range(13)])) == list(range(13))


@pytest.mark.slow
def test_a_pending_result_that_hangs_is_blamed_and_not_the_one_behind_it():
    tasks = [Task("hangs", 600), Task("waits", 0), Task("follows", 0)]
    failure = pytest.raises(BuildError, match=r"^hangs was tried 2 times.*time-out")
    with open_executor(Run(workers=1, retries=1, timeout=1), fork=False) as pool, failure:
        list(pool.run(lambda _, seconds: Pending(lambda: time.sleep(seconds)), None, tasks))


def test_a_death_names_the_pending_task_too(tmp_path):
    def work(_, number):
        if number == 0:
            return Pending(lambda: wait_until((tmp_path / "begun").exists) and os._exit(3))
        (tmp_path / "begun").touch()
        return time.sleep(600)

    failure = pytest.raises(BuildError, match=r"^b was tried once.*status 3; it was also finishing a$")
    with open_executor(Run(workers=1, retries=0), fork=False) as pool, failure:
        list(pool.run(work, None, [Task("a", 0), Task("b", 1)]))


def test_a_worker_that_died_while_idle_costs_no_attempt():
    with open_executor(Run(workers=1, retries=0)) as pool:
        [pid] = pool.run(lambda *_: os.getpid(), None, [Task("a", 0)])
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid) and psutil.Process(pid).num_threads() == 1)
        assert list(pool.run(lambda *_: "ran", None, [Task("b", 0)])) == ["ran"]


@pytest.mark.slow
def test_a_time_out_ends_a_task_that_keeps_reporting_progress():
    def spin(*_):
        while True:
            report_progress(1)
            time.sleep(0.001)

    with open_executor(Run(retries=0, timeout=0.5)) as pool, pytest.raises(BuildError, match="time-out"):
        list(pool.run(spin, None, [Task("a", 0, size=10**9)]))


@pytest.mark.slow
def test_a_slow_caller_does_not_time_tasks_out():
    with open_executor(Run(workers=1, retries=0, timeout=1)) as pool:
        results = pool.run(lambda *_: bytes(5_000_000), None, [Task("a", 0), Task("b", 0)])
        assert [time.sleep(1.2) or len(result) for result in results] == [5_000_000] * 2


def test_progress_arrives_while_the_task_runs(tmp_path):
    def wait_for_the_caller(seen, _):
        report_progress(3)
        while not seen.exists():
            time.sleep(0.01)

    amounts = []
    with open_executor(Run(retries=0, timeout=60)) as pool:
        tasks, seen = [Task("a", 0, size=10)], tmp_path / "seen"
        list(pool.run(wait_for_the_caller, seen, tasks, lambda amount: amounts.append(amount) or seen.touch()))
    assert amounts == [3, 7]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/unmounted", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 8),
        ("1:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_a_containers_limit_bounds_the_memory(tmp_path, membership, file):
    whole = usable_memory(tmp_path)
    for name, text in {"proc/self/cgroup": membership, f"sys/fs/cgroup/{file}": "1000000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_memory(tmp_path) == 1_000_000 < whole
    (tmp_path / "sys/fs/cgroup" / file).write_text("max\n")
    assert usable_memory(tmp_path) == whole
