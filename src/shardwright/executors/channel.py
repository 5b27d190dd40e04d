"""Pickled messages between two of our processes, over a socket that may be blocking or not."""

import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_SIZE = struct.Struct("<Q")
_TICK_MILLISECONDS = 100
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unsent: deque[memoryview] = deque()
        self.ended = False
        self.in_message = False
        """A message's size has been read, but not yet all of its body."""
        self._buffer = bytearray(_SIZE.size)
        self._filled = 0

    def send(self, message: Any) -> None:
        body = pickle.dumps(message)
        self.unsent.append(memoryview(_SIZE.pack(len(body)) + body))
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

    def receive(self) -> Iterator[Any]:
        """Whole messages, until the socket would block or has ended."""
        while self._fill():
            self.in_message, self._filled = not self.in_message, 0
            if self.in_message:
                self._buffer = bytearray(*_SIZE.unpack(self._buffer))
            else:
                message, self._buffer = pickle.loads(self._buffer), bytearray(_SIZE.size)
                yield message

    def close(self) -> None:
        self.ended = True
        self.connection.close()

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


def wait_for(channels: list[Channel]) -> list[Channel]:
    """Wait a moment, and return the channels that can receive, or send more of what is unsent."""
    poller = select.poll()
    for channel in channels:
        poller.register(channel.connection, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
    ready = dict(poller.poll(_TICK_MILLISECONDS))
    return [channel for channel in channels if channel.connection.fileno() in ready]
