"""What runs inside a local worker process."""

import fcntl
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NoReturn

from shardwright.executors.base import progress_sink
from shardwright.executors.calls import perform
from shardwright.executors.channel import Channel, Kind
from shardwright.executors.heap import keep_freed_memory

_PROGRESS_SECONDS = 0.1


def serve(connection: int, lifeline: int) -> NoReturn:
    """Run tasks until the pool goes. The process must lead a process group of its own."""
    try:
        for descriptor in (connection, lifeline):
            os.set_inheritable(descriptor, False)
        _die_with_parent(lifeline)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # we print from outside the terminal's foreground
        sys.stdout = sys.stderr
        keep_freed_memory()
        _run_tasks(Channel(socket.socket(fileno=connection)))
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


class _Parcel:
    """Unpickled on first use, so that a failure to load is a task's outcome."""

    def __init__(self, pickled: bytearray) -> None:
        self._pickled = pickled

    @cached_property
    def value(self) -> Any:
        value = pickle.loads(self._pickled)
        del self._pickled
        return value


class _Progress:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._reached = 0
        self._next_report = 0.0

    def add(self, amount: int) -> None:
        self._reached += int(amount)
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _PROGRESS_SECONDS
            self._channel.send(Kind.PROGRESS, b"%d" % self._reached)


def _run_tasks(channel: Channel) -> None:
    pid = os.getpid()
    parcels: dict[Kind, _Parcel] = {}

    def call(argument: _Parcel) -> Any:
        loaded = parcels[Kind.SHARED].value, argument.value
        function = parcels[Kind.FUNCTION].value
        progress_sink.set(_Progress(channel).add)
        channel.send(Kind.STARTED)
        return function(*loaded)

    # A process that a task forks must not speak on our socket.
    os.register_at_fork(after_in_child=lambda: progress_sink.set(None))
    for kind, body in channel.receive():
        if kind is Kind.IMPORT_PATH:
            sys.path[:] = pickle.loads(body)
        elif kind is Kind.TASK:
            outcome = perform(partial(call, _Parcel(body)))
            if os.getpid() != pid:
                return
            for stream in (sys.stderr, sys.__stdout__):  # we end by SIGKILL, which flushes nothing
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()  # type: ignore[union-attr]
            channel.send(Kind.OUTCOME, outcome)
        else:
            parcels[kind] = _Parcel(body)
