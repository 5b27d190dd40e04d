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
from typing import Any, NamedTuple, NoReturn

from shardwright.core import gc_pause
from shardwright.executors.base import Pending, progress_sink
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


class SetAside:
    """Tells the pool that the running call now only waits."""


class Finished(NamedTuple):
    """The outcome of the oldest call that was set aside."""

    outcome: bytes


class _Replies:
    """Sends all that a worker says, and has the thread on which pending outcomes are finished."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._lock = channel, threading.Lock()
        self._finishing: threading.Thread | None = None

    def send(self, message: Any) -> None:
        with self._lock:
            self._channel.send(message)

    def set_aside(self, outcome: Pending[bytes]) -> None:
        self.send(SetAside())
        if self._finishing:  # one at a time, or unsynced files would pile up before a slow disk
            self._finishing.join()
        self._finishing = threading.Thread(target=self._finish, args=[outcome])
        self._finishing.start()

    def _finish(self, outcome: Pending[bytes]) -> None:
        try:
            self.send(Finished(outcome.finish()))
        except BaseException:  # the pool notices a death, but would wait for ever for a lost reply
            os._exit(1)


class _Progress:
    def __init__(self, replies: _Replies) -> None:
        self._replies = replies
        self._reached = 0
        self._next_report = 0.0

    def add(self, amount: int) -> None:
        self._reached += int(amount)
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _PROGRESS_SECONDS
            self._replies.send(self._reached)


def run_calls(channel: Channel, preload: str | None = None) -> None:
    """Be a worker of the local pool. For each call, send its clock's readings and progress, then its outcome.

    For a pending outcome, send `SetAside` in its place, and `Finished` later.
    """
    pid, replies = os.getpid(), _Replies(channel)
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
        progress_sink.set(_Progress(replies).add)
        outcome = call.begin(shared, replies.send)
        if os.getpid() != pid:
            return
        for stream in (sys.stderr, sys.__stdout__):  # we end by SIGKILL, which flushes nothing
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        if isinstance(outcome, Pending):
            replies.set_aside(outcome)
        else:
            replies.send(outcome)
        del outcome  # or the next call would run with this one's memory held
