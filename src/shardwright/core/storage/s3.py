"""S3 and the stores that speak its protocol."""

import base64
import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from shardwright.core.errors import RecipeError
from shardwright.core.storage.base import Stat
from shardwright.core.storage.s3_client import Refusal, S3Client
from shardwright.core.storage.store import Failure, Span, Store
from shardwright.core.storage.urls import Url

PART_BYTES = 16 << 20
LARGEST_SINGLE_COPY = 5 * 10**9
_COPY_PART_BYTES = 512 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_DELETES_AT_ONCE = 1000
# Tells our own write from another's of the same bytes, when the reply to ours was lost.
_WRITE_ID = "write-id"
_CONDITION_FAILED = ("PreconditionFailed", "ConditionalRequestConflict")


def _address(url: Url) -> dict[str, str]:
    if url.user_info:
        raise RecipeError(f"{url.public}: credentials go in the usual AWS settings, not in the URL")
    bucket, _, key = (url.path + url.query).partition("/")
    return {"Bucket": bucket, "Key": key}


def _describe(size: int, entry: dict[str, Any]) -> Stat:
    # The ETag alone: a listing and a read give the time to different precisions.
    return Stat(size, "{}-{}".format(size, entry["ETag"].strip('"')), entry["LastModified"].timestamp())


def _payload(data: bytes) -> dict[str, Any]:
    # Without it, some servers store an empty file when an upload is cut before its first byte.
    checksum = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(checksum).decode()}


