"""Single S3 requests through s3fs, with every failure told apart: missing, passing or final."""

import asyncio
import os
from typing import Any

import aiohttp
import botocore.exceptions as boto
import fsspec.asyn
import fsspec.config
import s3fs
from botocore.parsers import ResponseParserError

from shardwright.core.storage.store import CONNECT_SECONDS, SILENCE_SECONDS, Failure, Transient, Unreachable

_FIRST_REPLY_SECONDS = 8
# No time-out of the socket sees a server that stops taking an upload.
_UPLOAD_SECONDS = 600
_PASSING_CODES = {
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
_CREDENTIAL_CODES = {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}
_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_WHERE_TO_LOOK = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class Refusal(Failure):
    """The server understood, and said no."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class S3Client:
    def __init__(self) -> None:
        config = {
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": SILENCE_SECONDS,
            "request_checksum_calculation": "when_required",  # uploads carry Content-MD5 instead
        }
        config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        # Three layers would each try again. Ours alone does, so that the wait has a known bound.
        self._files = s3fs.S3FileSystem(
            skip_instance_cache=True,
            use_listings_cache=False,
            config_kwargs=config | {"retries": {"total_max_attempts": 1}},
        )
        self._files.retries = 1
        self._has_answered = False

    def request(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """The reply, with its `Body` read."""
        reply = fsspec.asyn.sync(self._files.loop, self._request, operation, parameters)
        self._has_answered = True
        return reply

    async def _request(self, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
        try:
            await self._files.set_session()
        except (boto.BotoCoreError, ValueError, OSError) as error:
            raise Failure(self._scrubbed(f"the AWS settings are wrong: {error}")) from None
        patience = _UPLOAD_SECONDS if self._has_answered else _FIRST_REPLY_SECONDS
        try:
            async with asyncio.timeout(patience):
                reply = await self._files._call_s3(operation, **parameters)
            if stream := reply.get("Body"):
                try:
                    reply["Body"] = await stream.read()
                finally:
                    stream.close()
        except Exception as error:
            raise self._explain(error, parameters["Bucket"]) from None
        return reply

    def _explain(self, error: BaseException, bucket: str) -> BaseException:
        endpoint = self._files._s3.meta.endpoint_url
        if isinstance(reply := error.__cause__, boto.ClientError):
            self._has_answered = True
            return self._explain_reply(reply.response, bucket, endpoint)
        if isinstance(error, boto.NoCredentialsError):
            return Failure(
                f"no AWS credentials were found: set {_WHERE_TO_LOOK}; for a public bucket, FSSPEC_S3_ANON=true"
            )
        if isinstance(error, boto.SSLError):
            return Failure(f"no secure connection to {endpoint} (see AWS_CA_BUNDLE): {error.kwargs['error']}")
        cause = getattr(error, "kwargs", {}).get("error")
        if isinstance(cause, ValueError):
            return Failure(f"the request to {endpoint} cannot be made: {self._scrubbed(str(cause))}")
        if isinstance(cause, aiohttp.ClientConnectorError) or isinstance(error, boto.ConnectTimeoutError):
            return Unreachable(f"cannot connect to {endpoint}")
        if isinstance(error, TimeoutError | boto.ReadTimeoutError):
            return (Transient if self._has_answered else Unreachable)(f"{endpoint} does not answer")
        broken = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError)
        if isinstance(error, (*broken, ResponseParserError, aiohttp.ClientError, ConnectionError)):
            return Transient(f"the connection to {endpoint} broke off")
        if isinstance(error, boto.BotoCoreError | OSError):
            return Failure(self._scrubbed(" ".join(str(error).split())))
        return error

    def _explain_reply(self, response: Any, bucket: str, endpoint: str) -> Exception:
        code = str(response["Error"].get("Code"))
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        answer = self._scrubbed(f"{endpoint} answered {code}: {response['Error'].get('Message')}").rstrip(".")
        if code == "NoSuchKey":
            return FileNotFoundError()
        if code in _PASSING_CODES or status in (408, 429, 500, 502, 503, 504):
            return Transient(answer)
        if code == "NoSuchBucket":
            answer = f"the bucket {bucket!r} does not exist at {endpoint}"
        elif code in _CREDENTIAL_CODES:
            answer = f"{endpoint} refused the credentials ({code}): check {_WHERE_TO_LOOK}"
        elif status == 403:
            answer += "; check the credentials and the bucket's policy"
        return Refusal(answer, code, status)

    def _scrubbed(self, text: str) -> str:
        """Servers quote what they were sent."""
        secrets = [*map(os.environ.get, _CREDENTIAL_VARIABLES), self._files.key, self._files.secret]
        for secret in secrets:
            if secret and len(secret) >= 8:  # a shorter one would match ordinary words
                text = text.replace(secret, "***")
        return text
