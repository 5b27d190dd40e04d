"""The contract of a place that holds files."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

from shardwright.core.errors import StorageError

if TYPE_CHECKING:
    from shardwright.core.storage.memory import Memory

BLOCK_BYTES = 1 << 20


class Stat(NamedTuple):
    size: int
    stamp: str
    """Differs whenever the content may: built from the change time, or the ETag."""
    modified: float
    """Seconds since the epoch, by the store's clock."""


@dataclass(frozen=True)
class Location(ABC):
    """A file or folder. It holds no connection, so it pickles and survives a fork.

    A missing file raises `FileNotFoundError`. Other failures raise an `OSError` that names the
    place, after transient ones were retried. `str()` never shows a credential.
    """

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url.rstrip('/')}/{name}") if name else self

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.url.rpartition("/")[0] or "/")

    def with_name(self, name: str) -> Self:
        return self.parent / name

    @property
    def is_local(self) -> bool:
        """Whether `url` is a path that the operating system can open. Elsewhere each call is a round trip."""
        return False

    @property
    def is_writable(self) -> bool:
        """Whether it is of a kind that can hold an output or a cache."""
        return False

    def remembering(self, memory: "Memory | None" = None) -> Self:
        """The same place, with a memory, new by default. It and the places named from it may give an earlier answer.

        Only `update` is as exact as ever: it starts from what was seen last, and the swap tests that.
        """
        return self

    def now(self) -> float:
        """The time by the clock of `Stat.modified`, or minus infinity if that is unknown."""
        return -math.inf

    def real(self) -> Self:
        """The same place, with every symbolic link followed."""
        return self

    def contains(self, other: "Location") -> bool:
        return f"{other}/".startswith(str(self).rstrip("/") + "/")

    def is_file(self) -> bool:
        return self.stat() is not None

    @property
    def commit(self) -> str:
        """The commit that `url` names, in a store that has commits. Nothing in one can change."""
        return ""

    def fetch(self, stat: Stat, total: int) -> None:
        """Say that all of this file is about to be read, among files of `total` bytes. A store may keep a copy."""
        return

    def walk_from(self, after: str | None) -> Iterator[tuple[str, Stat]]:
        """`walk`, in the store's own fixed order, from the path that follows `after`. S3 lists only what is taken."""
        return iter(sorted(each for each in self.walk().items() if after is None or each[0] > after))

    def unlink(self) -> None:
        """`remove`, for what is known to be no folder."""
        self.remove()

    def check_updates(self) -> None:
        """Raise unless `update` is safe here. This file must exist, and be the caller's alone."""
        return

    def read_if_any(self) -> bytes | None:
        try:
            return self.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def blocks(self) -> Iterator[bytes]:
        """The whole file, in bounded memory."""
        with self.open() as stream:
            while block := stream.read(BLOCK_BYTES):
                yield block

    @abstractmethod
    def stat(self) -> Stat | None:
        """None unless this is a file."""

    @abstractmethod
    def children(self) -> list[str]:
        """The sorted names directly in this folder; none if it is missing."""

    @abstractmethod
    def walk(self, skip: Callable[[str], bool] | None = None) -> dict[str, Stat]:
        """Every file below this folder by relative path, less the files and folders that `skip` picks."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """A seekable stream for reading."""

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The file, or a range of it: shorter than asked if the file ends first."""

    @abstractmethod
    def write(self, data: bytes, *, durable: bool = True) -> None:
        """Replace the file atomically. Unless `durable`, a power cut may damage it."""

    @abstractmethod
    def scratch(self) -> AbstractContextManager[str]:
        """A local file name to fill and hand to `put` for this file or a sibling; removed on exit."""

    @abstractmethod
    def put(self, scratch: str, *, durable: bool = True) -> str:
        """Replace the file atomically with a finished scratch file, which is used up. Returns its `Stat.stamp`."""

    @abstractmethod
    def copy_from(self, source: "Location", size: int | None = None) -> None:
        """Replace the file atomically: by a hard link or on the server if possible. `size` saves asking for it."""

    @abstractmethod
    def update(self, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Compare-and-swap a small file, and return what it then holds.

        `change` gets the content, or None if there is no file, and returns new content (never
        empty), or None to leave it. It may be called more than once.
        """

    @abstractmethod
    def remove(self) -> None:
        """Delete the file, or the folder with all it holds. A missing one is no error."""


def check_size(place: Location, size: int, listed: Stat | None = None) -> Stat:
    """Raise unless a file that was just written is there, and whole. `listed` saves asking the store."""
    if (stat := listed or place.stat()) is None:
        raise StorageError(f"{place} was deleted as soon as it was written")
    if stat.size != size:
        raise StorageError(f"the store kept {stat.size:,} of the {size:,} bytes written to {place}: build again")
    return stat
