"""Files on web servers, read-only."""

import base64
import io
import re
import ssl
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO, Self
from urllib.parse import quote, unquote_to_bytes

import aiohttp
import fsspec.asyn
import yarl
from fsspec.implementations.http import HTTPFileSystem

from shardwright.core import digests
from shardwright.core.storage import retries
from shardwright.core.storage.base import BLOCK_BYTES, Stat
from shardwright.core.storage.memory import Span
from shardwright.core.storage.ranged import range_header
from shardwright.core.storage.remote import RemotePath, per_process
from shardwright.core.storage.retries import Failure, Retries, Transient, Unreachable

Response = aiohttp.ClientResponse
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


async def _new_session(**_: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context()),
        timeout=aiohttp.ClientTimeout(sock_connect=retries.CONNECT_SECONDS, sock_read=retries.SILENCE_SECONDS),
        # Sizes and ranges count the stored bytes, and a signature covers the URL as it was written.
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,
        requote_redirect_url=False,
        trust_env=True,
    )


@per_process
def _connection() -> tuple[HTTPFileSystem, Retries]:
    """Of the file system only the session is used, which it opens, and closes at exit."""
    return HTTPFileSystem(skip_instance_cache=True, get_client=_new_session), Retries()


def _seconds(date: str | None) -> float | None:
    try:
        return parsedate_to_datetime(date or "").timestamp()
    except ValueError:
        return None


def _strong_etag(headers: Mapping[str, str]) -> str | None:
    etag = headers.get("ETag", "")
    return None if etag.startswith("W/") else etag.strip('"') or None


def _settled_date(headers: Mapping[str, str]) -> str | None:
    """`Last-Modified`, unless the file could still change within the second that it names."""
    modified, now = _seconds(headers.get("Last-Modified")), _seconds(headers.get("Date"))
    return f"{modified:.0f}" if modified and now and now > modified else None


def _span_of(response: Response) -> tuple[int, int | None]:
    """Where the body starts in the file, and the file's size."""
    if response.status != 206:
        return 0, 0 if response.status == 416 else response.content_length
    if match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
        return int(match[1]), int(match[3])
    raise Failure("the server sent a part of the file without saying which")


async def _copy(response: Response, body: BinaryIO, start: int, stop: int | None) -> None:
    if (position := _span_of(response)[0]) > start:
        raise Failure("the server sent another range than was asked for")
    body.seek(0)  # an earlier try may have been cut
    body.truncate()
    async for block in response.content.iter_chunked(BLOCK_BYTES):
        body.write(block[max(start - position, 0) : None if stop is None else max(stop - position, 0)])
        position += len(block)
        if stop is not None and position > stop:  # a server without ranges sends it all
            break


class WebPath(RemotePath):
    def __truediv__(self, name: str) -> Self:
        return super().__truediv__(name.replace("?", "%3F").replace("#", "%23"))

    def _get(self, body: BinaryIO, start: int = 0, stop: int | None = None) -> Response:
        """Writes the range to `body`."""
        url, headers, (files, tries) = self._parts, range_header(start, stop), _connection()
        address = quote(url.public + url.query.partition("#")[0], safe="%/:?@[]!$&'()*+,;=")
        if url.user_info:
            login = base64.b64encode(unquote_to_bytes(url.user_info[:-1] + ("" if ":" in url.user_info else ":")))
            headers["Authorization"] = f"Basic {login.decode()}"

        async def request() -> Response:
            try:
                target = yarl.URL(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", address), encoded=True)
                async with (await files.set_session()).get(target, headers=headers) as response:
                    if response.status in (200, 206):
                        await _copy(response, body, start, stop)
                    if response.status in (200, 206, 416):
                        return response
                    if response.status in (404, 410):
                        raise FileNotFoundError
                    kind = Transient if response.status in retries.PASSING_STATUSES else Failure
                    raise kind(f"{response.url.host} answered {response.status} {response.reason}")
            except aiohttp.ClientSSLError as error:
                raise Failure(f"no secure connection (see SSL_CERT_FILE): {error}") from None
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                raise Unreachable(f"cannot connect to {target.origin()}") from None
            except TimeoutError:
                raise Unreachable(f"{target.origin()} does not answer") from None
            except aiohttp.TooManyRedirects:
                raise Failure("the server redirects without end") from None
            except ValueError:
                raise Failure("this is not a valid URL") from None
            except (aiohttp.ClientError, ConnectionError):
                raise Transient("the connection broke off") from None

        return tries.run(lambda: fsspec.asyn.sync(files.loop, request))

    def _stat(self) -> Stat | None:
        # Not HEAD: a signed URL is good for one method.
        try:
            response = self._get(io.BytesIO(), 0, 1)
            if response.url.path.endswith("/") and response.content_type == "text/html":
                return None  # a folder's index page
            headers = response.headers
            if "Last-Modified" in headers and not (_strong_etag(headers) or _settled_date(headers)):
                time.sleep(1)
                response = self._get(io.BytesIO(), 0, 1)
            size = _span_of(response)[1]
            version = _strong_etag(response.headers) or _settled_date(response.headers)
            if size is None or version is None:  # then only the content can tell that nothing changed
                with self.open() as stream:
                    version, size = digests.of_stream(iter(lambda: stream.read(BLOCK_BYTES), b"")), stream.tell()
        except FileNotFoundError:
            return None
        return Stat(size, f"{size}-{version}", _seconds(response.headers.get("Last-Modified")) or 0.0)

    def _list(self, recursive: bool) -> dict[str, Stat | None]:
        return {}

    def _fetch(self, start: int, stop: int | None) -> Span:
        if (response := self._get(body := io.BytesIO(), start, stop)).status == 416:
            return Span(b"")
        version = _strong_etag(response.headers) or response.headers.get("Last-Modified")
        span = Span(body.getvalue(), _span_of(response)[1], version)
        reached = start + len(span.data)
        if span.data and span.size and reached < min(span.size, stop or span.size):  # ranges may be capped
            rest = self._fetch(reached, stop)
            if rest[1:] != span[1:]:
                raise Failure("the file changed while it was being read")
            return span._replace(data=span.data + rest.data)
        return span

    def open(self) -> BinaryIO:
        """A server without ranges would send the whole file for each seek, so its file is copied."""
        with self._explained(), ExitStack() as on_failure:
            if self._get(io.BytesIO(), 0, 1).status != 200:
                return super().open()
            self._get(copy := on_failure.enter_context(tempfile.TemporaryFile()))
            copy.seek(0)
            on_failure.pop_all()
            return copy
