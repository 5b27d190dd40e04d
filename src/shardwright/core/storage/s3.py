"""S3 and the stores that speak its protocol."""

import errno
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.storage.base import Location, Stat
from shardwright.core.storage.memory import Span
from shardwright.core.storage.ranged import range_header
from shardwright.core.storage.remote import RemotePath
from shardwright.core.storage.retries import Denied, Failure
from shardwright.core.storage.s3_client import Refusal, client, is_directory_bucket
from shardwright.core.storage.temporary import temporary_path

PART_BYTES = 16 << 20
LARGEST_SINGLE_COPY = 5 * 10**9
_COPY_PART_BYTES = 512 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_DELETES_AT_ONCE = 1000
# Tells our own write from another's of the same bytes, when the reply to ours was lost.
_WRITE_ID = "write-id"
_CONDITION_FAILED = ("PreconditionFailed", "ConditionalRequestConflict")

Reply = dict[str, Any]


class S3Path(RemotePath):
    @property
    def is_writable(self) -> bool:
        return True

    @property
    def _address(self) -> dict[str, str]:
        if (url := self._parts).user_info:
            raise RecipeError(f"{self}: credentials go in the usual AWS settings, not in the URL")
        bucket, _, key = (url.path + url.query).partition("/")
        return {"Bucket": bucket, "Key": key}

    @property
    def _prefix(self) -> str:
        """That of the keys in this folder. Directory buckets refuse one that does not end in a slash."""
        key = self._address["Key"]
        return f"{key.rstrip('/')}/" if key else ""

    def now(self) -> float:
        return client().now()

    def _call(self, operation: str, **parameters: Any) -> Reply:
        return client().call(operation, **self._address, **parameters)

    def _entries(self, **parameters: Any) -> Iterator[tuple[str, Stat | None]]:
        """Paths relative to this folder. Those that end in a slash are folders."""
        bucket, prefix = self._address["Bucket"], self._prefix
        while True:
            page = client().call("list_objects_v2", Bucket=bucket, Prefix=prefix, **parameters)
            for entry in page.get("Contents", ()):
                name = entry["Key"].removeprefix(prefix)
                yield name, None if entry["Key"].endswith("/") else _describe(entry["Size"], entry)
            yield from ((entry["Prefix"].removeprefix(prefix), None) for entry in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated") or "MaxKeys" in parameters:
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def _list(self, recursive: bool) -> dict[str, Stat | None]:
        return dict(self._entries() if recursive else self._entries(Delimiter="/"))

    def walk_from(self, after: str | None) -> Iterator[tuple[str, Stat]]:
        if is_directory_bucket(self._address["Bucket"]):  # directory buckets list their keys unsorted
            yield from super().walk_from(after)
            return
        start = {"StartAfter": self._prefix + after} if after else {}
        with self._explained("list"):
            yield from ((name, stat) for name, stat in self._entries(**start) if stat)

    def _check_bucket(self) -> None:
        """Some servers call a missing bucket a missing file, and would create it on the first write."""
        if self._address["Bucket"] not in client().buckets:
            with suppress(Denied):
                list(self._entries(MaxKeys=1))

    def _get(self, **parameters: Any) -> Reply:
        with suppress(FileNotFoundError):
            if self._address["Key"]:
                return self._call("get_object", **parameters)
        self._check_bucket()
        raise FileNotFoundError

    def _stat(self) -> Stat | None:
        # Not HEAD, whose replies have no body to say what is missing or why we are refused.
        try:
            return _span_of(self._get(Range="bytes=0-0")).stat
        except FileNotFoundError:
            return None
        except Denied:
            if self._is_hidden_file():
                raise
            return None
        except Refusal as refusal:
            if refusal.code not in ("InvalidRange", "InvalidObjectState"):  # empty, or archived
                raise
            reply = self._call("head_object")
            return _describe(reply["ContentLength"], reply)

    def _is_hidden_file(self) -> bool:
        """A policy for `docs/*` denies the key `docs`, whether or not there is one. Listings tell what is meant."""
        bucket, key = self._address.values()
        with suppress(Denied):
            page = client().call("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
            return key in (entry["Key"] for entry in page.get("Contents", ()))
        with suppress(Denied):
            list(self._entries(MaxKeys=1))
            return False
        return True

    def _fetch(self, start: int, stop: int | None) -> Span:
        try:
            reply = self._get(**range_header(start, stop))
        except Refusal as refusal:
            if refusal.code != "InvalidRange":
                raise
            return Span(b"")
        span = _span_of(reply)
        return span if "ContentRange" in reply else span._replace(data=span.data[start:stop])

    def write(self, data: bytes, *, durable: bool = True) -> None:
        view = memoryview(data).cast("B")
        self._upload(len(view), lambda start, stop: bytes(view[start:stop]))

    @contextmanager
    def scratch(self) -> Iterator[str]:
        with temporary_path() as path:
            try:
                yield path
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    place = os.path.dirname(os.path.dirname(path))
                    raise StorageError(f"cannot prepare {self} in {place} (TMPDIR): {error.strerror}") from None
                raise

    def put(self, scratch: str, *, durable: bool = True) -> str:
        size = os.path.getsize(scratch)
        with open(scratch, "rb") as stream:
            reply = self._upload(size, lambda start, stop: os.pread(stream.fileno(), stop - start, start))
        os.unlink(scratch)
        return _stamp(size, reply)

    def _upload(self, size: int, read: Callable[[int, int], bytes]) -> Reply:
        with self._explained("write"):
            self._check_bucket()
            if size <= 2 * PART_BYTES:
                reply = self._call("put_object", Body=(head := read(0, size)))
            else:
                head, reply = b"", self._in_parts(size, PART_BYTES, lambda *at: ("upload_part", {"Body": read(*at)}))
        self.memory.note(str(self), Span(head, size, reply["ETag"]))
        return reply

    def copy_from(self, source: Location, size: int | None = None) -> None:
        if not isinstance(source, S3Path):
            with self.scratch() as scratch:
                with open(scratch, "wb") as stream:
                    stream.writelines(source.blocks())
                self.put(scratch)
            return

        def part(start: int, stop: int) -> tuple[str, Reply]:
            return "upload_part_copy", {"CopySource": source._address, "CopySourceRange": f"bytes={start}-{stop - 1}"}

        with source._explained(), self._explained(f"copy {source} to"):  # a missing file is the source
            self._check_bucket()
            if size is None:
                if (stat := source._stat()) is None:
                    raise FileNotFoundError
                size = stat.size
            if size <= LARGEST_SINGLE_COPY:
                self._call("copy_object", CopySource=source._address)
            else:
                self._in_parts(size, min(_COPY_PART_BYTES, LARGEST_SINGLE_COPY), part)

    def _in_parts(self, size: int, part_bytes: int, request: Callable[[int, int], tuple[str, Reply]]) -> Reply:
        """`request` gives the operation that sends a range, and its parameters."""
        step, write_id = max(part_bytes, -(-size // _MOST_PARTS)), os.urandom(16).hex()
        upload = self._call("create_multipart_upload", Metadata={_WRITE_ID: write_id})["UploadId"]
        call = partial(self._call, UploadId=upload)

        def send(start: int) -> Reply:
            operation, parameters = request(start, min(start + step, size))
            reply = call(operation, PartNumber=start // step + 1, **parameters)
            return {"PartNumber": start // step + 1, "ETag": reply.get("CopyPartResult", reply)["ETag"]}

        try:
            with ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
                parts = list(threads.map(send, range(0, size, step)))
            return call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except BaseException as error:
            with suppress(Failure, OSError):
                if isinstance(error, Refusal) and _write_id(reply := self._call("head_object")) == write_id:
                    return reply
            with suppress(Failure, OSError):  # once only: the server may be what failed
                client().request("abort_multipart_upload", **self._address, UploadId=upload)
            raise

    def update(self, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        write_id, unmoved = os.urandom(16).hex(), 0
        with self._explained("write"):
            is_fresh = not self.memory.keeps
            found = None
            with suppress(FileNotFoundError):
                found = self._span(0, None)
            while (new := change(found and found.data)) is not None or not is_fresh:
                if new is not None and (written := self._put_if(found, new, write_id)):
                    self.memory.note(str(self), written)
                    return new
                before, found, is_fresh = found, None, True
                try:
                    found = _span_of(reply := self._get())
                    if _write_id(reply) == write_id:
                        break
                except FileNotFoundError:
                    pass
                finally:
                    self.memory.note(str(self), found)
                # Losing to another writer is progress. Losing to nobody, again and again, is a broken server.
                unmoved = unmoved + 1 if found == before else 0
                if unmoved > 20:
                    raise Failure("the server refuses conditional writes whose condition holds")
        return found and found.data

    def _put_if(self, found: Span | None, data: bytes, write_id: str = "") -> Span | None:
        """Write unless the file is other than it was found."""
        self._check_bucket()
        condition = {"IfMatch": found.version} if found else {"IfNoneMatch": "*"}
        try:
            reply = self._call("put_object", Body=data, Metadata={_WRITE_ID: write_id}, **condition)
        except FileNotFoundError:
            return None
        except Refusal as refusal:
            if refusal.code in _CONDITION_FAILED:
                return None
            raise
        return Span(data, len(data), reply["ETag"])

    def check_updates(self) -> None:
        """A store that ignored conditions would let every rival believe that it had won."""
        with self._explained("write"):
            for header, found in {"If-None-Match": None, "If-Match": Span(b"", 0, '"0"')}.items():
                try:
                    if not self._put_if(found, b"trial", "trial"):
                        continue
                except Refusal as refusal:
                    if refusal.status != 501:
                        raise
                raise Failure(
                    f"the store does not honour conditional writes ({header}), so two builds could overwrite each "
                    "other: use a store that does, or build on a disk and copy the result"
                )

    def unlink(self) -> None:
        with self._explained("remove"), suppress(FileNotFoundError):
            self._call("delete_object")
        self.memory.note(str(self), None)

    def remove(self) -> None:
        bucket, prefix = self._address["Bucket"], self._prefix
        with self._explained("remove"):
            names = set(self._list(recursive=True))
            # Servers that have real folders would go on listing the emptied ones.
            folders = {name[:at] for name in names for at in range(len(name) + 1) if name[at - 1 : at] in ("", "/")}
            keys = [prefix + name for name in (*names - folders, *sorted(folders, reverse=True)) if prefix + name]
            for start in range(0, len(keys), _DELETES_AT_ONCE):
                batch = {"Objects": [{"Key": each} for each in keys[start : start + _DELETES_AT_ONCE]], "Quiet": True}
                for error in client().call("delete_objects", Bucket=bucket, Delete=batch).get("Errors", ()):
                    client().call("delete_object", Bucket=bucket, Key=error["Key"])  # with retries, and a reason
        if prefix:
            self.unlink()


def _stamp(size: int, reply: Reply) -> str:
    # The ETag alone: a listing and a read give the time to different precisions.
    return "{}-{}".format(size, reply["ETag"].strip('"'))


def _describe(size: int, reply: Reply) -> Stat:
    return Stat(size, _stamp(size, reply), reply["LastModified"].timestamp())


def _span_of(reply: Reply) -> Span:
    size = int(reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"])
    return Span(reply["Body"], size, reply["ETag"], _describe(size, reply))


def _write_id(reply: Reply) -> str | None:
    return {name.lower(): value for name, value in reply.get("Metadata", {}).items()}.get(_WRITE_ID)
