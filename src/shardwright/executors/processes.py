"""Starting and ending local worker processes."""

import gc
import os
import signal
import socket
import stat
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from shardwright.executors import worker
from shardwright.executors.channel import Channel
from shardwright.executors.forking import reset_libraries

# Not multiprocessing: it runs the caller's `__main__` again, and refuses to start from a daemon.
_BOOTSTRAP = (
    "import sys; ends = map(int, sys.argv[1:3]); sys.path[:] = sys.argv[3:]; del sys.argv[1:]; "
    "from shardwright.executors.worker import serve; serve(*ends)"
)

# A forked copy of this process that kept these open would keep the workers alive after our death.
_our_ends: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_our_ends() -> None:
    for end in list(_our_ends):
        end.close()


os.register_at_fork(after_in_child=_close_our_ends)


def import_path() -> list[str]:
    return [entry or os.getcwd() for entry in sys.path if isinstance(entry, str)]


class WorkerProcess:
    """Runs `main` in a process group of its own: Ctrl-C reaches only us, and a kill takes its children too."""

    def __init__(self, main: Callable[[Channel], None], settings: dict[str, str], *, fork: bool = False) -> None:
        ours, theirs = socket.socketpair()
        watched, held = os.pipe()
        self._lifeline = open(held, "wb", buffering=0)  # noqa: SIM115
        self._owner = os.getpid()
        _our_ends.update((ours, self._lifeline))
        ours.setblocking(False)
        theirs.setblocking(True)  # whatever socket.setdefaulttimeout says
        self.channel = Channel(ours)
        with theirs, open(watched, "rb", buffering=0):
            ends = theirs.fileno(), watched
            self._process = _Fork(ends, settings) if fork else _spawn(ends, settings)
        self.channel.send(main)

    def is_alive(self) -> bool:
        # The socket alone cannot tell: a task's own child may hold it open.
        return not self.channel.ended and self._process.poll() is None

    def kill(self) -> None:
        if self._lifeline.closed or os.getpid() != self._owner:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._lifeline.close()
        self.channel.close()

    def end(self) -> str:
        """Kill the process if it lives, and say how it ended."""
        self.kill()
        status = self._process.wait()
        if status >= 0:
            return f"exited with status {status}"
        try:
            name = signal.Signals(-status).name
        except ValueError:
            name = f"signal {-status}"
        hint = ", which often means that memory ran out" if name == "SIGKILL" else ""
        return f"was killed by {name}{hint}"


def _spawn(ends: tuple[int, int], settings: dict[str, str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, *map(str, ends), *import_path()],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=2,
        pass_fds=ends,
        process_group=0,
    )


class _Fork:
    """As much of `Popen` as we use, for a copy of this process."""

    def __init__(self, ends: tuple[int, int], settings: dict[str, str]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self._status: int | None = None
        self.pid = os.fork()
        if not self.pid:
            _become_worker(ends, settings)
        with suppress(OSError):  # both sides do it, so that neither depends on the other's speed
            os.setpgid(self.pid, self.pid)

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # SIGCHLD is ignored, so the status is lost
                pid, status = self.pid, 0
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
        return self._status

    def wait(self) -> int:
        return self.poll(0) or 0


def _become_worker(ends: tuple[int, int], settings: dict[str, str]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        gc.freeze()  # or a collection would copy every page that we share with the parent
        os.dup2(2, 1)
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        # Let go of the parent's files, and so of its locks. Their numbers stay taken: objects still own them.
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    os.dup2(null, descriptor, inheritable=False)
        os.environ.update(settings)
        reset_libraries()
        worker.serve(*ends)
    finally:
        os._exit(1)
