"""The caller's own executor."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from shardwright.core.errors import BuildError
from shardwright.executors import Task, open_executor
from shardwright.recipe.sections import Run


def test_a_broken_pool_names_what_it_was_running():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        executor = open_executor(Run(executor=pool))
        with pytest.raises(BuildError, match="while running piece 5: BrokenProcessPool"):
            list(executor.run(lambda *_: os._exit(1), None, [Task("piece 5", 0)]))
        with pytest.raises(BuildError, match="did not take piece 6"):
            list(executor.run(lambda *_: None, None, [Task("piece 6", 0)]))


def test_what_is_shared_is_sent_about_once_to_each_worker():
    class Weighing(ThreadPoolExecutor):
        copies = 0

        def submit(self, function, request):
            self.copies += request.call.shared is not None
            return super().submit(function, request)

    with Weighing(4) as threads, open_executor(Run(executor=threads)) as executor:
        tasks = [Task("a", 0)] * 200
        assert set(executor.run(lambda shared, _: len(shared), bytes(10**6), tasks)) == {10**6}
        assert threads.copies == 4
