"""What all places behind a URL share: their names, their errors, and reading by ranges."""

import errno
import functools
import io
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, BinaryIO, Self, TypeVar

from shardwright.core.errors import AccessDenied, RecipeError, StorageError
from shardwright.core.storage.base import Location, Stat
from shardwright.core.storage.memory import Memory, Span
from shardwright.core.storage.retries import Denied, Failure
from shardwright.core.storage.urls import Url, without_credentials

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class RemotePath(Location):
    """Read-only, unless a subclass writes. `url` may hold credentials, and nothing else that is shown does."""

    memory: Memory = field(default=Memory(keeps=False), compare=False)

    @abstractmethod
    def _stat(self) -> Stat | None: ...

    @abstractmethod
    def _list(self, recursive: bool) -> dict[str, Stat | None]:
        """The files in this folder by relative path. Unless `recursive`, also each folder, as its name and a slash."""

    @abstractmethod
    def _fetch(self, start: int, stop: int | None) -> Span:
        """A range that is not empty. Raises `FileNotFoundError`."""

    @property
    def _parts(self) -> Url:
        return Url.parse(self.url)

    def __str__(self) -> str:
        return self._parts.public

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,)

    def __truediv__(self, name: str) -> Self:
        return self._at(f"{self._parts.path.rstrip('/')}/{name}") if name else self

    @property
    def name(self) -> str:
        return self._parts.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """A bucket or a host is its own parent."""
        return self._at(self._parts.path.rsplit("/", 1)[0])

    def _at(self, path: str) -> Self:
        return type(self)(self._parts._replace(path=path).whole, self.memory)

    def remembering(self, memory: Memory | None = None) -> Self:
        return replace(self, memory=memory or Memory())

    @contextmanager
    def _explained(self, verb: str = "read") -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except Failure as failure:
            # Libraries' own errors quote whole URLs, so none of them stays attached.
            kind = AccessDenied if isinstance(failure, Denied) else StorageError
            raise kind(f"cannot {verb} {self}: {without_credentials(str(failure))}") from None

    def stat(self) -> Stat | None:
        with self._explained():
            return self.memory.stat(str(self), self._stat)

    def children(self) -> list[str]:
        with self._explained("list"):
            return sorted({name.rstrip("/") for name in self.memory.listing(str(self), self._list)} - {""})

    def walk(self, skip: Callable[[str], bool] | None = None) -> dict[str, Stat]:
        with self._explained("list"):
            found = self.memory.listing(str(self), self._list, recursive=True)
        return {
            name: stat
            for name, stat in found.items()
            if stat and not (skip and any(map(skip, accumulate(name.split("/"), "{}/{}".format))))
        }

    def open(self) -> BinaryIO:
        from shardwright.core.storage.ranged import RangedFile  # a build on a disk need not import fsspec

        return io.BufferedReader(RangedFile(str(self), self._span))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:
            self._span(0, 1)  # no request can ask for nothing, but a missing file is still an error
            return b""
        return self._span(start, stop).data

    def _span(self, start: int, stop: int | None) -> Span:
        with self._explained():
            return self.memory.span(str(self), start, stop, self._fetch)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise RecipeError(f"cannot write {self}: {self._parts.scheme}:// is read-only here")

    write = scratch = put = copy_from = update = remove = _refuse


def per_process(connect: Callable[[], T]) -> Callable[[], T]:
    """One connection for each process, and for each state of the environment's settings."""
    # A fork keeps its parent's connections here unused: closing them would wait for a thread that it does not have.
    made: dict[tuple[object, ...], T] = {}
    locks: dict[int, threading.Lock] = {}

    @functools.wraps(connect)
    def current() -> T:
        key = (
            os.getpid(),
            *sorted((name, os.environ[name]) for name in os.environ if name.startswith(("AWS_", "SSL_"))),
        )
        with locks.setdefault(os.getpid(), threading.Lock()):
            if key not in made:
                made[key] = connect()
            return made[key]

    return current
