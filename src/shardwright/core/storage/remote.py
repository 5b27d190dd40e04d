"""Files on S3 and on web servers."""

import errno
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import TYPE_CHECKING, BinaryIO, Self, cast

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.storage.base import Location, Stat
from shardwright.core.storage.ranged import RangedFile
from shardwright.core.storage.store import Failure, Span, Store, store_for
from shardwright.core.storage.urls import WEB_SCHEMES, Url, without_credentials

if TYPE_CHECKING:
    from shardwright.core.storage.s3 import S3

_WRITABLE_SCHEMES = ("s3", "s3a")


class RemotePath(Location):
    """`url` may hold credentials, as user info or in a query. Nothing else that is shown does."""

    @property
    def _parts(self) -> Url:
        return Url.parse(self.url)

    def __str__(self) -> str:
        return self._parts.public

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> Self:
        if self._parts.scheme in WEB_SCHEMES:
            name = name.replace("?", "%3F").replace("#", "%23")
        return self._at(f"{self._parts.path.rstrip('/')}/{name}") if name else self

    @property
    def name(self) -> str:
        return self._parts.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """A bucket or a host is its own parent."""
        return self._at(self._parts.path.rsplit("/", 1)[0])

    def _at(self, path: str) -> Self:
        return type(self)(self._parts._replace(path=path).whole)

    def contains(self, other: Location) -> bool:
        return f"{other}/".startswith(str(self).rstrip("/") + "/")

    @contextmanager
    def _asking(self, verb: str = "read") -> Iterator[Store]:
        try:
            yield store_for(self._parts.scheme)
        except Failure as failure:
            # Libraries' own errors quote whole URLs, so none of them stays attached.
            raise StorageError(f"cannot {verb} {self}: {without_credentials(str(failure))}") from None

    @contextmanager
    def _changing(self, verb: str = "write") -> Iterator["S3"]:
        with self._asking(verb) as store:
            if self._parts.scheme not in _WRITABLE_SCHEMES:
                raise RecipeError(f"cannot {verb} {self}: {self._parts.scheme}:// is read-only here")
            yield cast("S3", store)

    @contextmanager
    def _reading(self) -> Iterator[Store]:
        try:
            with self._asking() as store:
                yield store
        except FileNotFoundError:
            raise self._missing() from None

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def stat(self) -> Stat | None:
        with self._asking() as store:
            return store.stat(self._parts)

    def children(self) -> list[str]:
        with self._asking("list") as store:
            return sorted(set(store.children(self._parts)))

    def walk(self, skip: Callable[[str], bool] | None = None) -> dict[str, Stat]:
        with self._asking("list") as store:
            found = store.walk(self._parts)
        if skip is None:
            return found
        return {
            name: status
            for name, status in found.items()
            if not any(map(skip, accumulate(name.split("/"), "{}/{}".format)))
        }

    def open(self) -> BinaryIO:
        with self._reading() as store:
            return store.download(self._parts) or io.BufferedReader(RangedFile(str(self), self._fetch))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:
            self._fetch(0, 1)  # no request can ask for nothing, but a missing file is still an error
            return b""
        return self._fetch(start, stop).data

    def _fetch(self, start: int, stop: int | None) -> Span:
        with self._reading() as store:
            return store.fetch(self._parts, start, stop)

    def write(self, data: bytes, *, durable: bool = True) -> None:
        view = memoryview(data).cast("B")
        with self._changing() as store:
            store.upload(self._parts, len(view), lambda start, stop: bytes(view[start:stop]))

    @contextmanager
    def scratch(self) -> Iterator[str]:
        path = os.path.join(folder := tempfile.mkdtemp(prefix="shardwright-"), "upload")
        try:
            yield path
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                place = os.path.dirname(folder)
                raise StorageError(f"cannot prepare {self} in {place} (TMPDIR): {error.strerror}") from None
            raise
        finally:
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.rmdir(folder)

    def put(self, scratch: str, *, durable: bool = True) -> None:
        with self._changing() as store, open(scratch, "rb") as stream:
            size = os.path.getsize(scratch)
            store.upload(self._parts, size, lambda start, stop: os.pread(stream.fileno(), stop - start, start))
        os.unlink(scratch)

    def copy_from(self, source: Location) -> None:
        if isinstance(source, RemotePath) and source._parts.scheme in _WRITABLE_SCHEMES:
            if (status := source.stat()) is None:
                raise source._missing()
            with self._changing(f"copy {source} to") as store:
                store.copy(source._parts, status.size, self._parts)
            return
        with self.scratch() as scratch:
            with open(scratch, "wb") as stream:
                stream.writelines(source.blocks())
            self.put(scratch)

    def update(self, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        with self._changing() as store:
            return store.update(self._parts, change)

    def remove(self) -> None:
        with self._changing("remove") as store:
            store.remove(self._parts)
