"""Files on web servers, read-only."""

import base64
import re
import ssl
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO
from urllib.parse import quote, unquote_to_bytes

import aiohttp
import fsspec.asyn
import yarl
from fsspec.implementations.http import HTTPFileSystem

from shardwright.core import digests
from shardwright.core.storage.base import BLOCK_BYTES, Stat
from shardwright.core.storage.store import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Failure,
    Reply,
    Span,
    Store,
    Transient,
    Unreachable,
)
from shardwright.core.storage.urls import Url

Response = aiohttp.ClientResponse
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_FIRST_BYTE = {"Range": "bytes=0-0"}


async def _new_session(**_: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context()),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
        # Sizes and ranges count the stored bytes, and a signature covers the URL as it was written.
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,
        requote_redirect_url=False,
        trust_env=True,
    )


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


async def _whole(response: Response) -> Response:
    if response.status == 206:
        await response.read()  # so that the connection can be used again
    return response


class Web(Store):
    def __init__(self) -> None:
        self._files = HTTPFileSystem(skip_instance_cache=True, get_client=_new_session)
        self._session = fsspec.asyn.sync(self._files.loop, self._files.set_session)

    def locate(self, url: Url) -> tuple[str, dict[str, str]]:
        """The address to ask, and the headers that say who asks."""
        address = quote(url.public + url.query.partition("#")[0], safe="%/:?@[]!$&'()*+,;=")
        login = base64.b64encode(unquote_to_bytes(url.user_info[:-1] + ("" if ":" in url.user_info else ":")))
        headers = {"Authorization": f"Basic {login.decode()}"} if url.user_info else {}
        return re.sub(r"%(?![0-9a-fA-F]{2})", "%25", address), headers

    def refusal(self, response: Response) -> Exception:
        if response.status in (404, 410):
            return FileNotFoundError()
        kind = Transient if response.status in (408, 429, 500, 502, 503, 504) else Failure
        return kind(f"{response.url.host} answered {response.status} {response.reason}")

    def ask(
        self, method: str, address: str, headers: dict[str, str], take: Callable[[Response], Awaitable[Reply]]
    ) -> Reply:
        async def request() -> Reply:
            try:
                target = yarl.URL(address, encoded=True)
                async with self._session.request(method, target, headers=headers) as response:
                    if response.status not in (200, 206, 416):
                        raise self.refusal(response)
                    return await take(response)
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

        return self.retrying(lambda: fsspec.asyn.sync(self._files.loop, request))

    def get(self, url: Url, headers: dict[str, str], take: Callable[[Response], Awaitable[Reply]]) -> Reply:
        address, identity = self.locate(url)
        return self.ask("GET", address, identity | headers, take)

    def stat(self, url: Url) -> Stat | None:
        # Not HEAD: a signed URL is good for one method.
        try:
            response = self.get(url, _FIRST_BYTE, _whole)
            if response.url.path.endswith("/") and response.content_type == "text/html":
                return None  # a folder's index page
            headers = response.headers
            if "Last-Modified" in headers and not (_strong_etag(headers) or _settled_date(headers)):
                time.sleep(1)
                response = self.get(url, _FIRST_BYTE, _whole)
            size = _span_of(response)[1]
            version = _strong_etag(response.headers) or _settled_date(response.headers)
            if size is None or version is None:  # then only the content can tell that nothing changed
                size, version = self.get(url, {}, _measure)
        except FileNotFoundError:
            return None
        return Stat(size, f"{size}-{version}", _seconds(response.headers.get("Last-Modified")) or 0.0)

    def children(self, url: Url) -> list[str]:
        return []

    def walk(self, url: Url) -> dict[str, Stat]:
        return {}

    def fetch(self, url: Url, start: int, stop: int | None) -> Span:
        async def take(response: Response) -> Span:
            if response.status == 416:
                return Span(b"", None, None)
            position, size = _span_of(response)
            if position > start:
                raise Failure("the server sent another range than was asked for")
            blocks = []
            async for block in response.content.iter_chunked(BLOCK_BYTES):
                blocks.append(block[max(start - position, 0) : None if stop is None else max(stop - position, 0)])
                position += len(block)
                if stop is not None and position > stop:  # a server without ranges sends it all
                    break
            version = _strong_etag(response.headers) or response.headers.get("Last-Modified")
            return Span(b"".join(blocks), size, version)

        wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        span = self.get(url, wanted, take)
        reached = start + len(span.data)
        if span.data and span.size and reached < min(span.size, stop or span.size):  # ranges may be capped
            rest = self.fetch(url, reached, stop)
            if rest[1:] != span[1:]:
                raise Failure("the file changed while it was being read")
            return span._replace(data=span.data + rest.data)
        return span

    def download(self, url: Url) -> BinaryIO | None:
        async def take(response: Response) -> BinaryIO | None:
            if response.status != 200:
                await _whole(response)
                return None
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                async for block in response.content.iter_chunked(BLOCK_BYTES):
                    copy.write(block)
                copy.seek(0)
            except BaseException:
                copy.close()
                raise
            return copy

        return self.get(url, _FIRST_BYTE, take)


async def _measure(response: Response) -> tuple[int, str]:
    size, hasher = 0, digests.Hasher()
    async for block in response.content.iter_chunked(BLOCK_BYTES):
        size += len(block)
        hasher.update(block)
    return size, hasher.hexdigest()
