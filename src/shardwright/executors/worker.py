"""What runs inside a local worker process."""

import fcntl
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from shardwright.core import gc_pause
from shardwright.executors.base import progress_sink
from shardwright.executors.calls import Shared
from shardwright.executors.channel import Channel
from shardwright.executors.heap import keep_freed_memory

_PROGRESS_SECONDS = 0.1


def serve(connection: int, lifeline: int) -> NoReturn:
    """Run the function that the first message holds. The process must lead a process group of its own."""
    try:
        for descriptor in (connection, lifeline):
            os.set_inheritable(descriptor, False)
        _die_with_parent(lifeline)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # we print from outside the terminal's foreground
        sys.stdout = sys.stderr
        keep_freed_memory()
        channel = Channel(socket.socket(fileno=connection))
        next(channel.receive())(channel)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _die_with_parent(lifeline: int) -> None:
    """Kill our process group when the pipe that only the parent writes to is closed.

    PR_SET_PDEATHSIG would fire when the thread that started us ends, and would spare our own children.
    """
    group = os.getpid()
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends the signal, so it also ends native code that never lets go of the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(group, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


class _Progress:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._reached = 0
        self._next_report = 0.0

    def add(self, amount: int) -> None:
        self._reached += int(amount)
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _PROGRESS_SECONDS
            self._channel.send(self._reached)


def run_calls(channel: Channel, preload: str | None = None) -> None:
    """Be a worker of the local pool. For each call, send its clock's readings and progress, then its outcome."""
    pid = os.getpid()
    if preload:
        with gc_pause.paused():
            importlib.import_module(preload)
            gc.freeze()

    # A process that a task forks must not write to our socket.
    os.register_at_fork(after_in_child=lambda: progress_sink.set(None))
    for import_path, call in channel.receive():
        sys.path[:] = import_path
        if call.shared is not None:
            shared = Shared(call.shared)
        progress_sink.set(_Progress(channel).add)
        outcome = call.perform(shared, channel.send)
        if os.getpid() != pid:
            return
        for stream in (sys.stderr, sys.__stdout__):  # we end by SIGKILL, which flushes nothing
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        channel.send(outcome)
