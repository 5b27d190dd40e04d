"""The place on the Hub that a dataset is pushed to, and the requests that a push makes of it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Self, TypeVar

import huggingface_hub as hf
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars, parse_ratelimit_headers

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.frozen import frozen
from shardwright.core.progress import Bars, Progress
from shardwright.core.storage.urls import without_credentials

Reply = TypeVar("Reply")
_UNSTATED_WAIT_SECONDS = 60
_LONGEST_WAIT_SECONDS = 2 * 3600


class Unconfirmed(StorageError):
    """The branch moved before our commit, or the commit got no answer. Only a new look can tell what it holds."""


@frozen
class Address:
    repository: str
    branch: str | None = None
    folder: str = ""

    @classmethod
    def parse(cls, url: str) -> Self:
        with suppress(ValueError):
            if url.startswith("hf://datasets/") and url == without_credentials(url):
                place = hf.parse_hf_uri(url.rstrip("/"))
                return cls(place.id, place.revision, place.path_in_repo)
        form = "hf://datasets/OWNER/NAME[@BRANCH][/FOLDER]"
        raise RecipeError(f"{without_credentials(url)}: write it as {form}. A token goes in HF_TOKEN")

    def __str__(self) -> str:
        return hf.HfUri("dataset", self.repository, self.branch, self.folder).to_uri()

    def path_of(self, name: str) -> str:
        """Where a file of the dataset lies in the repository."""
        return f"{self.folder}/{name}" if self.folder else name


class Repository:
    def __init__(self, address: Address, progress: Progress) -> None:
        self._address, self._progress = address, progress
        # The client reads this variable only when it is imported.
        self._api = hf.HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)

    def create(self, public: bool) -> None:
        """One that exists stays as it is."""
        self._ask(self._api.create_repo, private=not public, exist_ok=True)

    def head(self) -> tuple[str, bool]:
        """The branch's newest commit, and whether the repository is public."""
        info = self._ask(self._api.repo_info, revision=self._address.branch, expand=["sha", "private"])
        return str(info.sha), not info.private

    def files(self, commit: str) -> dict[str, hf.RepoFile]:
        entries = self._ask(lambda **keys: list(self._api.list_repo_tree(**keys)), revision=commit, recursive=True)
        return {entry.path: entry for entry in entries if isinstance(entry, hf.RepoFile)}

    def upload(self, additions: Sequence[hf.CommitOperationAdd]) -> None:
        """No reader sees these until they are committed. The Hub does not ask again for content that it has."""
        # Without a `gitignore_content`, the client would silently leave out what the repository's .gitignore names.
        options: dict[str, Any] = {"revision": self._address.branch, "gitignore_content": "# nothing is ignored\n"}
        with nullcontext() if isinstance(self._progress, Bars) else disable_progress_bars():
            self._ask(self._api.preupload_lfs_files, additions=additions, **options)

    def commit(self, operations: Sequence[hf.CommitOperation], parent: str, message: str) -> str:
        options: dict[str, Any] = {"revision": self._address.branch, "parent_commit": parent, "commit_message": message}
        return self._ask(self._api.create_commit, Unconfirmed, operations=operations, **options).oid

    def _ask(self, request: Callable[..., Reply], passing: type[StorageError] = StorageError, **options: Any) -> Reply:
        """The client waits out rate limits for some of its requests only, and not for a commit."""
        waited = 0
        with self._translated(passing):
            while True:
                try:
                    return request(repo_id=self._address.repository, repo_type="dataset", **options)
                except HfHubHTTPError as error:
                    if error.response.status_code != 429 or waited > _LONGEST_WAIT_SECONDS:
                        raise
                    seconds = _seconds_to_wait(error.response.headers)
                self._progress.note(f"the Hub's rate limit is reached: waiting {seconds:,} s")
                time.sleep(seconds)
                waited += seconds

    @contextmanager
    def _translated(self, passing: type[StorageError]) -> Iterator[None]:
        """`passing` is the kind of error for a failure that may not happen again."""
        try:
            yield
        except Exception as error:  # the client's errors have no common base
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            # Of a failed upload, the client's own error names only the file.
            beneath = error.__cause__ if status is None else None
            cause = " ".join(f"{error} {beneath or ''}".split())
            if isinstance(error, RevisionNotFoundError):
                cause = "the repository has no such branch"
            elif status == 401:
                cause = "the Hub refused the login: set HF_TOKEN to a token that may write, or run `hf auth login`"
            may_pass = not isinstance(error, ValueError) if status is None else status in (409, 412) or status >= 500
            kind = passing if may_pass else StorageError
            raise kind(f"cannot push to {self._address}: {without_credentials(cause)}") from None


def _seconds_to_wait(headers: Any) -> int:
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1
    asked = headers.get("Retry-After", "")
    return int(asked) + 1 if asked.isdigit() else _UNSTATED_WAIT_SECONDS