def _whole_size(reply: dict[str, Any]) -> int:
    return int(reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"])


class S3(Store):
    def __init__(self) -> None:
        self._client = S3Client()
        self._known_buckets: set[str] = set()
        self._tested_buckets: set[str] = set()
        if (attempts := os.environ.get("AWS_MAX_ATTEMPTS", "")).isdecimal():
            self.attempts = int(attempts)

    def _call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        try:
            reply = self.retrying(lambda: self._client.request(operation, **parameters))
        except FileNotFoundError:
            self._has_answered = True
            raise
        self._known_buckets.add(parameters["Bucket"])
        return reply

    def _existing(self, url: Url) -> dict[str, str]:
        """The address, in a bucket known to exist: some servers would create it on the first write."""
        address = _address(url)
        if address["Bucket"] not in self._known_buckets:
            self._call("list_objects_v2", Bucket=address["Bucket"], Prefix=address["Key"], MaxKeys=1)
        return address

    def _get(self, url: Url, **parameters: Any) -> dict[str, Any]:
        address = _address(url)
        with suppress(FileNotFoundError):
            if address["Key"]:
                return self._call("get_object", **address, **parameters)
        self._existing(url)
        raise FileNotFoundError

    def stat(self, url: Url) -> Stat | None:
        # Not HEAD, whose replies have no body to say what is missing or why we are refused.
        try:
            reply = self._get(url, Range="bytes=0-0")
        except FileNotFoundError:
            return None
        except Refusal as refusal:
            if refusal.code not in ("InvalidRange", "InvalidObjectState"):  # empty, or archived
                raise
            reply = self._call("head_object", **_address(url))
        return _describe(_whole_size(reply), reply)

    def fetch(self, url: Url, start: int, stop: int | None) -> Span:
        wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        try:
            reply = self._get(url, **wanted)
        except Refusal as refusal:
            if refusal.code != "InvalidRange":
                raise
            return Span(b"", None, None)
        data = reply["Body"] if "ContentRange" in reply else reply["Body"][start:stop]
        return Span(data, _whole_size(reply), reply["ETag"])

    def _pages(self, url: Url, **parameters: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        bucket, key = _address(url).values()
        prefix = f"{key.rstrip('/')}/" if key else ""
        while True:
            page = self._call("list_objects_v2", Bucket=bucket, Prefix=prefix, **parameters)
            yield prefix, page
            if not page.get("IsTruncated"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def children(self, url: Url) -> list[str]:
        names = []
        for prefix, page in self._pages(url, Delimiter="/"):
            names += [entry["Key"].removeprefix(prefix) for entry in page.get("Contents", ())]
            names += [entry["Prefix"].removeprefix(prefix)[:-1] for entry in page.get("CommonPrefixes", ())]
        return [name for name in names if name]

    def walk(self, url: Url) -> dict[str, Stat]:
        return {
            entry["Key"].removeprefix(prefix): _describe(entry["Size"], entry)
            for prefix, page in self._pages(url)
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")  # a console's mark for a folder
        }

    def upload(self, url: Url, size: int, read: Callable[[int, int], bytes]) -> None:
        address = self._existing(url)
        if size <= 2 * PART_BYTES:
            self._call("put_object", **address, **_payload(read(0, size)))
            return

        def send(start: int, stop: int, part: dict[str, Any]) -> str:
            return self._call("upload_part", **part, **_payload(read(start, stop)))["ETag"]

        self._in_parts(address, size, PART_BYTES, send)

    def copy(self, source: Url, size: int, target: Url) -> None:
        address, origin = self._existing(target), _address(source)
        if size <= LARGEST_SINGLE_COPY:
            self._call("copy_object", **address, CopySource=origin)
            return

        def send(start: int, stop: int, part: dict[str, Any]) -> str:
            span = f"bytes={start}-{stop - 1}"
            reply = self._call("upload_part_copy", **part, CopySource=origin, CopySourceRange=span)
            return reply["CopyPartResult"]["ETag"]

        self._in_parts(address, size, min(_COPY_PART_BYTES, LARGEST_SINGLE_COPY), send)

    def _in_parts(
        self, address: dict[str, str], size: int, part_bytes: int, send: Callable[[int, int, dict[str, Any]], str]
    ) -> None:
        step = max(part_bytes, -(-size // _MOST_PARTS))
        mark = {_WRITE_ID: os.urandom(16).hex()}
        upload = address | {"UploadId": self._call("create_multipart_upload", **address, Metadata=mark)["UploadId"]}

        def send_part(start: int) -> dict[str, Any]:
            number = {"PartNumber": start // step + 1}
            return number | {"ETag": send(start, min(start + step, size), upload | number)}

        try:
            with ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
                parts = list(threads.map(send_part, range(0, size, step)))
            self._call("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
        except BaseException as error:
            with suppress(Failure, OSError):
                if isinstance(error, Refusal) and _is_marked(self._call("head_object", **address), mark):
                    return
            with suppress(Failure, OSError):  # once only: the server may be what failed
                self._client.request("abort_multipart_upload", **upload)
            raise

    def update(self, url: Url, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        self._test_conditions(url)
        mark = {_WRITE_ID: os.urandom(16).hex()}
        unmoved = 0
        found = self._read_for_update(url)
        while not _is_marked(found, mark) and (new := change(found.get("Body"))) is not None:
            condition = {"IfMatch": found["ETag"]} if found else {"IfNoneMatch": "*"}
            try:
                self._call("put_object", **self._existing(url), **_payload(new), Metadata=mark, **condition)
                return new
            except FileNotFoundError:
                pass
            except Refusal as refusal:
                if refusal.code not in _CONDITION_FAILED:
                    raise
            before, found = found.get("ETag"), self._read_for_update(url)
            # Losing to another writer is progress. Losing to nobody, again and again, is a broken server.
            unmoved = unmoved + 1 if found.get("ETag") == before else 0
            if unmoved > 20:
                raise Failure("the server refuses conditional writes whose condition holds")
        return found.get("Body")

    def _test_conditions(self, url: Url) -> None:
        """Once for each bucket. A store that ignored them would let every rival believe that it had won."""
        address = self._existing(url)
        if address["Bucket"] in self._tested_buckets:
            return
        address["Key"] += f".trial-{os.urandom(8).hex()}"
        self._call("put_object", **address, **_payload(b"trial"))
        try:
            for header, condition in {"If-None-Match": {"IfNoneMatch": "*"}, "If-Match": {"IfMatch": '"0"'}}.items():
                try:
                    self._call("put_object", **address, **_payload(b"trial"), **condition)
                except Refusal as refusal:
                    if refusal.code in _CONDITION_FAILED:
                        continue
                    if refusal.status != 501:
                        raise
                raise Failure(
                    f"the store does not honour conditional writes ({header}), so two builds could overwrite each "
                    "other: use a store that does, or build on a disk and copy the result"
                )
        finally:
            with suppress(Failure, FileNotFoundError):
                self._call("delete_object", **address)
        self._tested_buckets.add(address["Bucket"])

    def _read_for_update(self, url: Url) -> dict[str, Any]:
        try:
            return self._get(url)
        except FileNotFoundError:
            return {}

    def remove(self, url: Url) -> None:
        bucket, key = _address(url).values()
        keys = [entry["Key"] for _, page in self._pages(url) for entry in page.get("Contents", ())]
        # Servers that have real folders would go on listing the emptied ones.
        folders = {name[: at + 1] for name in keys for at in range(len(key), len(name)) if name[at] == "/"}
        keys += sorted(folders.difference(keys), reverse=True)
        for start in range(0, len(keys), _DELETES_AT_ONCE):
            batch = {"Objects": [{"Key": key} for key in keys[start : start + _DELETES_AT_ONCE]], "Quiet": True}
            for error in self._call("delete_objects", Bucket=bucket, Delete=batch).get("Errors", ()):
                self._call("delete_object", Bucket=bucket, Key=error["Key"])  # with retries, and a reason
        if key:
            with suppress(FileNotFoundError):
                self._call("delete_object", Bucket=bucket, Key=key)


def _is_marked(reply: dict[str, Any], mark: dict[str, str]) -> bool:
    return mark.items() <= {name.lower(): value for name, value in reply.get("Metadata", {}).items()}.items()
