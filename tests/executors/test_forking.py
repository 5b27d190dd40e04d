import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def printed(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()


def test_a_process_is_forked_only_while_it_has_no_threads_of_its_own():
    code = """
import threading, numpy, pyarrow, torch
from shardwright.executors.forking import can_fork
print(can_fork())
over = threading.Event()
(thread := threading.Thread(target=over.wait)).start()
print(can_fork())
over.set(), thread.join()
torch.set_num_threads(2), torch.ones(2000, 2000).sum()
print(can_fork())
"""
    assert printed(code) == ["True", "False", "False"]


def test_forked_workers_draw_their_own_random_numbers_and_leave_the_callers_threads_alone():
    code = """
import os, numpy, torch, threadpoolctl
from shardwright.executors import Task, open_executor
from shardwright.recipe.sections import Run
numpy.random.seed(0), torch.manual_seed(0)
before = threadpoolctl.threadpool_info()
def draw(*_):
    return os.getpid(), numpy.random.rand(), torch.rand(1).item(), torch.get_num_threads()
with open_executor(Run(workers=2), fork=True) as pool:
    one, other = pool.run(draw, None, [Task("a", 0), Task("b", 0)])
print(*(a != b for a, b in zip(one[:3], other)), one[3], threadpoolctl.threadpool_info() == before)
"""
    assert printed(code) == ["True", "True", "True", "1", "True"]
