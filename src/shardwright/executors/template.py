"""A process that never runs a task, and forks new workers. A fork takes milliseconds, where imports take seconds."""

import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from shardwright.executors.channel import Channel
from shardwright.executors.cores import thread_settings
from shardwright.executors.processes import Ends, Fork, Process, Start, WorkerProcess, close_in_forks, spawn


class Template:
    def __init__(self, start: Start) -> None:
        self.process = WorkerProcess(_serve, thread_settings(), start)
        self.process.channel.connection.setblocking(True)

    def fork(self, modules: set[str], ends: Ends, settings: dict[str, str]) -> Process:
        """Start a worker that has these modules imported."""
        pid = self.ask(partial(_fork, sorted(modules), settings), ends)
        return spawn(ends, settings) if pid is None else _Copy(pid, self)

    def ask(self, function: Callable[..., Any], descriptors: tuple[int, ...] = ()) -> Any:
        """What the function returns in the template, given the descriptors. None if the template has died."""
        channel = self.process.channel
        if not (self.process.is_ours() and self.process.is_alive()):
            return None
        try:
            channel.send(function)
            with suppress(ConnectionError):
                socket.send_fds(channel.connection, [b"."], descriptors)
            return next(channel.receive(), None)
        except BaseException:  # Ctrl-C: the answer would be taken for that of the next question
            self.process.kill()
            raise


class _Copy:
    """A child of the template, which alone can wait for it."""

    def __init__(self, pid: int, template: Template) -> None:
        self.pid = pid
        self._template = template
        self._status: int | None = None

    def poll(self) -> int | None:
        with suppress(OSError):
            if Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z":
                return None
        return self.wait()

    def wait(self) -> int:
        if self._status is None:
            _, status = self._template.ask(partial(os.waitpid, self.pid, 0)) or (self.pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(status)
        return self._status


def _serve(channel: Channel) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    close_in_forks(channel.connection)
    for function in channel.receive():
        _, descriptors, _, _ = socket.recv_fds(channel.connection, 1, 2)
        channel.send(function(*descriptors))
        for descriptor in descriptors:
            os.close(descriptor)


def _fork(modules: list[str], settings: dict[str, str], connection: int, lifeline: int) -> int:
    for name in modules:
        if name not in sys.modules:
            with suppress(Exception):  # the worker that needs it will report this
                importlib.import_module(name)
    return Fork((connection, lifeline), settings).pid
