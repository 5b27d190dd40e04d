"""One of several processes that build the same output while no lease keeps them apart.

Usage: rival.py OUTPUT MODE FAULT RIVALS FIRST

It builds the numbers from FIRST on, waits until all RIVALS are about to publish, and tries again if it is told to.
It prints how many tries that took.
"""

import ctypes
import errno
import itertools
import os
import platform
import struct
import sys
from contextlib import nullcontext
from pathlib import Path

import shardwright as sw
from shardwright.core.storage import lease
from shardwright.engine.output import InPlace, Versions
from support.building import quick_build
from support.clusters import wait_until

ROWS = 4


def answer_flock_with(code):
    """Make the kernel itself give this answer, as it does on such a file system. 0 is success, and locks nothing."""
    flock = {"x86_64": 73, "aarch64": 32}[platform.machine()]
    load_call, jump_if_equal, give, as_errno, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load_call, 0, 0, 0), (jump_if_equal, 0, 1, flock), (give, 0, 0, as_errno | code), (give, 0, 0, allow)]
    rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp, by_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(seccomp, by_filter, struct.pack("HP", len(steps), ctypes.addressof(rules)), 0, 0) == 0


def with_the_others(publish, rivals):
    def wrapped(*arguments):
        Path(f"ready-{os.getpid()}").touch()
        wait_until(lambda: len(list(Path().glob("ready-*"))) >= rivals, 200)
        return publish(*arguments)

    return wrapped


if __name__ == "__main__":
    output, mode, fault, rivals, first = sys.argv[1:]
    if fault == "no lease":
        lease.hold = lambda *_: nullcontext()
    else:
        answer_flock_with({"no flock": errno.ENOSYS, "flock locks nothing": 0}[fault])
    for kind in (InPlace, Versions):
        kind.publish = with_the_others(kind.publish, int(rivals))
    keys = {
        "inputs": [{"n": n} for n in range(int(first), int(first) + ROWS)],
        "chunk": {"rows": 2},
        "output": {"path": output, "mode": mode, "format": "litdata"},
        "run": {"work": f"cache-{os.getpid()}"},
    }
    for tries in itertools.count(1):
        try:
            quick_build(Path.cwd(), **keys)
            break
        except sw.BuildError as error:
            assert "in the meantime: build again" in str(error) and tries <= int(rivals)
    print(tries)
