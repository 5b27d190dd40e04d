"""Messages between the pool and a worker, over a socket that may be blocking or not."""

import enum
import socket
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

_HEADER = struct.Struct("<BQ")
_JOIN_BYTES = 1 << 16
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Kind(enum.IntEnum):
    # To the worker.
    IMPORT_PATH = enum.auto()
    SHARED = enum.auto()
    FUNCTION = enum.auto()
    TASK = enum.auto()
    # From the worker.
    STARTED = enum.auto()
    PROGRESS = enum.auto()
    OUTCOME = enum.auto()


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unsent: deque[memoryview] = deque()
        self.ended = False
        self.arriving: Kind | None = None
        """The kind of the message whose body is being read."""
        self._buffer = bytearray(_HEADER.size)
        self._filled = 0

    def send(self, kind: Kind, body: bytes = b"") -> None:
        header = _HEADER.pack(kind, len(body))
        self.unsent.extend(map(memoryview, [header + body] if len(body) < _JOIN_BYTES else [header, body]))
        self.flush()

    def flush(self) -> None:
        """Send as much as the socket takes."""
        try:
            while self.unsent:
                sent = self.connection.send(self.unsent[0], _NO_SIGPIPE)
                if rest := self.unsent.popleft()[sent:]:
                    self.unsent.appendleft(rest)
        except BlockingIOError:
            pass
        except ConnectionError:  # what the other side sent before it went can still be read
            self.unsent.clear()

    def receive(self) -> Iterator[tuple[Kind, bytearray]]:
        """Whole messages, until the socket would block or has ended."""
        while self._fill():
            body, kind, self._filled = self._buffer, self.arriving, 0
            if kind is None:
                code, size = _HEADER.unpack(body)
                self.arriving, self._buffer = Kind(code), bytearray(size)
            else:
                self.arriving, self._buffer = None, bytearray(_HEADER.size)
                yield kind, body

    def _fill(self) -> bool:
        while self._filled < len(self._buffer):
            count = 0
            try:
                with suppress(ConnectionError):
                    count = self.connection.recv_into(memoryview(self._buffer)[self._filled :])
            except BlockingIOError:
                return False
            if not count:
                self.ended = True
                return False
            self._filled += count
        return True
