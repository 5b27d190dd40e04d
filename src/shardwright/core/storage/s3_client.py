"""S3 requests through s3fs, with every failure told apart: missing, passing or final."""

import base64
import hashlib
import math
import os
import time
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
import botocore.exceptions as boto
import fsspec.asyn
import fsspec.config
import s3fs
from botocore.parsers import ResponseParserError

from shardwright.core.storage import retries
from shardwright.core.storage.remote import per_process
from shardwright.core.storage.retries import Denied, Failure, Retries, Transient, Unreachable

_FIRST_REPLY_SECONDS = 8
# No time-out of the socket sees a server that stops taking an upload.
_UPLOAD_SECONDS = 600
_PASSING_CODES = {"BadDigest", "IncompleteBody", "OperationAborted", "RequestTimeout", "XAmzContentSHA256Mismatch"}
_PASSING_CODES |= {"InternalError", "SlowDown"}  # a copy can fail so with status 200
_CREDENTIAL_CODES = {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}
_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_WHERE_TO_LOOK = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class Refusal(Failure):
    """The server understood, and said no."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code, self.status = code, status


def is_directory_bucket(name: str) -> bool:
    return name.endswith("--x-s3")


class S3Client:
    def __init__(self) -> None:
        config = {
            "connect_timeout": retries.CONNECT_SECONDS,
            "read_timeout": retries.SILENCE_SECONDS,
            "request_checksum_calculation": "when_required",  # `_add_md5` does that
        }
        config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        # Three layers would each try again. Ours alone does, so that the wait has a known bound.
        self._files = s3fs.S3FileSystem(
            skip_instance_cache=True, config_kwargs=config | {"retries": {"total_max_attempts": 1}}
        )
        self._files.retries = 1
        try:
            about = self._files.s3.meta
        except (boto.BotoCoreError, ValueError, OSError) as error:
            raise Failure(self._scrubbed(f"the AWS settings are wrong: {error}")) from None
        for operation in ("PutObject", "UploadPart", "DeleteObjects"):
            about.events.register(f"before-call.s3.{operation}", _add_md5)
        self._endpoint = about.endpoint_url
        attempts = os.environ.get("AWS_MAX_ATTEMPTS", "")
        self._retries = Retries(int(attempts)) if attempts.isdecimal() else Retries()
        self._clock_lead = -math.inf
        self.buckets: set[str] = set()
        """Those that are known to exist."""

    def now(self) -> float:
        """The server's time, going by its last reply."""
        return time.monotonic() + self._clock_lead

    def call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """The reply, with its `Body` read."""
        reply = self._retries.run(lambda: self.request(operation, **parameters))
        self.buckets.add(parameters["Bucket"])
        if date := reply["ResponseMetadata"]["HTTPHeaders"].get("date"):
            self._clock_lead = parsedate_to_datetime(date).timestamp() - time.monotonic()
        return reply

    def request(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """`call`, tried once."""
        patience = _FIRST_REPLY_SECONDS if self._retries.is_in_doubt else _UPLOAD_SECONDS
        try:
            reply = self._files.call_s3(operation, timeout=patience, **parameters)
            if stream := reply.get("Body"):
                reply["Body"] = fsspec.asyn.sync(self._files.loop, _drained, stream)
        except Exception as error:
            raise self._explain(error, parameters["Bucket"]) from None
        return reply

    def _explain(self, error: BaseException, bucket: str) -> BaseException:
        endpoint = self._endpoint
        if isinstance(reply := error.__cause__, boto.ClientError):
            return self._explain_reply(reply.response, bucket)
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
            return Unreachable(f"{endpoint} does not answer")
        broken = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError)
        if isinstance(error, (*broken, ResponseParserError, aiohttp.ClientError, ConnectionError)):
            return Transient(f"the connection to {endpoint} broke off")
        if isinstance(error, boto.BotoCoreError | OSError):
            return Failure(self._scrubbed(" ".join(str(error).split())))
        return error

    def _explain_reply(self, response: Any, bucket: str) -> Exception:
        code = str(response["Error"].get("Code"))
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        answer = self._scrubbed(f"{self._endpoint} answered {code}: {response['Error'].get('Message')}").rstrip(".")
        if code == "NoSuchKey":
            return FileNotFoundError()
        if code in _PASSING_CODES or status in retries.PASSING_STATUSES:
            return Transient(answer)
        if code == "AccessDenied":
            return Denied(f"{answer}; check the credentials and the bucket's policy")
        if code == "NoSuchBucket":
            answer = f"the bucket {bucket!r} does not exist at {self._endpoint}"
        elif code in _CREDENTIAL_CODES:
            answer = f"{self._endpoint} refused the credentials ({code}): check {_WHERE_TO_LOOK}"
        return Refusal(answer, code, status)

    def _scrubbed(self, text: str) -> str:
        """Servers quote what they were sent."""
        for secret in (*map(os.environ.get, _CREDENTIAL_VARIABLES), self._files.key, self._files.secret):
            if secret and len(secret) >= 8:  # a shorter one would match ordinary words
                text = text.replace(secret, "***")
        return text


client = per_process(S3Client)


async def _drained(stream: Any) -> bytes:
    try:
        return await stream.read()
    finally:
        stream.close()


def _add_md5(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """Without it, some servers store an upload that was cut as an empty file, and older MinIO deletes nothing."""
    if not is_directory_bucket(context["input_params"]["Bucket"]):  # directory buckets refuse Content-MD5
        body = params["body"]
        checksum = hashlib.md5(body if isinstance(body, bytes) else body.getvalue(), usedforsecurity=False)
        params["headers"]["Content-MD5"] = base64.b64encode(checksum.digest()).decode()
